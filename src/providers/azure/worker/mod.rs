//! Azure's managed-identity endpoint, served from inside each pod's network namespace in place of the proxy sidecar.

mod cache;
pub(crate) mod entra;
pub(crate) mod route;
mod server;

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Result;
use tracing::Instrument;

use self::entra::Entra;
use self::server::Endpoint;
use super::messages::Request;
use super::plan::EndpointSettings as Settings;
use crate::providers::budget::PodBudget;
use crate::providers::wall::worker::WorkerTask;
use crate::providers::wall::worker::server::keep_listening;

pub(super) async fn work(task: WorkerTask<'_>) -> Result<Infallible> {
    let settings: Settings = task.work()?;
    let services = task.services;
    let new_entra = || Entra::with_outside(services.config.clone(), services.outside.clone());
    let entra = services.shared.get(new_entra);
    let tokens = Arc::new(cache::Cache::default());
    let budget = PodBudget::of(task.pod);
    let serve = |listener| {
        let endpoint = Endpoint::new(
            settings.clone(),
            task.core.clone(),
            entra.clone(),
            tokens.clone(),
            budget.clone(),
        );
        endpoint.serve(listener)
    };
    let listening = keep_listening(task.core, Request::Listen, task.sandbox.clone(), serve);
    let span = tracing::warn_span!("endpoint", pod = task.pod.full_name());
    Ok(listening.instrument(span).await)
}
