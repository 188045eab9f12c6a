//! The configuration file, and the last good one, which is kept on the node's disk.

use std::fs;
use std::io;
use std::path::Path;

use anyhow::Result;

use super::files;
use super::gate_folder::GateFolder;
use crate::model::config::{self, Config};

const LAST_GOOD: &str = "last-good-config.yaml";

/// What to do about the file's content.
pub(crate) struct Reload {
    /// `None` if the last good configuration stays in force.
    pub config: Option<Config>,
    pub problem: Option<String>,
}

pub(crate) fn read(path: &Path) -> Result<Vec<u8>, String> {
    fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))
}

impl Reload {
    pub(crate) fn of(content: &Result<Vec<u8>, String>, last_good: &Config) -> Self {
        let problem = |mistakes: &str, outcome: &str| {
            format!("{} ({outcome})", mistakes.trim().replace("\n ", ";"))
        };
        let keep = |mistakes: &str| Self {
            config: None,
            problem: Some(problem(mistakes, "the last good file stays in force")),
        };
        let bytes = match content {
            Ok(bytes) => bytes,
            Err(error) => return keep(error),
        };
        // What a failed copy leaves. Taken at its word, it would turn `observe` into `enforce`.
        if bytes.trim_ascii().is_empty() && *last_good != Config::default() {
            return keep("the file has become empty; write {} to ask for the defaults");
        }
        let file = match config::parse_tolerantly(bytes) {
            Ok(file) => file,
            Err(mistakes) => return keep(&format!("{mistakes:#}")),
        };
        match file.mistakes {
            Some(mistakes) if file.is_ambiguous && file.config != *last_good => keep(&mistakes),
            mistakes => Self {
                config: Some(file.config),
                problem: mistakes
                    .map(|mistakes| problem(&mistakes, "the file is in force all the same")),
            },
        }
    }
}

/// The configuration that a daemon starts with. Only with no good one to fall back on is a bad file an error.
pub(crate) fn load_or_last_good(file: Option<&Path>, folder: &GateFolder) -> Result<Config> {
    let kept = config::load_tolerantly(Some(&folder.0.join(LAST_GOOD)));
    let (Some(path), Ok(last_good)) = (file, kept) else {
        return Ok(config::load_tolerantly(file)?.config);
    };
    let reload = Reload::of(&read(path), &last_good.config);
    Ok(reload.config.unwrap_or(last_good.config))
}

pub(crate) fn keep_as_last_good(content: &[u8], folder: &GateFolder) -> io::Result<()> {
    let path = folder.0.join(LAST_GOOD);
    if fs::read(&path).is_ok_and(|kept| kept == content) {
        return Ok(());
    }
    fs::create_dir_all(&folder.0)?;
    files::replace_durably(&path, &folder.0.join(".last-good-config"), content, 0o600)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::config::Mode;

    #[test]
    fn a_tolerated_mistake_is_reported_and_applied_unless_it_is_ambiguous() {
        let in_force = config::parse(b"mode: observe").unwrap();
        for (file, is_applied, want_problem) in [
            ("mode: observe", true, None),
            ("mode: enforce", true, None),
            (
                "aws: {namespaces: {include: }}",
                true,
                Some("in force all the same"),
            ),
            ("mode:", false, Some("the last good file stays")),
            ("mode: never", false, Some("the last good file stays")),
            ("\n", false, Some("has become empty")),
        ] {
            let reload = Reload::of(&Ok(file.into()), &in_force);
            assert_eq!(reload.config.is_some(), is_applied, "{file}");
            assert_eq!(reload.problem.is_some(), want_problem.is_some(), "{file}");
            let problem = reload.problem.unwrap_or_default();
            assert!(problem.contains(want_problem.unwrap_or_default()), "{file}");
        }
    }

    #[test]
    fn a_daemon_starts_with_the_last_good_file_if_there_is_one() {
        let temporary = tempfile::tempdir().unwrap();
        let folder = GateFolder(temporary.path().join("kept"));
        let file = temporary.path().join("config.yaml");
        let mode_with = |text: &str| {
            fs::write(&file, text).unwrap();
            load_or_last_good(Some(&file), &folder).map(|config| config.mode)
        };
        let bad = "vault: {renderInterval: soon}";
        let error = mode_with(bad).unwrap_err();
        assert!(format!("{error:#}").contains("vault.renderInterval"));

        keep_as_last_good(b"mode: observe", &folder).unwrap();
        for text in [bad, "", "mode:"] {
            assert_eq!(mode_with(text).unwrap(), Mode::Observe, "{text}");
        }
        assert_eq!(mode_with("mode: drain").unwrap(), Mode::Drain);
        let with_no_file = load_or_last_good(None, &folder).unwrap();
        assert_eq!(with_no_file, Config::default());
    }
}
