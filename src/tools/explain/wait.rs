//! What `explain` says of a pod's wait for its sidecars.

use super::report::Start;
use crate::model::config;
use crate::model::pod::Pod;
use crate::sidecars::start::plan::{Awaited, CheckedBy, Criterion, Wait, WaitPlan, plan};
use crate::sidecars::start::{self, READY, WAIT};

#[derive(Default)]
pub(super) struct Findings {
    pub start: Option<Start>,
    pub refused: Vec<String>,
    pub warnings: Vec<String>,
}

pub(super) fn explain(pod: &Pod, config: &config::Sidecars) -> Findings {
    let Some(WaitPlan { wait, mistakes }) = plan(pod, config) else {
        return Findings {
            warnings: idle_annotations(pod),
            ..Findings::default()
        };
    };
    let mut warnings = mistakes;
    let mut refused = Vec::new();
    for sidecar in wait.iter().flat_map(|wait| &wait.sidecars) {
        if let CheckedBy::Invalid(mistake) = &sidecar.checked_by {
            warnings.retain(|other| other != mistake);
            refused.push(format!("{}: {mistake}", start::NAME));
        }
        if sidecar.criterion == Criterion::Running {
            warnings.push(warning_of_no_check(&sidecar.name));
        }
    }
    let start = match wait {
        Ok(wait) => describe(&wait),
        Err(why) => Start {
            held_by: "none",
            reason: format!("no wait: {why}"),
            ..Start::default()
        },
    };
    Findings {
        start: Some(start),
        refused,
        warnings,
    }
}

fn warning_of_no_check(sidecar: &str) -> String {
    format!(
        "the sidecar {sidecar} has no probe and no check, so the wait ends as soon as it runs; give it a readiness \
         probe, or a check such as {READY}{sidecar}: listening"
    )
}

fn describe(wait: &Wait) -> Start {
    let (held_by, how) = match &wait.bars_hook {
        None => (
            "hook",
            "by the start hook, on a node that can run it".into(),
        ),
        Some(why) => (
            "refusal",
            format!("by refusing its creation, because {why}"),
        ),
    };
    let mains = wait.mains.join(", ");
    let timeout = humantime::format_duration(wait.timeout);
    let criteria = wait
        .sidecars
        .iter()
        .map(|sidecar| (sidecar.name.clone(), ready_when(sidecar)));
    Start {
        held_by,
        reason: format!("Bookend holds {mains} for up to {timeout}, {how}"),
        holds: wait.mains.clone(),
        timeout_seconds: Some(wait.timeout.as_secs_f64()),
        ready_when: criteria.collect(),
    }
}

fn ready_when(
    Awaited {
        criterion,
        checked_by,
        ..
    }: &Awaited,
) -> String {
    match (criterion, checked_by) {
        (Criterion::StartupProbe | Criterion::ReadinessProbe, CheckedBy::Kubelet) => {
            format!("kubelet says that {criterion}")
        }
        _ => criterion.to_string(),
    }
}

/// The wait's other annotations, on a pod that says nothing of whether to wait.
fn idle_annotations(pod: &Pod) -> Vec<String> {
    if pod.annotation(WAIT).is_some() {
        return Vec::new();
    }
    let keys = pod.metadata.annotations.keys();
    let idle = keys.filter(|key| start::is_key(key));
    idle.map(|key| {
        format!("{key} does nothing without {WAIT}: \"true\", or sidecars.waitForSidecars")
    })
    .collect()
}

/// For a pod that Bookend may refuse for a while.
pub(super) fn warning_for_airflow(pod: &Pod) -> Option<String> {
    let warning = "if Bookend has to refuse a container until its identity or its sidecars are ready, Airflow's \
                   Kubernetes executor fails the task; take CreateContainerError out of its \
                   worker_pod_pending_fatal_container_state_reasons";
    let is_worker = ["airflow-worker", "kubernetes_executor"]
        .iter()
        .any(|label| pod.label(label).is_some());
    is_worker.then(|| warning.into())
}
