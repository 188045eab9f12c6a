//! What a pod's wait for its sidecars means for one container that is being created.

use std::sync::Arc;
use std::time::Duration;

use super::policy::Need;
use crate::model::time::Moment;
pub(crate) use crate::sidecars::start::NAME;
use crate::sidecars::start::progress::{self, Readiness};
use crate::sidecars::start::support::Support;

/// Where one pod is with its wait.
#[derive(Default)]
pub(crate) enum WaitState {
    /// The pod's task has not looked yet.
    #[default]
    Unplanned,
    /// There is no wait, or it is over.
    Free,
    /// These mains would wait, but for `observe` mode.
    Observed {
        mains: Vec<String>,
        reason: String,
    },
    Waiting(Waiting),
}

pub(crate) struct Waiting {
    pub mains: Vec<String>,
    pub progress: Readiness,
    pub timeout: Duration,
    /// Where the hook is safe, or why it is nowhere for this pod.
    pub hook: Result<Arc<Support>, String>,
}

/// What has become of kubelet's attempts at one run of a container.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct HoldAttempts {
    pub restart_count: u32,
    pub was_given_hook: bool,
    /// The time-out of a main that is held by refusals counts from here.
    pub first_refusal: Option<Moment>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Hold {
    #[default]
    No,
    /// It is not known yet. This is what the pod's annotation and the configuration suggest.
    Unknown(Need),
    /// It would be held for this reason, but for `observe` mode.
    Observed(String),
    ByHook {
        timeout: Duration,
        reason: String,
    },
    ByRefusal(String),
    /// It is to fail without having run, with this termination message.
    Fail(String),
}

/// The container that is being created.
pub(crate) struct Subject<'a> {
    pub name: &'a str,
    pub runtime_handler: &'a str,
    pub need: Need,
    pub attempts: &'a HoldAttempts,
    pub now: Moment,
}

impl WaitState {
    /// The main containers that may not run yet.
    pub(crate) fn held(&self) -> &[String] {
        match self {
            Self::Waiting(waiting) => &waiting.mains,
            _ => &[],
        }
    }

    pub(crate) fn hold(&self, subject: &Subject<'_>) -> Hold {
        let is_among = |mains: &[String]| mains.iter().any(|main| main == subject.name);
        match self {
            Self::Unplanned if subject.need != Need::No => Hold::Unknown(subject.need),
            Self::Observed { mains, reason } if is_among(mains) => Hold::Observed(reason.clone()),
            Self::Waiting(waiting) if is_among(&waiting.mains) => waiting.hold(subject),
            _ => Hold::No,
        }
    }
}

impl Waiting {
    fn hold(&self, subject: &Subject<'_>) -> Hold {
        let timeout = self.timeout;
        let reason = match &self.progress {
            Readiness::Ready => return Hold::No,
            Readiness::Failed(why) => return Hold::Fail(progress::not_started(why)),
            Readiness::Waiting(reason) => reason,
        };
        let Some(why_not_hook) = self.bars_hook(subject) else {
            let reason = reason.clone();
            return Hold::ByHook { timeout, reason };
        };
        let first_refusal = subject.attempts.first_refusal;
        if first_refusal.is_some_and(|first| subject.now.since(first) >= timeout) {
            return Hold::Fail(progress::timed_out(timeout, reason));
        }
        Hold::ByRefusal(format!(
            "{reason}. The container waits by this refusal because {why_not_hook}"
        ))
    }

    fn bars_hook(&self, subject: &Subject<'_>) -> Option<&str> {
        match &self.hook {
            Err(why) => Some(why),
            // Kubelet asks again for the same run only if the creation failed after our answer.
            Ok(_) if subject.attempts.was_given_hook => {
                Some("containerd did not create it with the start hook, which a validator may bar")
            }
            Ok(support) => support.bars(subject.runtime_handler),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn waiting(progress: Readiness) -> WaitState {
        let handlers = [("".into(), Ok(())), ("old".into(), Err("it is old".into()))];
        WaitState::Waiting(Waiting {
            mains: vec!["main".into()],
            progress,
            timeout: Duration::from_secs(5),
            hook: Ok(Arc::new(Support(handlers.into()))),
        })
    }

    fn hold(start: &WaitState, name: &str, runtime_handler: &str, attempts: &HoldAttempts) -> Hold {
        start.hold(&Subject {
            name,
            runtime_handler,
            need: Need::Asked,
            attempts,
            now: Moment(6000),
        })
    }

    #[test]
    fn a_main_gets_the_hook_where_that_is_safe_and_is_otherwise_refused_until_its_timeout() {
        let start = waiting(Readiness::Waiting("db is not ready".into()));
        let first = HoldAttempts::default();
        let after_hook = HoldAttempts {
            was_given_hook: true,
            ..HoldAttempts::default()
        };
        let refused_at = |moment| HoldAttempts {
            first_refusal: Some(Moment(moment)),
            ..HoldAttempts::default()
        };
        for (name, handler, attempts, want) in [
            ("db", "", &first, "No"),
            ("main", "", &first, "ByHook"),
            ("main", "old", &first, "because it is old"),
            ("main", "new", &first, "is not known to Bookend"),
            ("main", "", &after_hook, "a validator may bar"),
            ("main", "old", &refused_at(1001), "ByRefusal"),
            (
                "main",
                "old",
                &refused_at(1000),
                "start-timeout of 5s, db is not ready",
            ),
        ] {
            let found = format!("{:?}", hold(&start, name, handler, attempts));
            assert!(found.contains(want), "{found}");
        }
    }

    #[test]
    fn a_main_fails_at_once_when_the_wait_has_failed() {
        let start = waiting(Readiness::Failed("db has exited".into()));
        let want = Hold::Fail("Not started by Bookend: db has exited".into());
        assert_eq!(hold(&start, "main", "", &HoldAttempts::default()), want);
    }
}
