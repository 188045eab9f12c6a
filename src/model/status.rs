//! What a daemon tells of itself, and what `bookend status` shows. The JSON is part of the interface.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::config::Mode;
use super::rehearsal::Rehearsal;

/// In the state folder. The daemon that acts listens on it.
pub const STATUS_SOCKET: &str = "status.sock";
/// Where the metrics port has a status that names no pod.
pub(crate) const ANONYMOUS_STATUS_PATH: &str = "/anonymous-status";
/// Where that daemon tells a gate whether to put off registering, by the status 409.
pub(crate) const QUIET_MOMENT_PATH: &str = "/quiet-moment";

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Status {
    pub version: String,
    pub node: String,
    pub mode: Mode,
    /// `active`, `standby` or `retiring`.
    pub role: String,
    pub nri: Link,
    pub api_server: Link,
    pub gate: GateState,
    pub config_problem: Option<String>,
    pub pods: Vec<PodStatus>,
    /// Why the daemon is not ready, if it is not.
    #[serde(default)]
    pub not_ready: Option<String>,
    /// Whether a supervisor stands by to take the gate's place. Version 0.1.0 does not tell.
    #[serde(default)]
    pub gate_supervised: Option<bool>,
    /// Why the chart's `node-setup` failed on this node, if it did.
    #[serde(default)]
    pub node_setup_failure: Option<String>,
    /// The namespaces that are enforced although the mode is `observe`, as patterns.
    #[serde(default)]
    pub enforce_namespaces: Vec<String>,
    /// Whether `nri.wakeKubelet` is on.
    #[serde(default)]
    pub wakes_kubelet: bool,
    /// Why a gate that is `dead` does not register, if that is its own choice.
    #[serde(default)]
    pub gate_aside: Option<String>,
    /// It is absent while the node cannot be measured.
    #[serde(default)]
    pub next_registration: Option<NextRegistration>,
    /// `nri.maxContainerSize`, in bytes.
    #[serde(default)]
    pub max_container_size: Option<usize>,
    /// Version 0.1.0 has no worker.
    #[serde(default)]
    pub worker: Option<WorkerStatus>,
    /// Of the configuration file that is in force.
    #[serde(default)]
    pub config_digest: Option<String>,
    /// Of the gate that is running, which changes only when containerd restarts. Version 0.1.0 does not tell.
    #[serde(default)]
    pub gate_version: Option<String>,
}

/// The unprivileged process that speaks to secret stores and serves pods.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct WorkerStatus {
    pub state: WorkerState,
    pub pid: Option<u32>,
    /// How often one has been lost since the daemon started, and how the last was.
    pub failures: u64,
    pub last_failure: Option<String>,
    pub panics: u64,
    pub heap_bytes: Option<usize>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum WorkerState {
    /// No pod needs it.
    #[default]
    Idle,
    Running,
    /// A pod needs it, and it has ended or does not answer.
    Failing,
}

impl WorkerStatus {
    pub(crate) fn problem(&self) -> Option<&str> {
        let failure = self.last_failure.as_deref();
        failure.filter(|_| self.state == WorkerState::Failing)
    }
}

impl fmt::Display for WorkerStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let failure = self.last_failure.as_deref().unwrap_or_default();
        match (self.state, self.failures) {
            (WorkerState::Failing, _) => write!(f, "FAILING: {failure}"),
            (WorkerState::Idle, _) => write!(f, "not needed"),
            (WorkerState::Running, 0) => write!(f, "running"),
            (WorkerState::Running, lost) => {
                write!(f, "running, after {lost} were lost; of the last, {failure}")
            }
        }
    }
}

/// What a registration with NRI would come to, as the node was last measured.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct NextRegistration {
    /// The size of the node's state.
    pub bytes: usize,
    /// Why it would fail, and what to do.
    pub problem: Option<String>,
}

/// Stands for each text in a status that anyone may read.
#[cfg(node)]
const WITHHELD: &str = "(only with pods/exec)";

