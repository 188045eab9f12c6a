//! A model of containerd's side of NRI, on the real wire. The gate's decision is the real one, with no process around it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::BoxFuture;
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::{Mutex, MutexGuard};
use tokio::time::timeout;

use super::cri::VERSION;
use super::script::NAMESPACE;
use super::world::{PodState, Run, RunId, World, chance};
use crate::clients::nri::mux::{self, Decoder, Packet, Stream};
use crate::clients::nri::{Adjustment, Container, Duplex, Sandbox, Socket, wire};
use crate::sidecars::start::hook;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

/// The lock is NRI's own, which holds up every container on the node.
#[derive(Default)]
pub(super) struct Plugins(Mutex<Registered>);

#[derive(Default)]
pub(super) struct Registered(Vec<Plugin>);

struct Plugin {
    stream: DuplexStream,
    decoder: Decoder,
}

/// A plugin that is gone or late is passed over.
struct Dropped;

impl Plugins {
    pub(super) async fn lock(&self) -> MutexGuard<'_, Registered> {
        self.0.lock().await
    }
}

impl Plugin {
    async fn call(
        &mut self,
        world: &World,
        method: &str,
        message: &impl Message,
    ) -> Result<wire::Response, Dropped> {
        let request = wire::Request {
            method: method.into(),
            payload: message.encode_to_vec().into(),
            timeout_nano: REQUEST_TIMEOUT.as_nanos().try_into().unwrap(),
            ..wire::Request::default()
        };
        let packet = Packet {
            stream: Stream::Plugin,
            call: 1,
            kind: mux::REQUEST,
            body: request.encode_to_vec().into(),
        };
        let Ok(answer) = timeout(REQUEST_TIMEOUT, self.exchange(packet)).await else {
            let promise = format!("4: the daemon held up the node in {method}");
            world.lock().break_promise("", &promise);
            return Err(Dropped);
        };
        answer.map_err(|_| Dropped)
    }

    async fn exchange(&mut self, request: Packet) -> Result<wire::Response> {
        self.stream.write_all(&request.encode()).await?;
        let mut buffer = [0; 4096];
        loop {
            let count = self.stream.read(&mut buffer).await?;
            ensure!(count > 0, "it hung up");
            let mut packets = self.decoder.feed(&buffer[..count]).unwrap().into_iter();
            if let Some(answer) = packets.find(|packet| packet.stream == Stream::Plugin) {
                return Ok(wire::Response::decode(answer.body)?);
            }
        }
    }
}

impl Registered {
    pub(super) fn drop_all(&mut self) {
        self.0.clear();
    }

    /// Each plugin sees the annotations that the earlier ones have added. The gate comes last.
    pub(super) async fn create(
        &mut self,
        world: &World,
        pod: &Sandbox,
        container: &mut Container,
    ) -> Result<Adjustment, String> {
        let mut whole = Adjustment::default();
        let mut index = 0;
        while let Some(plugin) = self.0.get_mut(index) {
            let subject = subject(pod, container);
            let Ok(response) = plugin.call(world, "CreateContainer", &subject).await else {
                self.0.remove(index);
                continue;
            };
            if let Some(status) = response.status.filter(|status| status.code != 0) {
                return Err(status.message);
            }
            let response = wire::CreateContainerResponse::decode(&*response.payload).unwrap();
            let adjustment = response.adjust.unwrap_or_default();
            if !adjustment.annotations.is_empty() {
                if !whole.annotations.is_empty() {
                    let promise = "3: two daemons adjusted one container, which containerd refuses";
                    world.lock().break_promise(&pod.uid, promise);
                }
                container.annotations.extend(adjustment.annotations.clone());
                whole = adjustment;
            }
            index += 1;
        }
        let held = match whole.annotations.is_empty() {
            true => hook::held_mains(world.state_folder.path(), &pod.uid),
            false => Vec::new(),
        };
        match world.policy.refusal_by_gate(pod, container, &held) {
            Some(provider) => Err(format!("bookend gate: {provider}")),
            None => Ok(whole),
        }
    }

