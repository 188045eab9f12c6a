//! Measures the node's state from the runtime specs that containerd keeps, since the gate starts before CRI answers.
//!
//! Only what runs has such a bundle. So this misses stopped sandboxes and containers that have not started, and it misses
//! labels, which are not in a spec.

use std::fs;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use crate::clients::cri::sizes::bytes_of;
use crate::clients::nri::split::{LARGE_POD_BYTES, NodeState, Object};

/// Below containerd's `state` folder.
const BUNDLES: &str = "io.containerd.runtime.v2.task/k8s.io";
/// For kubelet's labels and annotations.
const UNSEEN_CONTAINER_BYTES: usize = 2 << 10;

#[derive(Deserialize)]
struct Annotations {
    #[serde(rename = "io.kubernetes.cri.container-type")]
    kind: String,
    #[serde(rename = "io.kubernetes.cri.sandbox-namespace")]
    namespace: String,
    #[serde(rename = "io.kubernetes.cri.sandbox-name")]
    name: String,
}

/// A bundle that cannot be read is being made or removed, or is not of a pod. After a boot there are none.
pub(super) fn measure(runtime_state: &Path) -> NodeState {
    let mut state = NodeState {
        may_lack_pods: true,
        ..NodeState::default()
    };
    let bundles = fs::read_dir(runtime_state.join(BUNDLES));
    for bundle in bundles.into_iter().flatten().flatten() {
        let json = fs::read_to_string(bundle.path().join("config.json")).unwrap_or_default();
        let spec: Value = serde_json::from_str(&json).unwrap_or_default();
        let Ok(annotations) = Annotations::deserialize(&spec["annotations"]) else {
            continue;
        };
        let object = |bytes| Object {
            id: bundle.file_name().to_string_lossy().into_owned(),
            pod: format!("{}/{}", annotations.namespace, annotations.name),
            bytes,
        };
        if annotations.kind == "sandbox" {
            // A pod's own annotations are not in its spec.
            state.pods.push(object(LARGE_POD_BYTES));
        } else {
            let bytes = bytes_of(&spec) + UNSEEN_CONTAINER_BYTES;
            state.containers.push(object(bytes));
        }
    }
    state
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn bundles_give_pods_and_containers_and_a_half_written_one_gives_nothing() {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(measure(folder.path()).bytes(), 0);
        let spec = |kind| {
            let annotations = json!({
                "io.kubernetes.cri.container-type": kind,
                "io.kubernetes.cri.sandbox-namespace": "team",
                "io.kubernetes.cri.sandbox-name": "app",
            });
            json!({"process": {"env": ["\"".repeat(500_000)]}, "annotations": annotations})
        };
        for (id, text) in [
            ("a", spec("sandbox").to_string()),
            ("b", spec("container").to_string()),
            ("c", "{\"proc".into()),
        ] {
            let bundle = folder.path().join(BUNDLES).join(id);
            fs::create_dir_all(&bundle).unwrap();
            fs::write(bundle.join("config.json"), text).unwrap();
        }
        let state = measure(folder.path());
        let ([pod], [container]) = (&state.pods[..], &state.containers[..]) else {
            panic!("{state:?}")
        };
        assert_eq!(
            [&pod.id, &container.id, &container.pod],
            ["a", "b", "team/app"]
        );
        assert!((500_000..510_000).contains(&container.bytes));
    }
}
