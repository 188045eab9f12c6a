//! Mistakes that a daemon starts with, since a file that has run before must not stop it after an upgrade.
//!
//! Each is a value that is well formed, but that can make Bookend serve namespaces which its author meant to leave out.

use serde_json::{Value, json};

use crate::model::text;
use crate::model::yaml::Document;

/// The sections that hold `include` and `exclude`.
const NAMESPACE_SETS: [&str; 6] = [
    "failClosed",
    "gcp.namespaces",
    "azure.namespaces",
    "aws.namespaces",
    "vault.namespaces",
    "sidecars.namespaces",
];

/// The library would fill a section's keys from a list, in their order.
const SECTIONS: [&str; 8] = [
    "azure", "gcp", "aws", "vault", "sidecars", "tokens", "nri", "metrics",
];

pub(super) struct Tolerated {
    pub key: String,
    pub why: String,
    /// The file can be read in two ways, and Bookend takes the key's default.
    pub is_ambiguous: bool,
}

/// Finds them, and gives the file's content with each empty `include` spelt out as no namespace.
pub(super) fn find(document: &Document) -> (Value, Vec<Tolerated>) {
    let mut value = document.value.clone();
    let mut found = Vec::new();
    let mut note = |key: &str, why: &str, is_ambiguous| {
        found.push(Tolerated {
            key: key.into(),
            why: why.into(),
            is_ambiguous,
        })
    };
    let is_blank = |key: &str| document.is_blank(key);

    if is_blank("mode") {
        note(
            "mode",
            "has no value; write observe, enforce or drain",
            true,
        );
    }
    if is_blank("failClosed.exclude") {
        note(
            "failClosed.exclude",
            "has no value; write [] for no namespace, or remove the key for kube-system",
            true,
        );
    }
    let defined = 0..value["providers"].as_array().map_or(0, Vec::len);
    let defined = defined.map(|index| format!("providers[{index}].namespaces"));
    for key in NAMESPACE_SETS.map(String::from).into_iter().chain(defined) {
        let key = key.as_str();
        let pointer = format!("/{}", key.replace(['.', '['], "/").replace(']', ""));
        if is_blank(key) {
            note(
                key,
                "has no value; write include: [] for no namespace, or remove the key for the default",
                true,
            );
        }
        let Some(set) = value.pointer_mut(&pointer) else {
            continue;
        };
        if *set == json!([]) {
            note(
                key,
                "is an empty list; write include: [] for no namespace",
                false,
            );
            *set = json!({"include": []});
        }
        if set
            .as_array()
            .is_some_and(|items| items.iter().all(Value::is_string))
        {
            note(key, "is a list; write include: before it", true);
        }
        let include = format!("{key}.include");
        if let Some(set) = set.as_object_mut().filter(|_| is_blank(&include)) {
            note(
                &include,
                r#"has no items; write [] for no namespace, or ["*"] for all"#,
                false,
            );
            set.insert("include".into(), json!([]));
        }
        for list in ["include", "exclude"] {
            for (key, why) in dead_patterns(&format!("{key}.{list}"), &set[list]) {
                note(&key, &why, false);
            }
        }
    }
    for (key, why) in dead_patterns("enforceNamespaces", &value["enforceNamespaces"]) {
        note(&key, &why, false);
    }
    for section in SECTIONS.into_iter().filter(|key| value[key].is_array()) {
        note(section, "is a list, and should be a section of keys", false);
    }
    (value, found)
}

/// The items of a list that can match no namespace, each with its key.
fn dead_patterns(key: &str, list: &Value) -> Vec<(String, String)> {
    let patterns = list.as_array().into_iter().flatten().enumerate();
    let dead = patterns.filter_map(|(index, pattern)| {
        let pattern = text::quote(pattern.as_str().filter(|pattern| !can_match(pattern))?);
        let why = format!(
            "{pattern} can match no namespace; give one name or pattern for each item, with only a-z, 0-9, - and *"
        );
        Some((format!("{key}[{index}]"), why))
    });
    dead.collect()
}

/// A namespace's name has 1 to 63 lower-case letters, digits and dashes, with no dash at either end.
fn can_match(pattern: &str) -> bool {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-' || c == '*';
    let shortest_match = pattern.replace('*', "").len();
    !pattern.is_empty()
        && pattern.chars().all(allowed)
        && pattern.trim_matches('-') == pattern
        && shortest_match <= 63
}
