//! Reads people's YAML and JSON into JSON values that remember their lines, for messages.

pub(crate) mod annotation;
pub(crate) mod dump;
mod node;

use std::borrow::Cow;

use anyhow::{Result, anyhow, bail};
use serde_json::{Map, Value};
use serde_saphyr::{DuplicateKeyPolicy, Options, Spanned};

use self::node::Node;

const MAX_DEPTH: usize = 100;
/// What aliases may copy in one file. A few lines of them could otherwise stand for gigabytes.
const MAX_COPIED_VALUES: usize = 1_000_000;
const MAX_COPIED_BYTES: usize = 16 << 20;

/// Which words are booleans when they have no quotes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Booleans {
    /// Also `yes`, `no`, `on`, `off`, `y` and `n`.
    AsKubectl,
    /// So that a namespace can be called `no`.
    TrueAndFalse,
}

/// One document of a file.
#[derive(Debug, Default)]
pub struct Document {
    pub value: Value,
    /// Keys that stand twice in one mapping, with the line of the second, which wins.
    pub repeated: Vec<(String, usize)>,
    lines: Lines,
    /// The lines of the file before the text that it was read from.
    lines_before: usize,
}

/// The line of a value, and of its parts. A part is named by its key, or by its index in brackets.
#[derive(Debug, Default)]
struct Lines {
    line: usize,
    is_blank: bool,
    parts: Vec<(String, Lines)>,
}

impl Lines {
    /// The deepest part on the way to `path`, and what is left of the path.
    fn find<'a>(&self, path: &'a str) -> (&Self, &'a str) {
        // A key may itself hold dots, so the longest name that fits is the one.
        let fitting = self.parts.iter().filter_map(|(name, part)| {
            let rest = path.strip_prefix(name.as_str())?;
            let is_whole_name = rest.is_empty() || rest.starts_with(['.', '[']);
            is_whole_name.then(|| (part, rest.strip_prefix('.').unwrap_or(rest)))
        });
        match fitting.rev().min_by_key(|(_, rest)| rest.len()) {
            Some((part, rest)) => part.find(rest),
            None => (self, path),
        }
    }
}

impl Document {
    /// The line of a path such as `spec.containers[0].name`, or of the nearest parent that the document has.
    pub fn line(&self, path: &str) -> usize {
        self.lines_before + self.lines.find(path).0.line.max(1)
    }

    /// Whether the key is there with no value. It is then left out of `value`.
    pub(crate) fn is_blank(&self, path: &str) -> bool {
        let (lines, rest) = self.lines.find(path);
        rest.is_empty() && lines.is_blank
    }

    fn of(root: Spanned<Node>) -> Self {
        let mut document = Self::default();
        let line = line_of(&root);
        (document.value, document.lines) = document.convert(root.value, line, &mut String::new());
        document
    }

    /// `path` leads to `node`, and is as it was when this returns.
    fn convert(&mut self, node: Node, line: usize, path: &mut String) -> (Value, Lines) {
        let mut lines = Lines {
            line,
            ..Lines::default()
        };
        let parent_length = path.len();
        let value = match node {
            Node::Scalar(value) => value,
            Node::List(items) => {
                let mut list = Vec::new();
                for (index, item) in items.into_iter().enumerate() {
                    let name = format!("[{index}]");
                    path.push_str(&name);
                    let line = line_of(&item);
                    let (value, part) = self.convert(item.value, line, path);
                    path.truncate(parent_length);
                    list.push(value);
                    lines.parts.push((name, part));
                }
                list.into()
            }
            Node::Mapping(entries) => {
                let mut mapping = Map::new();
                for (key, item) in entries {
                    path.push_str(if path.is_empty() { "" } else { "." });
                    path.push_str(&key.value);
                    let (value, part) = self.convert(item, line_of(&key), path);
                    if mapping.insert(key.value.clone(), value).is_some() {
                        self.repeated
                            .push((super::text::clip(path, 400), part.line));
                    }
                    path.truncate(parent_length);
                    lines.parts.push((key.value, part));
                }
                mapping.retain(|_, value| !value.is_null());
                mapping.into()
            }
        };
        lines.is_blank = value.is_null();
        (value, lines)
    }
}

fn line_of<T>(spanned: &Spanned<T>) -> usize {
    spanned.referenced.line().try_into().unwrap_or(usize::MAX)
}

/// The path of `key` in the mapping at `parent`.
pub fn child(parent: &str, key: &str) -> String {
    if parent.is_empty() {
        key.to_owned()
    } else {
        format!("{parent}.{key}")
    }
}

