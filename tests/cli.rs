//! The program as a user runs it, with no cluster.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

const JOB: &str = include_str!("samples/job.yaml");

/// The exit code, the output and the errors.
fn bookend(arguments: &str, input: &str) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bookend"));
    command
        .args(arguments.split_whitespace())
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .env_clear();
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(input.as_bytes())
        .unwrap();
    let output = child.wait_with_output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

fn explain(input: &str) -> (i32, Value) {
    let (code, output, errors) = bookend("explain -f - -o json", input);
    (
        code,
        serde_json::from_str(&output).unwrap_or_else(|_| panic!("{errors}")),
    )
}

#[test]
fn explain_gives_each_containers_role_and_what_it_gets() {
    let (code, output, _) = bookend(
        "explain -f tests/samples/job.yaml --config tests/samples/config.yaml",
        "",
    );
    assert_eq!(code, 0);
    for line in [
        "Job team/report (tests/samples/job.yaml:10)",
        "  report: main (nothing marks it as a sidecar)",
        "      AZURE_AUTHORITY_HOST=https://login.chinacloudapi.cn/",
        "      AWS_REGION=eu-west-1",
        "      file /vault/secrets/db",
        "  istio-proxy: sidecar (the catalogue knows it (istio-proxy))",
        "    aws: no (it is in eks.amazonaws.com/skip-containers)",
        "  sidecars: stopped when the main containers have finished",
    ] {
        assert!(
            output.lines().any(|found| found == line),
            "{line}\n{output}"
        );
    }
}

#[test]
fn explain_takes_manifests_as_people_have_them() {
    let containers = |input: &str| explain(input).1["workloads"][0]["containers"].take();
    let want = containers(JOB);
    assert_eq!(
        want[0]["identity"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|gets| gets["injected"] == true)
            .count(),
        3
    );
    let objects: Vec<_> = bookend::yaml::read(JOB.as_bytes())
        .unwrap()
        .into_iter()
        .map(|document| document.value)
        .collect();
    let (account, job) = (&objects[0], &objects[1]);
    let around =
        |kind: &str, spec| json!({"kind": kind, "metadata": job["metadata"], "spec": spec});
    let mut pod = job["spec"]["template"].clone();
    pod["metadata"]["namespace"] = "team".into();
    pod["metadata"]["creationTimestamp"] = Value::Null;
    let mut inputs = vec![
        format!("\u{feff}{}", JOB.replace('\n', "\r\n")),
        format!("---\n# nothing\n---\n{JOB}---\nkind: Service\n"),
        format!("{job}\n{account}"),
        json!({"kind": "List", "items": [job, account]}).to_string(),
        json!([account, {"kind": "PodList", "items": [pod]}]).to_string(),
        json!([
            account,
            around("CronJob", json!({"jobTemplate": {"spec": job["spec"]}}))
        ])
        .to_string(),
    ];
    inputs.extend(
        ["Deployment", "StatefulSet", "DaemonSet"]
            .map(|kind| json!([account, around(kind, job["spec"].clone())]).to_string()),
    );
    for input in inputs {
        assert_eq!(containers(&input), want, "{input}");
    }
}

#[test]
fn explain_points_out_the_usual_mistakes() {
    let label = "      labels:\n        azure.workload.identity/use: \"true\"\n";
    let on_job = JOB.replace(label, "").replace(
        "  name: report\n  namespace",
        "  labels: {azure.workload.identity/use: 'true'}\n  name: report\n  namespace",
    );
    for (input, want) in [
        (
            on_job,
            "the label azure.workload.identity/use on the Job does nothing: it has to be a label of the pod's template",
        ),
        (
            JOB.replace("skip-containers: istio-proxy", "audience: x"),
            "on the pod does nothing: it has to be an annotation of the ServiceAccount",
        ),
        (
            JOB.replace("identity/client-id", "identity/clientid"),
            "did you mean azure.workload.identity/client-id?",
        ),
        (
            JOB.replace("inject-template-db", "inject-tempalte-db"),
            "did you mean vault.hashicorp.com/agent-inject-template-db?",
        ),
        (
            JOB.replace("image: report", "args: [\"--region=$(AWS_REGION)\"]"),
            "report uses $(AWS_REGION), which kubelet expands before",
        ),
        (
            JOB.replace("serviceAccountName: reporter", "serviceAccountName: other"),
            "team/other is not in these files",
        ),
    ] {
        let (code, report) = explain(&input);
        assert!(
            code == 0
                && report["workloads"][0]["warnings"]
                    .to_string()
                    .contains(want),
            "{want}\n{report:#}"
        );
    }
    let (_, report) =
        explain(&JOB.replace("eks.amazonaws.com/skip-containers", "bookend.dev/sidecar"));
    let (warnings, sidecars) = (
        report["workloads"][0]["warnings"].to_string(),
        &report["workloads"][0]["sidecars"],
    );
    assert!(
        warnings.matches("bookend.dev/sidecar ").count() == 1
            && warnings.contains("did you mean bookend.dev/sidecars?"),
        "{warnings}"
    );
    assert!(
        sidecars.to_string().contains("nothing is stopped"),
        "{sidecars}"
    );
    let (_, output, _) = bookend(
        "explain -f tests/samples/job.yaml --config tests/samples/config.yaml",
        "",
    );
    assert!(!output.contains("warning"), "{output}");
}

