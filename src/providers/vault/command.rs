//! Reads the command that follows a change of a file. Pure.
//!
//! The usual signals and `chmod` are recognised, and Bookend does them itself. Any other command can only be run inside
//! one of the pod's containers.

use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

use super::paths::mode;
use super::secrets::Secrets;
use super::setup::{Command, Selector, Setup, Step};
use crate::model::pod::{COMMAND_CONTAINER, Pod, RestartPolicy};
use crate::model::{config, text};
use crate::providers::mistake::Mistake;
use crate::providers::plan::checked;

/// By Linux's numbers, from 1.
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP TTIN \
    TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
const SIGTERM: i32 = 15;
/// The mode that the agent gives a file.
const USUAL_MODE: u32 = 0o644;

struct Patterns {
    forgiven: Regex,
    in_shell: Regex,
    by_name: Regex,
    by_lookup: Regex,
    by_number: Regex,
    chmod: Regex,
}

static PATTERNS: LazyLock<Patterns> = LazyLock::new(|| {
    let program = |names: &str| format!(r"^(?:/usr)?(?:/s?bin/)?(?P<program>{names})");
    let signal = r"(?:\s+(?:-s\s+|--signal\s+|-)(?P<signal>[A-Z][A-Z0-9]+|\d+))?";
    let target = r#"(?:\s+-(?P<flag>[fx]))?\s+(?P<name>\w[\w./-]*|'\w[\w./ -]*'|"\w[\w./ -]*")"#;
    let compile = |pattern: &str| Regex::new(pattern).expect("the patterns are covered by a test");
    Patterns {
        forgiven: compile(r"\s*(?:2>\s*/dev/null\s*)?(?:\|\||;)\s*(?:true|:|exit 0)$"),
        in_shell: compile(&format!(
            r#"(?s){}\s+-c\s+(?:'(?P<single>[^']*)'|"(?P<double>[^"]*)")$"#,
            program("sh|bash")
        )),
        by_name: compile(&format!("{}{signal}{target}$", program("pkill|killall"))),
        by_lookup: compile(&format!(
            r#"^(?:/bin/)?kill{signal}\s+"?(?:\$\(|`)(?P<program>pidof|pgrep){target}(?:\)|`)"?$"#
        )),
        by_number: compile(&format!(r"{}{signal}\s+\d+$", program("kill"))),
        chmod: compile(&format!(
            r"{}\s+(?P<mode>\S+)(?P<files>(?:\s+/[\w./*-]+)+)$",
            program("chmod")
        )),
    }
});

/// One of the commands that Bookend does itself.
enum Known<'a> {
    Signal(Step),
    Chmod { mode: &'a str, files: Vec<&'a str> },
}

/// Adds the command for the file at this index. `words` is a line for a shell, or a program and its arguments.
pub(super) fn add(
    setup: &mut Setup,
    file: usize,
    words: &[&str],
    pod: &Pod,
    config: &config::Vault,
) -> Result<(), Mistake> {
    let line = match words {
        [shell, "-c", script] if shell.ends_with("sh") => (*script).to_owned(),
        _ => words.join(" "),
    };
    checked("it", &line.replace(['\n', '\t'], " "))?;
    let (script, may_fail) = unwrapped(&line);
    let parts = parts(script);
    if parts
        .iter()
        .any(|part| PATTERNS.by_number.is_match(part.text))
    {
        return Err("a process's number means nothing outside the agent's container; use pkill with its name".into());
    }
    let empty = Command {
        file,
        steps: Vec::new(),
        may_fail,
        after_semicolon: Vec::new(),
    };
    let command = match with_known_steps(empty.clone(), &parts, setup) {
        Some(command) => command,
        None => Command {
            steps: vec![in_container(words, setup, pod, config)?],
            ..empty
        },
    };
    if !command.steps.is_empty() {
        setup.agent.commands.push(command);
    }
    Ok(())
}

/// What the pod's author should know of when its commands run.
pub(super) fn note(setup: &Setup, pod: &Pod) -> Option<String> {
    if setup.secrets.once {
        let why = "with agent-pre-populate-only no file ever changes, so no signal follows the first rendering";
        return (!setup.agent.commands.is_empty()).then(|| why.into());
    }
    let container = text::quote(pod.annotation(COMMAND_CONTAINER)?.trim());
    Some(format!(
        "{COMMAND_CONTAINER}: the command for a file's first rendering runs soon after {container} has started, and not before"
    ))
}

/// One simple command of a script.
struct Part<'a> {
    text: &'a str,
    /// It follows a `;` or a line's end, and not `&&`.
    always_runs: bool,
}

