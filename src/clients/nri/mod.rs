//! The plugin's side of NRI, for containerd 1.7 and later. It turns the wire into a few plain events and knows nothing of
//! Bookend.
//!
//! The framing is our own because the `ttrpc` crate cannot take the messages of over 4 MiB that containerd 1.7 sends,
//! and answers calls that it has no handler for with a code that fails pods on containerd 2.3.

pub mod mux;
mod socket;
pub(crate) mod split;
pub mod wire;

use std::collections::HashSet;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::time::Instant;

use self::mux::{Decoder, Packet, Stream};
pub(crate) use self::socket::{Duplex, Socket};
use self::split::{NodeState, Part};
pub use self::wire::{Adjustment, Container, Sandbox};

pub const NRI_REMEDY: &str =
    "turn NRI on with `bookend node-setup`, mount its folder, or set --nri-socket";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(2);
const STALL_CHECK: Duration = Duration::from_millis(250);
const UNKNOWN: i32 = 2;
/// The one code that makes the runtime fall back to an older call, where any other fails the operation.
const UNIMPLEMENTED: i32 = 12;
const CREATE_CONTAINER: i32 = 4;
const VALIDATE_ADJUSTMENT: i32 = 14;
const INVALID_ARGUMENT: i32 = 3;

/// The events that a plugin can ask for besides creation, by their numbers on the wire.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Event {
    SandboxStarted = 1,
    ContainerStarted = 7,
    ContainerStopped = 10,
}

const EVENTS: [(Event, &str); 3] = [
    (Event::SandboxStarted, "RunPodSandbox"),
    (Event::ContainerStarted, "PostStartContainer"),
    (Event::ContainerStopped, "StopContainer"),
];

/// The runtime calls these one at a time, under a lock that holds up every container on the node.
pub trait Plugin {
    const NAME: &str;
    /// Two digits. Plugins are called in this order.
    const INDEX: &str;
    const EVENTS: &[Event];
    /// Whether to be a validator too, one that approves all, where the runtime has validators.
    ///
    /// The runtime passes over a plugin that has died or does not answer, but a validator that does so fails the creation.
    const VALIDATES: bool = false;

    /// Called just before the runtime sends the node's state. An error ends the registration.
    ///
    /// With what is known of that state, the registration is also broken off wherever the runtime could crash.
    fn expected_state(
        &self,
        _runtime_version: &str,
        _timeout: Duration,
    ) -> impl Future<Output = Result<NodeState, String>> {
        async { Ok(NodeState::default()) }
    }

    /// All that runs on the node. Events follow from here on.
    fn synchronized(&self, runtime: &str, pods: Vec<Sandbox>, containers: Vec<Container>);

    /// Adjusts a container, or refuses it with a reason. An answer later than `timeout` lets it start unadjusted.
    fn create(
        &self,
        pod: &Sandbox,
        container: &Container,
        timeout: Duration,
    ) -> impl Future<Output = Result<Adjustment, String>>;

    fn event(&self, event: Event, pod: &Sandbox, container: Option<&Container>);
}

/// Registers and serves until the connection ends, and returns why it did.
///
/// There is no time limit on the handshake: Synchronize waits for graceful stops, and to dial again would not help.
pub async fn serve<P: Plugin>(socket: UnixStream, plugin: &P) -> anyhow::Error {
    serve_on(socket, plugin).await
}

pub(crate) async fn serve_on<P: Plugin>(socket: impl Duplex, plugin: &P) -> anyhow::Error {
    let (mut reader, mut writer) = tokio::io::split(socket);
    let (inbox, mut packets) = mpsc::unbounded_channel();
    // The runtime's writes have no deadline and hold its locks, so reading never waits for a handler.
    let read = async {
        let mut decoder = Decoder::default();
        let mut buffer = vec![0; 16 << 10];
        loop {
            let count = reader
                .read(&mut buffer)
                .await
                .context("cannot read from the runtime")?;
            ensure!(count > 0, "the runtime closed the connection");
            match decoder.feed(&buffer[..count]) {
                Ok(packets) => packets
                    .into_iter()
                    .try_for_each(|packet| inbox.send(packet))?,
                Err(mux::Oversized(size)) => bail!("the runtime sent a message of {size} bytes"),
            }
        }
    };
    let answer = async {
        writer
            .write_all(&registration::<P>().encode())
            .await
            .context("cannot register")?;
        let mut session = Session {
            plugin,
            runtime: String::new(),
            longest_stall: None,
            unsent: NodeState::default(),
            pods: Vec::new(),
            containers: Vec::new(),
        };
        loop {
            let packet = session
                .watching_for_stalls(packets.recv())
                .await
                .context("the connection ended")?;
            if let Some(reply) = session.handle(packet).await? {
                writer
                    .write_all(&reply.encode())
                    .await
                    .context("cannot answer the runtime")?;
            }
        }
    };
    let ended: Result<Infallible> = tokio::select! {
        biased;
        ended = answer => ended,
        ended = read => ended,
    };
    let Err(error) = ended;
    error
}

