//! Which of a pod's sidecars get the init. Pure.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{KEY, is_key};
use crate::model::pod::{Container, Pairs, Pod, RestartPolicy};
use crate::model::{config, limits, text};
use crate::sidecars::catalogue::Kind;
use crate::sidecars::classify::Roles;
use crate::sidecars::ending;

/// The file names of programs that refuse to run, or do another job, unless they are process 1.
const FIRST_PROCESSES: [&str; 8] = [
    "init",
    "s6-svscan",
    "s6-linux-init",
    "systemd",
    "openrc-init",
    "runit",
    "runit-init",
    "my_init",
];

/// For each sidecar that is to be kept alive, its init or why it can have none. An error stands for them all.
pub(crate) type KeepPlan = Result<BTreeMap<String, Result<InitPlan, String>>, String>;

/// What the init has to know of its sidecar.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct InitPlan {
    /// Its place among the pod's regular containers.
    pub index: u16,
    /// Whether the init starts it again after a crash. Otherwise that is left to kubelet.
    pub restarts: bool,
    pub grace_period: Duration,
}

/// The pod's annotations for this, but for those that are empty.
fn settings(annotations: &Pairs) -> impl Iterator<Item = (&String, &String)> {
    let near = annotations.range(KEY.to_owned()..);
    near.take_while(|(key, _)| key.starts_with(KEY))
        .take(limits::CONTAINERS + 1)
        .filter(|(key, value)| is_key(key) && !value.trim().is_empty())
}

/// What the pod's own annotations say, if they settle it. A value that cannot be read asks, and is then reported.
pub(crate) fn is_asked_for(annotations: &Pairs) -> Option<bool> {
    if settings(annotations).any(|(_, value)| text::boolean(value) != Some(false)) {
        return Some(true);
    }
    let is_refused = settings(annotations).any(|(key, _)| key == KEY);
    is_refused.then_some(false)
}

/// `None` where nothing asks for it.
pub(crate) fn plan(pod: &Pod, roles: &Roles, config: &config::Sidecars) -> Option<KeepPlan> {
    let is_on_for_all = config.keep_alive && roles.has(Kind::Sidecar);
    let is_on = is_asked_for(&pod.metadata.annotations).unwrap_or(is_on_for_all);
    is_on.then(|| plan_sidecars(pod, roles, config))
}

fn plan_sidecars(pod: &Pod, roles: &Roles, config: &config::Sidecars) -> KeepPlan {
    check_annotations(pod)?;
    if let Some(why) = &roles.hands_off {
        return Err(why.clone());
    }
    if !roles.has(Kind::Sidecar) {
        return Err("the pod has no sidecar".into());
    }
    let value = |key: &str| text::boolean(pod.annotation(key)?);
    let is_on_for_pod = value(KEY).unwrap_or(config.keep_alive);
    let mut sidecars = BTreeMap::new();
    for (index, (container, member)) in (0..).zip(pod.spec.containers.iter().zip(&roles.members)) {
        let is_on = value(&format!("{KEY}.{}", container.name)).unwrap_or(is_on_for_pod);
        if member.kind != Kind::Sidecar || !is_on {
            continue;
        }
        let init = check_sidecar(pod, container).map(|()| InitPlan {
            index,
            restarts: ending::policy(pod, container) == RestartPolicy::Never
                && container.restart_policy_rules.is_empty(),
            grace_period: pod.grace_period(),
        });
        sidecars.insert(container.name.clone(), init.map_err(String::from));
    }
    if sidecars.is_empty() {
        return Err(format!("{KEY} is on for none of its sidecars"));
    }
    Ok(sidecars)
}

/// A mistake may be in an annotation that was meant to keep the init away from a sidecar.
fn check_annotations(pod: &Pod) -> Result<(), String> {
    for (key, value) in settings(&pod.metadata.annotations) {
        if text::boolean(value).is_none() {
            let value = text::quote(value);
            return Err(format!("{key}: {value} is neither true nor false"));
        }
        let name = key[KEY.len()..].strip_prefix('.');
        if name.is_some_and(|name| pod.container(name).is_none()) {
            return Err(format!("{key} names no container of this pod"));
        }
    }
    Ok(())
}

