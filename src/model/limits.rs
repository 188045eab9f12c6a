//! Every limit on what a pod's author controls. `docs/security.md` lists them; keep the two in step.

use std::time::Duration;

use super::bucket::{Budget, Rate};

/// A container's bytes in NRI's messages. Nine of this size fit in one message, with which NRI cannot crash.
pub(crate) const SAFE_CONTAINER_BYTES: usize = 440 << 10;
/// Bytes that Bookend adds to a container of any size. Nine still fit.
pub(crate) const INJECTION_ALLOWANCE: usize = 12 << 10;
/// Bytes of a pod's refused containers that are remembered, in order to wake kubelet for them.
pub(crate) const REFUSED_BYTES: usize = 256 << 10;

/// Containers in one pod that asks for identity.
pub const CONTAINERS: usize = 256;
/// Bytes in an annotation that becomes a variable, an audience, a role or a path.
pub const VALUE_BYTES: usize = 2048;
/// The longest `stop-delay` and `stop-timeout`, and the most of a grace period that a stop uses.
pub const STOP_WAIT: Duration = Duration::from_secs(24 * 3600);
/// The longest `start-timeout`.
pub(crate) const START_WAIT: Duration = Duration::from_secs(24 * 3600);
/// Probes of sidecars a second on the whole node, and the burst above that.
pub(crate) const PROBE_RATE: Rate = Rate {
    per_second: 400.0,
    burst: 100.0,
};
/// An exec probe starts several processes, and counts as this many probes.
pub(crate) const EXEC_PROBE_COST: f64 = 40.0;
/// A look at a sidecar's sockets has the kernel go through all of the node's, and counts as this many probes.
pub(crate) const LISTENER_PROBE_COST: f64 = 10.0;
/// What one such look reads: the first process's descendants, the descriptors of them all, and each table of sockets.
pub(crate) const LISTENER_PROCESSES: usize = 32;
pub(crate) const LISTENER_DESCRIPTORS: usize = 1024;
pub(crate) const LISTENER_TABLE_BYTES: u64 = 1 << 20;
/// Values in an annotation's YAML, and its lists and mappings inside one another.
pub(crate) const ANNOTATION_VALUES: usize = 256;
pub(crate) const ANNOTATION_DEPTH: usize = 8;
/// A pod's keys that are tried against one of the catalogue's markers with a `*`. They are tried for each container.
pub(crate) const MARKER_KEYS: usize = 1000;
/// The last parts of an image's name at which one of the catalogue's patterns can begin.
pub(crate) const IMAGE_PARTS: usize = 8;

/// Files that one pod's Vault annotations define.
pub const VAULT_FILES: usize = 128;
/// Folders that they are mounted at.
pub const VAULT_FOLDERS: usize = 16;
/// Bytes in one template.
pub const TEMPLATE_BYTES: usize = 64 << 10;
/// Bytes in all of a pod's templates. A file that several of them name counts for each.
pub(crate) const ALL_TEMPLATES_BYTES: usize = 1 << 20;
/// `else if` and `else with` in one template. The parser takes stack for each, with no limit of its own.
pub const TEMPLATE_BRANCHES: usize = 256;
/// Blocks inside one another, where each `else if` and `else with` is one deeper than the last. It is the engine's limit.
pub(crate) const TEMPLATE_DEPTH: usize = 200;
/// Different Vault requests that one pod's templates make.
pub const VAULT_REQUESTS: usize = 128;
/// Bytes in all the answers to them, and in all the rendered files, each.
pub const VAULT_BYTES: usize = 4 << 20;
/// Bytes in one file that a pod names in the agent's view.
pub(crate) const VIEW_FILE_BYTES: usize = 1 << 20;
/// Bytes in one of the agent's configuration files, and its blocks and lists inside one another.
pub(crate) const AGENT_CONFIG_BYTES: usize = 256 << 10;
pub(crate) const AGENT_CONFIG_DEPTH: usize = 16;
/// The time that a template's command gets, as in the agent.
pub(crate) const COMMAND_TIME: Duration = Duration::from_secs(30);
/// The size of a pod's secrets volume.
pub const VAULT_VOLUME_BYTES: usize = 16 << 20;
/// Files and folders on it.
pub const VAULT_VOLUME_INODES: usize = 4096;
/// Processor seconds for one run of the renderer.
pub const RENDER_CPU_SECONDS: u64 = 2;
/// Clock time for one run of the renderer.
pub const RENDER_TIME: Duration = Duration::from_secs(10);
/// Seconds of the renderers' time that one pod gets each second, and at once.
pub(crate) const RENDER_SHARE: Rate = Rate {
    per_second: 0.1,
    burst: 20.0,
};
/// The renderer's memory.
pub const RENDER_MEMORY_BYTES: u64 = 64 << 20;
/// The time that one call to Vault gets, unless the pod has a `client-timeout`.
pub(crate) const VAULT_USUAL_CALL_TIME: Duration = Duration::from_secs(60);
/// The longest that `client-timeout` lets one call to Vault take.
pub(crate) const VAULT_CALL_TIME: Duration = Duration::from_secs(300);
/// The shortest time between two reads of one secret.
pub const VAULT_INTERVAL: Duration = Duration::from_secs(1);