/// Reads every document that is not empty, as kubectl would. Keys with no value are left out.
pub fn read(bytes: &[u8]) -> Result<Vec<Document>> {
    read_with(bytes, Booleans::AsKubectl)
}

pub(crate) fn read_with(bytes: &[u8], booleans: Booleans) -> Result<Vec<Document>> {
    read_text(&decode(bytes)?, booleans)
}

pub(crate) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        let line = line_with(&text, char::REPLACEMENT_CHARACTER).unwrap_or(1);
        bail!("line {line}: the file is not UTF-8; save it as UTF-8");
    }
    // Files that were joined with `cat` each keep their byte order mark.
    if memchr::memmem::find(text.as_bytes(), "\n\u{feff}".as_bytes()).is_some() {
        return Ok(text.replace("\n\u{feff}", "\n").into());
    }
    Ok(text)
}

pub(crate) fn read_text(text: &str, booleans: Booleans) -> Result<Vec<Document>> {
    let roots = serde_saphyr::from_multiple_with_options::<Spanned<Node>>(
        text,
        options(booleans, text.len()),
    );
    let mut documents = match roots {
        Ok(roots) => roots.into_iter().map(Document::of).collect(),
        Err(error) => json_objects_in_a_row(text).ok_or_else(|| describe(&error, text))?,
    };
    documents.retain(|document: &Document| !document.value.is_null());
    Ok(documents)
}

/// A file may be as large as it likes. Only what aliases add to it is limited.
fn options(booleans: Booleans, file_bytes: usize) -> Options {
    let mut options = Options::default();
    options.duplicate_keys = DuplicateKeyPolicy::PassThrough;
    options.strict_booleans = booleans == Booleans::TrueAndFalse;
    options.legacy_octal_numbers = booleans == Booleans::AsKubectl;
    options.with_snippet = false;
    options.alias_limits.max_total_replayed_events = MAX_COPIED_VALUES;
    let budget = options.budget.get_or_insert_default();
    budget.max_depth = MAX_DEPTH;
    budget.max_total_scalar_bytes = file_bytes + MAX_COPIED_BYTES;
    budget.max_events = usize::MAX;
    budget.max_nodes = usize::MAX;
    budget.max_documents = usize::MAX;
    budget.max_merge_keys = usize::MAX;
    budget.enforce_alias_anchor_ratio = false;
    options
}

/// kubectl reads these too, though they are not YAML. They have no lines.
fn json_objects_in_a_row(text: &str) -> Option<Vec<Document>> {
    let values = serde_json::Deserializer::from_str(text).into_iter();
    let document = |value| Document {
        value: without_nulls(value),
        ..Document::default()
    };
    values.map(|value| value.ok().map(document)).collect()
}

fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(mapping) => {
            let present = mapping.into_iter().filter(|(_, value)| !value.is_null());
            present
                .map(|(key, value)| (key, without_nulls(value)))
                .collect()
        }
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}

fn line_with(text: &str, character: char) -> Option<usize> {
    text.lines()
        .position(|line| line.contains(character))
        .map(|index| index + 1)
}

fn describe(error: &serde_saphyr::Error, text: &str) -> anyhow::Error {
    let line = error.location().map_or(1, |location| location.line());
    let said = error.to_string();
    let is_about_aliases = ["ScalarBytes", "RecordedAnchor", "replay"]
        .iter()
        .any(|limit| said.contains(limit));
    let why = if is_about_aliases {
        format!(
            "aliases expand to more than {} MiB or {MAX_COPIED_VALUES} values, the limit",
            MAX_COPIED_BYTES >> 20
        )
    } else if said.contains("Depth") {
        format!("nested more than {MAX_DEPTH} levels deep")
    } else if text.contains("{{") && said.contains("string") {
        "a key must be text; if this is a Helm template, render it first".into()
    } else if said.contains("anchor") || said.contains("alias") {
        format!("not valid YAML: {said}; a value that starts with * or & needs quotes")
    } else if said.contains("unclosed") {
        let last_line = text.split('\n').count();
        format!("not valid YAML: {said}, and the file ends at line {last_line}")
    } else {
        format!("not valid YAML: {said}")
    };
    let error = anyhow!("line {line}: {why}");
    match line_with(text, '\u{a0}') {
        Some(line) => error.context(format!(
            "line {line} has a no-break space, which YAML does not take for a space"
        )),
        None => error,
    }
}

#[cfg(test)]
mod tests;
