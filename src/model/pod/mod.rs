//! The parts of a Pod and a ServiceAccount that Bookend's decisions rest on.
//!
//! These are read from the API server, from manifests and from the state folder, so every field has a default.

mod edit;
pub(crate) mod references;
mod slim;

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(crate) use self::references::{BANK_VAULTS, Syntax, VAULT_ENV, is_reference};
#[cfg(node)]
use crate::model::time::Moment;
use crate::model::{limits, text};

/// Labels or annotations.
pub type Pairs = BTreeMap<String, String>;

/// The pod label that asks for whatever the ServiceAccount's annotations name.
pub const OPT_IN: &str = "bookend.dev/identity";
/// The label on Bookend's own pods.
pub const OWN_POD: &str = "bookend.dev/daemon";
/// The annotation that lets a pod start while a gate that containerd requires is away.
pub(crate) const GATE_TOLERATION: &str = "bookend.dev/tolerate-missing-gate";
/// The annotation by which a pod asks for the daemon's view of it, in its own log.
pub(crate) const LOG_STATUS: &str = "bookend.dev/log-status";
/// Annotations of Bookend's own that Vault's providers read.
pub(crate) const COMMAND_CONTAINER: &str = "bookend.dev/vault-command-container";
pub(crate) const VAULT_ENV_SKIP: &str = "bookend.dev/vault-env-skip-containers";
/// OpenKruise's way to mark a sidecar.
pub const KRUISE_SIDECAR: &str = "KRUISE_TERMINATE_SIDECAR_WHEN_JOB_EXIT";

macro_rules! objects {
    ($($(#[$doc:meta])* $name:ident { $($(#[$meta:meta])* $field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name { $($(#[$meta])* #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")] pub $field: $type),* }
    )*};
}

/// The API server writes some empty lists as null.
fn or_default<'de, D: serde::Deserializer<'de>, T: Default + Deserialize<'de>>(
    from: D,
) -> Result<T, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

