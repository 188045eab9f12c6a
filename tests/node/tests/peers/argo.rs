//! Real Workflows, whose pods get the real, shell-less `azwi-proxy` from Azure's webhook.

use node_tests::{holds, team};
use serde_json::{Value, json};
use testkit::api::{self, Namespace, text};
use testkit::peers::{self, Program, Provider, Webhook};
use testkit::pod::{shell, with};
use testkit::{daemon, image, must, node, pause, until};

use crate::start_bookend;

fn start_controller(team: &Namespace) -> Program {
    let definitions = peers::folder().unwrap().join("argo-crds.yaml");
    must(&format!(
        "kubectl apply --server-side -f {}",
        definitions.display()
    ));
    must("kubectl wait --for=condition=Established crd --all");
    let results = json!({"apiGroups": ["argoproj.io"], "resources": ["workflowtaskresults"], "verbs": ["create", "patch"]});
    api::allow(
        &team.0,
        ("User", &format!("system:serviceaccount:{}:app", team.0)),
        &results,
    );
    // The test node has no Service routing.
    let executor = json!({"env": [
        {"name": "KUBERNETES_SERVICE_HOST", "value": node::ADDRESS},
        {"name": "KUBERNETES_SERVICE_PORT", "value": "6443"},
    ]});
    let settings = json!({"metadata": {"name": "workflow-controller-configmap"}, "data": {"executor": executor.to_string()}});
    // An earlier test may have made it.
    api::call(
        "POST",
        "/api/v1/namespaces/default/configmaps",
        Some(&settings),
    );
    Program::start(
        "workflow-controller",
        &format!("--executor-image={}", peers::ARGOEXEC),
        &[
            ("LEADER_ELECTION_DISABLE", "true"),
            ("DEFAULT_REQUEUE_TIME", "2s"),
        ],
    )
}

fn workflows(team: &Namespace) -> String {
    format!("/apis/argoproj.io/v1alpha1/namespaces/{}/workflows", team.0)
}

/// The first step writes a word, and the second reads it, writes it again, and exits with `exit_code`.
fn submit(team: &Namespace, name: &str, exit_code: u8) {
    let step = |name: &str, word: &str, code: u8| {
        let parameters = [
            json!({"name": "word", "value": word}),
            json!({"name": "code", "value": code.to_string()}),
        ];
        json!([{"name": name, "template": "write", "arguments": {"parameters": parameters}}])
    };
    let script = "echo -n {{inputs.parameters.word}}! >/tmp/word; exit {{inputs.parameters.code}}";
    let workflow = json!({
        "apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow", "metadata": {"name": name},
        "spec": {
            "entrypoint": "all", "serviceAccountName": "app", "dnsPolicy": "Default",
            // Argo's own attempts to end the sidecar are over after this long.
            "podSpecPatch": json!({"terminationGracePeriodSeconds": 5}).to_string(),
            "podMetadata": {
                "labels": {"azure.workload.identity/use": "true"},
                "annotations": {"azure.workload.identity/inject-proxy-sidecar": "true"},
            },
            "templates": [
                {"name": "all", "steps": [
                    step("first", "hello", 0),
                    step("second", "{{steps.first.outputs.parameters.word}}", exit_code),
                ]},
                {
                    "name": "write",
                    "inputs": {"parameters": [{"name": "word"}, {"name": "code"}]},
                    "outputs": {"parameters": [{"name": "word", "valueFrom": {"path": "/tmp/word"}}]},
                    "container": {"image": image::BUSYBOX, "command": ["sh", "-c", script]},
                },
            ],
        },
    });
    api::send("POST", &workflows(team), &workflow);
}

fn status(team: &Namespace, name: &str) -> Value {
    api::get(&format!("{}/{name}", workflows(team))).unwrap()["status"].take()
}

fn finished(team: &Namespace, name: &str) -> Value {
    until("the Workflow to end", || {
        Some(status(team, name)).filter(|status| status["finishedAt"].is_string())
    })
}

/// Waits for the Workflow's end, and gives its phase and the outputs of its second step.
fn outcome(team: &Namespace, name: &str) -> (String, Value) {
    let ended = finished(team, name);
    let mut steps = ended["nodes"].as_object().unwrap().values();
    let second = steps
        .find(|step| step["displayName"] == "second")
        .unwrap_or_else(|| panic!("{ended:#}"));
    (text(&ended["phase"]).into(), second["outputs"].clone())
}