impl Status {
    /// It keeps the states and the namespaces, as the metrics have them. Any text could name a pod or a secret.
    #[cfg(node)]
    pub(crate) fn anonymous(self) -> Self {
        let withhold = |text: Option<String>| text.map(|_| WITHHELD.into());
        let link = |Link { ok, .. }| Link {
            ok,
            detail: WITHHELD.into(),
        };
        Self {
            nri: link(self.nri),
            api_server: link(self.api_server),
            config_problem: withhold(self.config_problem),
            not_ready: withhold(self.not_ready),
            node_setup_failure: withhold(self.node_setup_failure),
            gate_aside: withhold(self.gate_aside),
            next_registration: self.next_registration.map(|next| NextRegistration {
                problem: withhold(next.problem),
                ..next
            }),
            worker: self.worker.map(|worker| WorkerStatus {
                last_failure: withhold(worker.last_failure),
                pid: None,
                ..worker
            }),
            pods: self.pods.into_iter().map(PodStatus::anonymous).collect(),
            ..self
        }
    }

    #[cfg(node)]
    pub(crate) fn enforces(&self) -> bool {
        self.mode == Mode::Enforce
            || (self.mode == Mode::Observe && !self.enforce_namespaces.is_empty())
    }

    pub(crate) fn running_gates_version(&self) -> Option<&str> {
        let unknown = (self.gate == GateState::Running).then_some("unknown");
        self.gate_version.as_deref().or(unknown)
    }

    pub(crate) fn worker_problem(&self) -> Option<&str> {
        self.worker.as_ref()?.problem()
    }

    pub(crate) fn registration_problem(&self) -> Option<&String> {
        self.next_registration.as_ref()?.problem.as_ref()
    }
}

/// Whether something that the daemon depends on works, and what there is to say about it.
#[derive(Debug, Deserialize, Serialize)]
pub struct Link {
    pub ok: bool,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum GateState {
    Absent,
    Off,
    Running,
    /// It is installed, and not connected to containerd. With a supervisor, that lasts only a moment.
    Dead,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PodStatus {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub identity: Vec<Identity>,
    pub sidecars: String,
    /// Containers that are running without their identity.
    pub bare: Vec<String>,
    pub last_problem: Option<String>,
    /// How far the wait for the sidecars is, in a pod that has one.
    #[serde(default)]
    pub start: Option<String>,
    /// The main containers that are waiting for the sidecars now.
    #[serde(default)]
    pub held: Vec<String>,
    /// Sidecars that have not started, in a pod whose main containers have finished. They keep it from ending.
    #[serde(default)]
    pub unstarted_sidecars: Vec<String>,
    /// When its main containers finished, if a sidecar has not. That is so for a moment in every stop.
    #[serde(default)]
    pub hangs_since: Option<String>,
    /// Whether its sidecars are kept alive, in a pod that asks for that.
    #[serde(default)]
    pub keep_alive: Option<String>,
    /// How often an init has started each sidecar again.
    #[serde(default)]
    pub sidecar_restarts: BTreeMap<String, u32>,
    /// The mode that holds for this pod. It is `drain` only for one that has been turned away.
    #[serde(default)]
    pub mode: Option<Mode>,
    /// What Bookend would do but for `observe` mode: `inject`, `hold`, `keep_alive` or `stop`.
    #[serde(default)]
    pub would: Vec<String>,
    /// Its sidecars got ready, and its main containers were let run.
    #[serde(default)]
    pub released: bool,
    /// Whether each of its sidecars has the init. It is absent until that is known.
    #[serde(default)]
    pub kept_alive: Option<bool>,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Identity {
    pub provider: String,
    /// `none`, `preparing`, `ready`, `failing`, `refused` or `observed`.
    pub state: String,
    pub detail: String,
    /// When the token, or the first of the leased secrets, expires.
    pub expires: Option<String>,
    #[serde(default)]
    pub rehearsal: Option<Rehearsal>,
}

fn lower_case(value: impl fmt::Debug) -> String {
    format!("{value:?}").to_lowercase()
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            version,
            node,
            role,
            ..
        } = self;
        writeln!(
            f,
            "Bookend {version} on {node}: {role}, mode {}",
            lower_case(self.mode)
        )?;
        if self.mode == Mode::Observe && !self.enforce_namespaces.is_empty() {
            writeln!(f, "Enforced:   {}", self.enforce_namespaces.join(", "))?;
        }
        writeln!(f, "NRI:        {}", self.nri.detail)?;
        writeln!(f, "API server: {}", self.api_server.detail)?;
        writeln!(f, "Gate:       {}", lower_case(self.gate))?;
        if let Some(version) = self.running_gates_version() {
            writeln!(f, "            version {version}")?;
        }
        if let Some(worker) = &self.worker {
            writeln!(f, "Worker:     {worker}")?;
        }
        if self.gate == GateState::Running && self.gate_supervised == Some(false) {
            writeln!(
                f,
                "The gate has no supervisor. It gets one when containerd next starts."
            )?;
        }
        if self.wakes_kubelet {
            writeln!(
                f,
                "Kubelet:    woken after a refusal, by a placeholder container"
            )?;
        }
        if let Some(bytes) = self.max_container_size {
            writeln!(f, "Containers: refused over {} KiB", bytes >> 10)?;
        }
        if let Some(why) = &self.gate_aside {
            writeln!(f, "THE GATE STANDS ASIDE: {why}")?;
        }
        if let Some(why) = self.registration_problem().filter(|_| self.nri.ok) {
            writeln!(f, "AT THE NEXT RESTART: {why}")?;
        }
        if let Some(why) = &self.not_ready {
            writeln!(f, "NOT READY: {why}")?;
        }
        if let Some(why) = &self.node_setup_failure {
            writeln!(f, "NODE SET-UP FAILED: {why}")?;
        }
        if let Some(problem) = &self.config_problem {
            writeln!(f, "The configuration file has mistakes: {problem}")?;
        }
        self.pods.iter().try_for_each(|pod| write!(f, "\n{pod}"))
    }
}

impl PodStatus {
    #[cfg(node)]
    fn anonymous(self) -> Self {
        let withhold = |names: Vec<String>| Vec::from_iter(names.first().map(|_| WITHHELD.into()));
        let identity = |identity: Identity| Identity {
            detail: WITHHELD.into(),
            expires: None,
            rehearsal: identity.rehearsal.map(|rehearsal| match rehearsal {
                Rehearsal::Unknown(_) => Rehearsal::Unknown(WITHHELD.into()),
                Rehearsal::Failed(_) => Rehearsal::Failed(WITHHELD.into()),
                Rehearsal::Running | Rehearsal::Passed => rehearsal,
            }),
            ..identity
        };
        Self {
            namespace: self.namespace,
            name: "*".into(),
            identity: self.identity.into_iter().map(identity).collect(),
            bare: withhold(self.bare),
            unstarted_sidecars: withhold(self.unstarted_sidecars),
            would: self.would,
            ..Self::default()
        }
    }

