//! What is tried on a node, and what its pod's fate means. Pure.

use serde_json::{Value, json};

use super::report::Outcome;
use super::{NAMESPACE, POD_SUBCOMMAND};
use crate::model::config::Config;
use crate::model::pod::{OPT_IN, Pairs, Pod};
use crate::providers::{self, Sample, Scope};
use crate::sidecars::{classify, keep_alive, start};
use crate::tools::installation::Daemon;

const SIDECAR: &str = "sidecar";
const NOBODY: u32 = 65534;

/// One pod, which succeeds only if the feature works.
#[derive(Default)]
pub(super) struct Trial {
    labels: Pairs,
    annotations: Pairs,
    account_annotations: Pairs,
    main: Vec<&'static str>,
    sidecar: Option<Vec<&'static str>>,
}

/// Each feature's title, with its trial or the reason why it has none.
pub(super) type Programme = Vec<(String, Result<Trial, String>)>;

pub(super) fn programme(config: &Config, daemon: &Daemon, containerd: &str) -> Programme {
    let mut programme = Programme::new();
    for provider in providers::listed(config) {
        let Scope::Namespaces(namespaces) = provider.scope() else {
            continue;
        };
        let samples = provider.samples();
        if samples.is_empty() {
            let why = "it needs your own accounts; rehearse one of your pods";
            programme.push((provider.name().into(), Err(why.into())));
        }
        for sample in samples {
            let title = sample.title.into();
            let trial = match sample.capability {
                _ if !namespaces.has(NAMESPACE) => Err(format!("it leaves out {NAMESPACE}")),
                Some(needed) if !daemon.capabilities.iter().any(|name| name == needed) => {
                    Err(format!("the daemon does not have {needed}"))
                }
                _ => Ok(Trial::of_provider(sample)),
            };
            programme.push((title, trial));
        }
    }
    if config.sidecars.enabled {
        programme.extend(for_sidecars(config, containerd));
    }
    programme
}

fn for_sidecars(config: &Config, containerd: &str) -> Programme {
    if !config.sidecars.namespaces.has(NAMESPACE) {
        return vec![("sidecars".into(), Err(format!("it leaves out {NAMESPACE}")))];
    }
    let part = |name| vec![POD_SUBCOMMAND, name];
    let listening = format!("{}{SIDECAR}", start::READY);
    let stop = Trial::with_sidecar(vec!["sleep", "2s"], vec!["sleep", "1h"], &[]);
    let wait = Trial::with_sidecar(
        part("call"),
        part("listen-late"),
        &[(start::WAIT, "true"), (&listening, "listening")],
    );
    let keep = match keep_alive::why_too_old(containerd) {
        Some(why) => Err(why),
        None => Ok(Trial::with_sidecar(
            part("call-twice"),
            part("crash-when-called"),
            &[(keep_alive::KEY, "true")],
        )),
    };
    vec![
        (
            "stopping a sidecar that ignores its signal".into(),
            Ok(stop),
        ),
        ("waiting for a sidecar".into(), Ok(wait)),
        ("restarting a sidecar that crashes".into(), keep),
    ]
}

impl Trial {
    fn of_provider(mut sample: Sample) -> Self {
        sample.labels.insert(OPT_IN.into(), "true".into());
        Self {
            labels: sample.labels,
            annotations: sample.annotations,
            account_annotations: sample.account_annotations,
            main: vec![POD_SUBCOMMAND, "read-token", sample.token_variable],
            sidecar: None,
        }
    }

    /// Its own annotations overrule the cluster's defaults, so that each trial has one feature.
    fn with_sidecar(
        main: Vec<&'static str>,
        sidecar: Vec<&'static str>,
        annotations: &[(&str, &str)],
    ) -> Self {
        let usual = [
            (classify::SIDECARS, SIDECAR),
            (classify::TIMEOUT, "3s"),
            (classify::EXIT_CODE, "neutral"),
            (start::WAIT, "false"),
            (keep_alive::KEY, "false"),
        ];
        let all = usual.iter().chain(annotations);
        Self {
            annotations: all
                .map(|&(key, value)| (key.into(), value.into()))
                .collect(),
            main,
            sidecar: Some(sidecar),
            ..Self::default()
        }
    }

