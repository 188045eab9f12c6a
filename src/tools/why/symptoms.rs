//! What a pod's status and events show to be in its way. Pure.

use serde::Deserialize;

use crate::model::config::Config;
use crate::model::pod::{ContainerStatus, Pod};
use crate::sidecars::classify::classify;
use crate::sidecars::hanging::{failure_to_start, hang, left_running};
use crate::sidecars::start::progress::not_started;
use crate::tools::explain::endings::lines_to_stop;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Event {
    message: String,
    last_timestamp: Option<String>,
}

fn statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    let status = &pod.status;
    status
        .init_container_statuses
        .iter()
        .chain(&status.container_statuses)
}

/// The regular containers that are running, in the order of the spec.
pub(super) fn running(pod: &Pod) -> impl Iterator<Item = &str> {
    let names = pod
        .spec
        .containers
        .iter()
        .map(|container| container.name.as_str());
    names.filter(|name| {
        let status = statuses(pod).find(|status| status.name == *name);
        status.is_some_and(|status| {
            status.state.waiting.is_none() && status.state.terminated.is_none()
        })
    })
}

pub(super) fn is_starting(pod: &Pod) -> bool {
    pod.status.phase == "Pending"
}

/// Why each container is waiting. Between two tries kubelet may show no reason, and the last event has it.
pub(super) fn refusals(pod: &Pod, events: &[Event]) -> Vec<String> {
    let ours = events
        .iter()
        .filter(|event| from_bookend(&event.message).is_some());
    let last_event = ours.max_by_key(|event| &event.last_timestamp);
    let reasons = statuses(pod).filter_map(|status| {
        let waiting = status.state.waiting.as_ref()?;
        let in_event = || from_bookend(&last_event.filter(|_| waiting.message.is_empty())?.message);
        let other = || {
            let failure = failure_to_start(std::slice::from_ref(status), &status.name);
            let keeps_crashing = waiting.reason == "CrashLoopBackOff";
            (failure.is_some() || keeps_crashing)
                .then(|| format!("{} (no refusal of Bookend's)", waiting.reason))
        };
        let reason = from_bookend(&waiting.message)
            .or_else(in_event)
            .or_else(other)?;
        Some(format!("{}: {reason}", status.name))
    });
    reasons.collect()
}

fn from_bookend(message: &str) -> Option<String> {
    let start = message
        .find("bookend: ")
        .or(message.find("bookend gate: "))?;
    Some(message[start..].to_owned())
}

/// The containers that have failed, or that never ran because their sidecars did not get ready.
pub(super) fn failures(pod: &Pod) -> Vec<String> {
    let opening = not_started("");
    let lines = statuses(pod).filter_map(|status| {
        let end = status.state.terminated.as_ref()?;
        let has_failed = end.exit_code != 0 && pod.status.phase != "Succeeded";
        let what = match end.message.find(&opening) {
            Some(start) => end.message[start..].to_owned(),
            None => has_failed.then(|| format!("it has exited with {}", end.exit_code))?,
        };
        Some(format!("{}: {what}", status.name))
    });
    lines.collect()
}

pub(super) fn hangs(pod: &Pod, config: &Config) -> Vec<String> {
    let roles = classify(pod, &config.sidecars);
    let hang = hang(pod, &pod.status.container_statuses, &roles, &[]).unwrap_or_default();
    let line = |sidecar| {
        format!(
            "{sidecar} to end: the main containers finished at {}",
            hang.since
        )
    };
    hang.running
        .iter()
        .chain(&hang.not_started)
        .map(line)
        .collect()
}

/// A pod that looks as if it hung on a container which is not marked as a sidecar.
pub(super) fn possible_hang(pod: &Pod, config: &Config) -> Option<String> {
    let running = left_running(pod, &classify(pod, &config.sidecars));
    (!running.is_empty()).then(|| {
        let lines = lines_to_stop(pod, &running);
        format!(
            "another container has ended, and {} goes on; only if that has no work left, this ends the pod: {lines}",
            running.join(", ")
        )
    })
}
