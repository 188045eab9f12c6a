//! Serves the requests that a session for files and one for variables have in common.

use std::convert::Infallible;

use anyhow::{Context, Result};

use super::permit::Permit;
use super::records::Records;
use crate::providers::Services;
use crate::providers::budget::PodBudget;
use crate::providers::keep::{Assignment, PodTask, Progress, Retry, WAITING_POD_RETRY};
use crate::providers::vault::messages::{Record, SessionRequest};
use crate::providers::vault::renderer::{Overrun, Renderer};
use crate::providers::vault::setup::Setup;
use crate::providers::wall::root::Reply;

/// The life of the ServiceAccount token that the pod logs in with. The API server allows no less.
const JWT_SECONDS: u64 = 600;

pub(crate) struct SessionBroker<'a> {
    task: PodTask<'a>,
    services: &'a Services,
    budget: &'a PodBudget,
    /// With none, the work makes no login of its own.
    setup: Option<&'a Setup>,
    records: Records<'a>,
}

impl<'a> SessionBroker<'a> {
    pub(crate) fn new(
        work: Assignment<'a>,
        budget: &'a PodBudget,
        setup: Option<&'a Setup>,
        records: &'static [Record],
    ) -> Self {
        Self {
            task: work.task,
            services: work.services,
            budget,
            setup,
            records: Records::new(work.task, records),
        }
    }

    pub(crate) async fn store_unsaved(&self) -> Infallible {
        self.records.store_unsaved().await
    }

    pub(crate) fn report_outage(&self, why: &str) {
        self.records.report(Progress::Trouble(why.into()));
    }

    pub(crate) async fn serve(&self, request: SessionRequest) -> Result<Reply> {
        match request {
            SessionRequest::Report(progress) => {
                self.records.report(progress);
                Reply::done()
            }
            SessionRequest::Load(record) => Reply::of(&self.records.load(record)?),
            SessionRequest::Save(record, json) => Reply::of(&self.records.save(record, json)?),
            SessionRequest::CheckSaved => Reply::of(&self.records.check_saved()?),
            SessionRequest::SetAside(record) => Reply::of(&self.records.set_aside(record)?),
            SessionRequest::Token(audience) => Reply::of(&self.token(&audience).await?),
            SessionRequest::Containers => {
                let uid = &self.task.pod.metadata.uid;
                Reply::of(&self.services.cri.observe(uid).await?)
            }
            SessionRequest::Render(job) => {
                let renderer = self.services.shared.get(Renderer::default);
                let output = match renderer.render_unread(&job, self.budget).await {
                    Ok(output) => Ok(output),
                    Err(error) => Err(error.downcast::<Overrun>()?.0),
                };
                Reply::of(&output)
            }
        }
    }

    async fn token(&self, audience: &str) -> Result<String> {
        let pod = self.task.pod;
        let setup = self.setup.context("this work makes no login")?;
        Permit { pod, setup }.token(audience)?;
        let request = || {
            let call = self.services.cluster.token(pod, audience, JWT_SECONDS);
            self.budget.call_api(call)
        };
        let token = Retry::new(WAITING_POD_RETRY).within_grace(request).await?;
        Ok(token.value)
    }
}
