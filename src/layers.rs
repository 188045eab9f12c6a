//! Checks that imports go only downward and never across the wall, and that only `providers` names a provider.

use std::collections::{BTreeMap, BTreeSet};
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

/// What the worker's code may not name. It would fail there anyway, since the worker has no files and no credentials.
const ONLY_FOR_CORE: &str =
    r"\bcrate::host(::[^m]|;)|\bclients::(cluster|cri|nri)\b|::root\b|\bstd::fs\b|\bPodTask\b";
/// What reads a tenant's or a server's bytes.
const ONLY_FOR_WORKER: &str =
    r"::worker::|\b(config_map|hcl|reqwest)::|\btemplate::(render|check|lint)\b";

fn code_of(file: &Path) -> String {
    let source = fs::read_to_string(file).unwrap();
    source.split("#[cfg(test)]").next().unwrap().into()
}

#[test]
fn each_side_of_the_wall_keeps_to_its_own_code() {
    let mut checked = [0, 0];
    for file in sources(&source_root().join("providers")) {
        let path = file.strip_prefix(source_root()).unwrap().with_extension("");
        let is_in = |side: &str| path.iter().any(|part| part == side);
        let (count, barred) = match (is_in("root"), is_in("worker")) {
            _ if path.ends_with("intruder") => continue,
            (true, _) => (&mut checked[0], ONLY_FOR_WORKER),
            (_, true) => (&mut checked[1], ONLY_FOR_CORE),
            _ => continue,
        };
        *count += 1;
        let code = code_of(&file);
        let found = Regex::new(barred).unwrap().find(&code);
        assert_eq!(
            found.map(|found| found.as_str()),
            None,
            "in {}",
            file.display()
        );
    }
    assert!(checked.iter().all(|count| *count > 10), "{checked:?}");
}

/// The modules of a folder, each with the others there that it imports.
fn imports_within(folder: &str) -> BTreeMap<String, BTreeSet<String>> {
    let root = source_root().join(folder);
    let mut imports = BTreeMap::<_, BTreeSet<_>>::new();
    for file in sources(&root) {
        let path = file.strip_prefix(&root).unwrap().with_extension("");
        let module = path.iter().next().unwrap().to_str().unwrap().to_owned();
        if module == "mod" || path.iter().any(|part| part == "tests") {
            continue;
        }
        let depth = path.iter().filter(|part| *part != "mod").count();
        let ways = format!(
            "crate::{}::|use {}",
            folder.replace('/', "::"),
            "super::".repeat(depth)
        );
        let import = Regex::new(&format!(r"(?:{ways})(\w+|\{{[^}}]*)")).unwrap();
        let code = code_of(&file);
        let lists = import.captures_iter(&code).map(|found| found[1].to_owned());
        let names = lists.flat_map(|list| {
            Vec::from_iter(list.split(['{', ',']).map(|name| name.trim().to_owned()))
        });
        let others = names.filter(|name| *name != module).collect::<Vec<_>>();
        imports.entry(module).or_default().extend(others);
    }
    imports
}

#[test]
fn vaults_modules_import_each_other_in_no_circle() {
    for folder in [
        "providers/vault",
        "providers/vault/root",
        "providers/vault/worker",
    ] {
        let mut left = imports_within(folder);
        assert!(
            left.values().flatten().any(|name| left.contains_key(name)),
            "{folder}"
        );
        let imports_none_of = |left: &BTreeMap<String, BTreeSet<String>>| {
            let mut modules = left.iter();
            let found =
                modules.find(|(_, names)| names.iter().all(|name| !left.contains_key(name)));
            found.map(|(module, _)| module.clone())
        };
        while let Some(module) = imports_none_of(&left) {
            left.remove(&module);
        }
        assert!(left.is_empty(), "in {folder}: {left:#?}");
    }
}

#[test]
fn the_things_that_run_name_no_provider() {
    let provider = Regex::new(r"\b(aws|azure|vault)\b").unwrap();
    for folder in ["daemon", "gate", "tools", "admission"] {
        // The first of these reads a stored format, which has the names in it.
        let files = sources(&source_root().join(folder))
            .into_iter()
            .filter(|file| !file.ends_with("policy_v1.rs") && !file.ends_with("tests.rs"))
            .filter(|file| {
                !file
                    .parent()
                    .is_some_and(|folder| folder.ends_with("simulation"))
            });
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