fn check_sidecar(pod: &Pod, sidecar: &Container) -> Result<(), &'static str> {
    let security = &sidecar.security_context;
    let capabilities = security.capabilities.as_deref().cloned();
    let capabilities = capabilities.unwrap_or_default();
    let is_among = |list: &[String], names: &[&str]| {
        list.iter()
            .any(|written| names.contains(&plain_capability(written).as_str()))
    };
    let may_kill =
        is_among(&capabilities.add, &["KILL"]) || !is_among(&capabilities.drop, &["KILL", "ALL"]);
    let may_change_user = is_among(&capabilities.add, &["SETUID", "ALL"])
        || !is_among(&capabilities.drop, &["SETUID", "ALL"]);
    let user = security.run_as_user;
    let user = user.or(pod.spec.security_context.run_as_user);
    // From containerd 2.0, any user may bind a low port in a pod's own network.
    let is_needless =
        |name: &String| !pod.spec.host_network && plain_capability(name) == "NET_BIND_SERVICE";
    let may_need_file_capabilities = user != Some(0) && !capabilities.add.iter().all(is_needless);
    if pod.spec.host_pid {
        Err("the pod has hostPID, so the init cannot tell who has sent a signal")
    } else if may_change_user && !may_kill && user.is_none_or(|user| user == 0) {
        Err(
            "it may change its user, and the init could then not signal it; add the capability KILL",
        )
    } else if may_need_file_capabilities && security.allow_privilege_escalation == Some(false) {
        Err(
            "behind an init, allowPrivilegeEscalation: false would take its capabilities from a user other than root",
        )
    } else {
        check_command(sidecar.command.iter().map(String::as_str))
    }
}

fn plain_capability(written: &str) -> String {
    let upper = written.to_ascii_uppercase();
    upper.strip_prefix("CAP_").unwrap_or(&upper).into()
}

