//! A sandbox whose network namespace NRI has not told of.

use std::fs;

use node_tests::{server, stored, team};
use serde_json::{Value, json};
use testkit::daemon::Daemon;
use testkit::node::METADATA_ADDRESS;
use testkit::server::Client;
use testkit::until_true;

/// containerd leaves such a sandbox only if it is killed in one instant. A daemon with no NRI goes by its record instead.
#[test]
fn the_endpoint_is_served_in_the_namespace_that_cri_names() {
    let team = team("no-namespace");
    let daemon = Daemon::start(json!({}));
    let pod = team.pod("app", &server().endpoint());
    pod.reaches("app", "running");
    daemon.stop();
    let record = || serde_json::from_str::<Value>(&stored(&pod, "sandbox.json")).unwrap();
    let whole = record();
    let mut without = whole.clone();
    assert!(without["namespace"].take().is_string());
    fs::write(pod.folder().join("sandbox.json"), without.to_string()).unwrap();

    let _daemon = Daemon::spawn(json!({}), "bookend run --nri-socket /run/none.sock");
    let ask =
        || Client::connect(METADATA_ADDRESS)?.get("/metadata/identity/oauth2/token?resource=r", "");
    until_true("a token from the endpoint", || {
        pod.in_network("app", ask)
            .is_ok_and(|answer| answer.status == 200)
    });
    assert_eq!(record(), whole);
}
