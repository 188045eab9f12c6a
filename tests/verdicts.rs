//! What `explain` calls working, broken or unknown, and what it says to do about it.

use std::process::Command;

use serde_json::{Value, json};

/// The exit code and the JSON report, for a folder with these files.
fn explain_folder(files: &[(&str, &str)], flags: &str) -> (i32, Value) {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    let mut command = Command::new(env!("CARGO_BIN_EXE_bookend"));
    command
        .args(["explain", "-o", "json", "-f"])
        .arg(folder.path());
    let output = command
        .args(flags.split_whitespace())
        .env_clear()
        .output()
        .unwrap();
    let report = serde_json::from_slice(&output.stdout);
    (
        output.status.code().unwrap(),
        report.unwrap_or_else(|_| panic!("{output:?}")),
    )
}

fn explain(manifests: &str, flags: &str) -> (i32, Value) {
    explain_folder(&[("all.yaml", manifests)], flags)
}

/// With its ServiceAccount, which has the annotations `account`.
fn pod(metadata: &str, spec: &str, account: &str) -> String {
    format!(
        "{{kind: ServiceAccount, metadata: {{name: default, annotations: {{{account}}}}}}}\n---\n\
         {{kind: Pod, metadata: {{name: p, {metadata}}}, spec: {{{spec}}}}}"
    )
}

const APP: &str = "containers: [{name: app}]";
const AZURE: &str = "labels: {azure.workload.identity/use: 'true'}";
const CLIENT: &str = "azure.workload.identity/client-id: c";
const ROLE: &str = "eks.amazonaws.com/role-arn: 'arn:aws:iam::123456789012:role/r'";
const VAULT: &str = "vault.hashicorp.com/agent-inject: 'true', vault.hashicorp.com/role: r";

