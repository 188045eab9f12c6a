//! `explain` on whole folders and dumps, and what the commands that ask a cluster say when they cannot.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

/// The exit code, the output and the errors.
fn run(program: &Path, folder: &Path, arguments: &str) -> (i32, String, String) {
    let mut command = Command::new(program);
    command
        .args(arguments.split_whitespace())
        .current_dir(folder);
    let output = command.env_clear().env("HOME", folder).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (
        output.status.code().unwrap(),
        text(output.stdout),
        text(output.stderr),
    )
}

/// Runs the program in a folder that has these files.
fn bookend(files: &[(&str, &str)], arguments: &str) -> (i32, String, String) {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    run(
        env!("CARGO_BIN_EXE_bookend").as_ref(),
        folder.path(),
        arguments,
    )
}

fn pod(annotations: &str, spec: &str) -> String {
    format!(
        "{{kind: Pod, metadata: {{name: p, annotations: {{{annotations}}}}}, spec: {{{spec}}}}}"
    )
}

const APP: &str = "containers: [{name: app}]";
const VAULT: &str = "vault.hashicorp.com/agent-inject: 'true', vault.hashicorp.com/role: r";

#[test]
fn explain_passes_nothing_that_it_has_not_checked() {
    let login = format!("{VAULT}, vault.hashicorp.com/auth-type: gcp");
    let scaled_job = format!(
        "{{apiVersion: keda.sh/v1, kind: ScaledJob, spec: {{job: {{template: {}}}}}}}",
        pod(&login, APP)
    );
    let workflow =
        "{apiVersion: argoproj.io/v1, kind: Workflow, spec: {workflowTemplateRef: {name: a}}}";
    let sub_path = "containers: [{name: app, volumeMounts: [{name: vault-secrets, mountPath: /a, subPath: a}]}]";
    let two_files = format!(
        "{VAULT}, vault.hashicorp.com/agent-inject-secret-x: a, vault.hashicorp.com/agent-inject-secret-y: a, \
         vault.hashicorp.com/agent-inject-file-y: x/y"
    );
    let shipper = "restartPolicy: Never, containers: [{name: app}, {name: logs, image: fluent/fluentd}, {name: fluent-bit}]";
    for (manifest, flags, want_code, want) in [
        (scaled_job, "", 1, "auth-type"),
        (workflow.into(), "", 2, "NOT CHECKED: Workflow (f:1)"),
        (
            workflow.into(),
            "--skip-kind Workflow",
            0,
            "passed over: Workflow",
        ),
        (
            "{apiVersion: batch/v1, kind: Jbo}".into(),
            "",
            2,
            "did you mean Job?",
        ),
        (pod(VAULT, sub_path), "", 1, "the volume vault-secrets"),
        (
            pod(VAULT, APP),
            "--config empty",
            0,
            "would start without it: vault.address is not set",
        ),
        (
            pod(&two_files, APP),
            "",
            1,
            "where the other needs a folder",
        ),
        (
            pod(
                &format!("{VAULT}, vault.hashicorp.com/agent-inject-perms-x: '0600'"),
                APP,
            ),
            "",
            0,
            "no secret or template has that name",
        ),
        (
            pod("bookend.io/ignore: app", APP),
            "",
            0,
            "did you mean bookend.dev/ignore?",
        ),
        (
            pod("", &format!("restartPolicy: never, {APP}")),
            "",
            0,
            "Kubernetes rejects this restartPolicy",
        ),
        (pod("", shipper), "", 0, r#"{bookend.dev/sidecars: "logs"}"#),
        (
            pod("", shipper),
            "",
            0,
            "fluent-bit: order 20, delay 5s, timeout 30s",
        ),
    ] {
        let (code, output, _) = bookend(
            &[("f", &manifest), ("empty", "")],
            &format!("explain -f f {flags}"),
        );
        assert!(
            code == want_code && output.contains(want),
            "{manifest}: {code}\n{output}"
        );
    }
}

#[test]
fn explain_reads_the_agents_objects_if_it_is_given_them_and_says_so_if_not() {
    let volume = "volumes: [{name: v, configMap: {name: agent}}]";
    let pod = pod(
        &format!("{VAULT}, vault.hashicorp.com/agent-configmap: agent"),
        &format!("{APP}, {volume}"),
    );
    let with_config = |more: &str| {
        let config = format!(
            "auto_auth {{ method \"jwt\" {{ }} }}\ntemplate {{ destination = \"/vault/secrets/a\" {more} }}"
        );
        let data = json!({"config-init.hcl": config, "config.hcl": config, "bad": "{{ $x }}"});
        format!(
            "{pod}\n---\n{}",
            json!({"kind": "ConfigMap", "metadata": {"name": "agent"}, "data": data})
        )
    };
    for (manifests, want_code, want) in [
        (
            pod.clone(),
            2,
            "NOT CHECKED: what it reads from the ConfigMap agent",
        ),
        (with_config("contents = \"x\""), 0, "file /vault/secrets/a"),
        (
            with_config("contents = \"x\" sandbox_path = \"/a\""),
            1,
            "config-init.hcl, line 2: the key \"sandbox_path\"",
        ),
        (
            with_config("source = \"/vault/configs/bad\""),
            1,
            "the variable $x is not defined",
        ),
        (
            with_config("source = \"/vault/configs/none\""),
            1,
            "has no key \"none\"",
        ),
    ] {
        let (code, output, _) = bookend(&[("f", &manifests)], "explain -f f");
        assert!(
            code == want_code && output.contains(want),
            "{manifests}: {code}\n{output}"
        );
    }
}

#[test]
fn explain_says_what_it_left_out_of_a_folder() {
    let manifest = pod("", APP);
    let files = [
        ("d/a.yaml", &*manifest),
        ("d/kustomization.yaml", "resources: []"),
        ("d/sub/b.yaml", &manifest),
    ];
    let (code, output, _) = bookend(&files, "explain -f d");
    for want in [
        "kustomization.yaml was not applied",
        "d/sub was not read; -R",
        "0 of 1 workloads",
    ] {
        assert!(code == 0 && output.contains(want), "{want}\n{output}");
    }
    assert!(
        bookend(&files, "explain -R -f d")
            .1
            .contains("0 of 2 workloads")
    );
}

#[test]
fn explain_judges_a_served_pod_as_if_its_webhook_were_gone() {
    let served = format!(
        "{VAULT}, vault.hashicorp.com/agent-inject-status: injected, vault.hashicorp.com/auth-type: aws"
    );
    let from_cluster = pod(&served, "containers: [{name: app}, {name: vault-agent}]")
        .replace("name: p", "name: p, uid: u");
    let (code, output, _) = bookend(&[("f", &from_cluster)], "explain -f f -o json");
    let workload = serde_json::from_str::<Value>(&output).unwrap()["workloads"][0].take();
    assert_eq!((code, &workload["servedBy"]), (1, &json!(["vault"])));
    assert_eq!(workload["findings"][0]["weight"], "stay");
    assert_eq!(workload["containers"].as_array().unwrap().len(), 1);
}

#[test]
fn explain_refuses_a_dump_of_too_many_pods_before_it_reads_any() {
    let dump = format!(
        r#"{{"kind": "List", "items": [{}1]}}"#,
        r#"{"kind": "Pod"},"#.repeat(200_001)
    );
    let (code, _, errors) = bookend(&[("f", &dump)], "explain -f f");
    assert!(
        code == 2 && errors.contains("more than 200000 pods, the limit"),
        "{errors}"
    );
}

#[test]
fn a_dump_that_is_read_in_shares_keeps_its_order() {
    let padding = "x".repeat(100_000);
    let pod = |n: usize| {
        let metadata = json!({"name": format!("p{n}"), "annotations": {"padding": padding}});
        json!({"kind": "Pod", "metadata": metadata, "spec": {"containers": [{"name": "app"}]}})
    };
    let account = |role: &str| {
        let annotations =
            json!({"eks.amazonaws.com/role-arn": format!("arn:aws:iam::123456789012:role/{role}")});
        json!({"kind": "ServiceAccount", "metadata": {"name": "default", "annotations": annotations}})
    };
    let mut items = vec![account("first")];
    items.extend((0..20).map(pod));
    items.push(account("last"));
    let dump = json!({"kind": "List", "items": items}).to_string();
    let (_, output, _) = bookend(&[("f", &dump)], "explain -f f -o json");
    let report: Value = serde_json::from_str(&output).unwrap();
    let workloads = report["workloads"].as_array().unwrap();
    let names = workloads.iter().map(|workload| workload["name"].clone());
    assert!(names.eq((0..20).map(|n| json!(format!("p{n}")))));
    assert!(output.contains("role/last") && !output.contains("role/first"));
}

/// The address of a server on loopback that gives every request with the token `t` this answer.
fn api_server(body: Value) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let is_known = head.contains(&"authorization: Bearer t".into());
            let (status, body) = if is_known {
                (200, &body)
            } else {
                (401, &json!({"kind": "Status", "code": 401}))
            };
            write!(stream, "HTTP/1.0 {status} X\r\n\r\n{body}").unwrap();
        }
    });
    format!("http://{address}")
}

