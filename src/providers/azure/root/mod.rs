//! The provider's half in the core: it keeps a pod's token file, and opens the sockets of its metadata endpoint.

pub(crate) mod binding;
mod redirect;

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result};
use tokio::sync::watch;

use super::messages::Request;
use super::plan::EndpointSettings;
use super::{BOUND, NAME};
use crate::clients::cri::Cri;
use crate::clients::http;
use crate::model::sandbox::Network;
use crate::providers::keep::{Assignment, PodTask};
use crate::providers::wall::root::{Broker, Delegation, Listening, Reply, Worker};

/// Above the range that the kernel picks ports from, and assigned to no service. The first free one is used.
const PORTS: Range<u16> = 61_169..61_185;

pub(super) async fn keep(work: Assignment<'_>) -> Infallible {
    if let Some(binding) = work.grant.detail(BOUND) {
        binding::write_authority(work, &binding).await;
    }
    let token = work.keep_token(NAME);
    let (Some(settings), Some(file)) = (super::endpoint_of(work.grant), &work.grant.token) else {
        return token.await;
    };
    let token_file = work.task.folder.path.join(&file.file);
    let worker = &work.services.worker;
    let cri = Some(&work.services.cri);
    tokio::select! {
        never = token => never,
        never = keep_endpoint(work.task, &settings, token_file, worker, work.network, cri) => never,
    }
}

/// Has the worker serve the pod's newest sandbox. `token_file` holds the token that is exchanged.
pub(crate) async fn keep_endpoint(
    task: PodTask<'_>,
    settings: &EndpointSettings,
    token_file: PathBuf,
    worker: &Worker,
    network: &watch::Receiver<Option<Network>>,
    cri: Option<&Cri>,
) -> Infallible {
    worker.allow_server(&settings.authority);
    let broker = EndpointBroker {
        address: settings.address,
        token_file,
        listening: Listening::new(task, "the metadata endpoint", network, cri).await,
    };
    let delegation = Delegation {
        provider: NAME,
        pod: task.pod,
        work: settings,
        network: Some(network),
        notices: None,
    };
    worker.delegate(delegation, &broker).await
}

struct EndpointBroker<'a> {
    address: SocketAddrV4,
    token_file: PathBuf,
    listening: Listening<'a>,
}

impl Broker for EndpointBroker<'_> {
    type Request = Request;

    async fn serve(&self, request: Request) -> Result<Reply> {
        let address = self.address;
        match request {
            Request::Listen => self.listening.open(move || listen(address)).await,
            Request::Assertion => {
                let token = std::fs::read_to_string(&self.token_file);
                Reply::of(&token.context("the pod's token is not there yet")?)
            }
            Request::Connect => {
                let namespace = self.listening.namespace()?;
                let connecting = http::connect_in(namespace, address.into(), Some(redirect::MARK));
                Ok(Reply::done()?.with_socket(connecting.await?.into_std()?))
            }
        }
    }

    fn report_outage(&self, why: &str) {
        self.listening.report_outage(why);
    }
}

/// Listens, and redirects the metadata address to that. The redirect outlives Bookend, so while it is down the pod's
/// calls are refused, and do not reach the node's own identity.
fn listen(address: SocketAddrV4) -> io::Result<TcpListener> {
    let candidates: Vec<_> = PORTS
        .map(|port| (Ipv4Addr::LOCALHOST, port).into())
        .collect();
    let listener = TcpListener::bind(candidates.as_slice())?;
    redirect::install(
        address,
        SocketAddrV4::new(Ipv4Addr::LOCALHOST, listener.local_addr()?.port()),
    )?;
    Ok(listener)
}
