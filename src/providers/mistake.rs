//! Why a pod cannot have what it asks for.

use serde::{Deserialize, Serialize};

/// As JSON it is only its text. It has no `Display`, so that no message loses its remedy by
/// being formatted into another: use `within`.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(from = "String")]
pub(crate) struct Mistake {
    pub why: String,
    pub remedy: Remedy,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Remedy {
    /// A change to the pod or to the configuration lifts the refusal.
    Change,
    /// None does, so the pod has to stay with its webhook.
    Stay,
}

impl Mistake {
    /// "leave this pod to the injector" follows `why`.
    pub(crate) fn needs_injector(why: impl Into<String>) -> Self {
        Self::must_stay(why.into(), "injector")
    }

    pub(crate) fn needs_webhook(why: impl Into<String>) -> Self {
        Self::must_stay(why.into(), "webhook")
    }

    fn must_stay(why: String, with: &str) -> Self {
        Self {
            why: format!("{why} leave this pod to the {with}"),
            remedy: Remedy::Stay,
        }
    }

    /// Puts `start` before the text, to say where the mistake is.
    pub(crate) fn after(self, start: impl Into<String>) -> Self {
        Self {
            why: start.into() + &self.why,
            ..self
        }
    }

    pub(crate) fn within(self, place: impl std::fmt::Display) -> Self {
        self.after(format!("{place}: "))
    }
}

impl From<String> for Mistake {
    fn from(why: String) -> Self {
        Self {
            why,
            remedy: Remedy::Change,
        }
    }
}

impl From<&str> for Mistake {
    fn from(why: &str) -> Self {
        why.to_owned().into()
    }
}

impl Serialize for Mistake {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self.why.serialize(to)
    }
}
