//! What Azure's webhook would give a pod. Pure.

use std::net::SocketAddrV4;

use serde::{Deserialize, Serialize};

use super::{BOUND, ENDPOINT};
use crate::model::config::{self, Address, AzureTokenPath};
use crate::model::pod::{Container, OPT_IN, Pod, ServiceAccount, is_on};
use crate::model::text;
use crate::providers::mistake::Mistake;
use crate::providers::plan::{Grant, Injection, Plan, all_are_served, checked, token_mount};
use crate::providers::token::TokenFile;

pub const USE: &str = "azure.workload.identity/use";
pub const CLIENT_ID: &str = "azure.workload.identity/client-id";
pub const TENANT_ID: &str = "azure.workload.identity/tenant-id";
pub const EXPIRATION: &str = "azure.workload.identity/service-account-token-expiration";
pub const SKIP: &str = "azure.workload.identity/skip-containers";
pub const PROXY: &str = "azure.workload.identity/inject-proxy-sidecar";
pub const PROXY_PORT: &str = "azure.workload.identity/proxy-sidecar-port";
pub const BINDING: &str = "azure.workload.identity/use-identity-binding";

pub const TOKEN_VARIABLE: &str = "AZURE_FEDERATED_TOKEN_FILE";
/// The variables that the webhook always sets beside that one. It leaves out a client id that the account lacks.
const WEBHOOK_VARIABLES: [&str; 2] = ["AZURE_TENANT_ID", "AZURE_AUTHORITY_HOST"];
/// And those that it adds for an identity binding.
const BINDING_VARIABLES: [&str; 3] = [
    "AZURE_KUBERNETES_TOKEN_PROXY",
    SNI_VARIABLE,
    "AZURE_KUBERNETES_CA_FILE",
];
pub(super) const SNI_VARIABLE: &str = "AZURE_KUBERNETES_SNI_NAME";
/// The certificates that vouch for a binding's proxy, in the provider's folder.
pub(super) const AUTHORITY_FILE: &str = "ca-cert/ca.crt";
const PROXY_CONTAINERS: [&str; 2] = ["azwi-proxy", "azwi-proxy-init"];
const LEGACY_MOUNT: &str = "/var/run/secrets/azure/tokens";
const CURRENT_MOUNT: &str = "/var/run/secrets/azure/wi";
const TOKEN_NAME: &str = "azure-identity-token";

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct EndpointSettings {
    pub address: SocketAddrV4,
    pub authority: Address,
    pub tenant: String,
    /// Used when a request names none. May be empty.
    pub client: String,
}

/// Why the pod gets nothing, whatever its ServiceAccount says.
pub(super) fn passes_over(pod: &Pod) -> Option<String> {
    if !is_on(&pod.metadata.labels, USE) && !is_on(&pod.metadata.labels, OPT_IN) {
        return Some(format!("the pod lacks the label {USE}: \"true\""));
    }
    let served = |container: &Container| {
        has_own_token(container) && WEBHOOK_VARIABLES.iter().all(|name| container.sets(name))
    };
    (all_are_served(pod, SKIP, served) && !wants_endpoint(pod))
        .then(|| "the webhook has served this pod".into())
}

/// Whether the container has the webhook's volume and the variable that names it, from the webhook or written by hand.
fn has_own_token(container: &Container) -> bool {
    container.sets(TOKEN_VARIABLE) && container.mounts_volume(is_webhooks_volume)
}

pub(crate) fn is_webhooks_volume(name: &str) -> bool {
    name == TOKEN_NAME || name.starts_with("azure-workload-identity-reserved-")
}

/// In a pod without the label, such a volume is its author's own.
pub(super) fn set_aside_webhook(pod: &mut Pod) -> bool {
    if !is_on(&pod.metadata.labels, USE) {
        return false;
    }
    let had_proxy = pod.annotation(PROXY).is_some() && pod.remove_containers(&PROXY_CONTAINERS);
    let [tenant, authority] = WEBHOOK_VARIABLES;
    let mut variables = vec![TOKEN_VARIABLE, "AZURE_CLIENT_ID", tenant, authority];
    variables.extend(BINDING_VARIABLES);
    pod.remove_volumes(is_webhooks_volume, &variables) || had_proxy
}

/// Where the webhook puts the token: up to its v1.5, and from v1.6.
pub(crate) fn token_files() -> [String; 2] {
    [
        format!("{LEGACY_MOUNT}/{TOKEN_NAME}"),
        format!("{CURRENT_MOUNT}/token/{TOKEN_NAME}"),
    ]
}

/// As with the webhook, the annotation's presence is what counts, even with the value `false`.
fn wants_endpoint(pod: &Pod) -> bool {
    pod.annotation(PROXY).is_some()
        && PROXY_CONTAINERS
            .iter()
            .all(|name| pod.container(name).is_none())
}

