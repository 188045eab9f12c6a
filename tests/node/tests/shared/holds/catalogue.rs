//! Well-known sidecars that have no probe, or one that waits for the app.

use node_tests::{UNTIL_TOLD, restricted, tell, under_handler};
use testkit::pause;

use super::*;

/// When it is told to, it runs `server` as a child.
fn late(name: &str, server: &str) -> serde_json::Value {
    let user = json!({"securityContext": {"runAsUser": 1000}});
    with(shell(name, &format!("{UNTIL_TOLD}; {server}; exit")), user)
}

#[test]
fn a_known_proxy_with_no_probe_is_ready_when_it_listens() {
    let team = team("hold-listening");
    let proxy = late("cloud-sql-proxy", &format!("/sidecar --listen {PORT}"));
    let neighbour = sidecar("neighbour", "--listen 9000");
    let pod = team.job("job", &waiting([holds::main(), proxy.clone(), neighbour]));
    // Bookend cannot see the sockets in a sandbox, so there it is enough that the proxy runs.
    let sandboxed = waiting([proxy, shell("main", "echo began")]);
    let sandboxed = team.pod("sandboxed", &under_handler("other", sandboxed));

    pod.logs("neighbour", "ready");
    pause(1.0);
    assert_eq!(pod.log("main"), "");
    assert!(text(&daemon::status_of(&pod)["start"]).contains("it does not listen"));
    tell(pod.pid("cloud-sql-proxy"));
    assert_completes(&team, "job", &pod);
    sandboxed.logs("main", "began");
}

#[test]
fn dapr_is_ready_before_its_probe_which_waits_for_the_app() {
    let team = team("hold-dapr");
    let app = restricted(sidecar("main", "--call 3500 --listen 3000"));
    let needs_app = json!({"readinessProbe": {"httpGet": {"port": 3000}}});
    let daprd = with(late("daprd", "/sidecar --listen 3500"), needs_app);
    let template = waiting([app, daprd])
        .label("dapr.io/sidecar-injected", "true")
        .spec(json!({"restartPolicy": "Always"}));
    let pod = team.pod("pod", &template);
    pod.reaches("main", "running");
    tell(pod.pid("daprd"));
    pod.logs("main", "ready");
    pod.logs("daprd", "got GET /v1.0/healthz/outbound");
    assert_eq!(pod.status("main")["restartCount"], 0);
}
