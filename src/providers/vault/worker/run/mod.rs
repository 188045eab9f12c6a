//! One pod's session with Vault, for as long as the pod lives.
//!
//! Three loops share the session: `token` logs in and renews the token, `leases` renews the secrets' leases, and
//! `files` fetches secrets and renders them. So a slow read or a failing login holds up neither of the others.
//! `commands` follows the changes of files. A pod with a `listener` has two more loops: one answers it, and
//! `cache` renews what was taken through it. `variables` answers the provider of variables.

mod cache;
mod commands;
mod files;
mod leases;
mod listener;
mod login;
pub(super) mod rehearsal;
mod token;
mod variables;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::watch;

use self::files::Files;
use super::client::Client;
use super::connections::PodConnection;
use super::failure::without_details;
use super::session::Session;
use super::task::{SessionPlan, SessionTask};
use super::view_files;
use crate::model::text;
use crate::model::time::Moment;
use crate::providers::budget::Hold;
use crate::providers::keep::Progress;
use crate::providers::vault::messages::Record;
use crate::providers::vault::secrets::Secrets;
use crate::providers::vault::setup::{self, Setup};
use crate::providers::vault::template::Call;

/// A pod that has waited this long is told so, so that its events say why it waits.
const REPORT_WAIT_AFTER: Duration = Duration::from_secs(2);

/// How often the objects in the agent's view are read again: at the pod's interval for secrets, within this range. Kubelet
/// takes about a minute to update a volume.
const VIEW_INTERVAL: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(60));

/// The loops, in the order in which their troubles explain each other.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Loop {
    View,
    Token,
    Leases,
    Files,
    Commands,
    Variables,
}

pub(super) struct SessionRun<'a> {
    plan: SessionPlan<'a>,
    task: SessionTask<'a>,
    /// The stored setup, completed with `view`.
    setup: &'a Setup,
    spec: &'a Secrets,
    view: &'a setup::Files,
    connection: PodConnection,
    /// Each loop wakes when another changes it.
    session: watch::Sender<Session>,
    /// The place of the session and the view in the pod's budget.
    room: Mutex<Hold>,
    troubles: Mutex<BTreeMap<Loop, String>>,
    /// Held by whoever fetches, so that a file and a variable never get two answers to one call.
    fetching: tokio::sync::Mutex<()>,
}

impl<'a> SessionRun<'a> {
    /// Takes up the stored session, if there is one. A volume that `is_empty` needs its files again.
    pub(super) async fn resume(
        plan: SessionPlan<'a>,
        setup: &'a Setup,
        view: &'a setup::Files,
        is_empty: bool,
    ) -> Self {
        let task = plan.task;
        let session: Option<Session> = task.stored(plan.record).await;
        let mut session = session.unwrap_or_default().for_setup(setup);
        if is_empty {
            session.rendered = false;
            session.current = false;
        }
        let run = Self {
            plan,
            task,
            setup,
            spec: &setup.secrets,
            view,
            connection: PodConnection::new(task.pod, &setup.agent, view),
            session: watch::Sender::new(session),
            room: Mutex::new(plan.budget.secrets.hold()),
            troubles: Mutex::default(),
            fetching: tokio::sync::Mutex::default(),
        };
        run.room.lock().set(run.bytes());
        run
    }

    pub(super) async fn keep(&self) -> Infallible {
        let budget = self.plan.budget;
        let mut files = Files::new(self);
        if !self.plan.is_awaited && !self.is_rendered() {
            budget.metered(files.until_templates_parse()).await;
        }
        self.task.report(Progress::Mounted);
        if self.is_rendered() {
            self.report();
        }
        tokio::select! {
            biased;
            () = budget.metered(self.keep_session(&mut files)) => {}
            // It meters each connection.
            never = self.keep_listener() => match never {},
        }
        std::future::pending().await
    }

    /// Ends only for a pod that renders once.
    async fn keep_session(&self, files: &mut Files<'_>) {
        let mut changes = self.session.subscribe();
        let is_done = |session: &Session| {
            self.spec.once && session.rendered && !commands::any_is_due(self, session)
        };
        tokio::select! {
            biased;
            _ = async { changes.wait_for(is_done).await.is_ok() } => {}
            never = token::keep(self) => match never {},
            never = leases::keep(self) => match never {},
            never = files.keep() => match never {},
            never = commands::keep(self) => match never {},
            never = variables::keep(self) => match never {},
            never = self.report_if_slow() => match never {},
        }
    }

    pub(super) async fn keep_without_files(&self) -> Infallible {
        let loops = async {
            tokio::select! {
                never = token::keep(self) => never,
                never = leases::keep(self) => never,
                never = variables::keep(self) => never,
            }
        };
        self.plan.budget.metered(loops).await
    }