    /// All that is said of the pod below its name.
    pub(crate) fn lines(&self, is_shown: impl Fn(&Identity) -> bool) -> Vec<String> {
        let identities = self.identity.iter().filter(|identity| is_shown(identity));
        let mut lines: Vec<_> = identities.map(Identity::to_string).collect();
        if let Some(start) = &self.start {
            lines.push(format!("start     {start}"));
        }
        if let Some(keep_alive) = &self.keep_alive {
            lines.push(format!("alive     {keep_alive}"));
        }
        for (sidecar, count) in &self.sidecar_restarts {
            lines.push(format!("restarts  {count} of {sidecar}"));
        }
        lines.push(format!("sidecars  {}", self.sidecars));
        if !self.bare.is_empty() {
            let names = self.bare.join(", ");
            lines.push(format!("BARE      {names} started without identity"));
        }
        if let Some(problem) = &self.last_problem {
            lines.push(format!("problem   {problem}"));
        }
        lines
    }
}

impl fmt::Display for PodStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}/{}", self.namespace, self.name)?;
        let mut lines = self.lines(|_| true).into_iter();
        lines.try_for_each(|line| writeln!(f, "  {line}"))
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<9} {}", self.provider, self.state)?;
        if let Some(at) = &self.expires {
            write!(f, ", expires {at}")?;
        }
        write!(f, " ({})", self.detail)?;
        match &self.rehearsal {
            Some(rehearsal) => write!(f, ", and {rehearsal}"),
            None => Ok(()),
        }
    }
}
