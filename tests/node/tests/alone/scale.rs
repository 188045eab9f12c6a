//! Many pods, and large ones.

use node_tests::{needs_identity, team};
use serde_json::json;
use testkit::daemon::{self, Daemon};
use testkit::node::METADATA_ADDRESS;
use testkit::pod::*;
use testkit::{cloud, in_parallel, until, until_true};

use crate::server;

#[test]
fn two_hundred_pods_made_with_their_accounts_all_have_identity_and_leave_nothing_behind() {
    let team = team("two-hundred");
    let daemon = Daemon::start(json!({}));
    let run = |n: usize| {
        let name = format!("n{n}");
        cloud::federate(&name, "two-hundred", &name);
        let ask = format!(
            "wget -qO- 'http://{METADATA_ADDRESS}/metadata/identity/oauth2/token?resource=r' | grep -q '\"{name}|{name}|'"
        );
        team.account(&name, &[(CLIENT_ID, &name), ROLE]);
        let pod = team.pod(&name, &Template::new([needs_identity("main", &ask)]).endpoint().account(&name));
        assert_eq!(pod.end(), "Succeeded", "{name}");
        team.delete(&format!("pods/{name}"), None);
    };
    // Connections to Entra come and go with the load, and four at most are kept.
    let held = || {
        until_true("every pod to be forgotten", || daemon.status()["pods"] == json!([]));
        let files = daemon.open_files();
        assert!(
            files.iter().all(|file| !file.starts_with("net:") && !file.contains("netns") && !file.contains("pidfd")),
            "{files:?}"
        );
        (files.len(), daemon::metric("bookend_tasks", "") as usize)
    };
    run(200);
    let before = held();
    in_parallel(12, 0..200, run);
    let after = until("the count of tasks to settle", || Some(held()).filter(|after| after.1 <= before.1 + 4));
    assert!(after.0 <= before.0 + 4, "files and tasks went from {before:?} to {after:?}");
    assert_eq!(std::fs::read_dir("/run/bookend/v1").unwrap().count(), 0);
}

#[test]
fn a_reply_over_one_frame_and_a_state_over_one_message_get_through() {
    let team = team("large");
    team.account(
        "wordy",
        &[(CLIENT_ID, &"c".repeat(2000)), ("azure.workload.identity/tenant-id", &"t".repeat(2000)), ROLE],
    );
    let daemon = Daemon::start(json!({}));
    // Eighteen of these make Synchronize larger than ttrpc's 4 MiB.
    let template = server().account("wordy").annotate("padding", &"x".repeat(250_000));
    let pods: Vec<_> = (0..18).map(|n| team.pod(&format!("n{n}"), &template)).collect();
    pods.iter().for_each(|pod| _ = pod.reaches("app", "running"));
    assert_eq!(pods[0].exec("app", "echo ${#AZURE_CLIENT_ID} ${#AZURE_TENANT_ID}"), "2000 2000\n");
    drop(daemon);
    let _daemon = Daemon::start(json!({}));
    assert_eq!(
        team.pod("after", &Template::new([needs_identity("main", "true")]).azure().account("app")).end(),
        "Succeeded"
    );
}
