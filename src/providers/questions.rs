//! How a keeper is asked about one start of a container, and how it answers.
//!
//! Only the runtime knows all of a container's variables, and a container that restarts should get current values.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::plan::Injection;
use crate::model::limits;
use crate::model::pod::{Pairs, Syntax};
use crate::model::time::Moment;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Question {
    pub container: String,
    pub restart_count: u32,
    /// The variables that stand for secrets, in the order of their names.
    pub references: Vec<(String, String)>,
    /// The variables that say where to look for secrets.
    pub settings: Vec<(String, String)>,
    /// Of those two.
    pub digest: u64,
}

/// Tells one of a container's questions from another. An answer has this, and so holds no copy of its question.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct QuestionId {
    restart_count: u32,
    digest: u64,
}

impl QuestionId {
    pub(crate) fn has_same_variables(self, question: &Question) -> bool {
        self.digest == question.digest
    }
}

/// One start, as each syntax shows it.
pub(crate) struct Questions([Question; Syntax::ALL.len()]);

impl Questions {
    /// Of two variables with one name, the last counts.
    pub(crate) fn about(
        container: &str,
        restart_count: u32,
        variables: impl Iterator<Item = (String, String)>,
    ) -> Self {
        let variables = Pairs::from_iter(variables);
        Self(
            Syntax::ALL.map(|syntax| Question::about(syntax, container, restart_count, &variables)),
        )
    }

    pub(crate) fn of(&self, syntax: Syntax) -> &Question {
        &self.0[syntax as usize]
    }
}

impl Question {
    pub(crate) fn about(
        syntax: Syntax,
        container: &str,
        restart_count: u32,
        variables: &Pairs,
    ) -> Self {
        // The clouds' settings are read once for the whole pod, from its spec.
        let is_setting = |name: &str| syntax == Syntax::Vault && syntax.is_setting(name);
        let mut references = Vec::new();
        let mut settings = Vec::new();
        for (name, value) in variables {
            if syntax.is_reference(value) {
                references.push((name.clone(), value.clone()));
            } else if is_setting(name) && !value.is_empty() {
                settings.push((name.clone(), value.clone()));
            }
        }
        let mut hasher = DefaultHasher::new();
        (&references, &settings).hash(&mut hasher);
        Self {
            container: container.into(),
            restart_count,
            references,
            settings,
            digest: hasher.finish(),
        }
    }

    pub(crate) fn id(&self) -> QuestionId {
        QuestionId {
            restart_count: self.restart_count,
            digest: self.digest,
        }
    }

    pub(crate) fn setting(&self, name: &str) -> Option<&str> {
        let found = self.settings.iter().find(|(known, _)| known == name);
        found.map(|(_, value)| value.as_str())
    }

    /// Whether it has a reference, or names secrets of which it wants every key.
    pub(crate) fn may_need_secrets(&self) -> bool {
        let mut settings = self.settings.iter();
        !self.references.is_empty() || settings.any(|(name, _)| name.ends_with("_FROM_PATH"))
    }

    pub(crate) fn size(&self) -> usize {
        size_of_variables(&self.references) + size_of_variables(&self.settings)
    }
}

/// The memory that they take.
pub(crate) fn size_of_variables(variables: &[(String, String)]) -> usize {
    let texts = variables
        .iter()
        .map(|(name, value)| name.len() + value.len());
    size_of_val(variables) + texts.sum::<usize>()
}

/// What a keeper is told of a container.
#[derive(Deserialize, Serialize)]
pub(crate) enum Notice {
    Asked(Question),
    /// The container of this name has been created, and needs no answer any more.
    Created(String),
}

impl Notice {
    fn size(&self) -> usize {
        match self {
            Self::Asked(question) => question.size(),
            Self::Created(_) => 0,
        }
    }

    pub(crate) fn container(&self) -> &str {
        match self {
            Self::Asked(question) => &question.container,
            Self::Created(container) => container,
        }
    }
}

/// It stands until the keeper replaces or withdraws it, or its container is created.
#[derive(Deserialize, Serialize)]
pub(crate) struct Answer {
    pub question: QuestionId,
    /// From then on it is of no use, whatever has become of the keeper.
    pub until: Moment,
    pub result: Result<Injection, String>,
}

/// The notices that a keeper has yet to take, the oldest first.
#[derive(Default)]
pub(crate) struct Notices(watch::Sender<VecDeque<Notice>>);

impl Notices {
    /// Only a container's latest notice counts, so a keeper that is held up leaves no pile of them. Past the pod's budget
    /// a question is dropped, and is asked again at kubelet's next try.
    pub(crate) fn tell(&self, notice: Notice) {
        self.0.send_modify(|notices| {
            notices.retain(|earlier| earlier.container() != notice.container());
            let held: usize = notices.iter().map(Notice::size).sum();
            if notice.size() == 0 || held < limits::HELD_VARIABLE_BYTES.pod {
                notices.push_back(notice);
            }
        });
    }

    pub(crate) async fn take(&self) -> Notice {
        let mut changes = self.0.subscribe();
        loop {
            let mut first = None;
            self.0.send_if_modified(|notices| {
                first = notices.pop_front();
                false // nothing waits for this
            });
            match first {
                Some(notice) => return notice,
                // The sender outlives this call, so the wait cannot fail.
                None => _ = changes.changed().await,
            }
        }
    }
}
