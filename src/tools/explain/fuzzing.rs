//! What the fuzzers need of `explain`, which calls every pure function that reads a pod.

use super::Explainer;
use super::manifests::Workload;
use super::mistakes::{Place, Vocabulary};
use crate::model::config::Config;
use crate::model::object::Objects;
use crate::model::pod::{Pod, ServiceAccount};

/// The patterns of all keys that Bookend reads under one configuration.
pub struct Keys(Vec<(String, Place)>);

impl Keys {
    pub fn of(config: &Config) -> Self {
        Self(Vocabulary::new(config).known)
    }

    pub fn patterns(&self) -> impl ExactSizeIterator<Item = &str> {
        self.0.iter().map(|(pattern, _)| pattern.as_str())
    }

    /// Sets the key with this number where it has an effect. `name` stands for a container or a secret in it.
    pub fn set(
        &self,
        number: usize,
        name: &str,
        value: String,
        pod: &mut Pod,
        account: &mut ServiceAccount,
    ) {
        let (pattern, place) = &self.0[number % self.0.len()];
        let pairs = match place {
            Place::PodLabel => &mut pod.metadata.labels,
            Place::PodAnnotation => &mut pod.metadata.annotations,
            Place::AccountAnnotation => &mut account.metadata.annotations,
        };
        pairs.insert(pattern.replace('*', name), value);
    }
}

/// The pod's entry in `explain`'s JSON.
pub fn explain(pod: &Pod, account: &ServiceAccount, config: &Config) -> serde_json::Value {
    let workload = Workload {
        kind: "Pod".into(),
        source: String::new(),
        pod: pod.clone(),
        outer: Vec::new(),
    };
    let explained = Explainer::new(Some(config)).explain(&workload, Some(account), &Objects::new());
    serde_json::json!(explained)
}
