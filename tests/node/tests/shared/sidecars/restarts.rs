//! A main container that kubelet is about to restart has not finished.

use node_tests::restarts::{assert_second_run_has_its_sidecar, kill_sandbox, stuck_at_first};
use testkit::must;

use super::*;

fn probe(test: &str, failures: u32) -> Value {
    json!({
        "exec": {"command": ["sh", "-c", test]},
        "periodSeconds": 1, "timeoutSeconds": 30, "failureThreshold": failures,
    })
}

#[test]
fn after_a_failed_probe() {
    let team = team("restart-probes");
    let liveness = json!({"livenessProbe": probe("test ! -e /shared/stuck", 1)});
    // It fails only once the first run is ready for its signal.
    let is_second_run =
        "until [ -e /shared/stuck -o -e /shared/ran ]; do sleep 0.1; done; test -e /shared/ran";
    let startup = json!({"startupProbe": probe(is_second_run, 1)});
    let pods = [("liveness", liveness), ("startup", startup)]
        .map(|(name, probe)| team.job(name, &stuck_at_first("OnFailure", probe)));
    pods.iter().for_each(assert_second_run_has_its_sidecar);
}

#[test]
fn after_a_resize() {
    let team = team("restart-resize");
    let resizable = json!({
        "resources": {"requests": {"cpu": "10m"}},
        "resizePolicy": [{"resourceName": "cpu", "restartPolicy": "RestartContainer"}],
    });
    let pod = team.pod("pod", &stuck_at_first("OnFailure", resizable));
    pod.logs("main", "stuck");
    let larger = json!({"name": "main", "resources": {"requests": {"cpu": "20m"}}});
    let patch = json!({"spec": {"containers": [larger]}});
    must(&format!(
        "kubectl --namespace restart-resize patch pod pod --subresource resize --patch {patch}"
    ));
    assert_second_run_has_its_sidecar(&pod);
}

#[test]
fn after_a_change_of_image_even_under_never() {
    let team = team("restart-image");
    let other = "bookend.test/busybox:other";
    must(&format!(
        "ctr --namespace k8s.io images tag --force {} {other}",
        image::BUSYBOX
    ));
    let pod = team.pod("pod", &stuck_at_first("Never", json!({})));
    pod.logs("main", "stuck");
    must(&format!(
        "kubectl --namespace restart-image set image pod/pod main={other}"
    ));
    assert_second_run_has_its_sidecar(&pod);
}

#[test]
fn in_a_new_sandbox() {
    let team = team("restart-sandbox");
    let pod = team.pod("pod", &stuck_at_first("OnFailure", json!({})));
    pod.logs("main", "stuck");
    kill_sandbox(&pod, "main");
    assert_second_run_has_its_sidecar(&pod);
}
