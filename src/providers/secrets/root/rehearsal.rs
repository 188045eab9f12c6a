//! Hands a rehearsal to the worker, which gets the pod's tokens and nothing else.

use anyhow::{Result, bail};

use super::{allow_hosts, serve_login};
use crate::model::rehearsal::Rehearsal;
use crate::providers::keep::Assignment;
use crate::providers::secrets::access::Access;
use crate::providers::secrets::messages::Request;
use crate::providers::secrets::plan::{Files, Variables};
use crate::providers::secrets::{FILES, VARIABLES};
use crate::providers::wall::root::{Broker, Delegation, Reply};

pub(crate) async fn of_variables(work: Assignment<'_>) -> Rehearsal {
    let access = Variables::of(work.grant).map(|settings| settings.access);
    delegate(work, VARIABLES, access).await
}

pub(crate) async fn of_files(work: Assignment<'_>) -> Rehearsal {
    let access = Files::of(work.grant).map(|settings| settings.access);
    delegate(work, FILES, access).await
}

async fn delegate(work: Assignment<'_>, provider: &str, access: Option<Access>) -> Rehearsal {
    let Some(access) = access else {
        return Rehearsal::Failed("the pod's plan has no settings".into());
    };
    let worker = &work.services.worker;
    allow_hosts(worker, &access);
    let delegation = Delegation {
        provider,
        pod: work.task.pod,
        work: work.grant,
        network: None,
        notices: None,
    };
    worker.rehearse(delegation, &Logins { work, access }).await
}

struct Logins<'a> {
    work: Assignment<'a>,
    access: Access,
}

impl Broker for Logins<'_> {
    type Request = Request;

    async fn serve(&self, request: Request) -> Result<Reply> {
        match request {
            Request::Login(request) => serve_login(self.work, &self.access, request).await,
            _ => bail!("a rehearsal allows no such request"),
        }
    }

    fn report_outage(&self, _: &str) {}
}
