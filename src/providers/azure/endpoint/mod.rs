//! Azure's managed-identity endpoint, served from inside each pod's network namespace in place of the proxy sidecar.
//!
//! Each pod has a listener of its own, so the namespace that a connection arrives in is all that decides whose
//! identity it gets.

mod cache;
pub(crate) mod entra;
mod redirect;
pub(crate) mod route;
mod server;

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::watch;

use self::entra::Entra;
use self::server::Endpoint;
pub use super::plan::EndpointSettings as Settings;
use crate::model::sandbox::Network;
use crate::providers::budget::PodBudget;
use crate::providers::keep::PodTask;
use crate::providers::sandbox;

/// Above the range that the kernel picks ports from, and assigned to no service. The first free one is used.
const PORTS: Range<u16> = 61_169..61_185;

/// Serves the pod's newest sandbox. `token_file` holds the token that is exchanged.
pub async fn keep(
    task: PodTask<'_>,
    spec: &Settings,
    token_file: PathBuf,
    entra: &Arc<Entra>,
    networks: watch::Receiver<Option<Network>>,
) -> Infallible {
    let tokens = Arc::new(cache::Cache::default());
    let budget = PodBudget::of(task.pod);
    let address = spec.address;
    let serve = |namespace, listener| {
        Endpoint::new(
            spec.clone(),
            token_file.clone(),
            namespace,
            entra.clone(),
            tokens.clone(),
            budget.clone(),
        )
        .serve(listener)
    };
    sandbox::keep_listening(
        task,
        networks,
        "the metadata endpoint",
        move || listen(address),
        serve,
    )
    .await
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