fn kubeconfig(server: &str, user: Value) -> String {
    let file = json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": server}}],
        "users": [{"name": "u", "user": user}],
    });
    file.to_string()
}

#[test]
fn each_failure_to_ask_a_cluster_is_one_line_with_its_cause() {
    let token = || json!({"token": "t"});
    let plugin = json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "/bin/sh",
        "args": ["-c", "echo the session has expired >&2; exit 1"], "interactiveMode": "Never"}});
    let huge = api_server(json!({"metadata": {"remainingItemCount": 300_000}, "items": []}));
    for (file, want) in [
        (None, "no cluster"),
        (Some("{}".to_owned()), "no cluster"),
        (
            Some(kubeconfig("http://127.0.0.1:1", token())),
            "cannot reach the cluster at http://127.0.0.1:1",
        ),
        (Some(kubeconfig(&huge, plugin)), "cannot log in"),
        (
            Some(kubeconfig(&huge, json!({"token": "old"}))),
            "may have expired",
        ),
    ] {
        for command in [
            "check -A",
            "why p",
            "status --all-nodes",
            "doctor --all-nodes",
        ] {
            let files = Vec::from_iter(file.as_deref().map(|file| (".kube/config", file)));
            let (code, _, errors) = bookend(&files, command);
            assert!(
                code == 2 && errors.contains(want) && errors.lines().count() == 1,
                "{command}: {errors}"
            );
        }
    }
    let (code, _, errors) = bookend(
        &[("k", &kubeconfig(&huge, token()))],
        "check -A --kubeconfig k",
    );
    assert!(
        code == 2 && errors.contains("more than 200000 pods"),
        "{errors}"
    );
}

#[test]
fn it_is_a_kubectl_plugin_and_has_completions() {
    let folder = tempfile::tempdir().unwrap();
    let plugin = folder.path().join("kubectl-bookend");
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_bookend"), &plugin).unwrap();
    assert!(
        run(&plugin, folder.path(), "check --help")
            .1
            .contains("Usage: kubectl bookend check")
    );
    for shell in ["bash", "zsh", "fish", "powershell"] {
        assert!(
            bookend(&[], &format!("completions {shell}"))
                .1
                .contains("all-nodes"),
            "{shell}"
        );
    }
}
