//! Released methods that now have another name or shape.

use std::io;

use super::identity::Provider;
use crate::admission::policy::{Need, Policy};
use crate::clients::cri::Cri;
use crate::clients::nri::{Container, Sandbox};
use crate::host::gate_folder::GateFolder;
use crate::model::bucket::{Bucket, Rate};
use crate::providers::keep::Retry;
use crate::sidecars::process::Process;

impl Bucket {
    pub fn new((per_second, burst): (f64, f64)) -> Self {
        Self::with_rate(Rate { per_second, burst })
    }
}

impl Cri {
    pub async fn lacks_annotation(&self, id: &str, key: &str) -> anyhow::Result<bool> {
        let annotations = self.annotations(id).await?;
        Ok(annotations.is_some_and(|annotations| !annotations.contains_key(key)))
    }
}

impl GateFolder {
    pub fn save_policy(&self, policy: &Policy) -> io::Result<()> {
        self.write_policy(policy)
    }
}

impl Policy {
    pub fn need(&self, provider: Provider, pod: &Sandbox, container: &Container) -> Need {
        let rule = self
            .rules
            .iter()
            .find(|rule| rule.provider == provider.name());
        rule.map_or(Need::No, |rule| self.need_for(rule, pod, container))
    }

    pub fn guards(&self, pod: &Sandbox, container: &Container) -> Option<Provider> {
        let name = self.refusal_by_gate(pod, container, &[])?;
        Provider::ALL
            .into_iter()
            .find(|provider| provider.name() == name)
    }
}

impl Retry {
    pub async fn past_passing<T, F: Future<Output = anyhow::Result<T>>>(
        &mut self,
        call: impl Fn() -> F,
    ) -> anyhow::Result<T> {
        self.within_grace(call).await
    }
}

impl Process {
    pub fn heirs(&self, container: &str, signal: i32) -> Vec<Self> {
        self.descendants_to_signal(container, signal)
    }
}