fn registration<P: Plugin>() -> Packet {
    let request = wire::Request {
        service: "nri.pkg.api.v1alpha1.Runtime".into(),
        method: "RegisterPlugin".into(),
        payload: wire::RegisterPluginRequest {
            name: P::NAME.into(),
            index: P::INDEX.into(),
        }
        .encode_to_vec()
        .into(),
        timeout_nano: 0,
    };
    Packet {
        stream: Stream::Runtime,
        call: 1,
        kind: mux::REQUEST,
        body: request.encode_to_vec().into(),
    }
}

struct Session<'a, P> {
    plugin: &'a P,
    runtime: String,
    /// The longest that this process has stood still while it waits for Synchronize from NRI 0.6.
    ///
    /// That runtime keeps the socket open after a late answer, and never sends an event. Its clock starts when it sends
    /// the request, which on a busy node is long after Configure. So only a stall of our own can make the answer late.
    longest_stall: Option<Duration>,
    /// What the runtime is known to have, and has not sent yet.
    unsent: NodeState,
    /// The parts of a split Synchronize so far.
    pods: Vec<Sandbox>,
    containers: Vec<Container>,
}

/// A request that cannot be read gets an error, which fails the operation. To hang up would let it through.
impl From<prost::DecodeError> for wire::Status {
    fn from(error: prost::DecodeError) -> Self {
        Self {
            code: INVALID_ARGUMENT,
            message: format!("bookend cannot read the runtime's request: {error}"),
        }
    }
}

/// From containerd 2.2. An older one would reject the whole subscription, so a version that cannot be read has none.
pub(crate) fn has_validators(version: &str) -> bool {
    crate::clients::cri::version_numbers(version) >= vec![2, 2]
}

fn timeout_of(request: &wire::Request) -> Duration {
    let nanos = u64::try_from(request.timeout_nano)
        .ok()
        .filter(|nanos| *nanos > 0);
    nanos.map_or(DEFAULT_TIMEOUT, Duration::from_nanos)
}

type Answer = Result<Vec<u8>, wire::Status>;