/// Fails for a command that has to be process 1. Only the node knows the whole command, with the image's part.
pub(crate) fn check_command<'a>(
    mut command: impl Iterator<Item = &'a str>,
) -> Result<(), &'static str> {
    let program = command.next().unwrap_or_default();
    let is_shell_command = command.next().is_some_and(|option| {
        option.starts_with('-') && !option.starts_with("--") && option.ends_with('c')
    });
    let script = command.next().filter(|_| is_shell_command);
    // What a script runs last is what it can hand its place to.
    let after_exec = script.and_then(|script| Some(script.rsplit_once("exec ")?.1));
    let in_script = after_exec.or(script).unwrap_or_default();
    let in_script = in_script.split_whitespace().next().unwrap_or_default();
    let has_to_be_first =
        |path: &str| FIRST_PROCESSES.contains(&path.rsplit('/').next().unwrap_or_default());
    match has_to_be_first(program) || has_to_be_first(in_script) {
        true => Err("its program has to be process 1"),
        false => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::pod::tests::from_yaml;
    use crate::sidecars::classify::classify;

    /// For a pod with `app`, `fluent-bit` and `istio-proxy`, which has `proxy` in its spec.
    fn planned(config: &str, annotations: &str, spec: &str, proxy: &str) -> String {
        let annotations = annotations.replace("KEY", KEY);
        let pod: Pod = from_yaml(&format!(
            "{{metadata: {{annotations: {{{annotations}}}}},
              spec: {{containers: [{{name: app}}, {{name: fluent-bit}}, {{name: istio-proxy, {proxy}}}], {spec}}}}}"
        ));
        let config = from_yaml(config);
        match plan(&pod, &classify(&pod, &config), &config) {
            None => "off".into(),
            Some(Err(why)) => why,
            Some(Ok(sidecars)) => {
                let describe = |(name, init): (&String, &Result<InitPlan, String>)| match init {
                    Ok(init) if init.restarts => format!("{name} restarts"),
                    Ok(_) => name.clone(),
                    Err(why) => format!("not {name}: {why}"),
                };
                Vec::from_iter(sidecars.iter().map(describe)).join(", ")
            }
        }
    }

    #[test]
    fn a_sidecars_own_annotation_wins_over_the_pods_and_that_over_the_configuration() {
        let both = "fluent-bit, istio-proxy";
        for (config, annotations, want) in [
            ("", "", "off"),
            ("", "KEY: ''", "off"),
            ("", "KEY: ' True '", both),
            ("keepAlive: true", "", both),
            ("keepAlive: true", "KEY: 'false'", "off"),
            ("keepAlive: true", "KEY.fluent-bit: 'false'", "istio-proxy"),
            ("", "KEY.fluent-bit: 'false'", "off"),
            ("", "KEY: 'true', KEY.fluent-bit: 'false'", "istio-proxy"),
            ("", "KEY: 'false', KEY.fluent-bit: 'true'", "fluent-bit"),
        ] {
            assert_eq!(planned(config, annotations, "", ""), want, "{annotations}");
        }
    }

    #[test]
    fn a_mistake_or_a_pod_that_is_left_alone_gets_no_init_and_says_why() {
        for (annotations, want) in [
            ("KEY: ture", "\"ture\" is neither true nor false"),
            ("KEY: 'true', KEY.fluentbit: 'false'", "names no container"),
            ("KEY.app: 'true'", "is on for none of its sidecars"),
            (
                "KEY: 'true', bookend.dev/stop-sidecars: 'false'",
                "stop-sidecars is false",
            ),
            (
                "KEY: 'true', bookend.dev/main: 'app,fluent-bit,istio-proxy'",
                "has no sidecar",
            ),
        ] {
            let found = planned("", annotations, "", "");
            assert!(found.contains(want), "{annotations}: {found}");
        }
    }

    #[test]
    fn the_init_restarts_only_what_kubelet_would_not_and_stays_away_where_it_could_harm() {
        let rules = "restartPolicy: Never, restartPolicyRules: [{action: Restart}]";
        let security = |fields| format!("securityContext: {{{fields}}}");
        let restricted = "runAsUser: 7, allowPrivilegeEscalation: false, capabilities: {drop: [ALL], add: [NET_BIND_SERVICE]}";
        let never = "restartPolicy: Never";
        for (spec, proxy, want) in [
            (never, "", "istio-proxy restarts"),
            ("restartPolicy: OnFailure", "", "istio-proxy"),
            ("restartPolicy: OnFailure", never, "istio-proxy restarts"),
            (never, rules, "istio-proxy"),
            ("hostPID: true", "", "who has sent a signal"),
            ("", "command: [/init]", "has to be process 1"),
            ("", &security(restricted), "istio-proxy"),
            (
                "hostNetwork: true",
                &security(restricted),
                "other than root",
            ),
            (
                "",
                &security("allowPrivilegeEscalation: false, capabilities: {add: [IPC_LOCK]}"),
                "other than root",
            ),
            (
                "",
                &security("capabilities: {drop: [all], add: [CAP_SETUID]}"),
                "add the capability KILL",
            ),
            (
                "",
                &security("capabilities: {drop: [ALL], add: [SETUID, KILL]}"),
                "istio-proxy",
            ),
        ] {
            let found = planned("", "KEY.istio-proxy: 'true'", spec, proxy);
            assert!(found.ends_with(want), "{spec} {proxy}: {found}");
        }
    }

    #[test]
    fn programs_that_have_to_be_first_are_known_behind_a_shell_too() {
        for (command, is_barred) in [
            (&["/init"][..], true),
            (&["/lib/systemd/systemd", "--system"], true),
            (
                &["sh", "-ec", "prepare; exec /usr/bin/s6-svscan /etc/s6"],
                true,
            ),
            (&["/bin/sh", "-c", "/sbin/init"], true),
            (&["/usr/bin/tini", "--", "proxy"], false),
            (&["proxy", "--config", "/etc/init"], false),
            (&["sh", "-c", "git init; exec git-sync"], false),
            (&[], false),
        ] {
            let found = check_command(command.iter().copied());
            assert_eq!(found.is_err(), is_barred, "{command:?}");
        }
    }
}
