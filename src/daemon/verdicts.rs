//! What the daemon does with admission's verdict: it logs it, counts it, and turns it into NRI's answer.

use std::path::Path;

use super::metrics::Metrics;
use crate::admission::hold::{self, Hold};
use crate::admission::wrap::Wrap;
use crate::admission::{Admission, Injected, Refusal, Skipped, Verdict, given};
use crate::clients::nri::{Adjustment, Container, Sandbox, wire};
use crate::providers::plan::Mount;
use crate::sidecars::keep_alive::orders;
use crate::sidecars::start::hook;

pub(super) fn record(verdict: &Verdict<'_>, sandbox: &Sandbox, container: &str, metrics: &Metrics) {
    let namespace = &sandbox.namespace;
    let pod = &format!("{namespace}/{}", sandbox.name);
    let admission = match verdict {
        Verdict::Start(admission) => admission,
        Verdict::Refuse(refusals) => {
            for Refusal {
                provider,
                cause,
                reason,
            } in refusals
            {
                tracing::warn!(pod, container, %provider, reason, "refused");
                metrics.refused(namespace, provider, cause.label());
            }
            return;
        }
    };
    for Refusal {
        provider, reason, ..
    } in &admission.would_refuse
    {
        tracing::warn!(pod, container, %provider, reason, "would refuse");
        metrics.observed(namespace, provider, "refuse");
    }
    for Skipped { provider, reason } in &admission.unchecked {
        tracing::warn!(pod, container, %provider, reason, "starting without a look at its ServiceAccount, as failClosed allows");
        metrics.bare(namespace, provider, "account_unread");
    }
    for Injected {
        provider, reason, ..
    } in &admission.would_inject
    {
        tracing::info!(pod, container, %provider, reason, "would inject");
        metrics.observed(namespace, provider, "inject");
    }
    for Injected {
        provider, reason, ..
    } in &admission.injections
    {
        tracing::info!(pod, container, %provider, reason, "injected");
        metrics.injected(namespace, provider);
    }
    for provider in &admission.outdated {
        let reason = "no new values have come, and kubelet would not try this restart again";
        tracing::warn!(pod, container, %provider, reason, "giving it its last run's values");
    }
    match &admission.hold {
        Hold::ByHook { reason, .. } => tracing::info!(pod, container, reason, "held"),
        Hold::Observed(reason) => {
            tracing::info!(pod, container, reason, "would hold");
            metrics.observed(namespace, hold::NAME, "hold");
        }
        _ => {}
    }
    match &admission.wrap {
        Wrap::Yes(_) => tracing::info!(pod, container, "kept alive"),
        Wrap::Observed => {
            tracing::info!(pod, container, "would keep alive");
            metrics.observed(namespace, hold::NAME, "keep_alive");
        }
        // One that starts without the init is reported when it runs.
        Wrap::No | Wrap::Unknown(_) | Wrap::Barred(_) => {}
    }
    if admission.injections.is_empty() && admission.would_inject.is_empty() {
        let reasons = admission
            .passed_over
            .iter()
            .map(|skipped| format!("{}: {}", skipped.provider, skipped.reason));
        // Inside the macro, the text is made only if the line is logged.
        tracing::debug!(
            pod,
            container,
            reason = reasons.collect::<Vec<_>>().join("; "),
            "nothing to inject"
        );
    }
}

/// The adjustment to make, or the text of the refusal. `folder` is the pod's, on the host.
pub(super) fn answer(
    verdict: &Verdict<'_>,
    container: &Container,
    folder: &Path,
    termination_log: &str,
) -> Result<Adjustment, String> {
    match verdict {
        Verdict::Start(admission) => {
            let mut adjustment = adjustment(admission, folder, termination_log);
            if let Wrap::Yes(plan) = &admission.wrap {
                adjustment.mounts.extend(orders::mounts(folder));
                adjustment.args = orders::prefix(plan, &container.id, termination_log);
                adjustment.args.extend_from_slice(&container.args);
            }
            Ok(adjustment)
        }
        Verdict::Refuse(refusals) => {
            let reasons = refusals
                .iter()
                .map(|refusal| format!("{}: {}", refusal.provider, refusal.reason));
            Err(reasons.collect::<Vec<_>>().join("; "))
        }
    }
}

fn adjustment(admission: &Admission<'_>, folder: &Path, termination_log: &str) -> Adjustment {
    let providers: Vec<_> = admission
        .injections
        .iter()
        .map(|injected| injected.provider)
        .collect();
    let mut adjustment = Adjustment {
        annotations: given::annotations(&providers),
        ..Adjustment::default()
    };
    for Injected { injection, .. } in &admission.injections {
        let variables = injection
            .env
            .iter()
            .cloned()
            .map(|(name, value)| wire::Variable { name, value });
        for variable in variables {
            // The runtime refuses an adjustment that sets one variable twice. The first provider's value stands.
            if adjustment.env.iter().all(|set| set.name != variable.name) {
                adjustment.env.push(variable);
            }
        }
        adjustment
            .mounts
            .extend(injection.scratch.iter().map(|at| scratch_mount(at)));
        adjustment.mounts.extend(
            injection
                .mounts
                .iter()
                .map(|mount| bind_mount(mount, folder)),
        );
    }
    match &admission.hold {
        Hold::ByHook { timeout, .. } => {
            adjustment.mounts.extend(hook::mounts(folder));
            adjustment.hooks = Some(hook::hooks(*timeout, termination_log));
        }
        Hold::Fail(message) => adjustment.mounts.push(hook::failing_mount(message)),
        _ => {}
    }
    adjustment
}

fn scratch_mount(destination: &str) -> wire::Mount {
    wire::Mount {
        destination: destination.into(),
        kind: "tmpfs".into(),
        source: "tmpfs".into(),
        options: ["nosuid", "nodev", "noexec", "mode=1777", "size=64m"]
            .map(String::from)
            .into(),
    }
}

fn bind_mount(mount: &Mount, folder: &Path) -> wire::Mount {
    let access = if mount.writable { "rw" } else { "ro" };
    wire::Mount {
        destination: mount.destination.clone(),
        kind: "bind".into(),
        source: folder.join(&mount.source).display().to_string(),
        options: ["rbind", "rprivate", access, "nosuid", "nodev"]
            .map(String::from)
            .into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::given::Given;
    use crate::providers::plan::Injection;

    #[test]
    fn only_what_is_injected_is_mounted_and_recorded() {
        let mount = Mount {
            destination: "/t".into(),
            source: "p".into(),
            writable: false,
        };
        let injection = Injection {
            mounts: vec![mount],
            ..Injection::default()
        };
        let injected = |provider| {
            vec![Injected {
                provider,
                injection: &injection,
                reason: "",
            }]
        };
        let admission = Admission {
            injections: injected("real"),
            would_inject: injected("observed"),
            ..Admission::default()
        };
        let verdict = Verdict::Start(admission);
        let adjustment = answer(&verdict, &Container::default(), Path::new("/pod"), "").unwrap();
        let [mount] = &adjustment.mounts[..] else {
            panic!("not one mount")
        };
        assert!(mount.source == "/pod/p" && mount.options.contains(&"ro".into()));
        let given = Given::of(&adjustment.annotations);
        assert!(given.has("real") && !given.has("observed"));
    }
}