#[test]
fn explain_exits_1_when_a_pod_would_be_refused() {
    for (from, to, want) in [
        (
            "role: reporter",
            "agent-configmap: mine",
            r#"{name: mine-configmaps, configMap: {name: \"mine\"}}"#,
        ),
        (
            "{{ .Data.password }}",
            "{{ plugin \"x\" }}",
            "agent-inject-template-db: line 1: the function plugin is not supported",
        ),
        (
            "eks.amazonaws.com/skip-containers: istio-proxy",
            "bookend.dev/secret-file.db: '@Microsoft.KeyVault(VaultName=shop)'",
            "the whole value has to be",
        ),
    ] {
        let (code, report) = explain(&JOB.replace(from, to));
        assert!(
            code == 1 && report["workloads"][0]["refused"].to_string().contains(want),
            "{want}\n{report:#}"
        );
    }
}

#[test]
fn bad_input_names_the_cause_and_the_remedy() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str, text: &str| {
        std::fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name).display().to_string()
    };
    let kubeconfig = "{clusters: [{cluster: {server: 'https://127.0.0.1:1'}}], users: [{user: {token: t}}], contexts: [{context: {}}]}";
    let (good, config) = (
        file("good", kubeconfig),
        file("config", "mode: on\n\nazure: {tennantId: x}"),
    );
    let certless = file(
        "certless",
        &kubeconfig.replace("token: t", "client-certificate: gone.pem"),
    );
    for (arguments, input, wanted) in [
        (
            "run --kubconfig x".to_owned(),
            "",
            &["--kubconfig", "a similar argument exists: '--kubeconfig'"][..],
        ),
        (
            format!("run --config {config}"),
            "",
            &[
                "line 1: mode: ",
                "line 3: azure.tennantId: unknown key; did you mean tenantId?",
            ],
        ),
        (
            "run --config /no/such".into(),
            "",
            &["/no/such", "No such file", "check --config"],
        ),
        (
            "run --kubeconfig /no/such".into(),
            "",
            &[
                "/no/such",
                "No such file",
                "/var/lib/kubelet/kubeconfig on AKS",
            ],
        ),
        (
            format!("run --kubeconfig {certless}"),
            "",
            &["gone.pem", "has to be there"],
        ),
        (
            format!("run --kubeconfig {good} --cri-socket /no/such"),
            "",
            &["no CRI socket at /no/such", "--cri-socket"],
        ),
        (
            "status --state-dir /no/such".into(),
            "",
            &["no daemon answers", "as root on the node"],
        ),
        ("explain -f /no/such".into(), "", &["cannot read /no/such"]),
        (
            "explain -f -".into(),
            "# empty\n",
            &["no Kubernetes objects"],
        ),
        (
            "explain -f -".into(),
            "a: [\n",
            &["line 2", "not valid YAML"],
        ),
        (
            "explain -f -".into(),
            &JOB.replace("  name: reporter", "  name: Reporter"),
            &["line 1", "would reject"],
        ),
        (
            "explain -f -".into(),
            "a:\u{a0}1\nb: 2\n",
            &["line 1 has a no-break space"],
        ),
        (
            "explain -f -".into(),
            "replicas: 3\n",
            &["line 1", "it has no kind"],
        ),
        (
            "explain -f -".into(),
            &JOB.replace("use: \"true\"", "use: true"),
            &["line 19", "put it in quotes"],
        ),
    ] {
        let (code, _, errors) = bookend(&arguments, input);
        assert!(
            code == 2 && wanted.iter().all(|want| errors.contains(want)),
            "{arguments}: {errors}"
        );
    }
}