pub(super) fn plan(
    pod: &Pod,
    account: &ServiceAccount,
    config: &config::Azure,
) -> Result<Plan, Mistake> {
    let client = checked(CLIENT_ID, account.annotation(CLIENT_ID).unwrap_or_default())?;
    let tenant = checked(
        TENANT_ID,
        account.annotation(TENANT_ID).unwrap_or(&config.tenant_id),
    )?;
    let labelled = is_on(&pod.metadata.labels, USE);
    if !labelled && client.is_empty() {
        return Ok(Plan::Nothing(format!(
            "the ServiceAccount {} has no {CLIENT_ID}",
            pod.account_name()
        )));
    }
    let binding = binding(pod, config)?;
    if binding.is_some() && wants_endpoint(pod) {
        return Err(Mistake::needs_webhook(format!(
            "{PROXY}: Bookend's metadata endpoint does not work with {BINDING};"
        )));
    }
    let mut grant = Grant {
        reason: format!(
            "the pod has the label {}",
            if labelled { USE } else { OPT_IN }
        ),
        token: Some(TokenFile::new(
            pod,
            binding.map_or(&config.audience, |binding| &binding.audience),
            expiration(pod, account)?,
            &format!("azure/token/{TOKEN_NAME}"),
        )),
        ..Grant::default()
    };
    if wants_endpoint(pod) {
        grant.set_detail(ENDPOINT, &endpoint_settings(pod, client, tenant, config)?)?;
    }
    if client.is_empty() {
        grant.notes.push(format!(
            "no AZURE_CLIENT_ID: the ServiceAccount {} has no {CLIENT_ID}",
            pod.account_name()
        ));
    }
    if tenant.is_empty() {
        grant.notes.push(format!(
            "no AZURE_TENANT_ID: set azure.tenantId, or {TENANT_ID} on the ServiceAccount"
        ));
    }
    let [legacy_file, current_file] = token_files();
    let token_file = match config.token_path {
        AzureTokenPath::Legacy => legacy_file,
        AzureTokenPath::Current => current_file,
    };
    let authority = config.authority();
    let mut variables = vec![
        ("AZURE_CLIENT_ID", client),
        ("AZURE_TENANT_ID", tenant),
        (TOKEN_VARIABLE, &token_file),
        ("AZURE_AUTHORITY_HOST", &authority),
    ];
    let token_proxy = config.identity_binding.token_proxy.to_string();
    let ca_file = format!("{CURRENT_MOUNT}/{AUTHORITY_FILE}");
    if let Some(binding) = binding {
        let values = [&token_proxy, &binding.sni_name, &ca_file].map(String::as_str);
        variables.extend(BINDING_VARIABLES.into_iter().zip(values));
        grant.set_detail(BOUND, binding)?;
    }
    grant.serve(pod, SKIP, |container| {
        let missing = variables
            .iter()
            .filter(|(name, value)| !value.is_empty() && !container.sets(name));
        let layouts = [(LEGACY_MOUNT, "azure/token"), (CURRENT_MOUNT, "azure")];
        let mounts = layouts
            .iter()
            .filter_map(|(at, source)| token_mount(container, at, source));
        Injection {
            env: missing
                .map(|(name, value)| ((*name).into(), (*value).into()))
                .collect(),
            mounts: mounts.filter(|_| !has_own_token(container)).collect(),
            ..Injection::default()
        }
    });
    Ok(Plan::Grant(grant.into()))
}

/// The settings of identity bindings, if the pod asks for one.
pub(crate) fn binding<'a>(
    pod: &Pod,
    config: &'a config::Azure,
) -> Result<Option<&'a config::IdentityBinding>, String> {
    let settings = &config.identity_binding;
    match is_on(&pod.metadata.annotations, BINDING) {
        true if settings.sni_name.is_empty() => Err(format!(
            "{BINDING} needs azure.identityBinding.sniName in Bookend's configuration"
        )),
        is_asked_for => Ok(is_asked_for.then_some(settings)),
    }
}

fn expiration(pod: &Pod, account: &ServiceAccount) -> Result<u64, String> {
    let sources = [
        ("pod", pod.annotation(EXPIRATION).map(str::trim)),
        ("ServiceAccount", account.annotation(EXPIRATION)),
    ];
    let given = sources
        .into_iter()
        .find_map(|(owner, value)| Some((owner, value.filter(|v| !v.is_empty())?)));
    let Some((owner, value)) = given else {
        return Ok(3600);
    };
    value.parse().ok().filter(|seconds| (3600..=86_400).contains(seconds)).ok_or_else(|| {
        format!(
            "{EXPIRATION} on the {owner} is {}, and must be a number of seconds from 3600 to 86400",
            text::quote(value)
        )
    })
}

fn endpoint_settings(
    pod: &Pod,
    client: &str,
    tenant: &str,
    config: &config::Azure,
) -> Result<EndpointSettings, String> {
    if pod.spec.host_network {
        return Err(format!(
            "{PROXY} cannot work with hostNetwork, where it would redirect the whole node's metadata calls; remove one of the two"
        ));
    }
    // The port is not used, since the endpoint takes none that an app may want. But the webhook would refuse this pod.
    if let Some(port) = pod
        .annotation(PROXY_PORT)
        .filter(|port| port.trim().parse::<i32>().is_err())
    {
        return Err(format!(
            "{PROXY_PORT} is {}, which is not a number; remove it",
            text::quote(port)
        ));
    }
    if !tenant.starts_with(|c: char| c.is_ascii_alphanumeric())
        || tenant.contains(['/', '\\', '?', '#', '%'])
    {
        return Err(format!(
            "{PROXY} needs a tenant, and {} is none: set azure.tenantId, or {TENANT_ID} on the ServiceAccount",
            text::quote(tenant)
        ));
    }
    Ok(EndpointSettings {
        address: config.metadata_address,
        authority: config.authority().parse()?,
        tenant: tenant.into(),
        client: client.into(),
    })
}
