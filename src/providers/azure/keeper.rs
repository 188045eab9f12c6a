//! Keeps a pod's token file, and its metadata endpoint if it has one.

use std::convert::Infallible;

use tracing::Instrument;

use super::endpoint::{self, entra::Entra};
use crate::providers::keep::Assignment;

pub(super) async fn keep(work: Assignment<'_>, provider: &str) -> Infallible {
    let token = work.keep_token(provider);
    let (Some(settings), Some(file)) = (super::endpoint_of(work.grant), &work.grant.token) else {
        return token.await;
    };
    let token_path = work.task.folder.path.join(&file.file);
    let entra = work
        .services
        .shared(|| Entra::new(work.services.config.clone()));
    let span = tracing::warn_span!("endpoint", pod = work.task.pod.full_name());
    let endpoint = endpoint::keep(
        work.task,
        &settings,
        token_path,
        &entra,
        work.network.clone(),
    );
    tokio::select! {
        never = token => never,
        never = Box::pin(endpoint.instrument(span)) => never,
    }
}