#[test]
fn explain_refuses_a_template_that_nests_too_deep() {
    let vault = "vault.hashicorp.com";
    for (start, piece, want) in [
        ("{{if 0}}", "{{else if 0}}", "limit of 256"),
        ("{{with 0}}", "{{else\twith 0}}", "limit of 256"),
        ("", "{{if 1}}", "depth exceeded"),
        ("{{", "(", "it does not parse"),
    ] {
        let annotations = serde_json::json!({
            format!("{vault}/agent-inject"): "true",
            format!("{vault}/role"): "r",
            format!("{vault}/agent-inject-template-x"): format!("{start}{}{{{{end}}}}", piece.repeat(4000)),
        });
        let pod = serde_json::json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "p", "annotations": annotations},
            "spec": {"containers": [{"name": "a", "image": "a"}]},
        });
        let (code, report) = explain(&pod.to_string());
        assert!(
            code == 1 && report.to_string().contains(want),
            "{piece}\n{report:#}"
        );
    }
}

#[test]
fn the_renderer_is_confined_before_it_reads_its_input() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bookend"));
    let mut child = command
        .arg("render-templates")
        .stdin(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let read = |file: &str| {
        let text = std::fs::read_to_string(format!("/proc/{}/{file}", child.id())).unwrap();
        text.split_whitespace().collect::<Vec<_>>().join(" ")
    };
    let own = std::fs::read_to_string("/proc/self/status").unwrap();
    let inherited: u32 = own
        .lines()
        .find_map(|line| line.strip_prefix("Seccomp_filters:"))
        .unwrap()
        .trim()
        .parse()
        .unwrap();
    let filtered = (0..3000).any(|_| {
        std::thread::sleep(std::time::Duration::from_millis(10));
        read("status").contains(&format!("Seccomp_filters: {} ", inherited + 1))
    });
    let shown = format!("{} {}", read("status"), read("limits"));
    child.wait().unwrap();
    assert!(
        filtered && !shown.contains("Uid: 0") && !shown.contains("Gid: 0"),
        "{shown}"
    );
    for want in [
        "CapPrm: 0000000000000000",
        "NoNewPrivs: 1",
        "Max cpu time 2 3",
        "Max data size 67108864 67108864",
    ] {
        assert!(shown.contains(want), "{want}\n{shown}");
    }
}

#[test]
fn the_manual_shows_the_real_defaults() {
    let page = include_str!("../docs/configuration.md");
    let shown = page
        .split("```yaml")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    assert_eq!(
        bookend::config::parse(shown.as_bytes()).unwrap(),
        bookend::config::Config::default()
    );
}

#[test]
fn explain_warns_of_references_that_only_bank_vaults_webhook_would_replace() {
    const REFERENCE: &str = "vault:secret/data/app#password";
    let pod = |metadata: &str, value: &str| {
        format!(
            "{{apiVersion: v1, kind: Pod, metadata: {{name: p, {metadata}}}, spec: {{containers: [{{name: app, env: [{{name: A, value: '{value}'}}]}}]}}}}"
        )
    };
    let secret = |value: &str| {
        let pod = pod("", "plain");
        format!(
            "{pod}\n---\n{{apiVersion: v1, kind: Secret, metadata: {{name: s}}, stringData: {{k: '{value}'}}}}"
        )
    };
    let asking = "annotations: {bookend.dev/vault-env: 'true'}";
    let skipping = "labels: {security.banzaicloud.io/mutate: skip}";
    for (input, is_warned_of) in [
        (pod("", REFERENCE), true),
        (pod("", "vault:8200"), false),
        (pod(asking, REFERENCE), false),
        (pod(skipping, REFERENCE), false),
        (secret(REFERENCE), true),
        (secret("vault:8200"), false),
    ] {
        let (code, output, errors) = bookend("explain -f -", &input);
        assert_eq!(code, 0, "{output}{errors}");
        let has_warning = output.contains("a reference to Vault");
        assert_eq!(has_warning, is_warned_of, "{input}: {output}");
    }
}