    pub(super) async fn tell(
        &mut self,
        world: &World,
        event: &str,
        pod: &Sandbox,
        container: &Container,
    ) {
        if world.lock().loses_events && chance(0.5) {
            return world.lock().count("lost events");
        }
        let subject = subject(pod, container);
        for mut plugin in std::mem::take(&mut self.0) {
            if plugin.call(world, event, &subject).await.is_ok() {
                self.0.push(plugin);
            }
        }
    }
}

fn subject(pod: &Sandbox, container: &Container) -> wire::Subject {
    wire::Subject {
        pod: Some(pod.clone()),
        container: Some(container.clone()),
    }
}

pub(super) async fn tell(world: &World, event: &str, id: &RunId) {
    let mut plugins = world.plugins.lock().await;
    let (pod, container) = world.with_pod(&id.uid, |pod| describe(pod, id, &pod.runs[id.index]));
    plugins.tell(world, event, &pod, &container).await;
}

fn describe_sandbox(pod: &PodState, index: usize) -> Sandbox {
    let script = &pod.script;
    Sandbox {
        id: pod.sandboxes[index].id.clone(),
        name: script.uid.clone(),
        uid: script.uid.clone(),
        namespace: NAMESPACE.into(),
        labels: script.labels().into_iter().collect(),
        annotations: script.annotations().into_iter().collect(),
        ..Sandbox::default()
    }
}

pub(super) fn describe(pod: &PodState, id: &RunId, run: &Run) -> (Sandbox, Container) {
    let sandbox = describe_sandbox(pod, run.sandbox);
    let mut annotations = run.annotations.clone();
    let restart_count = "io.kubernetes.container.restartCount".into();
    annotations.insert(restart_count, run.attempt.to_string());
    let container = Container {
        id: id.to_string(),
        sandbox_id: sandbox.id.clone(),
        name: pod.name(run.container).into(),
        annotations,
        args: run.command.clone(),
        ..Container::default()
    };
    (sandbox, container)
}

/// It has stopped sandboxes, and leaves out containers that have exited.
fn node_state(world: &World) -> wire::SynchronizeRequest {
    let mut request = wire::SynchronizeRequest::default();
    for pod in world.lock().pods.values() {
        let sandboxes = (0..pod.sandboxes.len()).map(|index| describe_sandbox(pod, index));
        request.pods.extend(sandboxes);
        let alive = pod
            .runs
            .iter()
            .enumerate()
            .filter(|(_, run)| !run.is_exit_shown);
        let containers = alive.map(|(index, run)| describe(pod, &pod.id(index), run).1);
        request.containers.extend(containers);
    }
    request
}

async fn register(world: Arc<World>, stream: DuplexStream) -> Result<(), Dropped> {
    let mut plugin = Plugin {
        stream,
        decoder: Decoder::default(),
    };
    let configure = wire::ConfigureRequest {
        runtime_name: "containerd".into(),
        runtime_version: VERSION.into(),
        request_timeout: 2000,
    };
    plugin.call(&world, "Configure", &configure).await?;
    let mut plugins = world.plugins.lock().await;
    plugin
        .call(&world, "Synchronize", &node_state(&world))
        .await?;
    // Two daemons have one name, so either may be called first.
    let place = fastrand::usize(0..=plugins.0.len());
    if *world.is_runtime_up.borrow() {
        plugins.0.insert(place, plugin);
    }
    Ok(())
}

pub(super) struct NriSocket(pub Arc<World>);

impl Socket for NriSocket {
    fn check(&self) -> Result<()> {
        ensure!(*self.0.is_runtime_up.borrow(), "containerd is down");
        Ok(())
    }

    fn dial(&self) -> BoxFuture<'_, Result<Box<dyn Duplex>>> {
        Box::pin(async {
            self.check()?;
            let (ours, theirs) = tokio::io::duplex(1 << 20);
            tokio::spawn(register(self.0.clone(), ours));
            Ok(Box::new(theirs) as _)
        })
    }
}
