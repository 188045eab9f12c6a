//! Holds a pod's main containers until its sidecars are ready.
//!
//! `plan` says what to wait for, `round` says whom to hold, and `progress` says how far the wait is. All three are pure.
//! `probe` asks one sidecar, or looks at its `sockets`, and `probes` keeps that going for a pod. `hook` is the program
//! that waits inside a main container, and `support` says where the node can run it.

#[cfg(node)]
pub(crate) mod hook;
pub(crate) mod plan;
#[cfg(node)]
pub(crate) mod probe;
#[cfg(node)]
pub(crate) mod probes;
#[cfg(node)]
pub(crate) mod progress;
#[cfg(node)]
pub(crate) mod round;
#[cfg(node)]
mod sockets;
#[cfg(node)]
pub(crate) mod support;

/// Stands where a provider's name does, in refusals, logs and metrics.
pub(crate) const NAME: &str = "sidecars";
pub(crate) const WAIT: &str = "bookend.dev/wait-for-sidecars";
const TIMEOUT: &str = "bookend.dev/start-timeout";
/// A sidecar's name follows this.
pub(crate) const READY: &str = "bookend.dev/ready.";
/// The three, as patterns.
pub(crate) const KEYS: [&str; 3] = [WAIT, TIMEOUT, "bookend.dev/ready.*"];

pub(crate) fn is_key(key: &str) -> bool {
    [WAIT, TIMEOUT].contains(&key) || key.starts_with(READY)
}
