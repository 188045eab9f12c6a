//! As whom a pod's secrets are read, and from which hosts. Pure.
//!
//! The identity is always the pod's own. A pod's author chooses only a region or a key vault's name in a host.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::reference::{Secret, VaultSecret};
use crate::model::config::{Address, Config, IdentityBinding, Namespaces};
use crate::model::pod::{Pod, ServiceAccount};
use crate::model::text;
use crate::providers::aws::partition::Partition;
use crate::providers::aws::plan::Kind;
use crate::providers::plan::{Plan, checked};
use crate::providers::{Provider, aws, azure};

/// For each cloud, the pod's way in or why it has none.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct Access {
    pub aws: Result<Aws, String>,
    pub azure: Result<Azure, String>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Aws {
    pub identity: AwsIdentity,
    pub audience: String,
    /// The operator's. It may be empty.
    pub region: String,
    pub dns_suffix: String,
    pub fips: bool,
    pub endpoint: Option<Address>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum AwsIdentity {
    Role { arn: String, session: String },
    PodIdentity { agent: Address },
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Azure {
    pub client: String,
    pub tenant: String,
    pub audience: String,
    pub authority: Address,
    pub binding: Option<IdentityBinding>,
    pub dns_suffix: String,
    pub endpoint: Option<Address>,
}

impl Access {
    pub(super) fn of(pod: &Pod, account: &ServiceAccount, config: &Config) -> Self {
        Self {
            aws: Aws::of(pod, account, config),
            azure: Azure::of(pod, account, config),
        }
    }

    pub(super) fn aws(&self) -> Result<&Aws, String> {
        self.aws.as_ref().map_err(String::clone)
    }

    pub(super) fn azure(&self) -> Result<&Azure, String> {
        self.azure.as_ref().map_err(String::clone)
    }

    pub(super) fn audiences(&self) -> impl Iterator<Item = String> {
        let of_aws = self.aws.iter().map(|aws| aws.audience.clone());
        of_aws.chain(self.azure.iter().map(|azure| azure.audience.clone()))
    }

    /// The host that has the secret, or why the pod cannot read it.
    pub(super) fn host(&self, secret: &Secret) -> Result<String, String> {
        match secret {
            Secret::SecretsManager(secret) => self.aws()?.host("secretsmanager", &secret.region),
            Secret::ParameterStore(parameter) => self.aws()?.host("ssm", &parameter.region),
            Secret::KeyVault(secret) => self.azure()?.host(secret),
        }
    }
}

/// The operator's endpoint stands in for every host of its cloud.
pub(super) fn address(endpoint: Option<&Address>, host: &str) -> Result<Address, String> {
    endpoint
        .cloned()
        .map_or_else(|| format!("https://{host}").parse(), Ok)
}

impl Aws {
    fn of(pod: &Pod, account: &ServiceAccount, whole: &Config) -> Result<Self, String> {
        let config = &whole.aws;
        check_scope("aws", config.secrets.enabled, &config.namespaces, pod)?;
        let (identity, audience) = aws_identity(pod, account, whole)?;
        let dns_suffix = match config.dns_suffix.as_str() {
            "" => Partition::of(&config.region).dns_suffix,
            own => own,
        };
        Ok(Self {
            identity,
            audience: audience.into(),
            region: config.region.clone(),
            dns_suffix: dns_suffix.into(),
            fips: config.fips,
            endpoint: config.endpoint_url.clone(),
        })
    }

    pub(super) fn host(&self, service: &str, region: &str) -> Result<String, String> {
        let partition = Partition::of(&self.region).name;
        if Partition::of(region).name != partition {
            return Err(format!(
                "{region} is not in {partition}, the partition of aws.region"
            ));
        }
        // In GovCloud, the usual hosts of the other two are their FIPS ones.
        let has_own_host = partition != "aws-us-gov" || service == "secretsmanager";
        let fips = if self.fips && has_own_host {
            "-fips"
        } else {
            ""
        };
        Ok(format!("{service}{fips}.{region}.{}", self.dns_suffix))
    }
}

/// Also gives its token's audience.
fn aws_identity<'a>(
    pod: &'a Pod,
    account: &'a ServiceAccount,
    whole: &'a Config,
) -> Result<(AwsIdentity, &'a str), String> {
    let config = &whole.aws;
    let by_agent = || {
        let agent = config.pod_identity.agent_url.clone();
        Ok((
            AwsIdentity::PodIdentity { agent },
            aws::plan::AGENT_AUDIENCE,
        ))
    };
    if aws::plan::has_agents_token(pod) {
        return by_agent();
    }
    let is_given = check_given(&aws::Aws(config), pod, account, aws::plan::TOKEN_VARIABLE);
    is_given.map_err(|why| format!("the pod has no AWS identity: {why}"))?;
    let of_account = match aws::plan::kind(pod, account, config)? {
        Ok(Kind::PodIdentity) if pod.volume(aws::plan::VOLUME).is_none() => return by_agent(),
        Ok(Kind::Role(arn)) => Some(arn),
        _ => None,
    };
    let arn = common_value(pod, aws::plan::ROLE_VARIABLE, of_account.as_deref())?;
    let session = pod.values_of("AWS_ROLE_SESSION_NAME").next();
    let session = match session.filter(|name| text::is_made_of(name, 2..=64, "_+=,.@-")) {
        Some(own) => own.into(),
        None => format!("bookend-{}", pod.metadata.name)
            .chars()
            .take(64)
            .collect(),
    };
    let audience = match projected_audience(pod, |name| name == aws::plan::VOLUME) {
        Some(audience) => audience,
        None => aws::plan::audience(account, config)?,
    };
    Ok((AwsIdentity::Role { arn, session }, audience))
}

impl Azure {
    fn of(pod: &Pod, account: &ServiceAccount, whole: &Config) -> Result<Self, String> {
        let config = &whole.azure;
        check_scope("azure", config.secrets.enabled, &config.namespaces, pod)?;
        let is_given = check_given(
            &azure::Azure(config),
            pod,
            account,
            azure::plan::TOKEN_VARIABLE,
        );
        is_given.map_err(|why| format!("the pod has no Azure identity: {why}"))?;
        let binding = azure::plan::binding(pod, config)?;
        let usual_audience = binding.map_or(&config.audience, |binding| &binding.audience);
        let audience = projected_audience(pod, azure::plan::is_webhooks_volume);
        let tenant = account
            .annotation(azure::plan::TENANT_ID)
            .unwrap_or(&config.tenant_id);
        Ok(Self {
            client: common_value(
                pod,
                "AZURE_CLIENT_ID",
                account.annotation(azure::plan::CLIENT_ID),
            )?,
            tenant: common_value(pod, "AZURE_TENANT_ID", Some(tenant))?,
            audience: audience.unwrap_or(usual_audience).into(),
            authority: config.authority().parse()?,
            binding: binding.cloned(),
            dns_suffix: config.key_vault_suffix().unwrap_or_default().into(),
            endpoint: config.secrets.endpoint_url.clone(),
        })
    }

    pub(super) fn host(&self, secret: &VaultSecret) -> Result<String, String> {
        let ours = &self.dns_suffix;
        match &secret.suffix {
            Some(other) if other != ours => Err(format!(
                "its SecretUri is under {other}, and this cluster's key vaults are under {ours}"
            )),
            _ => Ok(format!("{}.{ours}", secret.vault)),
        }
    }
}

fn check_scope(
    cloud: &str,
    is_enabled: bool,
    namespaces: &Namespaces,
    pod: &Pod,
) -> Result<(), String> {
    let namespace = &pod.metadata.namespace;
    if !is_enabled {
        Err(format!("{cloud}.secrets.enabled is false"))
    } else if !namespaces.has(namespace) {
        Err(format!("{cloud}.namespaces leaves out {namespace}"))
    } else {
        Ok(())
    }
}

/// Fails unless Bookend gives the pod this identity, or a container has its token's variable, as from a webhook.
fn check_given(
    provider: &dyn Provider,
    pod: &Pod,
    account: &ServiceAccount,
    token_variable: &str,
) -> Result<(), String> {
    if pod
        .all_containers()
        .any(|container| container.sets(token_variable))
    {
        return Ok(());
    }
    match provider.plan_for(pod, account) {
        Plan::Grant(_) => Ok(()),
        Plan::Nothing(why) => Err(why),
        Plan::Refuse(mistake) => Err(mistake.why),
    }
}

/// The value that all containers have, from their `env` or else by default. Where they differ, it is the default.
fn common_value(pod: &Pod, variable: &str, default: Option<&str>) -> Result<String, String> {
    let default = default.filter(|value| !value.is_empty());
    let of_each = pod
        .all_containers()
        .filter_map(|container| container.value_of(variable).or(default));
    let values = BTreeSet::from_iter(of_each);
    match (values.first(), values.len(), default) {
        (Some(&value), 1, _) | (_, _, Some(value)) => Ok(checked(variable, value)?.into()),
        (None, ..) => Err(format!(
            "the pod has no {variable}, from its ServiceAccount or in its env"
        )),
        _ => Err(format!(
            "the pod's containers differ in their {variable}, and its ServiceAccount does not settle that"
        )),
    }
}

/// The audience of the token that a webhook has projected.
fn projected_audience(pod: &Pod, is_webhooks: impl Fn(&str) -> bool) -> Option<&str> {
    let volume = pod
        .spec
        .volumes
        .iter()
        .find(|volume| is_webhooks(&volume.name))?;
    let mut sources = volume.projected.sources.iter();
    let token = sources.find_map(|source| source.service_account_token.as_ref())?;
    // With none, the token would be good for the API server.
    Some(token.audience.as_str()).filter(|audience| !audience.is_empty())
}
