//! Sidecars behind the init. Most tests share one daemon, and those that disturb the node wait to have it alone.

mod crashes;
mod endings;
mod faults;
mod init;
mod rolling;

use std::ops::Deref;
use std::sync::{LazyLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use serde_json::json;
use testkit::api::Namespace;
use testkit::daemon::Daemon;

static DAEMON: LazyLock<RwLock<Option<Daemon>>> = LazyLock::new(|| RwLock::new(Some(start())));

fn start() -> Daemon {
    Daemon::start(json!({}))
}

/// A namespace, on a node that others share.
struct Team {
    namespace: Namespace,
    _daemon: RwLockReadGuard<'static, Option<Daemon>>,
}

impl Deref for Team {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.namespace
    }
}

fn team(name: &str) -> Team {
    Team {
        _daemon: DAEMON.read().unwrap_or_else(PoisonError::into_inner),
        namespace: Namespace::new(name),
    }
}

/// The node, with no other test on it. The next test finds a daemon, whatever this one has done.
struct Alone(RwLockWriteGuard<'static, Option<Daemon>>);

impl Alone {
    fn begin() -> Self {
        Self(DAEMON.write().unwrap_or_else(PoisonError::into_inner))
    }

    fn kill_daemon(&mut self) {
        *self.0 = None;
    }
}

impl Drop for Alone {
    fn drop(&mut self) {
        self.0.get_or_insert_with(start);
    }
}
