//! Pods whose main container kubelet stops on purpose, and then runs again.

use serde_json::{Value, json};
use testkit::api::{Pod, text};
use testkit::must;
use testkit::pod::{Template, shell, sidecar, with};

/// The first run is stuck until it is told to stop, and then exits with 0. The second needs the sidecar for its work.
const SCRIPT: &str = "
    if [ -e /shared/ran ]; then sleep 3; wget -qO- 127.0.0.1:8080; exit; fi
    trap 'touch /shared/ran; rm /shared/stuck; exit 0' TERM
    touch /shared/stuck
    echo stuck
    sleep 1000 & wait";

/// `more` is laid over the main container. The sidecar's hook keeps kubelet from that container for a while.
pub fn stuck_at_first(policy: &str, more: Value) -> Template {
    let mount = json!({"volumeMounts": [{"name": "shared", "mountPath": "/shared"}]});
    let main = with(with(shell("main", SCRIPT), mount), more);
    let pause = json!({"lifecycle": {"postStart": {"sleep": {"seconds": 2}}}});
    let side = with(sidecar("side", "--on exit:143 --listen 8080"), pause);
    Template::new([side, main])
        .bookend("sidecars", "side")
        .spec(json!({"restartPolicy": policy, "volumes": [{"name": "shared", "emptyDir": {}}]}))
}

#[track_caller]
pub fn assert_second_run_has_its_sidecar(pod: &Pod) {
    let restarts = || pod.status("main")["restartCount"].as_u64();
    testkit::until_true("a second run to end", || {
        let status = pod.status("main");
        restarts() >= Some(1) && status["state"]["terminated"].is_object()
    });
    assert_eq!(pod.log("main"), "the app\n", "{}", pod.name);
    assert_eq!(pod.end(), "Succeeded", "{}", pod.name);
    assert_eq!(restarts(), Some(1), "{}", pod.name);
}

/// Kills the first process of the sandbox in which this container runs.
pub fn kill_sandbox(pod: &Pod, container: &str) {
    pod.reaches(container, "running");
    let id = pod.container_id(container);
    let info = must(&format!("ctr --namespace k8s.io containers info {id}"));
    let info: Value = serde_json::from_str(&info).unwrap();
    let sandbox = text(&info["Spec"]["annotations"]["io.kubernetes.cri.sandbox-id"]);
    must(&format!(
        "ctr --namespace k8s.io task kill --signal KILL {sandbox}"
    ));
}
