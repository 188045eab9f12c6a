//! The providers of identity and secrets, a folder for each.
//!
//! `every_provider!` is the only list of them. Everything above this layer loops over that list, and names
//! no provider. `CONTRIBUTING.md` says how to add one.

pub(crate) mod aws;
pub(crate) mod azure;
#[cfg(node)]
pub(crate) mod budget;
#[cfg(node)]
mod by_type;
mod defined;
#[cfg(feature = "example-provider")]
mod example;
mod gcp;
mod interface;
#[cfg(node)]
pub(crate) mod keep;
pub(crate) mod mistake;
#[cfg(node)]
mod names;
pub(crate) mod plan;
pub(crate) mod questions;
mod references;
mod removed;
pub(crate) mod secrets;
#[cfg(node)]
mod services;
pub(crate) mod token;
mod trigger;
pub(crate) mod vault;
pub(crate) mod vault_env;
#[cfg(node)]
pub(crate) mod wall;

use std::borrow::Cow;

pub(crate) use self::interface::{
    Change, Check, Description, Explainer, Keeper, Keys, Planner, Prerequisites, Provider, Review,
    Sample, Scope, Selector,
};
#[cfg(node)]
pub(crate) use self::services::Services;
pub(crate) use self::trigger::Trigger;
use crate::model::config::Config;
use crate::model::pod::{Pod, ServiceAccount};

/// The providers, in the order in which they are shown, each as one of its traits.
///
/// A program holds all the code of each trait that it makes such a list of. So the helper makes one of `Selector` only.
macro_rules! every_provider {
    ($config:ident as $trait:ident) => {{
        let mut providers: Vec<Box<dyn $trait>> = vec![
            Box::new(azure::Azure(&$config.azure)),
            Box::new(aws::Aws(&$config.aws)),
            Box::new(vault::Vault($config)),
            Box::new(vault_env::VaultEnv($config)),
            Box::new(gcp::Gcp(&$config.gcp)),
            #[cfg(feature = "example-provider")]
            Box::new(example::Example),
        ];
        for definition in &$config.providers {
            providers.push(Box::new(defined::Defined(definition)));
        }
        // These come last, so that an older definition with one of their names keeps it while they are off.
        providers.push(Box::new(secrets::SecretVariables($config)));
        providers.push(Box::new(secrets::SecretFiles($config)));
        providers
    }};
}

/// Every provider, whether it is on or off.
pub(crate) fn every(config: &Config) -> Vec<Box<dyn Provider + '_>> {
    every_provider!(config as Provider)
}

/// What the gate knows of each provider in [`listed`].
pub(crate) fn selectors(config: &Config) -> Vec<Box<dyn Selector + '_>> {
    let mut selectors = every_provider!(config as Selector);
    selectors.retain(|selector| selector.is_listed());
    selectors
}

/// The providers that are shown and run.
pub(crate) fn listed(config: &Config) -> Vec<Box<dyn Provider + '_>> {
    let mut providers = every(config);
    providers.retain(|provider| provider.is_listed());
    providers
}

/// Those, and any other that the pod asks for or that a webhook has served it with.
pub(crate) fn for_pod<'a>(
    config: &'a Config,
    unserved: &Unserved<'_>,
) -> Vec<Box<dyn Provider + 'a>> {
    let mut providers = every(config);
    providers.retain(|provider| {
        let was_served = unserved
            .served_by
            .iter()
            .any(|name| name == provider.name());
        provider.is_listed()
            || was_served
            || provider.is_asked_by(&unserved.pod)
            || !provider.warnings(&unserved.pod).is_empty()
            || !provider.faults(&unserved.pod).is_empty()
    });
    providers
}

/// A name that the configuration lacks is that of a provider which has been removed from it.
pub(crate) fn named<'a>(config: &'a Config, name: &str) -> Box<dyn Provider + 'a> {
    let found = every(config)
        .into_iter()
        .find(|provider| provider.name() == name);
    found.unwrap_or_else(|| Box::new(removed::Removed(name.into())))
}

/// The usual audience of each provider that is on.
pub(crate) fn configured_audiences(config: &Config) -> Vec<String> {
    let all = listed(config);
    let on = all.iter().filter(|provider| provider.is_on());
    on.filter_map(|provider| provider.audience().map(String::from))
        .collect()
}

/// The audiences that the chart lets nodes ask for, with this configuration.
pub(crate) fn audiences(config: &Config) -> Vec<String> {
    let mut audiences = configured_audiences(config);
    if config.aws.enabled {
        audiences.push(aws::plan::AGENT_AUDIENCE.into());
    }
    let binding = &config.azure.identity_binding;
    if config.azure.enabled && !binding.sni_name.is_empty() {
        audiences.push(binding.audience.clone());
    }
    audiences
}

/// Whether any provider's plan for the pod depends on its ServiceAccount.
pub(crate) fn any_needs_account(pod: &Pod, config: &Config) -> bool {
    listed(config)
        .iter()
        .any(|provider| provider.plan_without_account(pod).is_none())
}

/// A pod as it would be if its webhooks were gone.
pub(crate) struct Unserved<'a> {
    pub pod: Cow<'a, Pod>,
    /// The providers whose webhooks had served it.
    pub served_by: Vec<String>,
}

impl<'a> Unserved<'a> {
    pub(crate) fn as_it_is(pod: &'a Pod) -> Self {
        Self {
            pod: Cow::Borrowed(pod),
            served_by: Vec::new(),
        }
    }
}

pub(crate) fn without_webhooks<'a>(pod: &'a Pod, config: &Config) -> Unserved<'a> {
    let mut copy = pod.clone();
    let mut served_by = Vec::new();
    for provider in every(config) {
        if provider.set_aside_webhook(&mut copy) {
            served_by.push(provider.name().to_owned());
        }
    }
    if served_by.is_empty() {
        return Unserved::as_it_is(pod);
    }
    Unserved {
        pod: Cow::Owned(copy),
        served_by,
    }
}

/// The default configuration, with every provider on. It stands in where there is no configuration.
pub(crate) fn assumed_config(pod: &Pod, account: &ServiceAccount) -> Config {
    let defaults = Config::default();
    let mut assumed = defaults.clone();
    for provider in every(&defaults) {
        provider.assume_on(pod, account, &mut assumed);
    }
    assumed
}

#[cfg(test)]
mod tests;
