//! A model of containerd's answers to the daemon's CRI calls.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use prost::Message;
use serde_json::json;
use tokio::time::sleep;
use tonic::Status;

use super::promises;
use super::script::NAMESPACE;
use super::world::{PodState, Run, RunId, State, World, between, chance};
use crate::clients::cri::Runtime;
use crate::clients::cri::wire::{self, ContainerState, SandboxState};
use crate::model::pod::Pairs;
use crate::model::time::Moment;

pub(super) const VERSION: &str = "v2.3.4";
/// It is above the highest that Linux gives, so the daemon finds no process.
const NO_PROCESS: i32 = 5_000_000;

pub(super) struct Containerd(pub Arc<World>);

impl fmt::Debug for Containerd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the model of containerd")
    }
}

impl Runtime for Containerd {
    fn call(&self, method: &'static str, request: Bytes) -> BoxFuture<'_, Result<Bytes, Status>> {
        Box::pin(async move {
            // So that the node can change between two calls that belong together.
            if chance(0.2) {
                sleep(between(1, 20)).await;
            }
            if !*self.0.is_runtime_up.borrow() {
                return Err(Status::unavailable("connection refused"));
            }
            let name = method.rsplit('/').next().unwrap_or_default();
            if name == "StopContainer" {
                return self.stop(decode(request)).await.map(encode);
            }
            answer(&self.0.lock(), name, request)
        })
    }
}

impl Containerd {
    async fn stop(&self, request: wire::StopContainerRequest) -> Result<(), Status> {
        let id = RunId::parse(&request.id).unwrap();
        let has_ended = {
            let mut state = self.0.lock();
            find(&state, &request.id)?;
            promises::check_stop(&mut state, &id, request.timeout, self.0.has_faults);
            let (_, run) = find(&state, &request.id)?;
            run.stop_signal.cancel();
            run.has_ended.clone()
        };
        has_ended.cancelled().await;
        Ok(())
    }
}

fn decode<M: Message + Default>(request: Bytes) -> M {
    M::decode(request).unwrap()
}

fn encode(answer: impl Message) -> Bytes {
    answer.encode_to_vec().into()
}

fn answer(state: &State, method: &str, request: Bytes) -> Result<Bytes, Status> {
    Ok(match method {
        "Version" => encode(wire::VersionResponse {
            runtime_name: "containerd".into(),
            runtime_version: VERSION.into(),
        }),
        "ListPodSandbox" => encode(list_sandboxes(state, decode(request))),
        "ListContainers" => encode(list_containers(state, decode(request))),
        "ContainerStatus" => encode(status(state, &decode(request))?),
        "ImageStatus" => encode(wire::ImageStatusResponse::default()),
        "ExecSync" => {
            let request: wire::ExecSyncRequest = decode(request);
            let (pod, run) = find(state, &request.id)?;
            let is_ready = run.exit.is_none() && pod.ready_since(run).is_some();
            encode(wire::ExecSyncResponse {
                exit_code: (!is_ready).into(),
            })
        }
        other => panic!("the model has no {other}"),
    })
}

fn find<'a>(state: &'a State, id: &str) -> Result<(&'a PodState, &'a Run), Status> {
    let found = RunId::parse(id).and_then(|id| {
        let pod = state.pods.get(&id.uid)?;
        Some((pod, pod.runs.get(id.index)?))
    });
    found.ok_or_else(|| Status::not_found(id))
}

/// Only a pod's UID is among the labels that the model's containers have.
fn with_labels<'a>(state: &'a State, labels: &Pairs) -> Vec<&'a PodState> {
    match labels.get("io.kubernetes.pod.uid") {
        Some(uid) => Vec::from_iter(state.pods.get(uid)),
        None if labels.is_empty() => state.pods.values().collect(),
        None => Vec::new(),
    }
}

fn nanoseconds(moment: Moment) -> i64 {
    i64::try_from(moment.0).unwrap() * 1_000_000
}

fn shown_state(run: &Run) -> ContainerState {
    match run.started {
        _ if run.is_exit_shown => ContainerState::Exited,
        Some(_) => ContainerState::Running,
        None => ContainerState::Created,
    }
}

fn list_sandboxes(
    state: &State,
    request: wire::ListSandboxesRequest,
) -> wire::ListSandboxesResponse {
    let mut items = Vec::new();
    for pod in with_labels(state, &request.filter.unwrap_or_default().labels) {
        items.extend(pod.sandboxes.iter().map(|sandbox| wire::Sandbox {
            id: sandbox.id.clone(),
            metadata: wire::SandboxMetadata {
                name: pod.script.uid.clone(),
                uid: pod.script.uid.clone(),
                namespace: NAMESPACE.into(),
            },
            state: match sandbox.is_ready {
                true => SandboxState::Ready.into(),
                false => SandboxState::NotReady.into(),
            },
            created_at: nanoseconds(sandbox.created),
        }));
    }
    wire::ListSandboxesResponse { items }
}

fn list_containers(
    state: &State,
    request: wire::ListContainersRequest,
) -> wire::ListContainersResponse {
    let filter = request.filter.unwrap_or_default();
    let mut containers = Vec::new();
    for pod in with_labels(state, &filter.labels) {
        let runs = pod.runs.iter().enumerate();
        containers.extend(runs.map(|(index, run)| wire::Container {
            id: pod.id(index).to_string(),
            sandbox_id: pod.sandboxes[run.sandbox].id.clone(),
            metadata: wire::ContainerMetadata {
                name: pod.name(run.container).into(),
                attempt: run.attempt,
            },
            state: shown_state(run).into(),
            created_at: nanoseconds(run.created),
        }));
    }
    containers.retain(|found| {
        filter
            .state
            .is_none_or(|wanted| wanted.state == found.state)
    });
    wire::ListContainersResponse { containers }
}

fn status(
    state: &State,
    request: &wire::StatusRequest,
) -> Result<wire::ContainerStatusResponse, Status> {
    let (_, run) = find(state, &request.id)?;
    let exit = run.shown_exit();
    let info = request.verbose.then(|| {
        let spec = json!({"annotations": run.annotations, "process": {"args": run.command}});
        let info =
            json!({"pid": NO_PROCESS, "runtimeType": "io.containerd.runc.v2", "runtimeSpec": spec});
        ("info".into(), info.to_string())
    });
    Ok(wire::ContainerStatusResponse {
        status: wire::ContainerStatus {
            state: shown_state(run).into(),
            started_at: run.started.map_or(0, nanoseconds),
            finished_at: exit.map_or(0, |exit| nanoseconds(exit.at)),
            exit_code: exit.map_or(0, |exit| exit.code),
            ..wire::ContainerStatus::default()
        },
        info: info.into_iter().collect(),
    })
}
