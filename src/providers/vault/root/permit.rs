//! What a pod's stored plan lets the worker ask for. Pure.
//!
//! The core does not read the agent's configuration files. So for a pod that has them, it allows what such a file could ask
//! for, which is never more than the pod's author may have.

use anyhow::{Context, Result, anyhow, ensure};

use crate::model::pod::{COMMAND_CONTAINER, Pod};
use crate::model::text;
use crate::providers::vault::secrets::Place;
use crate::providers::vault::setup::{EmptyDirFolder, Method, Setup, Step};
use crate::providers::vault::view::View;

#[derive(Clone, Copy)]
pub(super) struct Permit<'a> {
    pub pod: &'a Pod,
    pub setup: &'a Setup,
}

/// Where a file is written.
#[derive(Debug, PartialEq)]
pub(super) struct Destination {
    /// With none, it is in the secrets volume.
    pub empty_dir: Option<EmptyDirFolder>,
    pub place: Place,
}

impl Permit<'_> {
    fn has_config_files(self) -> bool {
        !self.setup.agent.config_files.is_empty()
    }

    pub(super) fn token(self, audience: &str) -> Result<()> {
        let Setup { secrets, agent } = self.setup;
        let is_allowed = if self.has_config_files() {
            let volumes = self.pod.spec.volumes.iter();
            let sources = volumes.flat_map(|volume| &volume.projected.sources);
            let projected = sources.filter_map(|source| source.service_account_token.as_ref());
            let mut tokens = projected.chain(&agent.cloud_tokens);
            let has_ordinary = self.pod.spec.automount_service_account_token != Some(false);
            tokens.any(|token| token.audience == audience) || (audience.is_empty() && has_ordinary)
        } else {
            agent.method == Method::ServiceAccount && audience == secrets.audience
        };
        ensure!(
            is_allowed,
            "the pod's plan has no token for the audience {}",
            text::quote(audience)
        );
        Ok(())
    }

    pub(super) fn listener(self, port: u16) -> Result<()> {
        let planned = self.setup.agent.listener.map(|listener| listener.port);
        ensure!(
            planned == Some(port) || self.has_config_files(),
            "the pod's plan has no listener at the port {port}"
        );
        Ok(())
    }

    pub(super) fn step(self, step: &Step) -> Result<()> {
        let mut commands = self.setup.agent.commands.iter();
        let is_planned = commands.any(|command| command.steps.contains(step));
        let may_be_configured = match step {
            Step::Signal { .. } => true,
            Step::Run { container, .. } => {
                self.pod.annotation(COMMAND_CONTAINER).map(str::trim) == Some(container)
            }
        };
        ensure!(
            is_planned || (self.has_config_files() && may_be_configured),
            "the pod's plan has no such command"
        );
        Ok(())
    }

    pub(super) fn destination(self, path: &str) -> Result<Destination> {
        let secrets = &self.setup.secrets;
        if let Some(place) = secrets.place(path) {
            return Ok(Destination {
                empty_dir: None,
                place,
            });
        }
        let view = View {
            pod: self.pod,
            secrets,
        };
        let found = view.in_empty_dir(path).filter(|_| self.has_config_files());
        let file = found.context("the pod's plan has no folder for that file")?;
        view.check_size(&file.folder.volume)
            .map_err(|why| anyhow!(why))?;
        Ok(Destination {
            empty_dir: Some(file.folder),
            place: Place {
                folder: 0,
                path: file.name,
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::pod::tests::from_yaml;
    use crate::providers::vault::plan::tests::spec;
    use crate::providers::vault::setup::{Command, Listener, Selector, TokenUse};

    const POD: &str = "
metadata:
  annotations: {vault.hashicorp.com/agent-copy-volume-mounts: app, bookend.dev/vault-command-container: app}
spec:
  containers:
  - name: app
    volumeMounts: [{name: host, mountPath: /host}, {name: work, mountPath: /work}, {name: memory, mountPath: /memory}]
  volumes:
  - {name: host, hostPath: {path: /}}
  - {name: work, emptyDir: {}}
  - {name: memory, emptyDir: {medium: Memory}}
  - {name: token, projected: {sources: [{serviceAccountToken: {audience: own}}]}}";

    /// Whether a plan from annotations allows it, and whether one with configuration files does.
    fn allowed<T>(ask: impl Fn(Permit<'_>) -> Result<T>) -> (bool, bool) {
        let pod = &from_yaml(POD);
        let mut annotated = Setup::plain(spec("", ""));
        annotated.secrets.audience = "planned".into();
        let mut configured = annotated.clone();
        configured.agent.config_files = vec!["/vault/configs/config.hcl".into()];
        annotated.agent.listener = Some(Listener {
            port: 8200,
            token: TokenUse::Never,
        });
        annotated.agent.commands.push(Command {
            file: 0,
            steps: vec![signal(1)],
            may_fail: false,
            after_semicolon: Vec::new(),
        });
        let allows = |setup| ask(Permit { pod, setup }).is_ok();
        (allows(&annotated), allows(&configured))
    }

    fn signal(signal: i32) -> Step {
        let to = Selector::Named("app".into());
        Step::Signal { signal, to }
    }

    #[test]
    fn a_token_is_only_for_an_audience_that_the_pod_has() {
        for (audience, want) in [
            ("planned", (true, false)),
            ("own", (false, true)),
            ("", (false, true)),
            ("sts.amazonaws.com", (false, false)),
        ] {
            assert_eq!(allowed(|permit| permit.token(audience)), want, "{audience}");
        }
    }

    #[test]
    fn listeners_and_commands_are_the_plans_or_what_a_configuration_could_ask_for() {
        let run_in = |container: &str| Step::Run {
            container: container.into(),
            command: vec!["sh".into()],
        };
        assert_eq!(allowed(|permit| permit.listener(8200)), (true, true));
        assert_eq!(allowed(|permit| permit.listener(80)), (false, true));
        for (step, want) in [
            (signal(1), (true, true)),
            (signal(9), (false, true)),
            (run_in("app"), (false, true)),
            (run_in("other"), (false, false)),
        ] {
            assert_eq!(allowed(|permit| permit.step(&step)), want, "{step:?}");
        }
    }

    #[test]
    fn a_file_goes_only_to_the_pods_own_volumes() {
        for (path, want) in [
            ("/vault/secrets/a/b", (true, true)),
            ("/work/a", (false, true)),
            ("/memory/a", (false, false)),
            ("/host/etc/shadow", (false, false)),
            (
                "/vault/secrets/../../../other-pod/vault/0/a",
                (false, false),
            ),
            ("/work/../../../other-pod/a", (false, false)),
            ("/run/bookend/v1/other-pod/vault/0/a", (false, false)),
            ("../other-pod/vault/0/a", (false, false)),
            ("/vault/secrets", (false, false)),
        ] {
            assert_eq!(allowed(|permit| permit.destination(path)), want, "{path}");
        }
    }
}
