//! The calls to the container runtime: list, status, stop and exec.

pub(crate) mod handlers;
mod placeholder;
mod runtime;
pub(crate) mod sizes;
pub(crate) mod wire;

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::future::try_join_all;
use prost::Message;
use serde::Deserialize;

use self::runtime::Grpc;
pub(crate) use self::runtime::Runtime;
use self::wire::{ContainerState, SandboxState};
pub use crate::model::nodes::version_numbers;
pub use crate::model::runs::{Observed, Run, State};
use crate::model::sandbox::is_sandboxed;
use crate::model::time::Moment;

const TIMEOUT: Duration = Duration::from_secs(10);

/// What it takes to stop a running container well.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Details {
    pub pid: i32,
    pub runtime_type: String,
    #[serde(skip)]
    pub image: String,
    /// Pairs of the container's path and the host's.
    #[serde(skip)]
    pub mounts: Vec<(String, String)>,
}

impl Details {
    /// gVisor and Kata can also be run through runc's shim, which then names their program in its options.
    fn parse(info: &str) -> Option<Self> {
        let info: serde_json::Value = serde_json::from_str(info).ok()?;
        let mut details = Self::deserialize(&info).ok()?;
        let program = info["runtimeOptions"]["binary_name"]
            .as_str()
            .unwrap_or_default();
        let program = program.rsplit('/').next().unwrap_or_default();
        if is_sandboxed(program) {
            details.runtime_type = program.into();
        }
        Some(details)
    }

    /// Under any other runtime, the pid is a sandbox's and not the container's.
    pub fn is_runc(&self) -> bool {
        self.runtime_type.starts_with(handlers::RUNC_SHIM)
    }
}

/// What the runtime adds to a verbose status, or null.
fn verbose_info(info: &BTreeMap<String, String>) -> serde_json::Value {
    let json = info.get("info").map_or("", String::as_str);
    serde_json::from_str(json).unwrap_or_default()
}

pub fn check_socket(path: &Path) -> Result<()> {
    anyhow::ensure!(
        path.exists(),
        "there is no CRI socket at {} (start containerd, mount its folder, or set --cri-socket)",
        path.display()
    );
    Ok(())
}

#[derive(Clone, Debug)]
pub struct Cri {
    runtime: Arc<dyn Runtime>,
    socket: PathBuf,
}

impl Cri {
    /// Connects on first use, and again whenever the runtime has restarted.
    pub fn new(socket: &Path) -> Result<Self> {
        Ok(Self::of(Arc::new(Grpc::new(socket)?), socket))
    }

    pub(crate) fn of(runtime: Arc<dyn Runtime>, socket: &Path) -> Self {
        Self {
            runtime,
            socket: socket.to_owned(),
        }
    }

