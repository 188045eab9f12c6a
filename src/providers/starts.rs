//! How a keeper is asked about one start of a container, and how it answers.
//!
//! Only the runtime knows all of a container's variables, and a container that restarts should get current values.

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::plan::Injection;
use crate::model::pod::{Pairs, is_reference};
use crate::model::time::Moment;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Question {
    pub container: String,
    pub restart_count: u32,
    /// The variables that stand for secrets, in the order of their names. A list takes less memory than a map.
    pub references: Box<[(String, String)]>,
}

impl Question {
    /// Of two variables with one name, the last counts.
    pub(crate) fn about(
        container: &str,
        restart_count: u32,
        variables: impl Iterator<Item = (String, String)>,
    ) -> Self {
        let mut references: Pairs = variables.collect();
        references.retain(|_, value| is_reference(value));
        Self::new(container, restart_count, references)
    }

    pub(crate) fn new(container: &str, restart_count: u32, references: Pairs) -> Self {
        Self {
            container: container.into(),
            restart_count,
            references: references.into_iter().collect(),
        }
    }
}

pub(crate) struct Answer {
    pub question: Question,
    /// After this, the keeper has to be asked again.
    pub until: Moment,
    pub result: Result<Injection, String>,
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
