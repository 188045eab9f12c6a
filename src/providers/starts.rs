//! How a keeper is asked about one start of a container, and how it answers.
//!
//! Only the runtime knows all of a container's variables, and a container that restarts should get current values.

use std::hash::{DefaultHasher, Hash, Hasher};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::plan::Injection;
use crate::model::pod::references::is_setting;
use crate::model::pod::{Pairs, is_reference};
use crate::model::time::Moment;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Question {
    pub container: String,
    pub restart_count: u32,
    /// The variables that stand for secrets, in the order of their names. A list takes less memory than a map.
    pub references: Box<[(String, String)]>,
    /// The variables that say where to look for secrets.
    pub settings: Box<[(String, String)]>,
    /// Of those two.
    pub digest: u64,
}

/// Tells one of a container's questions from another. An answer has this, and so holds no copy of its question.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct QuestionId {
    restart_count: u32,
    digest: u64,
}

impl Question {
    /// Of two variables with one name, the last counts.
    pub(crate) fn about(
        container: &str,
        restart_count: u32,
        variables: impl Iterator<Item = (String, String)>,
    ) -> Self {
        let (references, mut settings): (Vec<_>, Vec<_>) = Pairs::from_iter(variables)
            .into_iter()
            .partition(|(_, value)| is_reference(value));
        settings.retain(|(name, value)| is_setting(name) && !value.is_empty());
        let mut hasher = DefaultHasher::new();
        (&references, &settings).hash(&mut hasher);
        Self {
            container: container.into(),
            restart_count,
            references: references.into(),
            settings: settings.into(),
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
pub(crate) enum Notice {
    Asked(Question),
    /// The container of this name has been created, and needs no answer any more.
    Created(String),
}

impl Notice {
    pub(crate) fn container(&self) -> &str {
        match self {
            Self::Asked(question) => &question.container,
            Self::Created(container) => container,
        }
    }
}

/// It stands until the keeper replaces or withdraws it, or its container is created.
pub(crate) struct Answer {
    pub question: QuestionId,
    /// From then on it is of no use, whatever has become of the keeper.
    pub until: Moment,
    pub result: Result<Injection, String>,
}

impl Inbox<Notice> {
    /// Only a container's latest notice counts, so a keeper that is held up leaves no pile of them.
    pub(crate) fn tell(&self, notice: Notice) {
        self.items
            .lock()
            .retain(|earlier| earlier.container() != notice.container());
        self.push(notice);
    }
}

/// A queue with one reader. Unlike a channel, it can be there before its reader, and costs almost nothing while empty.
pub(crate) struct Inbox<T> {
    items: Mutex<Vec<T>>,
    arrival: Notify,
}

impl<T> Default for Inbox<T> {
    fn default() -> Self {
        Self {
            items: Mutex::default(),
            arrival: Notify::new(),
        }
    }
}

impl<T> Inbox<T> {
    pub(crate) fn push(&self, item: T) {
        self.items.lock().push(item);
        self.arrival.notify_one();
    }

    /// Waits until there is anything, and takes all of it.
    pub(crate) async fn take(&self) -> Vec<T> {
        loop {
            let items = std::mem::take(&mut *self.items.lock());
            if !items.is_empty() {
                return items;
            }
            self.arrival.notified().await;
        }
    }
}
