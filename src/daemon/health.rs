//! Whether the things that the daemon depends on work.

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::model::status::NextRegistration;

/// What there is to say about something, whether it works or not.
pub(super) type Condition = Result<String, String>;

pub(super) struct Health {
    pub nri: watch::Sender<Condition>,
    api_server: Mutex<Condition>,
    /// What is wrong with the configuration file.
    pub config_problem: Mutex<Option<String>>,
    /// Of the file that is in force.
    pub config_digest: Mutex<Option<String>>,
    pub next_registration: Mutex<Option<NextRegistration>>,
}

impl Default for Health {
    fn default() -> Self {
        Self {
            nri: watch::Sender::new(Err("connecting".into())),
            api_server: Mutex::new(Ok("connecting".into())),
            config_problem: Mutex::default(),
            config_digest: Mutex::default(),
            next_registration: Mutex::default(),
        }
    }
}

impl Health {
    pub(super) fn is_connected(&self) -> bool {
        self.nri.borrow().is_ok()
    }

    pub(super) fn api_server(&self) -> Condition {
        self.api_server.lock().clone()
    }

    /// Logs only a change between working and failing.
    pub(super) fn set_api_server(&self, result: Result<(), String>) {
        let now = result.map(|()| "watching".to_owned());
        let before = std::mem::replace(&mut *self.api_server.lock(), now.clone());
        match (before, now) {
            (Ok(_), Err(reason)) => tracing::warn!(reason, "cannot watch this node's pods"),
            (Err(_), Ok(_)) => tracing::info!("watching this node's pods again"),
            _ => {}
        }
    }

    /// Ready means that the daemon can serve a new pod: it is connected, and its credentials have
    /// worked once. A later outage of the API server does not count, since the daemon goes on
    /// serving the pods that it has.
    pub(super) fn readiness(&self, has_listed_pods: bool) -> Result<(), String> {
        self.nri.borrow().clone()?;
        if has_listed_pods {
            return Ok(());
        }
        let why = self.api_server().unwrap_or_else(|why| why);
        Err(format!(
            "the API server has not listed this node's pods yet: {why}"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ready_needs_nri_and_one_list_but_no_api_server_after_that() {
        let health = Health::default();
        assert_eq!(health.readiness(true), Err("connecting".into()));
        health.nri.send_modify(|nri| *nri = Ok("connected".into()));
        health.set_api_server(Err("401".into()));
        assert!(health.readiness(false).unwrap_err().ends_with("401"));
        assert_eq!(health.readiness(true), Ok(()));
    }
}