#[test]
fn a_workflow_with_a_shell_less_sidecar_hangs_until_bookend_runs() {
    let team = team("argo");
    let _webhook = Webhook::start(Provider::Azure, "azure-webhook-1.4", &["CREATE"]);
    let _controller = start_controller(&team);
    submit(&team, "stuck", 0);
    let pod = team.labelled("workflows.argoproj.io/workflow=stuck");
    for container in ["main", "wait"] {
        assert_eq!(
            pod.reaches(container, "terminated")["exitCode"],
            0,
            "{}",
            pod.log(container)
        );
    }
    pause(40.0);
    assert!(pod.status("azwi-proxy")["state"]["running"].is_object());
    assert_eq!(status(&team, "stuck")["phase"], "Running");

    let _daemon = start_bookend();
    submit(&team, "failing", 3);
    let (phase, outputs) = outcome(&team, "stuck");
    assert_eq!(phase, "Succeeded");
    assert_eq!(outputs["parameters"][0]["value"], "hello!!");
    let (phase, outputs) = outcome(&team, "failing");
    assert_eq!(phase, "Failed");
    assert_eq!(outputs["exitCode"], "3");
}

#[test]
fn a_workflows_step_fails_before_its_sidecar_is_ready_unless_it_waits() {
    let team = team("argo-hold");
    let _controller = start_controller(&team);
    let _daemon = start_bookend();
    // As an injector's would, this sidecar comes from outside the step's template.
    let side = with(holds::tcp_side(), json!({"command": ["/sidecar"]}));
    let patch = json!({"containers": [side], "terminationGracePeriodSeconds": 5});
    let script = format!("/sidecar --call {} --run 0", holds::PORT);
    for (name, waits) in [("races", "false"), ("waits", "true")] {
        let spec = json!({
            "entrypoint": "call", "serviceAccountName": "app", "dnsPolicy": "Default",
            "podSpecPatch": patch.to_string(),
            "podMetadata": {"annotations": {"bookend.dev/wait-for-sidecars": waits, "bookend.dev/sidecars": "side"}},
            "templates": [{"name": "call", "container": {"image": image::BUSYBOX, "command": ["sh", "-c", script]}}],
        });
        let workflow = json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow", "metadata": {"name": name}, "spec": spec});
        api::send("POST", &workflows(&team), &workflow);
    }
    assert_eq!(finished(&team, "races")["phase"], "Failed");
    let pod = team.labelled("workflows.argoproj.io/workflow=waits");
    holds::assert_held_by_hook(&pod);
    holds::let_side_listen(&pod);
    assert_eq!(finished(&team, "waits")["phase"], "Succeeded");
}

#[test]
fn a_workflows_step_survives_its_sidecars_crash_if_that_is_kept_alive() {
    let team = team("argo-alive");
    let _controller = start_controller(&team);
    let _daemon = start_bookend();
    let crashes_once = "test -e /tmp/crashed || { touch /tmp/crashed; exit 1; }; exec /sidecar --on exit:2 --listen 8080";
    let patch =
        json!({"containers": [shell("side", crashes_once)], "terminationGracePeriodSeconds": 5});
    let script = "for try in 1 2 3 4 5 6 7 8 9; do wget -qO /tmp/word 127.0.0.1:8080 && exit 0; sleep 1; done; exit 1";
    for (name, is_kept) in [("plain", "false"), ("kept", "true")] {
        let step = json!({
            "name": "call",
            "outputs": {"parameters": [{"name": "word", "valueFrom": {"path": "/tmp/word", "default": ""}}]},
            "container": {"image": image::BUSYBOX, "command": ["sh", "-c", script]},
        });
        let spec = json!({
            "entrypoint": "call", "serviceAccountName": "app", "dnsPolicy": "Default",
            "podSpecPatch": patch.to_string(),
            // Argo gives a patch's container its own mount, so it would count as a main.
            "podMetadata": {"annotations": {"bookend.dev/keep-sidecars-alive": is_kept, "bookend.dev/sidecars": "side"}},
            "templates": [step],
        });
        let workflow = json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow", "metadata": {"name": name}, "spec": spec});
        api::send("POST", &workflows(&team), &workflow);
    }
    assert_eq!(finished(&team, "plain")["phase"], "Failed");
    let kept = finished(&team, "kept");
    let pod = team.labelled("workflows.argoproj.io/workflow=kept");
    if !node::containerd_changes_commands() {
        return assert_eq!(kept["phase"], "Failed");
    }
    assert_eq!(kept["phase"], "Succeeded");
    assert_eq!(
        kept["nodes"]["kept"]["outputs"]["parameters"][0]["value"],
        "the app"
    );
    // Argo's own containers are main containers.
    let wrapped = daemon::lines(&pod, "kept alive");
    assert_eq!(
        Vec::from_iter(wrapped.iter().map(|line| &line["container"])),
        ["side"]
    );
}
