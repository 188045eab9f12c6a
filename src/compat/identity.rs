//! Providers as an enum, and plans with a field for each provider's details.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::convert;
use crate::model::config::{self, Config, Namespaces};
use crate::model::pod::{Pod, ServiceAccount};
use crate::providers::plan::{self, Injection};
use crate::providers::token::TokenFile;
use crate::providers::{self, azure, vault};

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Provider {
    Azure,
    Aws,
    Vault,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Plan {
    Nothing(String),
    Refuse(String),
    Grant(Box<Grant>),
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Grant {
    pub reason: String,
    pub containers: BTreeMap<String, Injection>,
    pub passed_over: BTreeMap<String, String>,
    pub token: Option<TokenFile>,
    pub metadata: Option<azure::plan::EndpointSettings>,
    pub vault: Option<Box<vault::secrets::Secrets>>,
    pub notes: Vec<String>,
}

impl Provider {
    pub const ALL: [Self; 3] = [Self::Azure, Self::Aws, Self::Vault];

    pub fn name(self) -> &'static str {
        match self {
            Self::Azure => "azure",
            Self::Aws => "aws",
            Self::Vault => "vault",
        }
    }

    fn current(self, config: &Config) -> Box<dyn providers::Provider + '_> {
        providers::named(config, self.name())
    }

    pub fn namespaces(self, config: &Config) -> Option<&Namespaces> {
        let namespaces = match self {
            Self::Azure => &config.azure.namespaces,
            Self::Aws => &config.aws.namespaces,
            Self::Vault => &config.vault.namespaces,
        };
        self.current(config).is_on().then_some(namespaces)
    }

    pub fn settled(self, pod: &Pod, config: &Config) -> Option<Plan> {
        self.current(config).plan_without_account(pod).map(released)
    }

    pub fn any_needs_account(pod: &Pod, config: &Config) -> bool {
        providers::any_needs_account(pod, config)
    }

    pub fn plan(self, pod: &Pod, account: &ServiceAccount, config: &Config) -> Plan {
        released(self.current(config).plan_for(pod, account))
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl Plan {
    pub fn grant(&self) -> Option<&Grant> {
        match self {
            Self::Grant(grant) => Some(grant),
            Self::Nothing(_) | Self::Refuse(_) => None,
        }
    }
}

fn released(plan: plan::Plan) -> Plan {
    convert(&plan).unwrap_or_else(|error| Plan::Refuse(error.to_string()))
}

pub fn vault_plan(pod: &Pod, config: &config::Vault) -> Result<Plan, String> {
    vault::plan::plan(pod, config, &[])
        .map(released)
        .map_err(|mistake| mistake.why)
}
