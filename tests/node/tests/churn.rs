//! Many pods, coming and going.

use node_tests::{needs_identity, team};
use serde_json::json;
use testkit::daemon::{self, Daemon};
use testkit::node::METADATA_ADDRESS;
use testkit::pod::*;
use testkit::{cloud, in_parallel, until, until_true};

/// Connections to the API server and to Entra come and go with the load, and this many at most are kept for each.
const IDLE_CONNECTIONS: usize = 4;

/// What the daemon holds when it has no pod.
#[derive(Debug)]
struct Held {
    core_files: usize,
    worker_files: usize,
    tasks: usize,
}

impl Held {
    /// Asserts that it holds no pod's namespace or process.
    fn by(daemon: &Daemon) -> Self {
        until_true("every pod to be forgotten", || {
            daemon.status()["pods"] == json!([])
        });
        let core = daemon::open_files(daemon.pid());
        let worker = daemon::open_files(daemon.worker().expect("it stays for a minute"));
        let files = [&core[..], &worker].concat();
        let count = |kind: &str| files.iter().filter(|file| file.contains(kind)).count();
        assert_eq!(count("net:") + count("netns"), 0, "{files:?}");
        assert_eq!(count("pidfd"), 1, "only the worker's: {files:?}");
        Self {
            core_files: core.len(),
            worker_files: worker.len(),
            tasks: daemon::metric("bookend_tasks", "") as usize,
        }
    }
}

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
        let pod = team.pod(
            &name,
            &Template::new([needs_identity("main", &ask)])
                .endpoint()
                .account(&name),
        );
        assert_eq!(pod.end(), "Succeeded", "{name}");
        team.delete(&format!("pods/{name}"), None);
    };
    run(200);
    let before = Held::by(&daemon);
    in_parallel(12, 0..200, run);
    let after = until("the count of tasks to settle", || {
        Some(Held::by(&daemon)).filter(|after| after.tasks <= before.tasks + IDLE_CONNECTIONS)
    });
    assert!(
        after.core_files <= before.core_files + IDLE_CONNECTIONS
            && after.worker_files <= before.worker_files + IDLE_CONNECTIONS,
        "it went from {before:?} to {after:?}"
    );
    assert_eq!(std::fs::read_dir("/run/bookend/v1").unwrap().count(), 0);
}