/// The clouds' secrets in one pod's files, and again in one container's variables.
pub(crate) const CLOUD_SECRETS: usize = 128;
/// Bytes in one of them. No cloud stores more.
pub(crate) const CLOUD_SECRET_BYTES: usize = 64 << 10;
/// Key vaults and regional services that one pod calls. Each is a name to look up.
pub(crate) const CLOUD_HOSTS: usize = 16;
/// One provider's calls for one pod that are on their way.
pub(crate) const CLOUD_CALLS_AT_ONCE: usize = 8;
/// Look-ups of the clouds' names that are on their way, for the whole node.
pub(crate) const CLOUD_LOOK_UPS: usize = 32;
/// The shortest `secret-refresh`.
pub(crate) const CLOUD_REFRESH: Duration = Duration::from_secs(10);

/// Open connections to one pod's metadata endpoint. This limit and the next five hold for its Vault listener too.
pub const METADATA_CONNECTIONS: usize = 64;
/// Bytes in a request's line and headers.
pub const METADATA_HEADER_BYTES: usize = 16 << 10;
/// Time to send them.
pub const METADATA_HEADER_TIME: Duration = Duration::from_secs(5);
/// Bytes in a body that is passed through, either way.
pub const METADATA_BODY_BYTES: usize = 1 << 20;
/// Time to send a request's body, and the longest that an answer waits for a client that reads nothing.
pub(crate) const METADATA_BODY_TIME: Duration = Duration::from_secs(10);
/// Requests a second from one pod, and the burst above that.
pub(crate) const METADATA_RATE: Rate = Rate {
    per_second: 500.0,
    burst: 2000.0,
};
/// Exchanges with Entra a second for one pod, and the burst above that.
pub(crate) const EXCHANGE_RATE: Rate = Rate {
    per_second: 2.0,
    burst: 60.0,
};
/// Pairs of client and resource that one pod has tokens cached for.
pub const METADATA_TOKENS: usize = 64;

const fn rate(per_second: f64, burst: f64) -> Rate {
    Rate { per_second, burst }
}

// The budgets. Each assured rate is the node's over 250 pods, so a full node of modest pods stays within the node's.