impl<P: Plugin> Session<'_, P> {
    async fn watching_for_stalls<T>(&mut self, wait: impl Future<Output = T>) -> T {
        let Some(longest) = &mut self.longest_stall else {
            return wait.await;
        };
        let mut wait = std::pin::pin!(wait);
        loop {
            let began = Instant::now();
            let result = tokio::time::timeout(STALL_CHECK, &mut wait).await;
            *longest = began.elapsed().max(*longest);
            if let Ok(value) = result {
                return value;
            }
        }
    }

    async fn handle(&mut self, packet: Packet) -> Result<Option<Packet>> {
        match (packet.stream, packet.kind) {
            (Stream::Plugin, mux::REQUEST) => {
                let answer = match wire::Request::decode(packet.body) {
                    Ok(request) => {
                        let stall = self
                            .longest_stall
                            .take()
                            .filter(|_| request.method == "Synchronize");
                        ensure!(
                            stall.is_none_or(|stall| stall < timeout_of(&request)),
                            "Synchronize was answered too late"
                        );
                        match request.method.as_str() {
                            "Configure" => self.configure(request).await?,
                            "Synchronize" => self.synchronize(request)?,
                            _ => self.answer(request).await,
                        }
                    }
                    Err(error) => Err(error.into()),
                };
                let response = match answer {
                    Ok(payload) => wire::Response {
                        status: Some(wire::Status::default()),
                        payload,
                    },
                    Err(status) => wire::Response {
                        status: Some(status),
                        payload: Vec::new(),
                    },
                };
                Ok(Some(Packet {
                    kind: mux::RESPONSE,
                    body: response.encode_to_vec().into(),
                    ..packet
                }))
            }
            (Stream::Runtime, mux::RESPONSE) => match wire::Response::decode(packet.body)?.status {
                Some(status) if status.code != 0 => {
                    bail!("the runtime refused to register us: {}", status.message)
                }
                _ => Ok(None),
            },
            _ => Ok(None),
        }
    }

    /// An error here or in `synchronize` hangs up, at which the runtime gives the registration up.
    async fn configure(&mut self, request: wire::Request) -> Result<Answer> {
        let timeout = timeout_of(&request);
        let request = match wire::ConfigureRequest::decode(request.payload) {
            Ok(request) => request,
            Err(error) => return Ok(Err(error.into())),
        };
        let version = &request.runtime_version;
        let expected = self.plugin.expected_state(version, timeout).await;
        self.unsent = expected.map_err(anyhow::Error::msg)?;
        self.runtime = format!("{} {version}", request.runtime_name);
        self.longest_stall = (request.request_timeout == 0).then_some(Duration::ZERO);
        let validates = P::VALIDATES && has_validators(version);
        // Never 0, which means every event and makes the plugin a validator.
        let numbers = P::EVENTS
            .iter()
            .map(|event| *event as i32)
            .chain([CREATE_CONTAINER])
            .chain(validates.then_some(VALIDATE_ADJUSTMENT));
        let response = wire::ConfigureResponse {
            events: numbers.fold(0, |mask, n| mask | 1 << (n - 1)),
        };
        Ok(Ok(response.encode_to_vec()))
    }

    fn synchronize(&mut self, request: wire::Request) -> Result<Answer> {
        let part = match wire::SynchronizeRequest::decode(request.payload) {
            Ok(part) => part,
            Err(error) => return Ok(Err(error.into())),
        };
        if part.more {
            self.check_next_part(&part)?;
        }
        self.pods.extend(part.pods);
        self.containers.extend(part.containers);
        if !part.more {
            self.unsent = NodeState::default();
            let pods = std::mem::take(&mut self.pods);
            let containers = std::mem::take(&mut self.containers);
            self.plugin.synchronized(&self.runtime, pods, containers);
        }
        let response = wire::SynchronizeResponse { more: part.more };
        Ok(Ok(response.encode_to_vec()))
    }

    /// The runtime makes the next part only when this one has been answered.
    fn check_next_part(&mut self, last: &wire::SynchronizeRequest) -> Result<()> {
        let pods = last.pods.iter().map(|pod| pod.id.as_str());
        let containers = last.containers.iter().map(|each| each.id.as_str());
        let ids: HashSet<_> = pods.chain(containers).collect();
        ensure!(
            !ids.is_empty(),
            "the runtime has split the node's state into parts of nothing"
        );
        self.unsent.remove(&ids);
        let size = Part {
            pods: last.pods.len(),
            containers: last.containers.len(),
        };
        ensure!(
            !self.unsent.may_crash_after(size),
            "broke off, because the next part of the node's state could crash the runtime"
        );
        Ok(())
    }

    async fn answer(&mut self, request: wire::Request) -> Answer {
        let timeout = timeout_of(&request);
        let payload = request.payload;
        match request.method.as_str() {
            "CreateContainer" => {
                let encoded = wire::EncodedSubject::decode(payload.clone())?;
                let subject = wire::Subject::decode(payload)?;
                let pod = subject.pod.unwrap_or_default();
                let container = Container {
                    encoded_bytes: encoded.container.len() as u64,
                    ..subject.container.unwrap_or_default()
                };
                match self.plugin.create(&pod, &container, timeout).await {
                    Ok(adjust) => Ok(wire::CreateContainerResponse {
                        adjust: Some(adjust),
                    }
                    .encode_to_vec()),
                    Err(message) => Err(wire::Status {
                        code: UNKNOWN,
                        message,
                    }),
                }
            }
            "ValidateContainerAdjustment" => Ok(Vec::new()),
            "StateChange" => {
                let change = wire::StateChange::decode(payload)?;
                if let Some((event, _)) = EVENTS
                    .iter()
                    .find(|(event, _)| *event as i32 == change.event)
                {
                    self.plugin.event(
                        *event,
                        &change.pod.unwrap_or_default(),
                        change.container.as_ref(),
                    );
                }
                Ok(Vec::new())
            }
            method => match EVENTS.iter().find(|(_, name)| *name == method) {
                Some((event, _)) => {
                    let subject = wire::Subject::decode(payload)?;
                    self.plugin.event(
                        *event,
                        &subject.pod.unwrap_or_default(),
                        subject.container.as_ref(),
                    );
                    Ok(Vec::new())
                }
                None => Err(wire::Status {
                    code: UNIMPLEMENTED,
                    message: format!("no method {method}"),
                }),
            },
        }
    }
}

#[cfg(test)]
mod tests;
