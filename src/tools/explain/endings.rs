//! Findings about whether a pod's containers can start and end.

use super::manifests::Workload;
use super::shapes;
use super::verdict::{Finding, Weight};
use crate::model::pod::{Container, Pod, RestartPolicy};
use crate::model::{config, text};
use crate::sidecars::catalogue::{self, Kind};
use crate::sidecars::classify::{DELAY, MAIN, Roles, SIDECARS};
use crate::sidecars::hanging::doubtful_mains;

fn sidecars(roles: &Roles) -> impl Iterator<Item = &str> {
    let members = roles
        .members
        .iter()
        .filter(|member| member.kind == Kind::Sidecar);
    members.map(|member| member.name.as_str())
}

/// The annotation that adds these to the pod's sidecars.
pub(crate) fn lines_to_stop(pod: &Pod, names: &[&str]) -> String {
    let listed = text::names(pod.annotation(SIDECARS).unwrap_or_default());
    let all = [&listed[..], names].concat().join(",");
    format!("metadata: {{annotations: {{{SIDECARS}: {all:?}}}}}")
}

/// Only a container's author knows whether it has work left, so the advice to stop it always has that condition.
pub(super) fn unmarked(pod: &Pod, roles: &Roles, config: &config::Sidecars) -> Option<Finding> {
    const CAUSE: &str = "a container that may never end, and that Bookend will not stop";
    let doubtful = doubtful_mains(pod, roles);
    if doubtful.is_empty() {
        return None;
    }
    let names = |containers: &[&Container]| {
        Vec::from_iter(containers.iter().map(|each| each.name.clone())).join(", ")
    };
    let mut known = doubtful.clone();
    known.retain(|container| catalogue::recognise(&config.catalogue, pod, container).is_some());
    let if_it_works = format!("list in {MAIN} every container that has to finish its work");
    if known.is_empty() || known.len() == doubtful.len() {
        let detail = format!("whether each of {} ends by itself", names(&doubtful));
        return Some(Finding::unknown(
            CAUSE,
            detail,
            format!("{if_it_works}, and Bookend stops the others"),
        ));
    }
    let detail = format!(
        "{} looks like a sidecar, but could be the pod's work, so it is not stopped",
        names(&known)
    );
    let how = format!(
        "{if_it_works}; or, only if it has none left when the others have ended, add to the pod's template"
    );
    let known = Vec::from_iter(known.iter().map(|container| container.name.as_str()));
    Some(Finding::unknown(CAUSE, detail, how).with_lines(Some(lines_to_stop(pod, &known))))
}

fn names_own_pod(container: &Container) -> bool {
    let values = container.env.iter().map(|variable| &variable.value);
    let mut texts = container
        .command
        .iter()
        .chain(&container.args)
        .chain(values);
    texts.any(|text| {
        ["localhost", "127.0.0.1", "[::1]"]
            .iter()
            .any(|host| text.contains(host))
    })
}

/// Kubelet starts no regular container before the init containers have ended.
pub(super) fn init_before_sidecar(
    pod: &Pod,
    roles: &Roles,
    asks_for_wait: bool,
) -> Option<Finding> {
    let sidecars = Vec::from_iter(sidecars(roles));
    let mut inits = pod
        .spec
        .init_containers
        .iter()
        .filter(|init| init.restart_policy != Some(RestartPolicy::Always));
    let init = inits.find(|init| !sidecars.is_empty() && (asks_for_wait || names_own_pod(init)))?;
    let detail = format!(
        "whether {} needs {}, which starts only after every init container",
        init.name,
        sidecars.join(" or ")
    );
    let how = "if it does, only a native sidecar helps; move that container to the top of initContainers, as";
    let natives = Vec::from_iter(
        sidecars
            .iter()
            .map(|name| format!("{{name: {name}, restartPolicy: Always}}")),
    );
    let lines = format!("spec: {{initContainers: [{}]}}", natives.join(", "));
    Some(
        Finding::unknown("an init container that may need a sidecar", detail, how)
            .with_lines(Some(lines)),
    )
}

/// The controller of a custom resource may set that itself.
pub(super) fn open_restart_policy(workload: &Workload, roles: &Roles) -> Option<Finding> {
    let is_open =
        !shapes::is_built_in(&workload.kind) && workload.pod.spec.restart_policy.is_none();
    let detail = format!(
        "whether the pods of a {} end, since its template has no restartPolicy",
        workload.kind
    );
    let finding = Finding::unknown(
        "a restart policy that a controller sets",
        detail,
        "check one of its pods",
    );
    (is_open && roles.has(Kind::Sidecar)).then_some(finding)
}

/// `is_stopped` says whether Bookend ever stops this pod's sidecars.
pub(super) fn idle_delays(pod: &Pod, roles: &Roles, is_stopped: bool) -> Vec<Finding> {
    let finding = |key: &String| {
        let is_idle = match key.strip_prefix(DELAY)? {
            "" => !is_stopped,
            end => !is_stopped || sidecars(roles).all(|name| Some(name) != end.strip_prefix('.')),
        };
        let detail = format!("{key} does nothing, since it is for no sidecar that Bookend stops");
        is_idle.then(|| Finding::new(Weight::Advice, DELAY, detail))
    };
    pod.metadata
        .annotations
        .keys()
        .filter_map(finding)
        .collect()
}