    async fn call<A: Message + Default + 'static>(
        &self,
        path: &'static str,
        request: impl Message + 'static,
        timeout: Duration,
    ) -> Result<A, tonic::Status> {
        let call = self.runtime.call(path, request.encode_to_vec().into());
        // Never a gRPC deadline. containerd would hand it on to NRI, and drop each plugin that it calls with no time left.
        let answer = tokio::time::timeout(timeout, call).await;
        let answer =
            answer.map_err(|_| tonic::Status::deadline_exceeded("no answer in time"))??;
        A::decode(answer).map_err(|error| tonic::Status::internal(error.to_string()))
    }

    fn failed(&self, status: &tonic::Status) -> anyhow::Error {
        anyhow!(
            "the runtime at {}: {}",
            self.socket.display(),
            status.message()
        )
    }

    async fn ask<A: Message + Default + 'static>(
        &self,
        path: &'static str,
        request: impl Message + 'static,
    ) -> Result<A> {
        self.call(path, request, TIMEOUT)
            .await
            .map_err(|status| self.failed(&status))
    }

    /// The runtime's name and version.
    pub async fn version(&self) -> Result<(String, String)> {
        let version: wire::VersionResponse =
            self.ask("/runtime.v1.RuntimeService/Version", ()).await?;
        Ok((version.runtime_name, version.runtime_version))
    }

    async fn list(
        &self,
        uid: Option<&str>,
        state: Option<ContainerState>,
    ) -> Result<(Vec<wire::Sandbox>, Vec<wire::Container>)> {
        // The label only narrows the search. A container belongs to the pod that its sandbox's metadata names.
        let labels: BTreeMap<_, _> = uid
            .iter()
            .map(|uid| ("io.kubernetes.pod.uid".into(), (*uid).to_owned()))
            .collect();
        let sandboxes = wire::ListSandboxesRequest {
            filter: Some(wire::SandboxFilter {
                labels: labels.clone(),
            }),
        };
        let state = state.map(|state| wire::StateValue {
            state: state.into(),
        });
        let containers = wire::ListContainersRequest {
            filter: Some(wire::ContainerFilter { state, labels }),
        };
        let (sandboxes, containers): (wire::ListSandboxesResponse, wire::ListContainersResponse) =
            tokio::try_join!(
                self.ask("/runtime.v1.RuntimeService/ListPodSandbox", sandboxes),
                self.ask("/runtime.v1.RuntimeService/ListContainers", containers),
            )?;
        Ok((sandboxes.items, containers.containers))
    }

    /// The names of the running containers of each pod, or of one, by the pod's UID. A pod with a ready sandbox and
    /// no running container has an empty list.
    pub async fn running(&self, uid: Option<&str>) -> Result<HashMap<String, Vec<String>>> {
        let (sandboxes, containers) = self.list(uid, Some(ContainerState::Running)).await?;
        let uids: HashMap<_, _> = sandboxes.iter().map(|s| (&s.id, &s.metadata.uid)).collect();
        let ready = sandboxes
            .iter()
            .filter(|sandbox| sandbox.state == SandboxState::Ready as i32);
        let mut pods: HashMap<_, _> = ready
            .map(|sandbox| (sandbox.metadata.uid.clone(), Vec::new()))
            .collect();
        for container in containers {
            if let Some(uid) = uids.get(&container.sandbox_id) {
                pods.entry((*uid).clone())
                    .or_default()
                    .push(container.metadata.name);
            }
        }
        Ok(pods)
    }

    pub async fn observe(&self, uid: &str) -> Result<Observed> {
        let (mut sandboxes, mut containers) = self.list(Some(uid), None).await?;
        sandboxes.retain(|sandbox| sandbox.metadata.uid == uid);
        containers.retain(|container| {
            sandboxes
                .iter()
                .any(|sandbox| sandbox.id == container.sandbox_id)
        });
        containers.sort_by_key(|container| (container.metadata.attempt, container.created_at));
        let latest: BTreeMap<_, _> = containers
            .into_iter()
            .map(|c| (c.metadata.name, (c.id, c.sandbox_id)))
            .collect();
        let runs = try_join_all(latest.into_iter().map(async |(name, (id, sandbox))| {
            let state = self.state(&id).await?.unwrap_or(State::Unknown);
            anyhow::Ok((name, Run { id, sandbox, state }))
        }));
        let newest = sandboxes
            .into_iter()
            .max_by_key(|sandbox| sandbox.created_at);
        let sandbox = newest
            .filter(|sandbox| sandbox.state == SandboxState::Ready as i32)
            .map(|sandbox| sandbox.id);
        Ok(Observed {
            sandbox,
            runs: runs.await?.into_iter().collect(),
        })
    }

    async fn status(
        &self,
        id: &str,
        verbose: bool,
    ) -> Result<Option<wire::ContainerStatusResponse>> {
        let request = wire::StatusRequest {
            id: id.into(),
            verbose,
        };
        match self
            .call(
                "/runtime.v1.RuntimeService/ContainerStatus",
                request,
                TIMEOUT,
            )
            .await
        {
            Ok(response) => Ok(Some(response)),
            Err(status) if status.code() == tonic::Code::NotFound => Ok(None),
            Err(status) => Err(self.failed(&status)),
        }
    }

    /// `None` for a container that has been removed.
    pub async fn state(&self, id: &str) -> Result<Option<State>> {
        let Some(wire::ContainerStatusResponse { status, .. }) = self.status(id, false).await?
        else {
            return Ok(None);
        };
        Ok(Some(match ContainerState::try_from(status.state) {
            Ok(ContainerState::Created) => State::Created,
            Ok(ContainerState::Running) => State::Running {
                since: Moment::from_nanos(status.started_at),
            },
            Ok(ContainerState::Exited) => State::Exited {
                code: status.exit_code,
                at: Moment::from_nanos(status.finished_at),
            },
            Ok(ContainerState::Unknown) | Err(_) => State::Unknown,
        }))
    }

    /// `None` unless the container is running.
    pub async fn details(&self, id: &str) -> Result<Option<Details>> {
        let running = self
            .status(id, true)
            .await?
            .filter(|r| r.status.state == ContainerState::Running as i32);
        Ok(
            running.map(|wire::ContainerStatusResponse { status, info }| Details {
                image: status.image_ref,
                mounts: status
                    .mounts
                    .into_iter()
                    .map(|mount| (mount.container_path, mount.host_path))
                    .collect(),
                ..info
                    .get("info")
                    .and_then(|json| Details::parse(json))
                    .unwrap_or_default()
            }),
        )
    }

    /// The file on the host in which the runtime keeps the container's log, if it keeps one.
    pub(crate) async fn log_path(&self, id: &str) -> Result<Option<String>> {
        let response = self.status(id, false).await?;
        Ok(response.and_then(|response| response.status.log_path))
    }

    /// The annotations in the container's runtime spec, where NRI plugins put theirs.
    pub(crate) async fn annotations(&self, id: &str) -> Result<Option<BTreeMap<String, String>>> {
        let Some(status) = self.status(id, true).await? else {
            return Ok(None);
        };
        let info = verbose_info(&status.info);
        Ok(BTreeMap::deserialize(&info["runtimeSpec"]["annotations"]).ok())
    }

    /// The container's whole command, as NRI's plugins have left it. It is empty for one that has been removed.
    pub(crate) async fn command(&self, id: &str) -> Result<Vec<String>> {
        let status = self.status(id, true).await?.unwrap_or_default();
        let info = verbose_info(&status.info);
        Ok(Vec::deserialize(&info["runtimeSpec"]["process"]["args"]).unwrap_or_default())
    }

    /// The image's `STOPSIGNAL`, as its author wrote it.
    pub async fn stop_signal(&self, image: &str) -> Result<Option<String>> {
        let config = self.image_config(image).await?;
        Ok(config["StopSignal"].as_str().map(String::from))
    }

    /// Null for an image that has been removed.
    async fn image_config(&self, image: &str) -> Result<serde_json::Value> {
        let request = wire::ImageStatusRequest {
            image: wire::ImageSpec {
                image: image.into(),
            },
            verbose: true,
        };
        let response: wire::ImageStatusResponse = self
            .ask("/runtime.v1.ImageService/ImageStatus", request)
            .await?;
        Ok(verbose_info(&response.info)["imageSpec"]["config"].clone())
    }

    async fn sandbox_status(&self, id: &str, verbose: bool) -> Result<wire::SandboxStatusResponse> {
        let request = wire::StatusRequest {
            id: id.into(),
            verbose,
        };
        let answer = self.ask("/runtime.v1.RuntimeService/PodSandboxStatus", request);
        answer.await
    }

    /// `None` for a pod on the host's network.
    pub async fn pod_address(&self, sandbox: &str) -> Result<Option<IpAddr>> {
        let response = self.sandbox_status(sandbox, false).await?;
        Ok(response.status.network.ip.parse().ok())
    }

    /// The host's path of the sandbox's network namespace, unless it has the node's.
    pub(crate) async fn network_namespace(&self, sandbox: &str) -> Result<Option<String>> {
        let response = self.sandbox_status(sandbox, true).await?;
        let info = verbose_info(&response.info);
        let path = info["sandboxMetadata"]["Metadata"]["NetNSPath"].as_str();
        Ok(path.filter(|path| !path.is_empty()).map(String::from))
    }

    /// Has the runtime send the container its stop signal, which it does once however often it is asked.
    ///
    /// The call holds containerd's plugin lock while it waits, and ends in SIGKILL if its own timeout comes. So it
    /// asks for a timeout that never comes, and hangs up after `hold`: a call that was cancelled kills nothing.
    pub async fn signal(&self, id: &str, hold: Duration) -> Result<()> {
        let request = wire::StopContainerRequest {
            id: id.into(),
            timeout: 30 * 24 * 3600,
        };
        match self
            .call::<()>("/runtime.v1.RuntimeService/StopContainer", request, hold)
            .await
        {
            Err(status) if status.code() != tonic::Code::DeadlineExceeded => {
                Err(self.failed(&status))
            }
            _ => Ok(()),
        }
    }

    pub async fn kill(&self, id: &str) -> Result<()> {
        self.ask(
            "/runtime.v1.RuntimeService/StopContainer",
            wire::StopContainerRequest {
                id: id.into(),
                timeout: 0,
            },
        )
        .await
    }

    /// Runs a command in the container and returns its exit code.
    pub async fn exec(&self, id: &str, command: &[String], timeout: Duration) -> Result<i32> {
        let seconds = timeout.as_secs().max(1).try_into()?;
        let request = wire::ExecSyncRequest {
            id: id.into(),
            command: command.to_vec(),
            timeout: seconds,
        };
        let response = self
            .call(
                "/runtime.v1.RuntimeService/ExecSync",
                request,
                timeout + TIMEOUT,
            )
            .await;
        response
            .map(|r: wire::ExecSyncResponse| r.exit_code)
            .map_err(|status| self.failed(&status))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sandboxed_runtime_is_known_behind_runcs_shim() {
        for (program, is_runc) in [
            ("", true),
            ("/usr/bin/crun", true),
            ("/opt/runsc/runc", true),
            ("/usr/bin/runsc", false),
            ("kata-runtime", false),
        ] {
            let info = serde_json::json!({"pid": 7, "runtimeType": "io.containerd.runc.v2", "runtimeOptions": {"binary_name": program}});
            assert_eq!(
                Details::parse(&info.to_string()).unwrap().is_runc(),
                is_runc,
                "{program}"
            );
        }
    }
}
