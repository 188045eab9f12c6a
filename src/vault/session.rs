//! What one pod holds from Vault. It is stored, so that a restart keeps the same leases.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::lease::Lease;
use super::template::{Call, Verb};
use crate::time::Moment;

pub const RECORD: &str = "vault-session";

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Session {
    pub login: Option<Login>,
    pub held: Vec<Held>,
    /// Every file has been written at least once.
    pub rendered: bool,
    /// The files show what is held.
    pub current: bool,
}

#[derive(Deserialize, Serialize)]
pub struct Login {
    pub token: String,
    pub lease: Lease,
}

#[derive(Deserialize, Serialize)]
pub struct Held {
    pub call: Call,
    /// Vault's JSON.
    pub answer: String,
    pub lease: Lease,
}

impl Held {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.answer).unwrap_or_default()
    }
}

impl Session {
    fn leases(&self) -> impl Iterator<Item = &Lease> {
        self.held.iter().map(|held| &held.lease).chain(self.login.iter().map(|login| &login.lease))
    }

    pub fn next_due(&self) -> Moment {
        self.leases().map(|lease| lease.due).min().unwrap_or(Moment(u64::MAX))
    }

    /// When the first of the secrets stops working.
    pub fn expires(&self) -> Option<Moment> {
        self.held.iter().filter_map(|held| held.lease.ends).min()
    }

    /// Takes the secrets out of a message. A template can pass one to a function or use it in a path, and errors quote those.
    pub fn redact(&self, message: &str) -> String {
        fn strings(value: Value, into: &mut Vec<String>) {
            match value {
                Value::String(text) if text.len() >= 4 => into.push(text),
                Value::Array(items) => items.into_iter().for_each(|item| strings(item, into)),
                Value::Object(map) => map.into_iter().for_each(|(_, item)| strings(item, into)),
                _ => {}
            }
        }
        let mut secrets: Vec<_> = self.login.iter().map(|login| login.token.clone()).collect();
        for mut answer in self.held.iter().filter(|held| held.call.verb != Verb::List).map(Held::json) {
            ["data", "auth"]
                .iter()
                .filter_map(|key| answer.get_mut(key).map(Value::take))
                .for_each(|v| strings(v, &mut secrets));
        }
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        secrets.iter().fold(message.to_owned(), |message, secret| message.replace(secret, "<redacted>"))
    }
}
