//! Serves the worker's requests for one pod's files.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use tokio::sync::Mutex;

use super::commands;
use super::permit::Permit;
use super::session::SessionBroker;
use super::view_files::ViewFiles;
use super::write::Writer;
use crate::providers::budget::PodBudget;
use crate::providers::keep::Assignment;
use crate::providers::vault::messages::{Record, Request};
use crate::providers::vault::setup::Setup;
use crate::providers::vault::template::Bytes;
use crate::providers::wall::root::{Broker, Listening, Reply};

const RECORDS: [Record; 3] = [Record::Session, Record::View, Record::Sandbox];

pub(super) struct FilesBroker<'a> {
    pub session: SessionBroker<'a>,
    work: Assignment<'a>,
    budget: &'a Arc<PodBudget>,
    permit: Permit<'a>,
    view: Mutex<ViewFiles<'a>>,
    writer: Writer<'a>,
    listening: Listening<'a>,
}

impl<'a> FilesBroker<'a> {
    pub(super) async fn new(
        work: Assignment<'a>,
        setup: &'a Setup,
        budget: &'a Arc<PodBudget>,
        is_volume_new: bool,
    ) -> Self {
        let task = work.task;
        let permit = Permit {
            pod: task.pod,
            setup,
        };
        Self {
            session: SessionBroker::new(work, budget, Some(setup), &RECORDS),
            work,
            budget,
            permit,
            view: Mutex::new(ViewFiles::new(work, &setup.secrets, budget)),
            writer: Writer::new(task, permit, budget, is_volume_new),
            listening: Listening::new(
                task,
                "the agent's listener",
                work.network,
                Some(&work.services.cri),
            )
            .await,
        }
    }

    async fn listen(&self, port: u16) -> Result<Reply> {
        self.permit.listener(port)?;
        let listen = move || TcpListener::bind((Ipv4Addr::LOCALHOST, port));
        self.listening.open(listen).await
    }
}

/// The value of `HOST_IP` or `POD_IP`.
pub(super) async fn address(
    work: Assignment<'_>,
    budget: &PodBudget,
    variable: &str,
) -> Result<String> {
    let pod = work.task.pod;
    let services = work.services;
    if variable == "HOST_IP" || pod.spec.host_network {
        return budget.call_api(services.cluster.node_address()).await;
    }
    let sandbox = services.cri.observe(&pod.metadata.uid).await?.sandbox;
    let sandbox = sandbox.context("the pod has no address yet")?;
    let address = services.cri.pod_address(&sandbox).await?;
    Ok(address.context("the pod has no address")?.to_string())
}

impl Broker for FilesBroker<'_> {
    type Request = Request;

    async fn serve(&self, request: Request) -> Result<Reply> {
        match request {
            Request::Session(request) => self.session.serve(request).await,
            Request::ReadView(path) => Reply::of(&Bytes(self.view.lock().await.read(&path).await?)),
            Request::ForgetObjects => {
                self.view.lock().await.forget_objects();
                Reply::done()
            }
            Request::Address(variable) => {
                Reply::of(&address(self.work, self.budget, &variable).await?)
            }
            Request::IsVolumeEmpty => Reply::of(&self.writer.is_volume_empty()),
            Request::Write(lists) => Reply::of(&self.writer.write(lists).await?),
            Request::AnyIsGone(paths) => Reply::of(&self.writer.any_is_gone(&paths).await?),
            Request::Listen(port) => self.listen(port).await,
            Request::Step(step) => {
                self.permit.step(&step)?;
                let (user, _) = self.permit.setup.secrets.owner;
                Reply::of(&commands::carry_out(self.work, self.budget, user, step).await?)
            }
            Request::Answer(..) | Request::CopyAuthority | Request::Done(_) => {
                bail!("this work allows no such request")
            }
        }
    }

    fn report_outage(&self, why: &str) {
        self.session.report_outage(why);
        if self.permit.setup.agent.listener.is_some() {
            self.listening.report_outage(why);
        }
    }

    fn forget_worker(&self) {
        if let Ok(mut view) = self.view.try_lock() {
            view.forget_objects();
        }
    }
}
