//! The provider's half in the core: it hands the pod to the worker, and serves its requests.

use std::convert::Infallible;

use anyhow::{Context, Result, bail, ensure};

use super::NAME;
use super::launcher::AUTHORITY_FILE;
use super::plan::{Settings, files_of};
use crate::clients::tls;
use crate::model::config::Config;
use crate::model::rehearsal::Rehearsal;
use crate::providers::budget::PodBudget;
use crate::providers::keep::Assignment;
use crate::providers::references::root::Answers;
use crate::providers::vault::messages::{Record, Request};
use crate::providers::vault::root::{SessionBroker, rehearsal};
use crate::providers::vault::setup::Setup;
use crate::providers::wall::root::{Broker, Delegation, Reply};

const RECORDS: [Record; 2] = [Record::VariablesSession, Record::VariablesFetched];

pub(super) async fn keep(work: Assignment<'_>) -> Infallible {
    let task = work.task;
    let Some(settings) = Settings::of(work.grant) else {
        return work.report_damage().await;
    };
    let budget = PodBudget::of(task.pod);
    let own_login = settings.own_login.clone().map(Setup::plain);
    let broker = VariablesBroker {
        session: SessionBroker::new(work, &budget, own_login.as_ref(), &RECORDS),
        work,
        settings: &settings,
        answers: Answers::new(work, &settings),
    };
    let delegation = Delegation {
        provider: NAME,
        pod: task.pod,
        work: work.grant,
        network: None,
        notices: Some(&broker.answers.to_worker),
    };
    tokio::select! {
        never = work.services.worker.delegate(delegation, &broker) => never,
        never = broker.answers.pass_notices_on() => never,
        never = broker.session.store_unsaved() => never,
    }
}

pub(super) async fn rehearse(work: Assignment<'_>, config: &Config) -> Rehearsal {
    let own_login = Settings::of(work.grant).and_then(|settings| settings.own_login);
    let setup = own_login
        .map(Setup::plain)
        .or_else(|| files_of(work.task.pod, config));
    match setup {
        Some(setup) => rehearsal::delegate(work, NAME, &setup, &(work.grant, &setup)).await,
        None => Rehearsal::Failed("the pod's plan has no login".into()),
    }
}

struct VariablesBroker<'a> {
    session: SessionBroker<'a>,
    work: Assignment<'a>,
    settings: &'a Settings,
    answers: Answers<'a>,
}

impl VariablesBroker<'_> {
    fn copy_authority(&self) -> Result<()> {
        ensure!(
            self.settings.launcher.authority_folder.is_some(),
            "the pod's plan does not give it Vault's authority"
        );
        let task = self.work.task;
        let config = task.config();
        let file = config.vault.ca_file.as_ref();
        let pem = tls::read(file.context("vault.caFile is no longer set")?)?;
        let certificates = tls::only_certificates(&String::from_utf8_lossy(&pem));
        task.write_public(AUTHORITY_FILE, certificates.as_bytes())
    }
}

impl Broker for VariablesBroker<'_> {
    type Request = Request;

    async fn serve(&self, request: Request) -> Result<Reply> {
        match request {
            Request::Session(request) => self.session.serve(request).await,
            Request::Answer(container, answer) => {
                Reply::of(&self.answers.take(&container, answer)?)
            }
            Request::CopyAuthority => Reply::of(&self.copy_authority()?),
            _ => bail!("this work allows no such request"),
        }
    }

    fn report_outage(&self, why: &str) {
        self.session.report_outage(why);
    }

    fn forget_worker(&self) {
        self.answers.withdraw_all();
    }
}