    pub(super) fn account(&self, name: &str) -> Value {
        json!({"metadata": {"name": name, "annotations": self.account_annotations}})
    }

    /// It meets the Pod Security level `restricted`.
    pub(super) fn pod(&self, name: &str, daemon: &Daemon) -> Value {
        let container = |name: &str, arguments: &[&str]| {
            json!({
                "name": name,
                "image": daemon.image,
                "imagePullPolicy": "IfNotPresent",
                "args": arguments,
                "terminationMessagePolicy": "FallbackToLogsOnError",
                "securityContext": {
                    "allowPrivilegeEscalation": false,
                    "readOnlyRootFilesystem": true,
                    "capabilities": {"drop": ["ALL"]},
                },
            })
        };
        let sidecar = self.sidecar.iter();
        let mut containers = Vec::from_iter(sidecar.map(|arguments| container(SIDECAR, arguments)));
        containers.push(container("main", &self.main));
        json!({
            "metadata": {"name": name, "labels": self.labels, "annotations": self.annotations},
            "spec": {
                "nodeName": daemon.node,
                "tolerations": [{"operator": "Exists"}],
                "restartPolicy": "Never",
                "terminationGracePeriodSeconds": 5,
                "serviceAccountName": name,
                "securityContext": {"runAsNonRoot": true, "runAsUser": NOBODY, "seccompProfile": {"type": "RuntimeDefault"}},
                "containers": containers,
            },
        })
    }

    /// `pod` is as the API server has it.
    pub(super) fn judge(&self, pod: &Pod) -> Outcome {
        let mut variables = pod.all_containers().flat_map(|container| &container.env);
        if variables.any(|variable| self.main.contains(&variable.name.as_str())) {
            return Outcome::Unknown("a webhook has served the pod".into());
        }
        match pod.status.phase.as_str() {
            "Succeeded" => Outcome::Worked,
            _ => Outcome::Failed(trouble(pod)),
        }
    }
}

fn trouble(pod: &Pod) -> String {
    let mut troubles = Vec::new();
    for status in &pod.status.container_statuses {
        let what = match (&status.state.terminated, &status.state.waiting) {
            (Some(ended), _) if ended.exit_code == 0 => continue,
            (Some(ended), _) => {
                format!("exited with {}: {}", ended.exit_code, ended.message.trim())
            }
            (_, Some(waiting)) => format!("is waiting: {} {}", waiting.reason, waiting.message),
            (None, None) => "is still running".into(),
        };
        troubles.push(format!("{} {}", status.name, what.trim()));
    }
    if troubles.is_empty() {
        return format!("its pod is {}, with no container", pod.status.phase);
    }
    troubles.join("; ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_shows_that_a_feature_works_only_if_it_succeeds_with_no_webhook() {
        let trial = Trial::of_provider(Sample {
            token_variable: "TOKEN",
            ..Sample::default()
        });
        let judge = |pod| trial.judge(&serde_json::from_value(pod).unwrap());
        let succeeded = json!({"phase": "Succeeded"});
        assert_eq!(judge(json!({"status": succeeded})), Outcome::Worked);
        let served = json!({"containers": [{"env": [{"name": "TOKEN"}]}]});
        let outcome = judge(json!({"spec": served, "status": succeeded}));
        assert!(matches!(outcome, Outcome::Unknown(_)));
        let ended = json!({"name": "main", "state": {"terminated": {"exitCode": 0}}});
        let hangs = json!({"phase": "Running", "containerStatuses": [ended, {"name": "sidecar"}]});
        assert_eq!(
            judge(json!({"status": hangs})),
            Outcome::Failed("sidecar is still running".into())
        );
    }
}
