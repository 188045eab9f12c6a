//! Keeps a sidecar alive for as long as its main containers need it, by an init in front of its command.
//!
//! `plan` says which sidecars get the init, and `turn` says when one may have its stop signal. Both are pure. `init` is
//! the program in the container. The daemon leaves `orders` for it, and it sends `reports` back.

#[cfg(node)]
pub(crate) mod init;
#[cfg(node)]
pub(crate) mod orders;
pub(crate) mod plan;
#[cfg(node)]
pub(crate) mod reports;
#[cfg(node)]
pub(crate) mod turn;

/// A dot and a sidecar's name may follow it.
pub(crate) const KEY: &str = "bookend.dev/keep-sidecars-alive";
/// Both forms, as patterns.
pub(crate) const KEYS: [&str; 2] = [KEY, "bookend.dev/keep-sidecars-alive.*"];
/// The first containerd whose NRI changes a container's arguments. Earlier ones ignore the change, with no error.
const OLDEST_CONTAINERD: [u32; 2] = [2, 2];

pub(crate) fn is_key(key: &str) -> bool {
    key.strip_prefix(KEY)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// Why no sidecar under this version of containerd can have the init, if none can.
pub(crate) fn why_too_old(version: &str) -> Option<String> {
    let numbers = crate::model::nodes::version_numbers(version);
    (numbers[..] < OLDEST_CONTAINERD[..]).then(|| {
        format!(
            "containerd {version} cannot change a container's command, which takes 2.2 or later"
        )
    })
}
