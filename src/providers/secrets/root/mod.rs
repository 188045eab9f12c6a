//! The providers' half in the core. It calls no cloud, and reads nothing that one has sent.

pub(super) mod files;
pub(super) mod rehearsal;
pub(super) mod variables;

use anyhow::{Context, Result};

use super::access::{Access, AwsIdentity};
use super::messages::LoginRequest;
use crate::model::{limits, text};
use crate::providers::azure::root::binding::find_proxy;
use crate::providers::budget::PodBudget;
use crate::providers::keep::{Assignment, Retry, WAITING_POD_RETRY};
use crate::providers::wall::root::{Reply, Worker};

/// Each token is exchanged at once, so it has the shortest life that the API server gives.
const TOKEN_SECONDS: u64 = *limits::TOKEN_SECONDS.start();

fn clipped(reason: &str) -> String {
    text::clip(reason, limits::WORKER_REASON_CHARACTERS)
}

fn allow_hosts(worker: &Worker, access: &Access) {
    let mut servers = Vec::new();
    if let Ok(aws) = &access.aws {
        worker.allow_domain(&aws.dns_suffix);
        servers.extend(&aws.endpoint);
        if let AwsIdentity::PodIdentity { agent } = &aws.identity {
            servers.push(agent);
        }
    }
    if let Ok(azure) = &access.azure {
        worker.allow_domain(&azure.dns_suffix);
        servers.extend(&azure.endpoint);
        servers.push(&azure.authority);
    }
    for server in servers {
        worker.allow_server(server);
    }
}

async fn serve_login(
    work: Assignment<'_>,
    access: &Access,
    request: LoginRequest,
) -> Result<Reply> {
    let azure = || access.azure().map_err(anyhow::Error::msg);
    let audience = match request {
        LoginRequest::AwsToken => &access.aws().map_err(anyhow::Error::msg)?.audience,
        LoginRequest::AzureToken => &azure()?.audience,
        LoginRequest::BindingProxy => {
            let binding = azure()?
                .binding
                .as_ref()
                .context("the pod's plan has no binding")?;
            let proxy = find_proxy(work.services, binding).await?;
            work.services.worker.allow_server(&proxy.address);
            return Reply::of(&proxy);
        }
    };
    let pod = work.task.pod;
    let budget = PodBudget::of(pod);
    let request = || budget.call_api(work.services.cluster.token(pod, audience, TOKEN_SECONDS));
    let token = Retry::new(WAITING_POD_RETRY).within_grace(request).await?;
    Reply::of(&token.value)
}
