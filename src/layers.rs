//! Checks that imports go only downward, and that only `providers` names a provider.

use std::fs;
use std::path::{Path, PathBuf};

use regex_lite::Regex;

/// From the top down. Folders in one layer do not import each other either.
const LAYERS: [&[&str]; 7] = [
    &["cli"],
    &["daemon", "gate", "tools"],
    &["admission"],
    &["providers", "sidecars"],
    &["clients"],
    &["host"],
    &["model"],
];

fn depth(folder: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&folder))
}

fn sources(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let all = entries.flat_map(|path| {
        if path.is_dir() {
            sources(&path)
        } else {
            vec![path]
        }
    });
    all.filter(|path| path.extension().is_some_and(|ending| ending == "rs"))
        .collect()
}

fn source_root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// The folders that a file of `folder` imports against the rule.
fn wrong_imports(folder: &str, source: &str) -> Vec<String> {
    // A folder that was released under its present name hands on the released names within it.
    let source = source.replace("pub use crate::compat::", "");
    let path = Regex::new(r"\bcrate::(\w+|\{)").unwrap();
    let imported = path.captures_iter(&source).map(|found| found[1].to_owned());
    let is_allowed =
        |other: &String| other == folder || other == "seeded" || depth(other) > depth(folder);
    imported.filter(|other| !is_allowed(other)).collect()
}

#[test]
fn the_check_finds_what_goes_up_sideways_or_through_a_released_path() {
    let source = "use crate::model::pod; use crate::cli; use crate::gate; use crate::pod; use crate::{a, b};";
    assert_eq!(wrong_imports("daemon", source), ["cli", "gate", "pod", "{"]);
}

#[test]
fn imports_go_only_downward() {
    for folder in LAYERS.concat() {
        for file in sources(&source_root().join(folder)) {
            let wrong = wrong_imports(folder, &fs::read_to_string(&file).unwrap());
            assert!(wrong.is_empty(), "{} imports {wrong:?}", file.display());
        }
    }
}

#[test]
fn every_folder_has_a_layer() {
    for entry in fs::read_dir(source_root()).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        let is_outside =
            ["bin", "compat", "layers.rs", "lib.rs", "main.rs"].contains(&name.as_str());
        assert!(
            is_outside || depth(&name).is_some(),
            "src/{name} is in no layer"
        );
    }
}

#[test]
fn the_things_that_run_name_no_provider() {
    let provider = Regex::new(r"\b(aws|azure|vault)\b").unwrap();
    for folder in ["daemon", "gate", "tools", "admission"] {
        // The first of these reads a stored format, which has the names in it.
        let files = sources(&source_root().join(folder))
            .into_iter()
            .filter(|file| !file.ends_with("policy_v1.rs") && !file.ends_with("tests.rs"));
        for file in files {
            let source = fs::read_to_string(&file).unwrap();
            let code = source.split("#[cfg(test)]").next().unwrap();
            assert!(
                !provider.is_match(code),
                "{} names a provider",
                file.display()
            );
        }
    }
}
