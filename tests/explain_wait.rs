//! What `explain` says of the wait for sidecars, and of keeping them alive.

use std::process::Command;

use serde_json::{Value, json};

/// The exit code and the output for a Job's pod with these labels and annotations, whose sidecar is `istio-proxy`.
fn explain(metadata: Value, main: Value, format: &str) -> (i32, String) {
    let sidecar = json!({"name": "istio-proxy", "readinessProbe": {"httpGet": {"port": 15021}}});
    explain_pod(metadata, &[main, sidecar], format)
}

fn explain_pod(metadata: Value, containers: &[Value], format: &str) -> (i32, String) {
    let spec = json!({"restartPolicy": "Never", "containers": containers});
    let file = tempfile::NamedTempFile::new().unwrap();
    let pod = json!({"kind": "Pod", "metadata": metadata, "spec": spec});
    std::fs::write(&file, pod.to_string()).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_bookend"));
    command
        .args(["explain", "-o", format, "-f"])
        .arg(file.path());
    let output = command.env_clear().output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    (output.status.code().unwrap(), text)
}

fn waiting() -> Value {
    json!({"annotations": {"bookend.dev/wait-for-sidecars": "true"}})
}

#[test]
fn it_says_who_waits_for_what_and_how() {
    let (code, output) = explain(waiting(), json!({"name": "app"}), "text");
    let want =
        "  start: Bookend holds app for up to 5m, by the start hook, on a node that can run it
    istio-proxy is ready when its readiness probe has passed\n";
    assert!(code == 0 && output.contains(want), "{output}");
    assert!(!output.contains("warning"), "{output}");

    let main = json!({"name": "app", "livenessProbe": {"tcpSocket": {"port": 80}}});
    let report: Value = serde_json::from_str(&explain(waiting(), main, "json").1).unwrap();
    let start = &report["workloads"][0]["start"];
    assert_eq!(start["heldBy"], "refusal");
    assert_eq!(start["timeoutSeconds"], 300.0);
}

#[test]
fn it_warns_of_a_sidecar_that_has_no_check_at_all() {
    let containers = ["app", "cloudsql-proxy", "fluent-bit"].map(|name| json!({"name": name}));
    let (code, output) = explain_pod(waiting(), &containers, "text");
    assert_eq!(code, 0);
    assert!(
        output.contains("cloudsql-proxy is ready when it listens"),
        "{output}"
    );
    assert!(
        output.contains("warning: the sidecar fluent-bit has no probe and no check"),
        "{output}"
    );
    assert_eq!(output.matches("warning").count(), 1, "{output}");
}

#[test]
fn it_points_out_mistakes_and_only_a_bad_check_refuses() {
    for (key, value, want_code, want) in [
        (
            "start-timeout",
            "soon",
            0,
            "warning: bookend.dev/start-timeout",
        ),
        (
            "start-timout",
            "1m",
            0,
            "did you mean bookend.dev/start-timeout?",
        ),
        ("ready.istio", "tcp:80", 0, "names no sidecar"),
        (
            "ready.istio-proxy",
            "http://example.com:80",
            1,
            "REFUSED: sidecars: ",
        ),
    ] {
        let mut metadata = waiting();
        metadata["annotations"][format!("bookend.dev/{key}")] = value.into();
        let (code, output) = explain(metadata, json!({"name": "app"}), "text");
        assert!(code == want_code && output.contains(want), "{output}");
    }
    let idle = json!({"annotations": {"bookend.dev/start-timeout": "1m"}});
    let (_, output) = explain(idle, json!({"name": "app"}), "text");
    assert!(output.contains("does nothing without"), "{output}");
}

#[test]
fn it_warns_airflows_workers_that_may_be_refused() {
    let worker = json!({"airflow-worker": "7"});
    let with_identity = json!({"airflow-worker": "7", "azure.workload.identity/use": "true"});
    for (mut metadata, labels, want) in [
        (waiting(), &worker, true),
        (json!({}), &with_identity, true),
        (json!({}), &worker, false),
    ] {
        metadata["labels"] = labels.clone();
        let (_, output) = explain(metadata, json!({"name": "base"}), "text");
        assert_eq!(output.contains("CreateContainerError"), want, "{output}");
    }
}

#[test]
fn it_says_which_sidecars_are_kept_alive_and_warns_of_those_that_are_not() {
    let annotations = json!({"bookend.dev/keep-sidecars-alive": "true", "bookend.dev/main": "app"});
    let hook = json!({"preStop": {"exec": {"command": ["drain"]}}});
    let containers = [
        json!({"name": "app"}),
        json!({"name": "proxy", "lifecycle": hook}),
        json!({"name": "s6", "command": ["/init"]}),
    ];
    let (code, output) = explain_pod(json!({"annotations": annotations}), &containers, "text");
    assert_eq!(code, 0);
    for want in [
        "kept alive: only on a node with containerd 2.2 or later",
        "proxy goes last at the pod's end, and is started again if it crashes",
        "warning: kubelet runs the preStop hook of proxy as soon as the pod ends",
        "warning: the sidecar s6 is not kept alive: its program has to be process 1",
    ] {
        assert!(output.contains(want), "{want}: {output}");
    }

    let misspelt = json!({"annotations": {"bookend.dev/keep-sidecar-alive": "true"}});
    let (_, output) = explain(misspelt, json!({"name": "app"}), "text");
    let want = "did you mean bookend.dev/keep-sidecars-alive?";
    assert!(output.contains(want), "{output}");
}
