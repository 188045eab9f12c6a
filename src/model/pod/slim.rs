//! What the daemon keeps of a pod, and the little that it reads from a container's command line.

use super::{Container, KRUISE_SIDECAR, Pairs, Pod, Resources, Syntax};
use crate::model::text;

/// Programs that run others. Any other word as a first argument is taken for a subcommand.
const LAUNCHERS: [&str; 9] = [
    "sh", "bash", "ash", "dash", "busybox", "env", "perl", "python", "python3",
];

/// An option that makes a log shipper or an agent end by itself.
struct OptionToExit {
    usual_spelling: &'static str,
    name: &'static str,
    /// Given what follows the name, in lower case.
    is_on: fn(&str) -> bool,
}

const OPTIONS_TO_EXIT: [OptionToExit; 3] = [
    OptionToExit {
        usual_spelling: "exit_on_eof=on",
        name: "exit_on_eof",
        is_on: is_property_on,
    },
    OptionToExit {
        usual_spelling: "exit_after_oneshot=on",
        name: "exit_after_oneshot",
        is_on: is_property_on,
    },
    OptionToExit {
        usual_spelling: "-exit-after-auth",
        name: "-exit-after-auth",
        is_on: is_flag_on,
    },
];

/// As Fluent Bit's properties are written, on a command line or in a configuration.
fn is_property_on(rest: &str) -> bool {
    let value = rest.trim_start_matches(|c: char| c.is_whitespace() || "\"'=:".contains(c));
    let ends_word = |rest: &str| !rest.starts_with(|c: char| c.is_alphanumeric() || c == '_');
    let mut spellings = ["on", "true", "yes", "1"].into_iter();
    value.len() < rest.len() && spellings.any(|on| value.strip_prefix(on).is_some_and(ends_word))
}

/// As Go's flags are written, perhaps inside a script.
fn is_flag_on(rest: &str) -> bool {
    let is_end = |c: char| c.is_whitespace() || ";&\"'".contains(c);
    let ends_word = |rest: &str| rest.chars().next().is_none_or(is_end);
    let mut spellings = ["", "=true", "=t", "=1"].into_iter();
    spellings.any(|on| rest.strip_prefix(on).is_some_and(ends_word))
}

impl OptionToExit {
    /// This runs on all of a pod's arguments at each change of its status, and a regular expression is too slow for that.
    fn is_in(&self, lower_case: &str) -> bool {
        lower_case.split(self.name).skip(1).any(self.is_on)
    }
}

impl Pod {
    /// Drops what the daemon has no use for, and above all arguments and variables' values, which may be secrets.
    pub fn slim(&mut self) {
        self.metadata.resource_version = String::new();
        self.metadata.owner_references = Vec::new();
        self.metadata
            .annotations
            .remove("kubectl.kubernetes.io/last-applied-configuration");
        self.status.init_container_statuses = Vec::new();
        let statuses = self.status.container_statuses.iter_mut();
        for end in statuses.filter_map(|status| status.state.terminated.as_mut()) {
            end.message = String::new();
        }
        self.spec.node_selector = Pairs::new();
        self.spec.affinity = None;
        self.spec.os = None;
        if self.spec.active_deadline_seconds.is_none() {
            self.status.start_time = String::new();
        }
        let mut syntaxes = Syntax::ALL.to_vec();
        syntaxes.retain(|syntax| self.may_have_references(*syntax));
        for container in self.all_containers_mut() {
            container.slim(&syntaxes);
        }
    }
}

impl Container {
    fn slim(&mut self, syntaxes: &[Syntax]) {
        let program = self.program().map(|name| text::clip(name, 100));
        self.args = Vec::from_iter(self.option_to_exit().map(String::from));
        self.command = Vec::from_iter(program);
        self.resources = Resources::default();
        // Of these two, it matters only whether they are there.
        self.liveness_probe = self.liveness_probe.take().map(|_| Box::default());
        self.lifecycle.post_start = self.lifecycle.post_start.take().map(|_| Box::default());
        for variable in &mut self.env {
            let is_needed = |syntax: &Syntax| syntax.needs(&variable.name, &variable.value);
            let is_kept = syntaxes.iter().any(is_needed);
            if !is_kept && variable.name != KRUISE_SIDECAR {
                variable.value = String::new();
            }
            // It matters only whether an object could bring a reference.
            let origin = variable.value_from.take().unwrap_or_default();
            let is_from_object = origin != Box::default();
            variable.value_from = (is_from_object && !syntaxes.is_empty()).then(Box::default);
        }
        for source in &mut self.env_from {
            source.secret_ref = None;
        }
    }

    /// The file name of the program that the spec has it run. `None` where that is left to the image.
    ///
    /// In an image with no entry point, the first argument is the program. So one that looks like a program counts too.
    pub(crate) fn program(&self) -> Option<&str> {
        fn file_name(path: &str) -> &str {
            let path = path.split_whitespace().next().unwrap_or_default();
            path.rsplit('/').next().unwrap_or_default()
        }
        if let Some(command) = self.command.first() {
            return Some(file_name(command));
        }
        let first = self.args.first()?;
        let is_path =
            first.starts_with(['/', '.']) || (first.ends_with(".sh") && !first.starts_with('-'));
        (is_path || LAUNCHERS.contains(&first.as_str())).then(|| file_name(first))
    }

    /// The option in its command line that tells it to end when its work is done, if it has one.
    pub(crate) fn option_to_exit(&self) -> Option<&'static str> {
        let mut words = self.command.iter().chain(&self.args);
        words.find_map(|word| {
            let word = word.to_ascii_lowercase();
            let option = OPTIONS_TO_EXIT.iter().find(|option| option.is_in(&word))?;
            Some(option.usual_spelling)
        })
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
    fn the_program_outlives_slimming() {
        for (container, want) in [
            ("", None),
            ("command: [/bin/proxy, --key=hunter2]", Some("proxy")),
            ("command: ['/bin/proxy --key=hunter2']", Some("proxy")),
            ("args: [/scripts/dump.sh]", Some("dump.sh")),
            ("args: [python, dump.py]", Some("python")),
            ("args: [agent, -config=c]", None),
            ("args: [--port, '5432']", None),
            ("args: ['project:region:db']", None),
            ("args: [projects/p/instances/db]", None),
            ("args: [-p, exit_on_eof=on]", None),
        ] {
            let mut container: Container = from_yaml(container);
            assert_eq!(container.program(), want, "{container:?}");
            container.slim(&[]);
            assert_eq!(container.program(), want, "{container:?}");
        }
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
