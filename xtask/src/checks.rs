//! Everything that `cargo xtask test` checks without a node.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use testkit::{root, run, tools};

use crate::build::{Programs, cargo, cargo_with_clippy, linted_programs, shown};
use crate::phases::timed;
use crate::release;

const PRESETS: [&str; 3] = ["aks", "eks", "kubeadm"];

fn tool(folder: &Path, words: &str) -> Command {
    let (program, arguments) = words.split_once(' ').unwrap_or((words, ""));
    let mut command = Command::new(folder.join("bin").join(program));
    command
        .args(arguments.split_whitespace())
        .current_dir(root());
    command
}

/// Gives the test programs, which it has built on the way.
pub fn all() -> Result<Programs> {
    let tests = std::thread::scope(|scope| {
        // The downloads leave the processors to the compiler.
        let downloads = scope.spawn(|| timed("downloads", tools::all));
        timed("rustfmt", || run_steps([cargo("fmt --all --check")]))?;
        let tests = timed("clippy, with the build of every test", || {
            linted_programs("test --workspace --no-run")
        })?;
        downloads.join().ok().context("the downloads failed")??;
        anyhow::Ok(tests)
    })?;
    timed("other linters", other_linters)?;
    timed("the chart", || {
        manifests(false)?;
        chart_rights()?;
        release::check_versions(None)?;
        runbook()
    })?;
    let unit_tests = cargo_with_clippy("test --locked --workspace --exclude node-tests");
    timed("unit tests", || run_steps([unit_tests]))?;
    Ok(tests)
}

fn run_steps(steps: impl IntoIterator<Item = Command>) -> Result<()> {
    for mut step in steps {
        println!(
            "running {:?} {:?}",
            step.get_program(),
            step.get_args().collect::<Vec<_>>()
        );
        shown(&mut step)?;
    }
    Ok(())
}

fn other_linters() -> Result<()> {
    let node = tools::node_programs()?;
    let linters = tools::linters()?;
    let python = tools::python()?;
    let mut alerts = Command::new(tools::promtool()?);
    alerts
        .args(["test", "rules", "daemonset/alerts-test.yaml"])
        .current_dir(root());
    run_steps([
        tool(&linters, "cargo-deny check licenses sources"),
        tool(&linters, "shellcheck .ci/run"),
        tool(&linters, "actionlint"),
        alerts,
        tool(&python, "ruff check --no-cache tests/node/sdk_client.py"),
        tool(
            &python,
            "mypy --strict --cache-dir=/dev/null tests/node/sdk_client.py",
        ),
        tool(&node, "helm lint --quiet --strict daemonset/chart"),
    ])
}

fn render(arguments: &str) -> Result<String> {
    run(&mut tool(
        &tools::node_programs()?,
        &format!("helm template bookend daemonset/chart -n bookend --no-hooks {arguments}"),
    ))
}

/// Writes the plain manifests, or checks that they are what the chart gives.
pub fn manifests(write: bool) -> Result<()> {
    for preset in PRESETS {
        // For 1.33, which gives the one more right that older clusters need.
        let rendered = render(&format!(
            "--kube-version 1.33.0 -f daemonset/chart/values-{preset}.yaml"
        ))?;
        let namespace = "apiVersion: v1\nkind: Namespace\nmetadata:\n  name: bookend\n";
        let want = format!(
            "# Rendered from the chart by `cargo xtask manifests`. Set the image before you apply it.\n{namespace}{rendered}"
        );
        let path = root().join(format!("daemonset/manifests/{preset}.yaml"));
        if write {
            fs::write(&path, &want)?;
        }
        ensure!(
            fs::read_to_string(&path).is_ok_and(|found| found == want),
            "{} is out of step: run `cargo xtask manifests`",
            path.display()
        );
    }
    Ok(())
}

/// Each alert links to a section of its own.
fn runbook() -> Result<()> {
    let alerts = fs::read_to_string(root().join("daemonset/chart/files/alerts.yaml"))?;
    let page = fs::read_to_string(root().join("docs/troubleshooting.md"))?;
    for alert in alerts.split("- alert: ").skip(1) {
        let name = alert.lines().next().unwrap_or_default();
        let link = format!("docs/troubleshooting.md#{}\n", name.to_lowercase());
        ensure!(
            alert.contains(&link) && page.contains(&format!("### {name}\n")),
            "the alert {name} has no link, or no section to link to"
        );
    }
    Ok(())
}

