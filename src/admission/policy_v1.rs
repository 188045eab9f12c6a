//! The gate's policy as version 0.1.0 stored it, with a key for each of its three providers and no rules.
//!
//! A gate is not restarted in an upgrade or a rollback. So the daemon still writes these keys for
//! an old gate, and a new gate makes its rules from them where an old daemon wrote the file.

use serde::{Deserialize, Serialize};

use super::policy::{Daemon, Policy, Rule, StartRule};
use crate::model::config::{Config, Mode, Namespaces};

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct FirstKeys {
    azure: Namespaces,
    aws: Namespaces,
    vault: Namespaces,
    aws_prefix: String,
}

impl Default for FirstKeys {
    fn default() -> Self {
        let mut keys = Self::of(&Config::default());
        keys.vault = Namespaces::default();
        keys
    }
}

impl FirstKeys {
    pub(super) fn of(config: &Config) -> Self {
        let served = |is_on, namespaces: &Namespaces| {
            if is_on {
                namespaces.clone()
            } else {
                Namespaces::none()
            }
        };
        Self {
            azure: served(config.azure.enabled, &config.azure.namespaces),
            aws: served(config.aws.enabled, &config.aws.namespaces),
            vault: served(config.vault.address.is_some(), &config.vault.namespaces),
            aws_prefix: config.aws.annotation_prefix.clone(),
        }
    }

    pub(super) fn rules(&self) -> Vec<Rule> {
        let mut config = Config::default();
        config.aws.annotation_prefix = self.aws_prefix.clone();
        let mut rules = Policy::of(&config).rules;
        for rule in &mut rules {
            match rule.provider.as_str() {
                "azure" => rule.namespaces = self.azure.clone(),
                "aws" => rule.namespaces = self.aws.clone(),
                "vault" => rule.namespaces = self.vault.clone(),
                _ => {}
            }
        }
        rules
    }
}

/// A policy file of any release.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Stored {
    #[serde(default)]
    mode: Mode,
    #[serde(default)]
    enforce_namespaces: Vec<String>,
    #[serde(default = "Namespaces::none")]
    fail_closed: Namespaces,
    rules: Option<Vec<Rule>>,
    #[serde(default)]
    start: StartRule,
    daemon: Option<Daemon>,
    max_container_size: Option<usize>,
    #[serde(flatten)]
    first_keys: FirstKeys,
}

impl From<Stored> for Policy {
    fn from(stored: Stored) -> Self {
        Self {
            mode: stored.mode,
            enforce_namespaces: stored.enforce_namespaces,
            fail_closed: stored.fail_closed,
            rules: stored.rules.unwrap_or_else(|| stored.first_keys.rules()),
            start: stored.start,
            daemon: stored.daemon,
            max_container_size: stored.max_container_size,
            first_keys: stored.first_keys,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn with_no_policy_the_gate_takes_every_provider_to_be_on() {
        let config = crate::providers::assumed_config(&Default::default(), &Default::default());
        let want = Policy {
            fail_closed: Namespaces::none(),
            ..Policy::of(&config)
        };
        assert_eq!(Policy::default(), want);
    }

    #[test]
    fn each_release_reads_the_others_policy() {
        let first_release = json!({
            "mode": "enforce",
            "azure": {"include": ["team-*"], "exclude": []},
            "aws": {"include": ["*"], "exclude": []},
            "vault": {"include": [], "exclude": []},
            "failClosed": {"include": ["*"], "exclude": ["kube-system"]},
            "awsPrefix": "example.com",
        });
        let config =
            b"{azure: {namespaces: {include: [team-*]}}, aws: {annotationPrefix: example.com}}";
        let policy = Policy::of(&crate::model::config::parse(config).unwrap());
        assert_eq!(Policy::deserialize(&first_release).unwrap(), policy);

        let written: Value = serde_json::to_value(&policy).unwrap();
        for (key, value) in first_release.as_object().unwrap() {
            assert_eq!(&written[key], value, "{key}");
        }
        assert_eq!(Policy::deserialize(&written).unwrap(), policy);
    }
}