fn parts(script: &str) -> Vec<Part<'_>> {
    let mut parts = Vec::new();
    for list in script.split("&&") {
        let texts = list.split([';', '\n']).map(str::trim);
        for (index, text) in texts.filter(|text| !text.is_empty()).enumerate() {
            let always_runs = index > 0;
            parts.push(Part { text, always_runs });
        }
    }
    parts
}

/// The script inside any `sh -c`, and whether its failure is forgiven.
fn unwrapped(line: &str) -> (&str, bool) {
    let mut script = line.trim();
    let mut may_fail = false;
    loop {
        if let Some(ending) = PATTERNS.forgiven.find(script) {
            script = &script[..ending.start()];
            may_fail = true;
        }
        let inner = PATTERNS
            .in_shell
            .captures(script)
            .and_then(|parts| parts.name("single").or(parts.name("double")));
        match inner {
            Some(inner) => script = inner.as_str().trim(),
            None => return (script, may_fail),
        }
    }
}

fn recognise(command: &str) -> Option<Known<'_>> {
    if let Some(parts) = PATTERNS.chmod.captures(command) {
        return Some(Known::Chmod {
            mode: parts.name("mode")?.as_str(),
            files: parts.name("files")?.as_str().split_whitespace().collect(),
        });
    }
    let parts = PATTERNS
        .by_name
        .captures(command)
        .or_else(|| PATTERNS.by_lookup.captures(command))?;
    let signal = parts
        .name("signal")
        .map_or(Some(SIGTERM), |signal| signal_number(signal.as_str()))?;
    Some(Known::Signal(Step::Signal {
        signal,
        to: selector(&parts),
    }))
}

fn signal_number(signal: &str) -> Option<i32> {
    let by_name = SIGNALS
        .split(' ')
        .zip(1..)
        .find(|(name, _)| *name == signal.trim_start_matches("SIG"));
    by_name.map(|(_, number)| number).or(signal
        .parse()
        .ok()
        .filter(|number| (1..=64).contains(number)))
}

fn selector(parts: &Captures<'_>) -> Selector {
    let name = parts["name"].trim_matches(['\'', '"']).to_owned();
    match (
        &parts["program"],
        parts.name("flag").map(|flag| flag.as_str()),
    ) {
        ("killall" | "pidof", _) | (_, Some("x")) => Selector::Named(name),
        (_, Some(_)) => Selector::CommandLineHolds(name),
        (_, None) => Selector::NameHolds(name),
    }
}

