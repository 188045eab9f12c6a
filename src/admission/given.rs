//! The record, on each container, of the identities that it was given.
//!
//! It is in the runtime's annotations, so it outlives the daemon and its configuration.

use crate::model::pod::Pairs;

/// The annotation that the daemon puts on each container that it has decided on.
pub const SEEN: &str = "bookend.dev/seen";
/// The annotation beside it: providers' names with commas between them, or `none`.
const GIVEN: &str = "bookend.dev/given";
const NONE: &str = "none";

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Given {
    /// The providers' names, with commas between them.
    Only(String),
    /// Version 0.1.0 wrote only `SEEN`, which counts as served.
    AllThatWasOwed,
}

impl Given {
    /// Reads a container's annotations.
    pub(crate) fn of(annotations: &Pairs) -> Self {
        match annotations.get(GIVEN) {
            Some(names) if names == NONE => Self::Only(String::new()),
            Some(names) => Self::Only(names.clone()),
            None if annotations.contains_key(SEEN) => Self::AllThatWasOwed,
            None => Self::Only(String::new()),
        }
    }

    pub(crate) fn has(&self, provider: &str) -> bool {
        match self {
            Self::Only(names) => names.split(',').any(|name| name == provider),
            Self::AllThatWasOwed => true,
        }
    }
}

/// The annotations for a container that the daemon has decided on, and given what these providers have.
pub(crate) fn annotations(providers: &[&str]) -> Pairs {
    let names = if providers.is_empty() {
        NONE.into()
    } else {
        providers.join(",")
    };
    [(SEEN.into(), "true".into()), (GIVEN.into(), names)].into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_given_is_read_back() {
        let given = Given::of(&annotations(&["a", "b"]));
        assert_eq!(
            ["a", "b", "c"].map(|name| given.has(name)),
            [true, true, false]
        );
        assert_eq!(Given::of(&annotations(&[])), Given::Only(String::new()));
    }

    #[test]
    fn the_first_releases_annotation_counts_as_served_and_none_as_bare() {
        assert!(Given::of(&[(SEEN.into(), "true".into())].into()).has("a"));
        assert!(!Given::of(&Pairs::new()).has("a"));
    }
}