objects! {
    Pod { metadata: Meta, spec: PodSpec, status: Status }
    ServiceAccount { metadata: Meta }
    Meta {
        name: String,
        namespace: String,
        uid: String,
        resource_version: String,
        /// From Kubernetes 1.33 it counts the versions of a pod's spec. Before that it is 0.
        generation: i64,
        deletion_timestamp: Option<String>,
        deletion_grace_period_seconds: Option<i64>,
        labels: Pairs,
        annotations: Pairs,
        owner_references: Vec<Owner>,
    }
    Owner { kind: String, name: String, controller: bool }
    Status {
        phase: String,
        start_time: String,
        container_statuses: Vec<ContainerStatus>,
        init_container_statuses: Vec<ContainerStatus>,
    }
    /// What kubelet reports of a container.
    ContainerStatus {
        #[serde(rename = "containerID")]
        container_id: String,
        name: String,
        started: bool,
        ready: bool,
        state: ContainerState,
    }
    ContainerState { waiting: Option<Box<Waiting>>, terminated: Option<Box<Terminated>> }
    Waiting { reason: String, message: String }
    Terminated { exit_code: i32, reason: String, finished_at: String, message: String }
    PodSpec {
        service_account_name: String,
        /// The old name of `serviceAccountName`, which manifests still use.
        service_account: String,
        automount_service_account_token: Option<bool>,
        restart_policy: Option<RestartPolicy>,
        termination_grace_period_seconds: Option<i64>,
        active_deadline_seconds: Option<i64>,
        hostname: String,
        node_name: String,
        node_selector: Pairs,
        affinity: Option<Box<Affinity>>,
        os: Option<Box<System>>,
        host_network: bool,
        #[serde(rename = "hostPID")]
        host_pid: bool,
        host_users: Option<bool>,
        security_context: Security,
        init_containers: Vec<Container>,
        containers: Vec<Container>,
        volumes: Vec<Volume>,
    }
    System { name: String }
    Affinity { node_affinity: NodeAffinity }
    NodeAffinity { required_during_scheduling_ignored_during_execution: NodeTerms }
    /// A node has to match one of them.
    NodeTerms { node_selector_terms: Vec<NodeTerm> }
    NodeTerm { match_expressions: Vec<Requirement> }
    Requirement { key: String, operator: String, values: Vec<String> }
    Security {
        run_as_user: Option<u32>,
        run_as_group: Option<u32>,
        fs_group: Option<u32>,
        seccomp_profile: Option<Box<Profile>>,
        app_armor_profile: Option<Box<Profile>>,
        capabilities: Option<Box<Capabilities>>,
        allow_privilege_escalation: Option<bool>,
    }
    Capabilities { add: Vec<String>, drop: Vec<String> }
    Profile { r#type: String }
    Container {
        name: String,
        image: String,
        /// The daemon's own note, and no part of Kubernetes's API.
        image_may_have_changed: bool,
        resources: Resources,
        resize_policy: Vec<ResizePolicy>,
        command: Vec<String>,
        args: Vec<String>,
        env: Vec<Variable>,
        env_from: Vec<VariableSource>,
        ports: Vec<Port>,
        volume_mounts: Vec<VolumeMount>,
        security_context: Security,
        restart_policy: Option<RestartPolicy>,
        restart_policy_rules: Vec<RestartRule>,
        lifecycle: Lifecycle,
        startup_probe: Option<Box<Probe>>,
        readiness_probe: Option<Box<Probe>>,
        liveness_probe: Option<Box<Probe>>,
        termination_message_path: String,
    }
    Variable { name: String, value: String, value_from: Option<Box<VariableOrigin>> }
    VariableOrigin { secret_key_ref: Option<Named>, config_map_key_ref: Option<Named> }
    Named { name: String }
    /// One of `envFrom`.
    VariableSource { prefix: String, secret_ref: Option<Box<Named>> }
    Port { name: String, container_port: u16 }
    /// Each quantity is a number or a text.
    Resources { requests: BTreeMap<String, serde_json::Value> }
    ResizePolicy { restart_policy: String }
    VolumeMount { name: String, mount_path: String, sub_path: String, sub_path_expr: String }
    RestartRule { action: String, exit_codes: ExitCodes }
    ExitCodes { operator: String, values: Vec<i32> }
    Lifecycle { post_start: Option<Box<Hook>>, pre_stop: Option<Box<Hook>>, stop_signal: String }
    Probe {
        exec: Option<Exec>,
        http_get: Option<HttpGet>,
        tcp_socket: Option<TcpSocket>,
        grpc: Option<Grpc>,
        initial_delay_seconds: u32,
        timeout_seconds: u32,
        success_threshold: u32,
    }
    TcpSocket { host: String, port: serde_json::Value }
    Grpc { port: u16, service: String }
    Hook { exec: Option<Exec>, http_get: Option<HttpGet>, sleep: Option<Sleep> }
    Exec { command: Vec<String> }
    Sleep { seconds: u64 }
    HttpGet {
        host: String,
        path: String,
        scheme: String,
        /// A number, or the name of one of the container's ports.
        port: serde_json::Value,
        http_headers: Vec<Variable>,
    }
    Volume {
        name: String,
        projected: Projected,
        secret: Option<Box<ObjectVolume>>,
        config_map: Option<Box<ObjectVolume>>,
        empty_dir: Option<EmptyDir>,
    }
    EmptyDir { medium: String, size_limit: serde_json::Value }
    /// A Secret or a ConfigMap. With no items, each of its keys is a file.
    ObjectVolume { #[serde(alias = "secretName")] name: String, items: Vec<KeyToPath> }
    KeyToPath { key: String, path: String }
    Projected { sources: Vec<Source> }
    Source {
        service_account_token: Option<ProjectedToken>,
        secret: Option<Box<ObjectVolume>>,
        config_map: Option<Box<ObjectVolume>>,
    }
    ProjectedToken { audience: String, path: String }
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub enum RestartPolicy {
    Always,
    OnFailure,
    Never,
    /// A policy from a later Kubernetes, which may restart anything.
    #[serde(other)]
    Unknown,
}

impl Pod {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.metadata.labels.get(key).map(String::as_str)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.get(key).map(String::as_str)
    }

    /// `namespace/name`, for the log.
    pub(crate) fn full_name(&self) -> String {
        format!("{}/{}", self.metadata.namespace, self.metadata.name)
    }

    pub fn account_name(&self) -> &str {
        let names = [
            self.spec.service_account_name.as_str(),
            &self.spec.service_account,
        ];
        names
            .into_iter()
            .find(|name| !name.is_empty())
            .unwrap_or("default")
    }

    /// Init containers and then regular ones: the order in which they start.
    pub fn all_containers(&self) -> impl Iterator<Item = &Container> {
        self.spec
            .init_containers
            .iter()
            .chain(&self.spec.containers)
    }

    pub fn container(&self, name: &str) -> Option<&Container> {
        self.all_containers()
            .find(|container| container.name == name)
    }

    /// What the containers' `env` gives a variable of this name, where that is not empty.
    pub(crate) fn values_of(&self, name: &str) -> impl Iterator<Item = &str> {
        self.all_containers()
            .filter_map(move |container| container.value_of(name))
    }

    pub fn grace_period(&self) -> Duration {
        let seconds = self.spec.termination_grace_period_seconds.unwrap_or(30);
        Duration::from_secs(seconds.try_into().unwrap_or(0)).min(limits::STOP_WAIT)
    }

    /// When kubelet ends the pod for its `activeDeadlineSeconds`. A Job's deadline comes as a deletion instead.
    #[cfg(node)]
    pub(crate) fn deadline(&self) -> Option<Moment> {
        let allowed = self.spec.active_deadline_seconds?.try_into().ok()?;
        let start = Moment::parse(&self.status.start_time)?;
        Some(start.plus(Duration::from_secs(allowed)))
    }

    /// What `HOSTNAME` holds in the pod's containers.
    pub(crate) fn hostname(&self) -> String {
        if self.spec.host_network {
            return self.spec.node_name.clone();
        }
        let name = if self.spec.hostname.is_empty() {
            &self.metadata.name
        } else {
            &self.spec.hostname
        };
        name.chars()
            .take(63)
            .collect::<String>()
            .trim_end_matches(['-', '.'])
            .into()
    }

    pub fn in_user_namespace(&self) -> bool {
        self.spec.host_users == Some(false)
    }

    /// Whether the pod has reached a phase that it never leaves.
    pub fn has_ended(&self) -> bool {
        matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }

    pub(crate) fn has_volume_from_secret(&self, name: &str) -> bool {
        self.spec.volumes.iter().any(|volume| {
            let projected = volume
                .projected
                .sources
                .iter()
                .flat_map(|source| &source.secret);
            projected
                .chain(&volume.secret)
                .any(|secret| secret.name == name)
        })
    }

    pub(crate) fn volume(&self, name: &str) -> Option<&Volume> {
        self.spec.volumes.iter().find(|volume| volume.name == name)
    }
}

impl Container {
    /// Whether the spec's `env` has this name. As with the webhooks, `envFrom` and the image do not count.
    pub fn sets(&self, name: &str) -> bool {
        self.env.iter().any(|variable| variable.name == name)
    }

    /// Of two variables with one name, the last counts. An empty value counts as none.
    pub(crate) fn value_of(&self, name: &str) -> Option<&str> {
        let variable = self.env.iter().rfind(|variable| variable.name == name)?;
        Some(variable.value.trim()).filter(|value| !value.is_empty())
    }

    /// Whether a Secret or a ConfigMap gives it variables, which only its start shows.
    #[cfg(node)]
    pub(crate) fn has_variables_from_objects(&self) -> bool {
        let mut variables = self.env.iter();
        !self.env_from.is_empty() || variables.any(|variable| variable.value_from.is_some())
    }

    pub(crate) fn has_variables_from_secret(&self, name: &str) -> bool {
        let origins = self.env.iter().flat_map(|variable| &variable.value_from);
        let of_keys = origins.filter_map(|origin| origin.secret_key_ref.as_ref());
        let whole = self
            .env_from
            .iter()
            .filter_map(|source| source.secret_ref.as_deref());
        of_keys.chain(whole).any(|secret| secret.name == name)
    }

    pub fn mounts_volume(&self, name: impl Fn(&str) -> bool) -> bool {
        self.volume_mounts.iter().any(|mount| name(&mount.name))
    }

    pub fn mounts_at(&self, path: &str) -> bool {
        // In nearly every image /var/run is a link to /run.
        fn plain(path: &str) -> &std::path::Path {
            path.strip_prefix("/var")
                .filter(|rest| rest.starts_with("/run/"))
                .unwrap_or(path)
                .as_ref()
        }
        self.volume_mounts
            .iter()
            .any(|mount| plain(&mount.mount_path) == plain(path))
    }
}

impl ServiceAccount {
    /// An annotation without the white space that editors and templates leave around it.
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.get(key).map(|value| value.trim())
    }
}

/// Whether `key` is there and reads as true.
pub fn is_on(pairs: &Pairs, key: &str) -> bool {
    pairs.get(key).and_then(|value| text::boolean(value)) == Some(true)
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::model::yaml;

    /// Reads any object from YAML.
    pub(crate) fn from_yaml<T: serde::de::DeserializeOwned + Default>(text: &str) -> T {
        let document = yaml::read_with(text.as_bytes(), yaml::Booleans::TrueAndFalse)
            .unwrap()
            .pop();
        document
            .map(|d| serde_json::from_value(d.value).unwrap())
            .unwrap_or_default()
    }

    #[test]
    fn null_is_empty() {
        let json = r#"{"spec": {"containers": null, "volumes": [{"name": "v", "projected": {"sources": null}}]}}"#;
        assert_eq!(
            serde_json::from_str::<Pod>(json).unwrap().spec.volumes[0].name,
            "v"
        );
    }

    #[test]
    fn run_and_var_run_are_one_place() {
        let container: Container =
            from_yaml("volumeMounts: [{name: v, mountPath: /run/secrets/x/}]");
        assert!(container.mounts_at("/var/run/secrets/x"));
        assert!(!container.mounts_at("/var/run/secrets"));
    }
}
