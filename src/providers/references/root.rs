//! The core's part: it passes the runtime's questions on to the worker, and checks the variables that come back.

use std::collections::BTreeMap;
use std::convert::Infallible;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use super::Rules;
use crate::model::pod::Container;
use crate::model::{limits, text};
use crate::providers::keep::Assignment;
use crate::providers::plan::Injection;
use crate::providers::questions::{Answer, Notice, Notices, Question, QuestionId};

/// A worker that keeps to its own limit on the secrets never gets near this.
const MOST_ANSWER_BYTES: usize = 2 * limits::ENVIRONMENT_BYTES;

/// The variables that an answer to one question may set.
struct Allowed {
    question: QuestionId,
    /// Digests of the names of those that have references. A name can be long, and a pod can have many.
    references: Vec<u64>,
    /// The start asks for whole secrets, whose keys only the store knows.
    any_name: bool,
}

fn digest(name: &str) -> u64 {
    use sha2::{Digest, Sha256};
    let bytes = Sha256::digest(name);
    u64::from_be_bytes(std::array::from_fn(|index| bytes[index]))
}

impl Allowed {
    fn by(question: &Question, rules: &dyn Rules) -> Self {
        let references = question.references.iter().take(limits::REFERENCES);
        Self {
            question: question.id(),
            references: references.map(|(name, _)| digest(name)).collect(),
            any_name: rules.wants_whole_secrets(question),
        }
    }

    fn check(&self, given: &Injection, container: &Container, rules: &dyn Rules) -> Result<()> {
        let within_plan = Injection {
            env: given.env.clone(),
            mounts: match given.mounts.is_empty() {
                true => Vec::new(),
                false => rules.mounts(container),
            },
            ..Injection::default()
        };
        ensure!(
            *given == within_plan,
            "the pod's plan gives a container only its variables and its own mounts"
        );
        let sizes = given
            .env
            .iter()
            .map(|(name, value)| name.len() + value.len());
        ensure!(
            sizes.sum::<usize>() <= MOST_ANSWER_BYTES,
            "it is over {MOST_ANSWER_BYTES} bytes"
        );
        for (name, _) in &given.env {
            let is_asked_for = self.references.contains(&digest(name));
            let is_plain = !name.starts_with('-') && !name.contains('=');
            let may_be_added = self.any_name || rules.may_add(name);
            ensure!(
                is_asked_for || (is_plain && may_be_added && !container.sets(name)),
                "{} has not asked for the variable {}",
                container.name,
                text::quote(name)
            );
        }
        Ok(())
    }
}

/// One provider's answers for one pod.
pub(crate) struct Answers<'a> {
    work: Assignment<'a>,
    rules: &'a dyn Rules,
    /// By the container's name, for the starts that the runtime has asked about.
    asked: Mutex<BTreeMap<String, Allowed>>,
    pub to_worker: Notices,
}

impl<'a> Answers<'a> {
    pub(crate) fn new(work: Assignment<'a>, rules: &'a dyn Rules) -> Self {
        Self {
            work,
            rules,
            asked: Mutex::default(),
            to_worker: Notices::default(),
        }
    }

    pub(crate) async fn pass_notices_on(&self) -> Infallible {
        loop {
            let notice = self.work.notices.take().await;
            match &notice {
                Notice::Asked(question) => {
                    let allowed = Allowed::by(question, self.rules);
                    let container = question.container.clone();
                    self.asked.lock().insert(container, allowed);
                }
                Notice::Created(container) => _ = self.asked.lock().remove(container),
            }
            self.to_worker.tell(notice);
        }
    }

    pub(crate) fn take(&self, name: &str, answer: Option<Answer>) -> Result<()> {
        let container = self.work.task.pod.container(name);
        let container = container.filter(|_| self.work.grant.containers.contains_key(name));
        let container = container.context("the pod's plan has no such container")?;
        let Some(mut answer) = answer else {
            (self.work.answer)(name, None);
            return Ok(());
        };
        let asked = self.asked.lock();
        // The worker answers ahead for a first start, as far as the pod's spec tells of it.
        let expected = self.rules.first_start(container);
        let expected = expected.map(|question| Allowed::by(&question, self.rules));
        let mut questions = asked.get(name).into_iter().chain(&expected);
        let Some(allowed) = questions.find(|allowed| allowed.question == answer.question) else {
            // Its start has been made, or has given way to another.
            return Ok(());
        };
        answer.result = match answer.result {
            Ok(injection) => match allowed.check(&injection, container, self.rules) {
                Ok(()) => Ok(injection),
                Err(why) => Err(format!("the worker's answer is refused: {why}")),
            },
            Err(why) => Err(text::clip(&why, limits::WORKER_REASON_CHARACTERS)),
        };
        (self.work.answer)(name, Some(answer));
        Ok(())
    }

    /// For when the worker has gone, and nobody keeps them current. Without them, each container's next try asks again.
    pub(crate) fn withdraw_all(&self) {
        for container in self.work.grant.containers.keys() {
            (self.work.answer)(container, None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::pod::Syntax;
    use crate::model::pod::tests::from_yaml;
    use crate::providers::plan::Mount;
    use crate::providers::vault_env::plan::Settings;

    fn is_taken(variables: &[(&str, &str)], given: &Injection) -> bool {
        let container = from_yaml("{name: app, env: [{name: OWN}]}");
        let settings = Settings::default();
        let variables = variables
            .iter()
            .map(|(n, v)| (n.to_string(), v.to_string()));
        let allowed = Allowed::by(
            &Question::about(Syntax::Vault, "app", 0, &variables.collect()),
            &settings,
        );
        allowed.check(given, &container, &settings).is_ok()
    }

    #[test]
    fn an_answer_sets_only_what_its_start_has_asked_for() {
        let reference = [("PASSWORD", "vault:kv/a#b")];
        let whole = [("VAULT_FROM_PATH", "kv/a")];
        for (name, with_reference, with_whole_secret) in [
            ("PASSWORD", true, true),
            ("VAULT_ADDR", true, true),
            ("LD_PRELOAD", false, true),
            ("OWN", false, false),
            ("OWN=x", false, false),
            ("-OWN", false, false),
        ] {
            let given = Injection {
                env: vec![(name.into(), "value".into())],
                ..Injection::default()
            };
            assert_eq!(is_taken(&reference, &given), with_reference, "{name}");
            assert_eq!(is_taken(&whole, &given), with_whole_secret, "{name}");
        }
    }

    #[test]
    fn an_answer_has_a_limit_on_its_size() {
        let of_size = |bytes| Injection {
            env: vec![("P".into(), "a".repeat(bytes))],
            ..Injection::default()
        };
        let reference = [("P", "vault:kv/a#b")];
        assert!(is_taken(&reference, &of_size(limits::ENVIRONMENT_BYTES)));
        assert!(!is_taken(&reference, &of_size(MOST_ANSWER_BYTES)));
    }

    #[test]
    fn an_answer_mounts_nothing_of_its_own() {
        let mount = Mount {
            destination: "/theirs".into(),
            source: "../other-pod".into(),
            writable: true,
        };
        let with_mount = Injection {
            mounts: vec![mount],
            ..Injection::default()
        };
        let with_scratch = Injection {
            scratch: vec!["/etc".into()],
            ..Injection::default()
        };
        assert!(is_taken(&[], &Injection::default()));
        assert!(!is_taken(&[], &with_mount));
        assert!(!is_taken(&[], &with_scratch));
    }
}
