//! Serves a rehearsal. The worker can read and log in as under `enforce`, and all that it would store or deliver is dropped.

use anyhow::{Result, bail};
use serde::Serialize;
use tokio::sync::Mutex;

use super::files::address;
use super::session::SessionBroker;
use super::view_files::ViewFiles;
use crate::model::rehearsal::Rehearsal;
use crate::providers::budget::PodBudget;
use crate::providers::keep::Assignment;
use crate::providers::vault::NAME;
use crate::providers::vault::messages::{Request, SessionRequest, WriteFailure};
use crate::providers::vault::setup::Setup;
use crate::providers::vault::template::Bytes;
use crate::providers::wall::root::{Broker, Delegation, Reply};

pub(crate) async fn of_files(work: Assignment<'_>) -> Rehearsal {
    match Setup::of(work.grant) {
        Some(setup) => delegate(work, NAME, &setup, &setup).await,
        None => Rehearsal::Failed("the pod's plan has no settings".into()),
    }
}

/// The worker gets `errand`, and may log in as `setup` says.
pub(crate) async fn delegate(
    work: Assignment<'_>,
    provider: &str,
    setup: &Setup,
    errand: &(impl Serialize + Sync),
) -> Rehearsal {
    let budget = PodBudget::of(work.task.pod);
    let broker = RehearsalBroker {
        work,
        budget: &budget,
        session: SessionBroker::new(work, &budget, Some(setup), &[]),
        view: Mutex::new(ViewFiles::new(work, &setup.secrets, &budget)),
    };
    let delegation = Delegation {
        provider,
        pod: work.task.pod,
        work: errand,
        network: None,
        notices: None,
    };
    work.services.worker.rehearse(delegation, &broker).await
}

struct RehearsalBroker<'a> {
    work: Assignment<'a>,
    budget: &'a PodBudget,
    session: SessionBroker<'a>,
    view: Mutex<ViewFiles<'a>>,
}

impl Broker for RehearsalBroker<'_> {
    type Request = Request;

    async fn serve(&self, request: Request) -> Result<Reply> {
        use SessionRequest::{Load, Render, Report, Save, Token};
        match request {
            Request::Session(request @ (Token(_) | Render(_))) => self.session.serve(request).await,
            Request::Session(Load(_) | Save(..) | Report(_)) | Request::ForgetObjects => {
                Reply::done()
            }
            Request::ReadView(path) => Reply::of(&Bytes(self.view.lock().await.read(&path).await?)),
            Request::Address(variable) => {
                Reply::of(&address(self.work, self.budget, &variable).await?)
            }
            Request::Write(lists) => {
                Reply::of(&Vec::from_iter(lists.iter().map(|_| None::<WriteFailure>)))
            }
            _ => bail!("a rehearsal allows no such request"),
        }
    }

    fn report_outage(&self, _: &str) {}
}