/// A signal becomes a step, and a `chmod` the mode of its files. `None` if there is anything else, or a `chmod` of any
/// other file.
fn with_known_steps(
    mut command: Command,
    parts: &[Part<'_>],
    setup: &mut Setup,
) -> Option<Command> {
    let secrets = &mut setup.secrets;
    let mut modes: Vec<_> = secrets.files.iter().map(|file| file.mode).collect();
    for part in parts {
        if part.always_runs {
            command.after_semicolon.push(command.steps.len());
        }
        match recognise(part.text)? {
            Known::Signal(step) => command.steps.push(step),
            Known::Chmod { mode, files } => {
                for pattern in files {
                    chmod(pattern, mode, secrets, &mut modes)?;
                }
            }
        }
    }
    for (file, mode) in secrets.files.iter_mut().zip(modes) {
        file.mode = mode;
    }
    // A script's outcome is that of its last part, and a `chmod` does not fail.
    command.may_fail |= command.after_semicolon.contains(&command.steps.len());
    Some(command)
}

/// `None` if the pattern names no file.
fn chmod(pattern: &str, change: &str, secrets: &Secrets, modes: &mut [Option<u32>]) -> Option<()> {
    let all = secrets.files.iter().zip(modes);
    let mut named = all
        .filter(|(file, _)| text::matches(pattern, &secrets.path_of(&file.place)))
        .peekable();
    named.peek()?;
    for (_, mode) in named {
        *mode = Some(changed_mode(mode.unwrap_or(USUAL_MODE), change)?);
    }
    Some(())
}

/// `change` is octal, or such as `+x` and `go-rw`.
fn changed_mode(old: u32, change: &str) -> Option<u32> {
    let Some((who, what)) = change.split_once(['+', '-']) else {
        return mode(change);
    };
    let bits = |letters: &str, table: &[(char, u32)]| {
        letters.chars().try_fold(0, |bits, letter| {
            Some(bits | table.iter().find(|(known, _)| *known == letter)?.1)
        })
    };
    let whose = match who {
        // The usual umask.
        "" => 0o755,
        _ => bits(
            who,
            &[('u', 0o700), ('g', 0o070), ('o', 0o007), ('a', 0o777)],
        )?,
    };
    let changed = whose & bits(what, &[('r', 0o444), ('w', 0o222), ('x', 0o111)])?;
    Some(if change.contains('+') {
        old | changed
    } else {
        old & !changed
    })
}

fn in_container(
    words: &[&str],
    setup: &Setup,
    pod: &Pod,
    config: &config::Vault,
) -> Result<Step, Mistake> {
    if setup.secrets.once {
        return Err(Mistake::needs_injector(
            "it is no usual signal and no chmod of a rendered file, so it cannot run before the pod's containers start, as \
             agent-pre-populate-only needs; move it to an init container, or",
        ));
    }
    let container = pod
        .annotation(COMMAND_CONTAINER)
        .map(str::trim)
        .filter(|_| config.allow_commands);
    let container = container.ok_or_else(|| {
        format!(
            "it is no usual signal and no chmod of a rendered file, so it can run only in one of the pod's containers; \
             that needs vault.allowCommands, and the container's name in {COMMAND_CONTAINER}"
        )
    })?;
    if pod.container(container).is_none() {
        return Err(format!(
            "{COMMAND_CONTAINER} names {}, which is no container of this pod",
            text::quote(container)
        )
        .into());
    }
    let ends_early =
        pod.spec.init_containers.iter().any(|init| {
            init.name == container && init.restart_policy != Some(RestartPolicy::Always)
        });
    if ends_early {
        return Err(format!(
            "{COMMAND_CONTAINER} names {}, an init container, which will have ended when a file changes",
            text::quote(container)
        ).into());
    }
    let command = match words {
        [line] if line.trim().contains(char::is_whitespace) => {
            vec!["sh".into(), "-c".into(), (*line).into()]
        }
        _ => words.iter().map(|word| word.trim().into()).collect(),
    };
    Ok(Step::Run {
        container: container.into(),
        command,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::pod::tests::from_yaml;
    use crate::providers::vault::plan::tests::spec;

    fn read(line: &str, config: &str) -> String {
        let pod = from_yaml(
            "{metadata: {annotations: {bookend.dev/vault-command-container: app}}, spec: {containers: [{name: app}]}}",
        );
        let mut setup = Setup::plain(spec("agent-inject-secret-a=p", ""));
        match add(&mut setup, 0, &[line], &pod, &from_yaml(config)) {
            Ok(()) => format!(
                "{:o} {:?}",
                setup.secrets.files[0].mode.unwrap_or(0),
                setup.agent.commands
            ),
            Err(mistake) => mistake.why,
        }
    }

    #[test]
    fn the_usual_commands_need_no_shell() {
        for (line, want) in [
            (
                "pkill -HUP nginx",
                r#"signal: 1, to: NameHolds("nginx") }], may_fail: false"#,
            ),
            ("pkill a; pkill b && pkill c", "false, after_semicolon: [1]"),
            (
                "pkill a &&\n pkill b\npkill c",
                "false, after_semicolon: [2]",
            ),
            ("pkill a; chmod 400 /vault/secrets/a", "may_fail: true"),
            (
                "/bin/sh -c 'pkill -SIGUSR1 -f \"app serve\"' || true",
                r#"signal: 10, to: CommandLineHolds("app serve") }], may_fail: true"#,
            ),
            (
                "sh -c \"/usr/bin/killall app 2>/dev/null || true\"",
                r#"signal: 15, to: Named("app") }], may_fail: true"#,
            ),
            ("kill -s HUP $(pidof app)", r#"signal: 1, to: Named("app")"#),
            ("kill -2 `pgrep -x app`\n", r#"signal: 2, to: Named("app")"#),
            ("chmod 400 /vault/secrets/a", "400 []"),
            ("chmod +x /vault/secrets/*", "755 []"),
            ("chmod go-r /vault/secrets/a && pkill app", "600 [Command"),
            ("kill -HUP 1", "a process's number"),
            ("chmod 600 /etc/shadow", "vault.allowCommands"),
            ("pkill app; rm -r /", "vault.allowCommands"),
            ("pkill -HUP '.*'", "vault.allowCommands"),
            ("pkill -NOPE app", "vault.allowCommands"),
        ] {
            assert!(read(line, "").contains(want), "{line}: {}", read(line, ""));
        }
    }

    #[test]
    fn any_other_runs_in_the_named_container_if_the_operator_allows_it() {
        for (line, want) in [
            ("nginx -s reload", r#"["sh", "-c", "nginx -s reload"]"#),
            ("/reload", r#"["/reload"]"#),
        ] {
            let found = read(line, "allowCommands: true");
            assert!(
                found.contains(&format!(r#"container: "app", command: {want}"#)),
                "{found}"
            );
        }
    }
}
