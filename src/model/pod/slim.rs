//! What the daemon keeps of a pod, and the little that it reads from a container's command line.

use std::sync::LazyLock;

use regex_lite::Regex;

use super::references::is_setting;
use super::{Container, KRUISE_SIDECAR, Pod, Resources, is_reference};

const SHELLS: [&str; 4] = ["sh", "bash", "ash", "dash"];

/// Options that make a log shipper or an agent end by itself: the usual spelling, and a pattern for all the others.
static OPTIONS_TO_EXIT: LazyLock<Vec<(&str, Regex)>> = LazyLock::new(|| {
    let options = [
        (
            "exit_on_eof=on",
            r#"(?i)exit_on_eof["']?[\s=:]+["']?(on|true|yes|1)\b"#,
        ),
        (
            "exit_after_oneshot=on",
            r#"(?i)exit_after_oneshot["']?[\s=:]+["']?(on|true|yes|1)\b"#,
        ),
        (
            "-exit-after-auth",
            r#"(?i)-exit-after-auth(=(true|t|1))?($|[\s;&"'])"#,
        ),
    ];
    let compile = |(option, pattern)| {
        (
            option,
            Regex::new(pattern).expect("the patterns are covered by a test"),
        )
    };
    options.into_iter().map(compile).collect()
});

impl Pod {
    /// Drops what the daemon has no use for, and above all arguments and variables' values, which may be secrets.
    pub fn slim(&mut self) {
        self.metadata.resource_version = String::new();
        self.metadata.owner_references = Vec::new();
        self.metadata
            .annotations
            .remove("kubectl.kubernetes.io/last-applied-configuration");
        self.status.init_container_statuses = Vec::new();
        let keeps_references = self.may_have_references();
        for container in self.all_containers_mut() {
            container.slim(keeps_references);
        }
        self.spec.init_containers.shrink_to_fit();
        self.spec.containers.shrink_to_fit();
        self.spec.volumes.shrink_to_fit();
        for volume in &mut self.spec.volumes {
            volume.projected.sources.shrink_to_fit();
        }
        self.status.container_statuses.shrink_to_fit();
    }
}

impl Container {
    fn slim(&mut self, keeps_references: bool) {
        self.args = Vec::from_iter(self.option_to_exit().map(String::from));
        self.command = Vec::from_iter(self.runs_shell().then(|| "sh".into()));
        self.resources = Resources::default();
        // Of these two, it matters only whether they are there.
        self.liveness_probe = self.liveness_probe.take().map(|_| Box::default());
        self.lifecycle.post_start = self.lifecycle.post_start.take().map(|_| Box::default());
        self.env.shrink_to_fit();
        self.env_from.shrink_to_fit();
        self.volume_mounts.shrink_to_fit();
        for variable in &mut self.env {
            let is_kept =
                keeps_references && (is_reference(&variable.value) || is_setting(&variable.name));
            if !is_kept && variable.name != KRUISE_SIDECAR {
                variable.value = String::new();
            }
        }
    }

    /// Whether its command is a shell, so that its image says nothing of what it does.
    pub(crate) fn runs_shell(&self) -> bool {
        let program = self
            .command
            .first()
            .and_then(|path| path.rsplit('/').next());
        program.is_some_and(|program| SHELLS.contains(&program))
    }

    /// The option in its command line that tells it to end when its work is done, if it has one.
    pub(crate) fn option_to_exit(&self) -> Option<&'static str> {
        let mut words = self.command.iter().chain(&self.args);
        words
            .find_map(|word| {
                OPTIONS_TO_EXIT
                    .iter()
                    .find(|(_, pattern)| pattern.is_match(word))
            })
            .map(|(option, _)| *option)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::pod::tests::from_yaml;

    #[test]
    fn slimming_drops_secrets_and_keeps_names() {
        let mut pod: Pod = from_yaml(
            "metadata: {annotations: {kubectl.kubernetes.io/last-applied-configuration: hunter2}}
spec: {containers: [{name: a, args: [hunter2], env: [{name: PASSWORD, value: hunter2}]}]}",
        );
        pod.slim();
        let stored = serde_json::to_string(&pod).unwrap();
        assert!(!stored.contains("hunter2"));
        assert!(
            serde_json::from_str::<Pod>(&stored)
                .unwrap()
                .spec
                .containers[0]
                .sets("PASSWORD")
        );
    }

    #[test]
    fn an_option_to_exit_is_found_in_any_spelling_and_outlives_slimming() {
        for (argument, want) in [
            ("exit_on_eof=on", Some("exit_on_eof=on")),
            ("-pExit_On_Eof=True", Some("exit_on_eof=on")),
            (
                "fluent-bit -i tail -p 'exit_on_eof=yes' -p password=hunter2",
                Some("exit_on_eof=on"),
            ),
            ("[INPUT]\n  Exit_On_Eof  On\n", Some("exit_on_eof=on")),
            ("exit_after_oneshot=true", Some("exit_after_oneshot=on")),
            (
                "vault agent -exit-after-auth -config=c",
                Some("-exit-after-auth"),
            ),
            ("exit_on_eof=off", None),
            ("-exit-after-auth=false", None),
        ] {
            let mut pod = Pod::default();
            pod.spec.containers.push(Container {
                args: vec![argument.into()],
                ..Container::default()
            });
            assert_eq!(pod.spec.containers[0].option_to_exit(), want, "{argument}");
            pod.slim();
            assert_eq!(
                pod.spec.containers[0].args,
                Vec::from_iter(want),
                "{argument}"
            );
            assert_eq!(pod.spec.containers[0].option_to_exit(), want, "{argument}");
        }
    }
}
