//! Measures what NRI would have to send to a plugin that registers now.

use std::collections::HashMap;

use anyhow::Result;
use futures_util::{StreamExt, stream};
use serde_json::Value;

use super::wire::{self, ContainerState, SandboxState};
use super::{Cri, TIMEOUT};
use crate::clients::nri::split::{Forecast, NodeState, Object, splits};
use crate::host::gate_folder::GateFolder;
use crate::model::status::GateState;

/// What NRI tells of a pod or a container besides what is counted here: ids, names, resources and times.
const OTHER_FIELDS_BYTES: usize = 2 << 10;
/// A field's tag and length.
const FIELD_BYTES: usize = 4;
/// Stands for a container that is too large for CRI to describe.
const UNMEASURABLE_BYTES: usize = 4 << 20;
const CALLS_AT_ONCE: usize = 4;

/// The sizes of containers, by their ids. A container's size never changes, so each is asked for once.
#[derive(Default)]
pub(crate) struct Sizes(HashMap<String, usize>);

fn bytes_of_entries(entries: &[Vec<u8>]) -> usize {
    entries.iter().map(|entry| entry.len() + FIELD_BYTES).sum()
}

/// No less than the same data takes as protobuf, which has numbers where this counts keys.
pub(crate) fn bytes_of(value: &Value) -> usize {
    let content = match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(bytes_of).sum(),
        Value::Object(fields) => fields
            .iter()
            .map(|(key, value)| key.len() + FIELD_BYTES + bytes_of(value))
            .sum(),
        _ => FIELD_BYTES,
    };
    content + FIELD_BYTES
}

impl Cri {
    pub(crate) async fn forecast_registration(
        &self,
        sizes: &mut Sizes,
    ) -> Result<(NodeState, Forecast)> {
        let (_name, version) = self.version().await?;
        let state = self.measure(sizes).await?;
        let has_gate = GateFolder::on_node().state() != GateState::Absent;
        let forecast = match state.forecast(&version) {
            Forecast::Succeeds if has_gate && splits(&version) && state.would_put_gate_aside() => {
                Forecast::GateStandsAside
            }
            forecast => forecast,
        };
        Ok((state, forecast))
    }

    async fn measure(&self, sizes: &mut Sizes) -> Result<NodeState> {
        let ids = self.live_container_ids().await?;
        let unmeasured = ids.into_iter().filter(|id| !sizes.0.contains_key(id));
        self.measure_each(unmeasured.collect(), sizes).await?;
        // That may have taken a while, so the answer is of a second list.
        let (mut state, containers) = tokio::try_join!(self.sandboxes(), self.live_containers())?;
        let ids = containers.iter().map(|container| container.id.clone());
        let unmeasured = ids.filter(|id| !sizes.0.contains_key(id));
        self.measure_each(unmeasured.collect(), sizes).await?;

        let measured = containers.into_iter().filter_map(|container| {
            let sandbox = state.pods.iter().find(|pod| pod.id == container.sandbox_id);
            Some(Object {
                bytes: *sizes.0.get(&container.id)?,
                pod: sandbox.map(|pod| pod.pod.clone()).unwrap_or_default(),
                id: container.id,
            })
        });
        let containers: Vec<_> = measured.collect();
        let live = containers.iter();
        sizes.0 = live.map(|each| (each.id.clone(), each.bytes)).collect();
        state.containers = containers;
        Ok(state)
    }

    async fn sandboxes(&self) -> Result<NodeState> {
        let list: wire::ListWholeSandboxesResponse = self
            .ask("/runtime.v1.RuntimeService/ListPodSandbox", ())
            .await?;
        let object = |sandbox: wire::WholeSandbox| Object {
            id: sandbox.id,
            pod: format!("{}/{}", sandbox.metadata.namespace, sandbox.metadata.name),
            bytes: OTHER_FIELDS_BYTES
                + bytes_of_entries(&sandbox.labels)
                + bytes_of_entries(&sandbox.annotations),
        };
        let is_stopped = |sandbox: &&wire::WholeSandbox| sandbox.state() != SandboxState::Ready;
        Ok(NodeState {
            stopped_pods: list.items.iter().filter(is_stopped).count(),
            pods: list.items.into_iter().map(object).collect(),
            ..NodeState::default()
        })
    }

    /// NRI leaves out the others.
    async fn live_containers(&self) -> Result<Vec<wire::Container>> {
        let mut list: wire::ListContainersResponse = self
            .ask("/runtime.v1.RuntimeService/ListContainers", ())
            .await?;
        list.containers.retain(|container| {
            matches!(
                ContainerState::try_from(container.state),
                Ok(ContainerState::Created | ContainerState::Running)
            )
        });
        Ok(list.containers)
    }

    async fn live_container_ids(&self) -> Result<Vec<String>> {
        let containers = self.live_containers().await?.into_iter();
        Ok(containers.map(|container| container.id).collect())
    }

    async fn measure_each(&self, ids: Vec<String>, sizes: &mut Sizes) -> Result<()> {
        let calls = ids.into_iter().map(|id| async move {
            let bytes = self.container_bytes(&id).await;
            (id, bytes)
        });
        let mut answers = stream::iter(calls).buffer_unordered(CALLS_AT_ONCE);
        while let Some((id, bytes)) = answers.next().await {
            if let Some(bytes) = bytes? {
                sizes.0.insert(id, bytes);
            }
        }
        Ok(())
    }

    /// `None` for a container that has been removed.
    async fn container_bytes(&self, id: &str) -> Result<Option<usize>> {
        let request = wire::StatusRequest {
            id: id.into(),
            verbose: true,
        };
        let path = "/runtime.v1.RuntimeService/ContainerStatus";
        let response: wire::ContainerStatusResponse = match self.call(path, request, TIMEOUT).await
        {
            Ok(response) => response,
            Err(status) => {
                return match status.code() {
                    tonic::Code::NotFound => Ok(None),
                    tonic::Code::ResourceExhausted => Ok(Some(UNMEASURABLE_BYTES)),
                    _ => Err(self.failed(&status)),
                };
            }
        };
        let info = super::verbose_info(&response.info);
        // The runtime gives a container its image's labels too.
        let image = self.image_config(&response.status.image_ref).await?;
        let parts = [
            &info["runtimeSpec"],
            &info["config"]["labels"],
            &info["config"]["annotations"],
            &image["Labels"],
        ];
        let bytes: usize = parts.into_iter().map(bytes_of).sum();
        Ok(Some(bytes + OTHER_FIELDS_BYTES))
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use serde_json::json;

    use super::*;
    use crate::clients::nri::Container;

    #[test]
    fn variables_count_as_they_do_on_the_wire_however_json_escapes_them() {
        let env: Vec<_> = (0..1000)
            .map(|number| format!("V{number}={}", "<\"\u{1}".repeat(number)))
            .collect();
        let on_wire = Container {
            env: env.iter().cloned().map(String::into_bytes).collect(),
            ..Container::default()
        };
        let excess = bytes_of(&json!({"env": env})) - on_wire.encoded_len();
        assert!(excess < 2000, "{excess}");
    }
}
