//! Hands a pod's variables to the worker, and serves its requests.

use std::convert::Infallible;

use anyhow::{Result, bail};

use super::{allow_hosts, clipped, serve_login};
use crate::providers::keep::{Assignment, Progress};
use crate::providers::references::root::Answers;
use crate::providers::secrets::VARIABLES;
use crate::providers::secrets::messages::Request;
use crate::providers::secrets::plan::Variables;
use crate::providers::wall::root::{Broker, Delegation, Reply};

pub(crate) async fn keep(work: Assignment<'_>) -> Infallible {
    let Some(settings) = Variables::of(work.grant) else {
        return work.report_damage().await;
    };
    allow_hosts(&work.services.worker, &settings.access);
    let broker = VariablesBroker {
        work,
        settings: &settings,
        answers: Answers::new(work, &settings),
    };
    let delegation = Delegation {
        provider: VARIABLES,
        pod: work.task.pod,
        work: work.grant,
        network: None,
        notices: Some(&broker.answers.to_worker),
    };
    tokio::select! {
        never = work.services.worker.delegate(delegation, &broker) => never,
        never = broker.answers.pass_notices_on() => never,
    }
}

struct VariablesBroker<'a> {
    work: Assignment<'a>,
    settings: &'a Variables,
    answers: Answers<'a>,
}

impl Broker for VariablesBroker<'_> {
    type Request = Request;

    async fn serve(&self, request: Request) -> Result<Reply> {
        let Assignment { task, services, .. } = self.work;
        match request {
            Request::Login(request) => serve_login(self.work, &self.settings.access, request).await,
            Request::Report(trouble) => {
                (task.report)(trouble.map_or(Progress::Ready(None), |why| {
                    Progress::Trouble(clipped(&why))
                }));
                Reply::done()
            }
            Request::Answer(container, answer) => {
                Reply::of(&self.answers.take(&container, answer)?)
            }
            Request::Containers => Reply::of(&services.cri.observe(&task.pod.metadata.uid).await?),
            Request::Refreshed | Request::Write(_) => bail!("this work allows no such request"),
        }
    }

    fn report_outage(&self, why: &str) {
        (self.work.task.report)(Progress::Trouble(why.into()));
    }

    fn forget_worker(&self) {
        self.answers.withdraw_all();
    }
}
