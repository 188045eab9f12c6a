//! Pods whose main container needs its sidecars while it drains, and what they leave on the node.

use std::fs;

use serde_json::{Value, json};
use testkit::api::{Namespace, Pod};
use testkit::pod::{Template, shell, sidecar, with};
use testkit::until_true;

/// It outlasts the pods, whose logs go with them.
pub const OUTPUT: &str = "/run/keep-alive";
/// Longer than a test waits, so that no test passes by sitting it out.
pub const LONG_GRACE: u32 = 600;

/// On its signal it calls the proxy five times, and logs six lines.
const APP: &str = r#"
    drain() {
        for call in 1 2 3 4 5; do
            sleep 1
            if wget -qO /dev/null 127.0.0.1:5432; then echo ok; else echo FAILED; fi | tee -a /out/calls >>/out/log
        done
        echo last >>/out/log
        sleep 1.5
        touch /out/drained
        exit 0
    }
    trap drain TERM
    echo ready
    sleep 1000 & wait"#;
const SHIPPER: &str =
    "trap 'exit 0' TERM; touch /out/log; tail -f /out/log >>/out/shipped & echo ready; wait";

/// Each container gets `/out`, a folder that is the pod's own.
pub fn with_output(containers: impl IntoIterator<Item = Value>) -> Template {
    let uid = json!({"name": "UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}});
    let mount = json!({"name": "out", "mountPath": "/out", "subPathExpr": "$(UID)"});
    let more = json!({"env": [uid], "volumeMounts": [mount]});
    let volume = json!({"name": "out", "hostPath": {"path": OUTPUT, "type": "DirectoryOrCreate"}});
    Template::new(containers.into_iter().map(|one| with(one, more.clone())))
        .spec(json!({"volumes": [volume], "terminationGracePeriodSeconds": LONG_GRACE}))
        .bookend("main", "main")
}

pub fn output(pod: &Pod, file: &str) -> Option<String> {
    fs::read_to_string(format!("{OUTPUT}/{}/{file}", pod.uid)).ok()
}

/// `more` is laid over the proxy.
pub fn draining(more: Value) -> Template {
    let proxy = with(sidecar("proxy", "--on exit:143 --listen 5432"), more);
    with_output([shell("main", APP), proxy, shell("shipper", SHIPPER)])
}

pub fn until_running(pod: &Pod) {
    for container in ["main", "proxy", "shipper"] {
        pod.logs(container, "ready");
    }
}

/// The same pod twice, running: with Bookend, and with native sidecars.
pub fn beside_native(team: &Namespace, template: &Template) -> [Pod; 2] {
    let pods = [
        team.pod("ours", &template.clone().kept_alive()),
        team.pod("native", &template.clone().with_native_sidecars()),
    ];
    pods.iter().for_each(until_running);
    pods
}

/// Waits for the pod to be gone, or to have ended.
pub fn until_over(pod: &Pod) {
    until_true(&format!("{} to end", pod.name), || {
        let object = pod.get();
        let phase = &object["status"]["phase"];
        object.is_null() || phase == "Succeeded" || phase == "Failed"
    });
}

/// The calls that succeeded while it drained, and the lines that were shipped.
pub fn drained(pod: &Pod) -> (usize, usize) {
    until_true("the drain", || output(pod, "drained").is_some());
    until_over(pod);
    let calls = output(pod, "calls").unwrap().matches("ok").count();
    (calls, output(pod, "shipped").unwrap().lines().count())
}

#[track_caller]
pub fn assert_nothing_lost(pod: &Pod) {
    assert_eq!(drained(pod), (5, 6), "{}/{}", pod.namespace, pod.name);
}
