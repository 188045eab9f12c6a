//! Where the node finds the proxy of identity bindings, and who vouches for it.

use anyhow::{Result, anyhow, ensure};

use crate::clients::tls;
use crate::model::config::IdentityBinding;
use crate::providers::Services;
use crate::providers::azure::NAME;
use crate::providers::azure::messages::BindingProxy;
use crate::providers::azure::plan::AUTHORITY_FILE;
use crate::providers::keep::{Assignment, Retry, WAITING_POD_RETRY};

/// Unless the settings say otherwise, the proxy is at the API server's address, and the cluster's authority vouches for it.
pub(crate) async fn find_proxy(
    services: &Services,
    binding: &IdentityBinding,
) -> Result<BindingProxy> {
    let (api_server, of_cluster) = services.cluster.location().await?;
    let address = match &binding.token_proxy_from_node {
        Some(address) => address.clone(),
        None => api_server.parse().map_err(|why: String| anyhow!(why))?,
    };
    let pem = match &binding.ca_file {
        Some(file) => String::from_utf8_lossy(&tls::read(file)?).into_owned(),
        None => of_cluster,
    };
    let authority = tls::only_certificates(&pem);
    ensure!(
        !authority.is_empty(),
        "azure.identityBinding.caFile has no PEM certificate"
    );
    Ok(BindingProxy { address, authority })
}

/// Puts the proxy's authority where the pod's containers mount it.
pub(super) async fn write_authority(work: Assignment<'_>, binding: &IdentityBinding) {
    let write = || async {
        let proxy = find_proxy(work.services, binding).await?;
        let path = format!("{NAME}/{AUTHORITY_FILE}");
        work.task.write_public(&path, proxy.authority.as_bytes())
    };
    Retry::new(WAITING_POD_RETRY)
        .until_ok(work.task.report, write)
        .await;
}
