//! Reads the YAML of one annotation. Any pod's author can write it, so it gets far less than a file does.

use std::fmt;

use serde_json::Value;
use serde_saphyr::Spanned;

use super::node::Node;
use super::{Booleans, Document, options};
use crate::model::limits::{ANNOTATION_DEPTH, ANNOTATION_VALUES};

#[derive(Debug, PartialEq)]
pub(crate) enum Error {
    Alias,
    TooLarge,
    Malformed,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Alias => f.write_str("YAML anchors and aliases are not allowed in it"),
            Self::TooLarge => write!(
                f,
                "it has more than {ANNOTATION_VALUES} values or {ANNOTATION_DEPTH} levels, the limit"
            ),
            Self::Malformed => f.write_str("it is not one YAML document"),
        }
    }
}

pub(crate) fn read(text: &str) -> Result<Value, Error> {
    let mut options = options(Booleans::AsKubectl, text.len());
    let budget = options.budget.get_or_insert_default();
    budget.max_anchors = 0;
    budget.max_aliases = 0;
    budget.max_depth = ANNOTATION_DEPTH;
    budget.max_nodes = ANNOTATION_VALUES;
    match serde_saphyr::from_str_with_options::<Spanned<Node>>(text, options) {
        Ok(root) => Ok(Document::of(root).value),
        Err(error) => Err(cause(&error)),
    }
}

fn cause(error: &serde_saphyr::Error) -> Error {
    use serde_saphyr::budget::BudgetBreach::{Aliases, Anchors};
    match error {
        serde_saphyr::Error::Budget {
            breach: Aliases { .. } | Anchors { .. },
            ..
        } => Error::Alias,
        serde_saphyr::Error::Budget { .. } => Error::TooLarge,
        _ => Error::Malformed,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_annotation_is_small_and_has_no_aliases() {
        for (text, want) in [
            ("a: [b, '*c', '&d']", Ok(json!({"a": ["b", "*c", "&d"]}))),
            ("a: &a [x]\nb: [*a, *a]", Err(Error::Alias)),
            (&format!("[{}]", "x,".repeat(300)), Err(Error::TooLarge)),
            ("[[[[[[[[[x]]]]]]]]]", Err(Error::TooLarge)),
            ("a: b\n---\nc: d", Err(Error::Malformed)),
            ("{a: ", Err(Error::Malformed)),
        ] {
            assert_eq!(read(text), want, "{text}");
        }
    }
}
