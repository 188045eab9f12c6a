//! Tests that start their own daemons and disturb the node, and so run one at a time.

mod credentials;
mod gate;
mod lag;
mod large;
mod modes;
mod outages;
mod upgrades;

use serde_json::json;
use testkit::api::Pod;
use testkit::pod::{Template, idle};

/// A pod that runs until it is told to stop, with both clouds' identities, and that kubelet restarts.
fn server() -> Template {
    Template::new([idle("app")]).azure().account("app").spec(json!({"restartPolicy": "Always"}))
}

/// A file of Bookend's for a pod, or nothing.
fn stored(pod: &Pod, file: &str) -> String {
    std::fs::read_to_string(pod.folder().join(file)).unwrap_or_default()
}