#[test]
fn a_verdict_has_three_values_and_an_unknown_says_what_settles_it() {
    let job = |containers: &str| format!("restartPolicy: Never, containers: [{containers}]");
    let proxied = job("{name: app}, {name: cloud-sql-proxy}");
    let marked = |annotations: &str| format!("annotations: {{{annotations}}}");
    let calls_proxy = "initContainers: [{name: migrate, args: ['--host=127.0.0.1']}]";
    let reference = "containers: [{name: app, env: [{name: A, value: 'vault:secret/data/a#b'}]}]";
    let own_audience = format!("{ROLE}, eks.amazonaws.com/audience: own");
    for (manifests, verdict, said) in [
        (pod("", APP, ""), "works", r#""usesBookend":false"#),
        (pod(AZURE, APP, CLIENT), "works", r#""usesBookend":true"#),
        (pod("", &proxied, ROLE), "works", "cloud-sql-proxy"),
        (
            pod("", &format!("os: {{name: windows}}, {APP}"), ""),
            "works",
            "",
        ),
        (
            pod(
                "labels: {created-by-prow: 'true'}",
                &job("{name: test}, {name: sidecar}"),
                "",
            ),
            "works",
            "pins it (prow)",
        ),
        (
            pod("", "containers: [{name: istio-proxy}]", ""),
            "works",
            "only regular container",
        ),
        (
            pod(&marked("bookend.dev/stop-delay.app: 1s"), &proxied, ""),
            "works",
            "stop-delay.app does nothing",
        ),
        (
            pod(AZURE, &format!("os: {{name: windows}}, {APP}"), CLIENT),
            "broken",
            "it runs on Windows",
        ),
        (
            pod("", reference, ""),
            "broken",
            r#"{bookend.dev/vault-env: \"true\"}"#,
        ),
        (
            pod(&marked("bookend.dev/stop-dealy: 1s"), &proxied, ""),
            "broken",
            "did you mean bookend.dev/stop-delay?",
        ),
        (
            pod(
                &marked("bookend.dev/sidecars: tunel"),
                &job("{name: app}, {name: tunnel}"),
                "",
            ),
            "broken",
            "no container of this pod",
        ),
        (
            pod(
                &marked(&format!(
                    "{VAULT}, vault.hashicorp.com/agent-inject-secrets-db: a"
                )),
                APP,
                "",
            ),
            "broken",
            "did you mean vault.hashicorp.com/agent-inject-secret-db?",
        ),
        (
            pod(&marked(VAULT), APP, ""),
            "unknown",
            "whether Vault lets the pod read",
        ),
        (
            pod("", APP, &own_audience),
            "unknown",
            "rbac.extraAudiences",
        ),
        (
            pod(AZURE, APP, ""),
            "unknown",
            "app gets no AZURE_CLIENT_ID",
        ),
        (
            pod(AZURE, &format!("serviceAccountName: other, {APP}"), CLIENT),
            "unknown",
            "is not in these files",
        ),
        (
            pod("", &job("{name: app}, {name: tunnel}"), ""),
            "unknown",
            "whether each of app, tunnel ends by itself",
        ),
        (
            pod("", &job("{name: app}, {name: fluentd}"), ""),
            "unknown",
            "only if it has none left",
        ),
        (
            pod("", &format!("{calls_proxy}, {proxied}"), ""),
            "unknown",
            "{name: cloud-sql-proxy, restartPolicy: Always}",
        ),
        (
            pod(
                &marked("bookend.dev/keep-sidecars-alive: 'true'"),
                &proxied,
                "",
            ),
            "unknown",
            "needs containerd 2.2",
        ),
        (
            pod(
                &marked("bookend.dev/wait-for-sidecars: 'true'"),
                &proxied,
                "",
            ),
            "unknown",
            "whether its sidecars get ready",
        ),
    ] {
        let (code, report) = explain(&manifests, "--strict");
        let workload = &report["workloads"][0];
        let want_code = ["works", "broken", "unknown"]
            .iter()
            .position(|each| *each == verdict);
        assert_eq!(
            (&workload["verdict"], usize::try_from(code).ok()),
            (&json!(verdict), want_code),
            "{manifests}\n{workload:#}"
        );
        assert!(workload.to_string().contains(said), "{said}\n{workload:#}");
        for finding in workload["findings"].as_array().unwrap() {
            assert_eq!(
                finding["weight"] == "unknown",
                finding["settledBy"].is_string(),
                "{finding}"
            );
        }
    }
}

#[test]
fn nothing_is_said_of_a_service_account_that_is_not_at_hand() {
    let (_, report) = explain(
        &pod(AZURE, &format!("serviceAccountName: other, {APP}"), ""),
        "",
    );
    assert!(!report.to_string().contains("client-id"), "{report:#}");
}

#[test]
fn a_custom_resource_has_the_restart_policy_that_its_controller_gives() {
    let template = "template: {spec: {containers: [{name: app}, {name: cloud-sql-proxy}]}}";
    for (kind, beside, is_stopped, verdict) in [
        ("Training", "restartPolicy: OnFailure,", true, "works"),
        ("ScaledJob", "", true, "works"),
        ("Cluster", "", false, "unknown"),
    ] {
        let (_, report) = explain(
            &format!(
                "{{apiVersion: x.io/v1, kind: {kind}, spec: {{worker: {{{beside} {template}}}}}}}"
            ),
            "",
        );
        let workload = &report["workloads"][0];
        assert_eq!(
            [&workload["stopsSidecars"], &workload["verdict"]],
            [&json!(is_stopped), &json!(verdict)],
            "{kind}"
        );
    }
}

#[test]
fn argos_templates_are_checked_as_the_pods_that_they_make() {
    let workflow = |kind: &str, more: &str| {
        let steps = "{name: all, steps: [[{name: a, template: work}]]}";
        let work = format!("{{name: work, {more} script: {{image: a}}, sidecars: [{{name: db}}]}}");
        let spec = format!("{{podMetadata: {{{AZURE}}}, templates: [{steps}, {work}]}}");
        let spec = if kind == "CronWorkflow" {
            format!("{{workflowSpec: {spec}}}")
        } else {
            spec
        };
        format!(
            "{{kind: ServiceAccount, metadata: {{name: default, annotations: {{{CLIENT}}}}}}}\n---\n\
             {{apiVersion: argoproj.io/v1alpha1, kind: {kind}, spec: {spec}}}"
        )
    };
    let bad_login =
        format!("metadata: {{annotations: {{{VAULT}, vault.hashicorp.com/auth-type: aws}}}},");
    for (kind, more, want_code, said) in [
        ("Workflow", "", 0, "AZURE_CLIENT_ID"),
        ("CronWorkflow", "", 0, "template work"),
        ("WorkflowTemplate", &bad_login, 1, "auth-type"),
        (
            "Workflow",
            "podSpecPatch: '{}',",
            2,
            "podSpecPatch of work was not applied",
        ),
        (
            "Workflow",
            "serviceAccountName: '{{inputs.parameters.a}}',",
            2,
            "have a parameter",
        ),
    ] {
        let (code, report) = explain(&workflow(kind, more), "--strict");
        assert!(
            code == want_code && report.to_string().contains(said),
            "{kind} {more}: {code}\n{report:#}"
        );
    }
}

#[test]
fn the_objects_in_openshifts_template_are_checked() {
    let login = format!("annotations: {{{VAULT}, vault.hashicorp.com/auth-type: aws}}");
    let object = format!("{{kind: Pod, metadata: {{{login}}}, spec: {{{APP}}}}}");
    let template =
        format!("{{apiVersion: template.openshift.io/v1, kind: Template, objects: [{object}]}}");
    assert_eq!(explain(&template, "").0, 1);
}

#[test]
fn a_stray_file_is_named_and_the_rest_of_its_folder_is_reported() {
    let files = [
        ("a.yaml", "replicas: 3"),
        ("b.yaml", &pod("", APP, "")),
        ("c.yaml", "{{ .Values }"),
    ];
    let (code, report) = explain_folder(&files, "");
    assert_eq!((code, &report["workloads"][0]["name"]), (2, &json!("p")));
    let unchecked = report["unchecked"].to_string();
    assert!(
        unchecked.contains("a.yaml") && unchecked.contains("c.yaml"),
        "{unchecked}"
    );
}

#[test]
fn a_pod_that_uses_a_secret_which_only_bank_vaults_fills_in_does_not_work() {
    let secret =
        "{kind: Secret, metadata: {name: db}, stringData: {PASSWORD: 'vault:secret/data/a#b'}}";
    let by_key = "containers: [{name: app, env: [{name: A, valueFrom: {secretKeyRef: {name: db, key: PASSWORD}}}]}]";
    let whole = "containers: [{name: app, envFrom: [{secretRef: {name: db}}]}]";
    let mounted = format!("{APP}, volumes: [{{name: v, secret: {{secretName: db}}}}]");
    let asks = "annotations: {bookend.dev/vault-env: 'true'}";
    for (metadata, spec, verdict, said) in [
        (
            "",
            by_key,
            "broken",
            "annotate the pod with bookend.dev/vault-env",
        ),
        (
            "",
            whole,
            "broken",
            "annotate the pod with bookend.dev/vault-env",
        ),
        (asks, whole, "unknown", "whether Vault lets the pod"),
        (asks, &mounted, "broken", "leave this pod to the webhook"),
        ("", APP, "works", r#""usesBookend":false"#),
    ] {
        let (_, report) = explain(&format!("{secret}\n---\n{}", pod(metadata, spec, "")), "");
        let workload = &report["workloads"][0];
        assert!(
            workload["verdict"] == verdict && workload.to_string().contains(said),
            "{spec}: {workload}"
        );
    }
}
