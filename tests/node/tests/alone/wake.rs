//! A refused container starts soon after it can, and not at kubelet's next try.

use std::time::{Duration, Instant};

use node_tests::holds::{let_side_listen, main, tcp_side, waiting};
use node_tests::{team, under_handler};
use serde_json::json;
use testkit::api::{Namespace, Pod};
use testkit::daemon::{self, Daemon};
use testkit::pod::{Template, idle};
use testkit::{must, until_true};

/// Kubelet's shortest pause after a refusal.
const KUBELETS_PAUSE: Duration = Duration::from_secs(10);

fn has_placeholder() -> bool {
    let filter = r#"labels."io.kubernetes.container.name"==bookend.wake"#;
    !must(&format!("ctr -n k8s.io containers list -q {filter}")).is_empty()
}

fn refusals(pod: &Pod) -> usize {
    daemon::lines(pod, "refused").len()
}

/// Lets a refused main start just after a refusal, and gives the time from before that refusal to its creation.
fn time_to_next_try(team: &Namespace, name: &str) -> Duration {
    let pod = team.pod(name, &under_handler("old", waiting([tcp_side(), main()])));
    pod.reaches("side", "running");
    let mut seen = refusals(&pod);
    let mut before_refusal = Instant::now();
    // After the first placeholder, only kubelet's own clock is left to make it try.
    daemon::logged(&pod, "woke kubelet");
    for _ in 0..2 {
        seen = seen.max(refusals(&pod));
        until_true("another refusal", || {
            let now = Instant::now();
            let has_come = refusals(&pod) > seen;
            if !has_come {
                before_refusal = now;
            }
            has_come
        });
    }
    let_side_listen(&pod);
    let filter = format!(
        r#"labels."io.kubernetes.pod.uid"=={},labels."io.kubernetes.container.name"==main"#,
        pod.uid
    );
    until_true("the main's creation", || {
        !must(&format!("ctr -n k8s.io containers list -q {filter}")).is_empty()
    });
    let time = before_refusal.elapsed();
    assert_eq!(pod.end(), "Succeeded");
    let statuses = pod.get()["status"]["containerStatuses"].take();
    assert_eq!(statuses.as_array().unwrap().len(), 2);
    assert_eq!(pod.status("main")["restartCount"], 0);
    time
}

#[test]
fn a_refused_container_starts_before_kubelet_would_try_again() {
    let team = team("wake");
    let daemon = Daemon::start(json!({"nri": {"wakeKubelet": true}}));
    assert_eq!(daemon.status()["wakesKubelet"], true);
    // A busy machine can make any one start late, but it cannot make kubelet early.
    let mut times = ["a", "b", "c"]
        .iter()
        .map(|name| time_to_next_try(&team, name));
    assert!(times.any(|time| time < KUBELETS_PAUSE));
    assert!(daemon::metric("bookend_kubelet_wakes_total", "") >= 2.0);
    assert!(!has_placeholder());
}

const NOWHERE: &str = "http://127.0.0.1:8298";

fn never_served() -> Template {
    Template::new([idle("app")]).vault(&[testkit::vault::PASSWORD_FILE, ("service", NOWHERE)])
}

/// Starts a daemon and a pod, and kills the daemon while the pod has a placeholder.
fn abandon_placeholder(team: &Namespace) {
    let vault = json!({"allowedAddresses": [NOWHERE]});
    let daemon = Daemon::start(json!({"vault": vault, "nri": {"wakeKubelet": true}}));
    let pod = team.pod("first", &never_served());
    until_true("a placeholder", has_placeholder);
    drop(daemon);
    assert!(has_placeholder() && daemon::lines(&pod, "woke kubelet").is_empty());
}

#[test]
fn a_killed_daemons_placeholder_is_removed_and_none_is_made_by_default() {
    let team = team("wake-off");
    abandon_placeholder(&team);
    let _daemon = Daemon::start(json!({"vault": {"allowedAddresses": [NOWHERE]}}));
    let second = team.pod("second", &never_served());
    until_true("three refusals", || refusals(&second) >= 3);
    until_true("the placeholder to go", || !has_placeholder());
    assert!(daemon::lines(&second, "woke kubelet").is_empty());
}

#[test]
fn kubelet_deletes_no_other_file_when_it_removes_a_placeholder() {
    let team = team("wake-collected");
    let bystander = format!("/proc/{}/cwd/bystander", must("pgrep -x kubelet").trim());
    std::fs::write(&bystander, "").unwrap();
    abandon_placeholder(&team);
    team.delete("pods/first", None);
    until_true("kubelet to remove the placeholder", || !has_placeholder());
    assert!(std::fs::exists(bystander).unwrap());
}