    async fn keep_listener(&self) -> Infallible {
        match self.setup.agent.listener {
            Some(settings) => listener::keep(self, settings).await,
            None => std::future::pending().await,
        }
    }

    fn view_interval(&self) -> Duration {
        let (shortest, longest) = VIEW_INTERVAL;
        self.spec.interval.clamp(shortest, longest)
    }

    /// Stores the new files. While they cannot be read, or have a mistake, the old ones stay in force.
    pub(super) async fn until_view_changes(&self, old: &setup::Files) {
        loop {
            tokio::time::sleep(self.view_interval()).await;
            if self.spec.once && self.is_rendered() {
                return std::future::pending().await;
            }
            let result = match view_files::complete(self.task, self.plan.stored).await {
                Ok((_, new)) if new == *old => Ok(()),
                Ok((_, new)) => return self.task.save(Record::View, &new),
                Err(error) => Err(error),
            };
            self.note(Loop::View, &result);
        }
    }

    fn client(&self) -> Result<Client<'a>> {
        let client = self.plan.vault.connections.client_with(
            &self.task.config().vault,
            &self.spec.target,
            &self.connection,
        )?;
        let pool = Some(&self.plan.budget.fetched);
        Ok(Client { pool, ..client })
    }

    fn is_rendered(&self) -> bool {
        self.session.borrow().rendered
    }

    /// Changes the session, stores it, and wakes the loops.
    fn update(&self, change: impl FnOnce(&mut Session)) {
        self.session.send_modify(change);
        self.save();
    }

    /// The size of what is kept for the pod.
    fn bytes(&self) -> usize {
        let session = self.session.borrow();
        let held = session.held.iter().map(|held| held.answer.len());
        let cached = session.cached.iter().map(|cached| cached.answer.len());
        let view = self.view.values().map(|content| content.0.len());
        let calls = session.for_variables.iter().map(Call::size);
        held.chain(cached).chain(view).chain(calls).sum()
    }

    /// Call this before the session grows by so many bytes.
    fn make_room(&self, more: usize) -> Result<()> {
        Ok(self.room.lock().resize(self.bytes() + more)?)
    }

    fn save(&self) {
        self.room.lock().set(self.bytes());
        self.task.save(self.plan.record, &*self.session.borrow());
    }

    /// Waits until the pod has a token that works and `due` has come, and gives the token.
    async fn token_when(&self, due: impl Fn(&Session) -> Moment) -> String {
        let mut changes = self.session.subscribe();
        loop {
            let due = {
                let session = changes.borrow_and_update();
                let token = session.working_token(Moment::now());
                let due = token.map_or(Moment::NEVER, |_| due(&session));
                match token {
                    Some(token) if due <= Moment::now() => return token.into(),
                    _ => due,
                }
            };
            tokio::select! { () = due.arrive() => {}, _ = changes.changed() => {} }
        }
    }

    /// Notes how a loop's last attempt went, and tells the daemon.
    fn note(&self, which: Loop, result: &Result<()>) {
        match result {
            Ok(()) => self.troubles.lock().remove(&which),
            Err(error) => {
                let why = self.session.borrow().redact(&format!("{error:#}"));
                self.troubles.lock().insert(which, why)
            }
        };
        self.report();
    }

    fn report(&self) {
        let trouble = self.troubles.lock().values().next().cloned();
        let expires = self.session.borrow().expires().filter(|_| !self.spec.once);
        match (self.is_rendered(), trouble) {
            (true, None) => self.task.report(Progress::Ready(expires)),
            (true, Some(why)) => self.task.report(Progress::Partly(expires, why)),
            (false, Some(why)) => self.task.report(Progress::Trouble(why)),
            (false, None) => {}
        }
    }

    async fn report_if_slow(&self) -> Infallible {
        tokio::time::sleep(REPORT_WAIT_AFTER).await;
        if !self.is_rendered() && self.troubles.lock().is_empty() {
            let address = &self.spec.target.address;
            self.task.report(Progress::Trouble(format!(
                "Vault at {address} is slow to answer, or the templates to render"
            )));
        }
        std::future::pending().await
    }

    /// Says which call failed. A template may have built its path from a secret, so this shows only as much of the
    /// path as stands in a template's own text.
    fn explain(&self, call: &Call, verb: &str, error: anyhow::Error) -> anyhow::Error {
        let is_written = |part: &&str| {
            self.spec
                .files
                .iter()
                .any(|file| file.template.text.contains(part))
        };
        let path = text::clip(&call.path, 200);
        if is_written(&path.as_str()) || self.session.borrow().for_variables.contains(call) {
            return error.context(format!("cannot {verb} {path}"));
        }
        let known = path
            .rmatch_indices('/')
            .map(|(at, _)| &path[..=at])
            .find(is_written)
            .unwrap_or_default();
        without_details(error).context(format!("cannot {verb} {known}…"))
    }
}
