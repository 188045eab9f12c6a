//! What `explain` says of keeping a pod's sidecars alive.

use super::report::KeptAlive;
use crate::model::config;
use crate::model::pod::{Container, Pod};
use crate::sidecars::classify::Roles;
use crate::sidecars::keep_alive::plan::{InitPlan, plan};

/// Adds what the pod does not get to `warnings`.
pub(super) fn explain(
    pod: &Pod,
    roles: &Roles,
    config: &config::Sidecars,
    warnings: &mut Vec<String>,
) -> Option<KeptAlive> {
    let sidecars = match plan(pod, roles, config)? {
        Ok(sidecars) => sidecars,
        Err(why) => {
            warnings.push(format!("no sidecar is kept alive: {why}"));
            return Some(KeptAlive {
                reason: format!("no: {why}"),
                ..KeptAlive::default()
            });
        }
    };
    let mut kept = KeptAlive {
        reason: "only on a node with containerd 2.2 or later, and unless the image's program has to be process 1; \
                 elsewhere the sidecars get their signal with the main containers, and a crash is not restarted"
            .into(),
        ..KeptAlive::default()
    };
    for (name, init) in sidecars {
        match init {
            Ok(init) => {
                warnings.extend(pod.container(&name).and_then(warning_of_hook));
                kept.sidecars.insert(name, describe(&init).into());
            }
            Err(why) => warnings.push(format!("the sidecar {name} is not kept alive: {why}")),
        }
    }
    if kept.sidecars.is_empty() {
        kept.reason = "no: none of its sidecars can have the init".into();
    }
    Some(kept)
}

fn describe(init: &InitPlan) -> &'static str {
    match init.restarts {
        true => "goes last at the pod's end, and is started again if it crashes",
        false => "goes last at the pod's end",
    }
}

fn warning_of_hook(sidecar: &Container) -> Option<String> {
    let hook = sidecar.lifecycle.pre_stop.as_ref()?;
    hook.sleep.is_none().then(|| {
        format!(
            "kubelet runs the preStop hook of {} as soon as the pod ends, while the main containers still run; \
             only a native sidecar's hook waits for them",
            sidecar.name
        )
    })
}