/// The chart asks for no more than its values need.
fn chart_rights() -> Result<()> {
    let irsa_only = "--set config.sidecars.enabled=false,config.azure.enabled=false";
    for (arguments, present, absent) in [
        (
            "--kube-version 1.33.5-eks-1",
            "bookend-read-accounts",
            "FOWNER",
        ),
        (
            "--kube-version 1.34.0",
            "mode: observe",
            "bookend-read-accounts",
        ),
        (
            "--kube-version 1.34.0 -f daemonset/chart/values-aks.yaml",
            "NET_ADMIN",
            "sts.amazonaws.com",
        ),
        (
            "--kube-version 1.34.0 --set config.vault.address=https://v,metadataEndpoint=false",
            "SETUID",
            "NET_ADMIN",
        ),
        (
            &format!("--kube-version 1.34.0 {irsa_only}"),
            "CHOWN",
            "SYS_",
        ),
        (
            "--kube-version 1.34.0 --set metadataEndpoint=false",
            "SYS_PTRACE",
            "SETUID",
        ),
        (
            &format!(
                "--kube-version 1.34.0 {irsa_only},config.aws.audience=own,rbac.podIdentity=false"
            ),
            "resources: [\"own\"]",
            "hostPID",
        ),
        (
            &format!("--kube-version 1.34.0 {irsa_only},config.aws.secrets.enabled=true"),
            "SETUID",
            "hostPID",
        ),
        (
            "--kube-version 1.34.0",
            "pods.eks.amazonaws.com",
            "AKSIdentityBinding",
        ),
        (
            "--kube-version 1.34.0 -f daemonset/chart/values-aks.yaml --set config.azure.identityBinding.sniName=a.ests.aks",
            "api://AKSIdentityBinding",
            "pods.eks.amazonaws.com",
        ),
        (
            "--kube-version 1.34.0 --set nodeSetup.enabled=true,nodeSetup.gate=true",
            "tolerate-missing-gate",
            "--require-gate",
        ),
        (
            "--kube-version 1.34.0 -f daemonset/chart/values-eks.yaml",
            "name: HOME",
            "cpu: 10m",
        ),
        (
            "--kube-version 1.34.0 -f daemonset/chart/values-eks.yaml -f daemonset/chart/values-bottlerocket.yaml",
            "type: super_t",
            "path: /var/lib/kubelet/kubeconfig",
        ),
        (
            "--kube-version 1.34.0 -f daemonset/chart/values-eks.yaml --set kubelet.kubeconfig=/own",
            "path: /etc/kubernetes/pki",
            "BOOKEND_HOST_KUBECONFIG",
        ),
        (
            "--kube-version 1.34.0 --set rbac.serviceAccountNames={app}",
            "resourceNames: [\"app\"]",
            "containerPort",
        ),
        (
            "--kube-version 1.34.0 --set metrics.dashboard=true,config.enforceNamespaces={team-a}",
            "bookend_injected_total",
            "PrometheusRule",
        ),
        (
            "--kube-version 1.34.0 --set rbac.shareConfig=false",
            "automountServiceAccountToken: false",
            "kind: Role\n",
        ),
        (
            "--kube-version 1.34.0 --set config.vault.ownReads.configMaps={team-a}",
            "resources: [configmaps], verbs: [get]",
            "resources: [secrets]",
        ),
        (
            "--kube-version 1.34.0 --set metrics.podMonitor=true,metrics.prometheusRule=true",
            "BookendNotReady",
            "privileged",
        ),
        (
            "--kube-version 1.34.0 --set metrics.prometheusRule=true,metrics.labels.release=ours",
            "    release: ours\nspec:",
            "kind: PodMonitor",
        ),
        (
            "--kube-version 1.34.0 --set metrics.prometheusRule=true,metrics.runbookUrl=https://wiki/page",
            "https://wiki/page#bookendnotready",
            "docs/troubleshooting.md#",
        ),
        (
            "--kube-version 1.34.0 --set config.enforceNamespaces={}",
            "enforceNamespaces: []",
            "- \"\"",
        ),
        (
            &format!(
                "--kube-version 1.34.0 --set image.tag=t,image.digest=sha256:{:064}",
                0
            ),
            "image: \"bookend:t@sha256:000",
            "image: \"bookend:t\"",
        ),
        (
            "--kube-version 1.34.0 --set newNodes.readinessRule=true,newNodes.reporterImage=r,metrics.port=7",
            "http://127.0.0.1:7/readyz",
            "continuous",
        ),
        (
            "--kube-version 1.34.0 --set nodeSetup.enabled=true,containerd.program=/opt/containerd",
            "--containerd=/opt/containerd",
            "--containerd-config",
        ),
    ] {
        let rendered = render(arguments)?;
        ensure!(
            rendered.contains(present) && !rendered.contains(absent),
            "with {arguments}, the chart should have {present} and no {absent}"
        );
    }
    ensure!(
        render("--kube-version 1.34.0 --set config.mod=enforce").is_err(),
        "the schema lets a misspelt key through"
    );
    ensure!(
        render("--kube-version 1.34.0 --set config.vault.renderInterval=soon").is_err(),
        "the schema lets a word through as a duration"
    );
    for list in ["null", "{team-?}", "{Team-A}"] {
        let rendered = render(&format!(
            "--kube-version 1.34.0 --set config.aws.namespaces.include={list}"
        ));
        ensure!(
            rendered.is_err(),
            "the schema lets the namespaces {list} through"
        );
    }
    Ok(())
}
