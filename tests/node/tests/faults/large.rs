//! Large pods.

use node_tests::{needs_identity, server, team};
use serde_json::json;
use testkit::daemon::Daemon;
use testkit::pod::*;

#[test]
fn a_reply_over_one_frame_and_a_state_over_one_message_get_through() {
    let team = team("large");
    team.account(
        "wordy",
        &[
            (CLIENT_ID, &"c".repeat(2000)),
            ("azure.workload.identity/tenant-id", &"t".repeat(2000)),
            ROLE,
        ],
    );
    let daemon = Daemon::start(json!({}));
    // Eighteen of these make Synchronize larger than ttrpc's 4 MiB.
    let template = server()
        .account("wordy")
        .annotate("padding", &"x".repeat(250_000));
    let pods: Vec<_> = (0..18)
        .map(|n| team.pod(&format!("n{n}"), &template))
        .collect();
    pods.iter()
        .for_each(|pod| _ = pod.reaches("app", "running"));
    assert_eq!(
        pods[0].exec("app", "echo ${#AZURE_CLIENT_ID} ${#AZURE_TENANT_ID}"),
        "2000 2000\n"
    );
    drop(daemon);
    let _daemon = Daemon::start(json!({}));
    assert_eq!(
        team.pod(
            "after",
            &Template::new([needs_identity("main", "true")])
                .azure()
                .account("app")
        )
        .end(),
        "Succeeded"
    );
}