/// Seconds of the worker's processor time for a pod's Vault session, its listener and its metadata endpoint, and again of the
/// core's for the worker's requests. The bursts are short, because the worker has two threads for all such work.
pub(crate) const PROCESSOR: Budget<Rate> = Budget {
    assured: rate(0.004, 0.1),
    pod: rate(0.25, 0.1),
    node: rate(1.0, 0.5),
};
/// Seconds of the renderers' time.
pub(crate) const RENDERING: Budget<Rate> = Budget {
    assured: rate(0.008, 2.0),
    pod: RENDER_SHARE,
    node: rate(2.0, 60.0),
};
/// Calls to the API server for a pod's logins, files and templates.
pub(crate) const API_CALLS: Budget<Rate> = Budget {
    assured: rate(0.2, 20.0),
    pod: rate(4.0, 100.0),
    node: rate(50.0, 500.0),
};
/// Each time this many bytes in a Secret or a ConfigMap count as one more call.
pub(crate) const API_CALL_BYTES: usize = 128 << 10;
/// Calls to the clouds, for secrets and for the credentials that read them.
pub(crate) const CLOUD_CALLS: Budget<Rate> = Budget {
    assured: rate(0.4, 20.0),
    pod: rate(4.0, 300.0),
    node: rate(100.0, 1000.0),
};
/// Signals and commands that follow the changes of files.
pub(crate) const COMMANDS: Budget<Rate> = Budget {
    assured: rate(0.04, 5.0),
    pod: rate(1.0, 30.0),
    node: rate(10.0, 100.0),
};
/// Searches of the node's processes for those to signal, at once. Each takes a blocking thread.
pub(crate) const PROCESS_SEARCHES: usize = 2;
/// Open connections to a pod's metadata endpoint and its listener together.
pub(crate) const CONNECTIONS: Budget<usize> = Budget {
    assured: 8,
    pod: 2 * METADATA_CONNECTIONS,
    node: 1024,
};
/// Bytes in the bodies of the requests and the answers that are passing through those two.
pub(crate) const BODY_BYTES: Budget<usize> = Budget {
    assured: 128 << 10,
    pod: 8 << 20,
    node: 32 << 20,
};
/// Bytes that are being fetched: Vault's answers on their way, and the objects that templates are reading.
pub(crate) const FETCHED_BYTES: Budget<usize> = Budget {
    assured: 256 << 10,
    pod: 6 * VAULT_BYTES,
    node: 64 << 20,
};
/// Bytes that are kept for a pod's life: Vault's answers, the listener's cache, and the agent's files.
pub(crate) const SECRET_BYTES: Budget<usize> = Budget {
    assured: 256 << 10,
    pod: 3 * VAULT_BYTES,
    node: 128 << 20,
};
/// Bytes in a pod's secret files. They are in memory, which counts as the daemon's.
pub(crate) const FILE_BYTES: Budget<usize> = Budget {
    assured: 256 << 10,
    pod: VAULT_VOLUME_BYTES,
    node: 128 << 20,
};
/// The shortest time between two look-ups of one name, for the whole node.
pub(crate) const LOOK_UP_INTERVAL: Duration = Duration::from_secs(1);

/// The worker's address space. The node's budgets of bytes come to a third of it.
pub(crate) const WORKER_MEMORY_BYTES: u64 = 768 << 20;
pub(crate) const WORKER_DESCRIPTORS: u64 = 16 << 10;
/// Bytes in one of the worker's requests for a pod. The largest is a session, which JSON can make twice as long.
pub(crate) const WORKER_MESSAGE_BYTES: usize = 40 << 20;
/// Bytes in the requests that the core is reading or carrying out, and again in those for the renderer that the worker holds.
pub(crate) const MESSAGE_BYTES: Budget<usize> = Budget {
    assured: 256 << 10,
    pod: WORKER_MESSAGE_BYTES,
    node: 96 << 20,
};
/// The same, for the requests that are for no pod.
pub(crate) const WORKER_NODE_MESSAGE_BYTES: usize = 256 << 10;
/// Requests on one link that the core carries out at once.
pub(crate) const WORKER_REQUESTS: usize = 2 * METADATA_CONNECTIONS;
/// Characters in a reason that the worker gives for a pod.
pub(crate) const WORKER_REASON_CHARACTERS: usize = 4000;
/// Lines of the worker's log a second and at once, and the bytes in one. Other lines are dropped.
pub(crate) const WORKER_LOG_RATE: Rate = rate(200.0, 2000.0);
pub(crate) const WORKER_LOG_LINE_BYTES: u64 = 16 << 10;

/// Pods that `explain` and `check` take. Kubernetes supports 150,000.
pub(crate) const PODS: usize = 200_000;

/// The lives that the API server gives a token.
pub(crate) const TOKEN_SECONDS: std::ops::RangeInclusive<u64> = 600..=1 << 32;
/// Bytes in one file of a provider that the operator defines, before the pod's values are put in.
pub(crate) const SMALL_FILE_BYTES: usize = 16 << 10;
/// Bytes that Linux passes to a program for one variable, with its name, its `=` and its end.
pub(crate) const VARIABLE_BYTES: usize = 128 << 10;
/// Bytes in all of the variables that one container gets from one provider. Admission holds the whole container to the same size,
/// so it may refuse a little less.
pub(crate) const ENVIRONMENT_BYTES: usize = SAFE_CONTAINER_BYTES;
/// References in one container's variables.
pub(crate) const REFERENCES: usize = 1024;
/// Bytes in the references and the values of containers that have yet to start. The pod's figure also counts the values
/// that its other containers have started with.
pub(crate) const HELD_VARIABLE_BYTES: Budget<usize> = Budget {
    assured: 64 << 10,
    pod: 4 << 20,
    node: 32 << 20,
};
/// Bytes in the last values that a pod keeps for the restarts that kubelet tries only once.
pub(crate) const KEPT_VARIABLE_BYTES: usize = 64 << 10;
