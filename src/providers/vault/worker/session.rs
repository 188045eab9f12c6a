//! What one pod holds from Vault. It is stored, so that a restart keeps the same leases.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use vecmap::VecSet;

use super::lease::Lease;
use crate::model::time::Moment;
use crate::providers::vault::setup::Setup;
use crate::providers::vault::template::{Call, Verb};

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Session {
    pub login: Option<Login>,
    pub held: Vec<Held>,
    /// Every file has been written at least once.
    pub rendered: bool,
    /// The files show what is held.
    pub current: bool,
    /// Digests of the setup and of its login, where those can change while the pod lives.
    pub setup: String,
    pub login_setup: String,
    /// For each file that has a command, the digest of the content that the app has been told of.
    pub announced: BTreeMap<String, String>,
    /// The secret id that a wrapping token held, by that token's digest.
    pub unwrapped: BTreeMap<String, String>,
    /// The leases that the pod has taken through its listener.
    pub cached: Vec<Cached>,
    /// The calls that variables have made. Their answers stay held, whatever the templates use.
    pub for_variables: VecSet<Call>,
    /// Those of them that no template uses. They are fetched only for a container's start.
    pub only_for_variables: VecSet<Call>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Cached {
    /// The digest of the request, with its token.
    pub request: String,
    pub token: String,
    pub namespace: String,
    pub answer: String,
    pub since: Moment,
    pub lease: Lease,
}

pub(super) fn digest(bytes: impl AsRef<[u8]>) -> String {
    data_encoding::HEXLOWER.encode(&Sha256::digest(bytes))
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

    /// Leases and child tokens end with the token that made them.
    pub(crate) fn depends_on_token(&self) -> bool {
        let answer = self.json();
        answer["auth"].is_object() || answer["lease_id"].as_str().is_some_and(|id| !id.is_empty())
    }
}

impl Session {
    /// Carries over what still holds for this setup. A token is of no use to another login.
    pub(super) fn for_setup(mut self, setup: &Setup) -> Self {
        if setup.is_plain() {
            return self;
        }
        let secrets = &setup.secrets;
        let login = json!([
            secrets.target,
            secrets.auth_path,
            secrets.role,
            secrets.audience,
            setup.agent.method
        ]);
        let login = digest(login.to_string());
        if std::mem::replace(&mut self.login_setup, login) != self.login_setup {
            self.login = None;
            self.current = false;
        }
        let whole = digest(json!(setup).to_string());
        self.current &= std::mem::replace(&mut self.setup, whole) == self.setup;
        self
    }

    fn leases(&self) -> impl Iterator<Item = &Lease> {
        self.held
            .iter()
            .map(|held| &held.lease)
            .chain(self.login.iter().map(|login| &login.lease))
    }

    pub(crate) fn held_for_files(&self) -> impl Iterator<Item = &Held> {
        self.held
            .iter()
            .filter(|held| !self.only_for_variables.contains(&held.call))
    }

    /// Drops what neither a variable nor the last rendering has used. `used` has indexes into `held`.
    pub(crate) fn keep_used(&mut self, used: &BTreeSet<usize>) {
        let used = used.iter().filter_map(|index| self.held.get(*index));
        let used: VecSet<_> = used.map(|held| held.call.clone()).collect();
        self.held
            .retain(|held| used.contains(&held.call) || self.for_variables.contains(&held.call));
        self.only_for_variables = &self.for_variables - &used;
    }

    fn held_only_for_variables(&self) -> impl Iterator<Item = &Held> {
        self.held
            .iter()
            .filter(|held| self.only_for_variables.contains(&held.call))
    }

    /// The reads that no file uses, and that have no lease to keep alive and no end to report.
    pub(crate) fn plain_reads_of_variables(&self) -> Vec<Call> {
        let plain = self.held_only_for_variables().filter(|held| {
            held.call.verb == Verb::Read && held.lease.ends.is_none() && !held.depends_on_token()
        });
        plain.map(|held| held.call.clone()).collect()
    }

    /// Drops these calls and their answers, but for those that a file uses.
    pub(crate) fn forget_for_variables(&mut self, calls: &[Call]) {
        for call in calls {
            if self.only_for_variables.remove(call) {
                self.for_variables.remove(call);
                self.held.retain(|held| held.call != *call);
            }
        }
    }

    pub fn next_due_after(&self, after: Moment) -> Moment {
        self.leases()
            .map(|lease| lease.due)
            .filter(|due| *due > after)
            .min()
            .unwrap_or(Moment::NEVER)
    }

    /// The pod's token, unless it has ended. One that is overdue for replacement still works.
    pub(crate) fn working_token(&self, now: Moment) -> Option<&str> {
        self.login
            .as_ref()
            .filter(|login| !login.lease.has_ended(now))
            .map(|login| login.token.as_str())
    }

    /// When the next of the secrets' leases is to be renewed.
    pub(crate) fn next_renewal(&self) -> Moment {
        self.held
            .iter()
            .filter(|held| held.lease.renew)
            .map(|held| held.lease.due)
            .min()
            .unwrap_or(Moment::NEVER)
    }

    /// When the next of the secrets is to be fetched again.
    pub(crate) fn next_replacement_after(&self, after: Moment) -> Moment {
        let dues = self
            .held_for_files()
            .filter(|held| !held.lease.renew)
            .map(|held| held.lease.due);
        dues.filter(|due| *due > after)
            .min()
            .unwrap_or(Moment::NEVER)
    }

    /// As in the agent, a new token means that all is read again, even what Vault says is good for a month.
    pub(crate) fn replace_login(&mut self, login: Login, now: Moment) {
        self.login = Some(login);
        for held in &mut self.held {
            if matches!(held.call.verb, Verb::Read | Verb::List) || held.depends_on_token() {
                held.lease = held.lease.to_replace(now);
            }
        }
    }

    /// The size of all that is held but for this call.
    pub(crate) fn bytes_besides(&self, call: &Call) -> usize {
        self.held
            .iter()
            .filter(|held| held.call != *call)
            .map(|held| held.call.size() + held.answer.len())
            .sum()
    }

    /// Holds an answer, in place of any earlier one to the same call. `json` is that answer, parsed.
    pub(crate) fn hold(&mut self, new: Held, json: &Value) {
        let Some(held) = self.held.iter_mut().find(|held| held.call == new.call) else {
            self.held.push(new);
            return;
        };
        let old = std::mem::replace(held, new).json();
        self.current &= ["data", "auth", "lease_id", "address"]
            .iter()
            .all(|key| old[key] == json[key]);
    }

    /// When the first of the secrets stops working.
    pub fn expires(&self) -> Option<Moment> {
        self.held_for_files()
            .filter_map(|held| held.lease.ends)
            .min()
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
        for mut answer in self
            .held
            .iter()
            .filter(|held| held.call.verb != Verb::List)
            .map(Held::json)
        {
            ["data", "auth"]
                .iter()
                .filter_map(|key| answer.get_mut(key).map(Value::take))
                .for_each(|v| strings(v, &mut secrets));
        }
        // Found in the message as it came: a search of the result could find secrets in the word that replaces them.
        let mut hidden = vec![false; message.len()];
        secrets
            .iter()
            .flat_map(|secret| message.match_indices(secret))
            .for_each(|(at, found)| hidden[at..at + found.len()].fill(true));
        let shown = message.char_indices().map(|(at, c)| match hidden[at] {
            false => &message[at..at + c.len_utf8()],
            true if at > 0 && hidden[at - 1] => "",
            true => "<redacted>",
        });
        shown.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_taken_out_in_one_pass() {
        let call = Call {
            verb: Verb::Read,
            path: "kv/a".into(),
            data: Default::default(),
        };
        let answer =
            r#"{"data": {"a": "reda", "b": ["cted", "reda"], "c": {"d": "hunter2é"}}}"#.into();
        let session = Session {
            held: vec![Held {
                call,
                answer,
                lease: Lease::granted(Moment(0), 0, 0, false),
            }],
            ..Session::default()
        };
        assert_eq!(
            session.redact("é reda, hunter2é!"),
            "é <redacted>, <redacted>!"
        );
    }

    #[test]
    fn of_a_variables_answers_only_a_plain_read_that_no_file_uses_is_forgotten() {
        let mut session = Session::default();
        for (verb, path, answer) in [
            (Verb::Read, "plain", "{}"),
            (Verb::Read, "in-file", "{}"),
            (Verb::Read, "leased", r#"{"lease_id": "l"}"#),
            (Verb::Write, "written", "{}"),
        ] {
            let call = Call {
                verb,
                path: path.into(),
                data: Default::default(),
            };
            session.for_variables.insert(call.clone());
            session.held.push(Held {
                call,
                answer: answer.into(),
                lease: Lease::granted(Moment(0), 0, 0, false),
            });
        }
        session.keep_used(&[1].into());

        session.forget_for_variables(&session.plain_reads_of_variables());
        let kept = session.held.iter().map(|held| &held.call.path);
        assert_eq!(Vec::from_iter(kept), ["in-file", "leased", "written"]);
        assert_eq!(session.for_variables.len(), 3);
    }

    #[test]
    fn a_new_login_makes_reads_and_leases_due_but_not_a_certificate() {
        let month = Lease {
            due: Moment(9_000_000),
            renew: false,
            ends: None,
            first: 0,
        };
        let held = |verb, answer: &str| Held {
            call: Call {
                verb,
                path: "p".into(),
                data: Default::default(),
            },
            answer: answer.into(),
            lease: month,
        };
        let held = vec![
            held(Verb::Read, "{}"),
            held(Verb::Write, r#"{"lease_id": "l"}"#),
            held(Verb::Issue, "{}"),
        ];
        let mut session = Session {
            held,
            ..Session::default()
        };
        session.replace_login(
            Login {
                token: "t".into(),
                lease: month,
            },
            Moment(5),
        );
        assert_eq!(
            Vec::from_iter(session.held.iter().map(|held| held.lease.due.0)),
            [5, 5, 9_000_000]
        );
    }
}
