//! What became of a Job's pod, and whether that breaks a promise.

use serde_json::Value;
use testkit::api::{container_status, text};

use super::faults::Fault;
use super::job::{MAIN, SIDECARS};

/// The main container's exit codes.
pub(super) const NO_IDENTITY: i64 = 42;
pub(super) const SIGNALLED: i64 = 43;
pub(super) const BEFORE_SIDECAR: i64 = 44;

/// From the best to the worst.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Outcome {
    Completed,
    /// If the API server dies before it answers a pod's creation, the Job controller creates a second pod. It then
    /// deletes one of the two, and kubelet stops that one's containers.
    SparePodDeleted,
    /// containerd and kubelet fail a container whose start is cut short, with or without Bookend.
    RuntimeLostStart,
    /// containerd 2 reports 255 for a container that exited while it was down.
    RuntimeMissedMainsExit,
    RuntimeMissedSidecarsExit,
    StopWasInFlightAtKill,
    FailedWithNoFaultToExplainIt,
    FailedForAnotherReason,
    FailedBecauseOfSidecar,
    StartedBeforeSidecar,
    Hung,
    MainWasStopped,
    RanWithoutIdentity,
    TestPanicked,
}

/// The container's runs that ended with another code than 0.
fn failures(pod: &Value, container: &str) -> Vec<Value> {
    let status = container_status(pod, container);
    let runs = ["lastState", "state"].map(|key| status[key]["terminated"].clone());
    let has_failed = |run: &Value| run["exitCode"].as_i64().is_some_and(|code| code != 0);
    runs.into_iter().filter(has_failed).collect()
}

fn is_by_runtime(run: &Value) -> bool {
    ["StartError", "Unknown", "ContainerStatusUnknown"].contains(&text(&run["reason"]))
}

fn is_missed(run: &Value) -> bool {
    run["reason"] == "Unknown"
}

impl Outcome {
    pub(super) fn of(pod: &Value) -> Self {
        let is_deleted = pod["metadata"]["deletionTimestamp"].is_string();
        match Self::of_containers(pod) {
            // A deletion explains a container that was stopped or never started, but not one that ran wrongly.
            wrong @ (Self::RanWithoutIdentity | Self::StartedBeforeSidecar) => wrong,
            _ if is_deleted => Self::SparePodDeleted,
            outcome => outcome,
        }
    }

    fn of_containers(pod: &Value) -> Self {
        let main = failures(pod, MAIN);
        let sidecars = SIDECARS.map(|name| failures(pod, name)).concat();
        let has_lost_sidecar = sidecars.iter().any(is_by_runtime);
        for run in main.iter().filter(|run| !is_by_runtime(run)) {
            let was_not_started = text(&run["message"]).contains("Not started by Bookend");
            match run["exitCode"].as_i64() {
                Some(NO_IDENTITY) => return Self::RanWithoutIdentity,
                // With its sidecar gone, a main that waits for it has to fail.
                Some(BEFORE_SIDECAR) if has_lost_sidecar => {}
                Some(BEFORE_SIDECAR) => return Self::StartedBeforeSidecar,
                _ if was_not_started && has_lost_sidecar => {}
                _ if was_not_started => return Self::FailedForAnotherReason,
                _ => return Self::MainWasStopped,
            }
        }
        if !sidecars.iter().all(is_by_runtime) {
            return Self::FailedBecauseOfSidecar;
        }
        if main.iter().any(is_missed) {
            Self::RuntimeMissedMainsExit
        } else if sidecars.iter().any(is_missed) {
            Self::RuntimeMissedSidecarsExit
        } else if !main.is_empty() || has_lost_sidecar {
            Self::RuntimeLostStart
        } else if pod["status"]["phase"] == "Succeeded" {
            Self::Completed
        } else {
            Self::FailedForAnotherReason
        }
    }

    /// The faults that excuse it.
    fn causes(self) -> &'static [Fault] {
        match self {
            Self::SparePodDeleted => &[Fault::ControlPlaneKilled],
            Self::RuntimeLostStart => &[
                Fault::ContainerdKilled,
                Fault::KubeletKilled,
                Fault::RunFull,
            ],
            Self::RuntimeMissedMainsExit | Self::RuntimeMissedSidecarsExit => {
                &[Fault::ContainerdKilled]
            }
            Self::StopWasInFlightAtKill => &[Fault::DaemonKilled, Fault::DaemonKilledDuringHold],
            _ => &[],
        }
    }

    /// An excuse counts only if its fault struck while the Job ran.
    pub(super) fn given(self, struck: &[Fault]) -> Self {
        let causes = self.causes();
        if causes.is_empty() || causes.iter().any(|cause| struck.contains(cause)) {
            self
        } else {
            Self::FailedWithNoFaultToExplainIt
        }
    }

    pub(super) fn is_sound(self) -> bool {
        self == Self::Completed || !self.causes().is_empty()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn ended(code: i64, reason: &str) -> Value {
        json!({"terminated": {"exitCode": code, "reason": reason}})
    }

    fn failed_pod(main: &Value, side: &Value) -> Value {
        let statuses = json!([{"name": MAIN, "state": main}, {"name": "side", "state": side}]);
        json!({"status": {"phase": "Failed", "containerStatuses": statuses}})
    }

    fn deleted(mut pod: Value) -> Value {
        pod["metadata"] = json!({"deletionTimestamp": "2026-01-01T00:00:00Z"});
        pod
    }

    #[test]
    fn a_stop_breaks_a_promise_unless_the_pod_was_deleted() {
        let cases = [
            (ended(128, "StartError"), Outcome::FailedBecauseOfSidecar),
            (ended(SIGNALLED, "Error"), Outcome::MainWasStopped),
        ];
        for (main, broken) in cases {
            let pod = failed_pod(&main, &ended(1, "Error"));
            assert_eq!(Outcome::of(&pod), broken);
            assert!(!broken.is_sound());
            assert_eq!(Outcome::of(&deleted(pod)), Outcome::SparePodDeleted);
        }
    }

    #[test]
    fn a_deletion_excuses_no_container_that_ran_bare_or_early() {
        let cases = [
            (NO_IDENTITY, Outcome::RanWithoutIdentity),
            (BEFORE_SIDECAR, Outcome::StartedBeforeSidecar),
        ];
        for (code, broken) in cases {
            let pod = failed_pod(&ended(code, "Error"), &ended(1, "Error"));
            assert_eq!(Outcome::of(&deleted(pod)), broken);
        }
    }

    #[test]
    fn only_a_killed_control_plane_explains_a_spare_pod() {
        let spare = Outcome::SparePodDeleted;
        assert!(spare.given(&[Fault::ControlPlaneKilled]).is_sound());
        assert!(!spare.given(&[Fault::ContainerdKilled]).is_sound());
    }
}
