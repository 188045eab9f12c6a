//! The pods of `daemonset/manifests/gate-off.yaml`, which switches the gate off on every node.

use super::pod::Pod;

pub(crate) const NAME: &str = "bookend-all-gates-off";
pub(crate) const NAMESPACE: &str = "kube-system";

/// A pod in the host's network is the operator's, so no tenant can keep the gate off.
pub(crate) fn is_its_pod(pod: &Pod) -> bool {
    pod.label("app.kubernetes.io/name") == Some(NAME) && pod.spec.host_network
}

/// Kubelet makes the switch's file before it looks for the pod's image.
pub(crate) fn has_switched(pod: &Pod) -> bool {
    let statuses = pod.status.container_statuses.iter();
    let mut waits = statuses.filter_map(|status| status.state.waiting.as_ref());
    is_its_pod(pod) && waits.any(|waiting| waiting.reason == "ErrImageNeverPull")
}
