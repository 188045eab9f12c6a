//! One pod's session as it sees the core, and what the sessions of all pods share.

use std::sync::Arc;

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::{RawValue, to_raw_value};
use tokio::sync::watch;

use super::connections::Connections;
use super::requests::{Inbox, Inboxes};
use crate::model::config::Config;
use crate::model::limits;
use crate::model::pod::Pod;
use crate::model::runs::Observed;
use crate::providers::budget::PodBudget;
use crate::providers::keep::{Progress, Retry, WAITING_POD_RETRY};
use crate::providers::vault::messages::{Record, Request, SessionRequest};
use crate::providers::vault::renderer::Overrun;
use crate::providers::vault::setup::Setup;
use crate::providers::vault::template::{Job, Output, Template};
use crate::providers::wall::worker::{Core, WorkerServices, WorkerTask};

pub(crate) struct Shared {
    pub connections: Connections,
    pub inboxes: Inboxes,
}

impl Shared {
    pub(crate) fn of(services: &WorkerServices) -> Arc<Self> {
        services.shared.get(|| Self {
            connections: Connections::with_outside(services.outside.clone()),
            inboxes: Inboxes::default(),
        })
    }
}

/// One pod, and what its plan asks for.
#[derive(Clone, Copy)]
pub(crate) struct SessionPlan<'a> {
    pub task: SessionTask<'a>,
    pub vault: &'a Shared,
    pub budget: &'a PodBudget,
    pub stored: &'a Setup,
    pub record: Record,
    pub requests: &'a Inbox,
    /// Whether any container waits for the files, and so would be refused over a bad template.
    pub is_awaited: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct SessionTask<'a> {
    pub pod: &'a Pod,
    pub core: &'a Core,
    pub sandbox: &'a watch::Receiver<Option<String>>,
    config: &'a watch::Receiver<Arc<Config>>,
    /// With none, reports go to the core.
    listener: Option<&'a (dyn Fn(Progress) + Sync)>,
}

impl<'a> SessionTask<'a> {
    pub(crate) fn new(task: WorkerTask<'a>) -> Self {
        Self {
            pod: task.pod,
            core: task.core,
            sandbox: task.sandbox,
            config: &task.services.config,
            listener: None,
        }
    }

    pub(crate) fn reporting_to(self, listener: &'a (dyn Fn(Progress) + Sync)) -> Self {
        Self {
            listener: Some(listener),
            ..self
        }
    }

    pub(crate) fn config(&self) -> Arc<Config> {
        self.config.borrow().clone()
    }

    pub(crate) fn report(&self, progress: Progress) {
        match self.listener {
            Some(listener) => listener(progress),
            None => self.tell(SessionRequest::Report(progress)),
        }
    }

    /// Reports each failure that lasts.
    pub(crate) async fn until_ok<T, F: Future<Output = Result<T>>>(
        &self,
        call: impl Fn() -> F,
    ) -> T {
        let report = |progress| self.report(progress);
        Retry::new(WAITING_POD_RETRY).until_ok(&report, call).await
    }

    fn tell(&self, request: SessionRequest) {
        self.core.tell(&Request::Session(request));
    }

    async fn ask<T: DeserializeOwned>(&self, request: SessionRequest) -> Result<T> {
        self.core.ask(Request::Session(request)).await
    }

    /// The core sees to it that the record is stored, and reports a failure.
    pub(crate) fn save(&self, record: Record, value: &impl Serialize) {
        match to_raw_value(value) {
            Ok(json) => {
                let request = Request::Session(SessionRequest::Save(record, json));
                self.core.tell_latest(record.name(), &request);
            }
            Err(error) => self.report(Progress::Trouble(format!(
                "cannot store {}: {error}",
                record.name()
            ))),
        }
    }

    /// Fails unless all that was saved before is stored.
    pub(crate) async fn check_saved(&self) -> Result<()> {
        self.ask(SessionRequest::CheckSaved).await
    }

    /// `None` only if there is no such record, or it is damaged.
    pub(crate) async fn read<T: DeserializeOwned>(&self, record: Record) -> Result<Option<T>> {
        let Some(json): Option<Box<RawValue>> = self.ask(SessionRequest::Load(record)).await?
        else {
            return Ok(None);
        };
        let value = serde_json::from_str(json.get()).ok();
        if value.is_none() {
            // If it stays, the next to be saved replaces it.
            let _: Result<()> = self.ask(SessionRequest::SetAside(record)).await;
        }
        Ok(value)
    }

    /// While the record cannot be read, this reports that and tries again. To start afresh would mean a new login.
    pub(crate) async fn stored<T: DeserializeOwned>(&self, record: Record) -> Option<T> {
        self.until_ok(|| self.read(record)).await
    }

    pub(crate) async fn token(&self, audience: &str) -> Result<String> {
        self.ask(SessionRequest::Token(audience.into())).await
    }

    pub(crate) async fn containers(&self) -> Result<Observed> {
        self.ask(SessionRequest::Containers).await
    }

    pub(crate) async fn render(&self, job: &Job) -> Result<Output> {
        let budget = PodBudget::of(self.pod);
        let _room = budget.messages.hold_in_time(room_for(job)).await;
        let request = SessionRequest::Render(to_raw_value(job)?);
        let output: Result<Output, String> = self.ask(request).await?;
        Ok(output.map_err(Overrun)?)
    }
}

/// The most that the job takes on its way to the core. JSON can make a byte six, and there are two copies.
fn room_for(job: &Job) -> usize {
    let of_template = |one: &Template| one.text.len() + one.dot.as_ref().map_or(0, String::len);
    let templates = job.templates.iter().map(of_template);
    let answers = job
        .answers
        .iter()
        .map(|(call, json)| call.size() + json.len());
    let bytes: usize = templates.chain(answers).sum();
    (12 * bytes).min(limits::MESSAGE_BYTES.pod)
}
