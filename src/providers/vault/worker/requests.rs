//! How the provider of variables asks a pod's session for Vault's answers.
//!
//! The session may be the one that keeps the pod's files. A user name in a file then matches a password in a variable.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use crate::model::time::Moment;
use crate::providers::references::worker::Occasion;
use crate::providers::vault::secrets::Target;
use crate::providers::vault::template::Call;

pub(crate) struct Request {
    pub calls: BTreeSet<Call>,
    /// The container gets the pod's token itself.
    pub wants_token: bool,
    pub occasion: Occasion,
    pub reply: oneshot::Sender<Result<Reply, String>>,
}

impl Occasion {
    /// Whether to keep what Vault last gave or confirmed at that moment, even if it is worn. A start may fail for ever,
    /// and would otherwise take one new lease after another.
    pub(crate) fn keeps_worn(&self, confirmed: Moment) -> bool {
        self.is_retry && confirmed >= self.asked
    }
}

pub(crate) struct Reply {
    /// Vault's JSON for each call.
    pub answers: BTreeMap<Call, Result<String, Unanswered>>,
    pub token: String,
    pub target: Target,
    /// When the first of these stops working, unless it is renewed.
    pub until: Moment,
}

pub(crate) struct Unanswered {
    pub why: String,
    /// Vault has nothing at that path.
    pub is_missing: bool,
}

/// A channel that is there before its session, and outlasts each of that session's runs.
pub(crate) struct Inbox {
    pub sender: mpsc::UnboundedSender<Request>,
    pub receiver: tokio::sync::Mutex<mpsc::UnboundedReceiver<Request>>,
}

impl Default for Inbox {
    fn default() -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        Self {
            sender,
            receiver: receiver.into(),
        }
    }
}

/// The inbox of each pod's files' session, by the pod's UID, for as long as either side holds it.
#[derive(Default)]
pub(crate) struct Inboxes(Mutex<HashMap<String, Weak<Inbox>>>);

impl Inboxes {
    pub(crate) fn of(&self, uid: &str) -> Arc<Inbox> {
        let mut inboxes = self.0.lock();
        inboxes.retain(|_, inbox| inbox.strong_count() > 0);
        let inbox = inboxes.get(uid).and_then(Weak::upgrade).unwrap_or_default();
        inboxes.insert(uid.into(), Arc::downgrade(&inbox));
        inbox
    }
}
