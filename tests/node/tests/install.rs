//! Setting a node up, and the chart's life. The tests run in the order of their names, on one node that has NRI off.

use std::fs;
use std::path::Path;

use node_tests::{needs_identity, team};
use serde_json::json;
use testkit::api::{self, text};
use testkit::daemon::{self, node_setup};
use testkit::node::{self, Service};
use testkit::pod::*;
use testkit::{chart, command, image, must, pause, run, until_true, vault};

const CONFIG: &str = "/etc/containerd/config.toml";
const GATE: &str = "/opt/nri/plugins/99-bookend-gate";
const PROGRAM: &str = "/usr/local/bin/bookend";
const JOBS_AT_ONCE: usize = 8;

fn doctor() -> (bool, String) {
    let output = command("bookend doctor", &[]).output().unwrap();
    (
        output.status.success(),
        String::from_utf8(output.stdout).unwrap(),
    )
}

fn is_copy_of(copy: &str, original: impl AsRef<Path>) -> bool {
    fs::read(copy).unwrap() == fs::read(original).unwrap()
}

fn nri_is_on() -> bool {
    std::os::unix::net::UnixStream::connect("/var/run/nri/nri.sock").is_ok()
}

#[test]
fn a_node_setup_changes_only_what_it_must_and_can_be_undone() {
    let team = team("setup");
    let original = fs::read_to_string(CONFIG).unwrap();
    let containerd = Service("containerd");
    let (healthy, report) = doctor();
    assert!(
        !healthy && report.contains("FAIL  NRI: ") && report.contains("bookend node-setup"),
        "{report}"
    );
    assert!(
        report.contains("FAIL  audience sts.amazonaws.com: ")
            && report.contains("ok    credentials"),
        "{report}"
    );

    let first = containerd.pid();
    assert!(
        node_setup("--gate --dry-run")
            .unwrap()
            .contains("would turn NRI on in /etc/containerd/config.toml")
    );
    assert_eq!(
        (fs::read_to_string(CONFIG).unwrap(), containerd.pid()),
        (original.clone(), first)
    );

    node_setup("--gate").unwrap();
    assert_eq!(
        fs::read_to_string(CONFIG).unwrap(),
        original.replace("disable = true", "disable = false")
    );
    assert_eq!(
        fs::read_to_string("/var/lib/bookend/backup-etc-containerd-config.toml").unwrap(),
        original
    );
    let helper = fs::canonicalize(PROGRAM)
        .unwrap()
        .with_file_name("bookend-helper");
    assert!(is_copy_of(GATE, helper));
    let second = containerd.pid();
    node_setup("--gate").unwrap();
    assert!(
        second != first && containerd.pid() == second,
        "one restart, and no second"
    );
    daemon::allow_audiences();
    until_true("a clean bill of health", || doctor().0);
    must("kubectl delete clusterrolebinding audiences");

    let rule = json!({"apiGroups": [""], "verbs": ["request-serviceaccounts-token-audience"], "resources": daemon::AUDIENCES, "resourceNames": ["app"]});
    api::allow("named", ("Group", "system:nodes"), &rule);
    team.pod("named", &Template::new([idle("app")]).account("app"))
        .pid("app");
    until_true("a rule for named accounts to do", || doctor().0);
    team.account("unnamed", &[ROLE]);
    team.account("own", &[ROLE, ("eks.amazonaws.com/audience", "own")]);
    for account in ["unnamed", "own"] {
        team.pod(account, &Template::new([idle("app")]).account(account))
            .pid("app");
    }
    let report = doctor().1;
    assert!(
        report.contains("FAIL  audience own: setup/own needs it, and nodes may not ask"),
        "{report}"
    );
    assert!(
        report.contains("setup/unnamed needs it, and the rule names other accounts"),
        "{report}"
    );
    team.delete("pods", Some(0));
    must("kubectl delete clusterrolebinding named");

    node_setup("--undo").unwrap();
    assert_eq!(
        (
            fs::read_to_string(CONFIG).unwrap(),
            fs::exists(GATE).unwrap(),
            nri_is_on()
        ),
        (original, false, false)
    );
}

#[test]
fn b_node_setup_rolls_back_when_containerd_does_not_return() {
    let original = fs::read_to_string(CONFIG).unwrap();
    // With NRI on, a program with such a name in the plugin folder keeps containerd from starting.
    must("install -D /bin/true /opt/nri/plugins/stray");
    let error = node_setup("--gate --timeout 8s").unwrap_err().to_string();
    assert!(
        error.contains("was rolled back") && error.contains("did not come back"),
        "{error}"
    );
    assert_eq!(
        (
            fs::read_to_string(CONFIG).unwrap(),
            fs::exists(GATE).unwrap()
        ),
        (original, false)
    );
    assert!(doctor().1.contains("ok    CRI"));
    fs::remove_file("/opt/nri/plugins/stray").unwrap();
}

#[test]
fn b_unattended_set_up_does_not_repeat_a_restart_that_failed_and_the_daemon_reports_it() {
    let containerd = Service("containerd");
    let unattended = || node_setup("--gate --unattended --timeout 5s").unwrap();
    must("install -D /bin/true /opt/nri/plugins/stray");
    assert!(unattended().contains("restarting containerd"));
    let after_roll_back = containerd.pid();
    assert!(!unattended().contains("restarting containerd"));
    assert_eq!(containerd.pid(), after_roll_back);

    let daemon = daemon::Daemon::spawn(json!({}), "bookend run");
    until_true("status to say why", || {
        text(&daemon.status()["nodeSetupFailure"]).contains("did not come back")
    });
    assert_eq!(daemon::metric("bookend_node_setup_failed", ""), 1.0);
    assert!(doctor().1.contains("FAIL  node-setup: the change failed"));

    // A person may always try again.
    fs::remove_file("/opt/nri/plugins/stray").unwrap();
    node_setup("--gate").unwrap();
    assert!(daemon.status()["nodeSetupFailure"].is_null());
    let error = node_setup("--undo --purge --timeout 1s")
        .unwrap_err()
        .to_string();
    assert!(error.contains("the daemon is still running"), "{error}");
    daemon.stop();
    node_setup("--undo").unwrap();
}

#[test]
fn b_what_cannot_work_is_refused_by_name_with_no_restart() {
    let original = fs::read_to_string(CONFIG).unwrap();
    let before = Service("containerd").pid();
    fs::write(CONFIG, format!("{original}  disable_connections = true\n")).unwrap();
    let error = node_setup("--gate").unwrap_err().to_string();
    fs::write(CONFIG, original).unwrap();
    assert!(error.contains("disable_connections"), "{error}");

    fs::write(
        "/run/old-containerd",
        "#!/bin/sh\necho containerd example 1.6.26 0000\n",
    )
    .unwrap();
    must("chmod +x /run/old-containerd");
    let error = node_setup("--dry-run --containerd /run/old-containerd")
        .unwrap_err()
        .to_string();
    assert!(error.contains("containerd 1.6.26 has no NRI"), "{error}");
    assert_eq!(Service("containerd").pid(), before);
}

#[test]
fn c_configurations_in_the_shape_of_the_clouds_are_set_up_and_restored() {
    let original = fs::read_to_string(CONFIG).unwrap();
    let is_version_1 = must("containerd --version").contains(" 1.7.");
    let nodeadm = if is_version_1 {
        "nodeadm-2"
    } else {
        "nodeadm-3"
    };
    // Kubelet has no business with these runtimes.
    Service("kubelet").stop();
    for name in ["aks", nodeadm] {
        let sample = fs::read_to_string(
            testkit::root().join(format!("tests/samples/containerd/{name}.toml")),
        )
        .unwrap();
        fs::write(CONFIG, &sample).unwrap();
        Service("containerd").restart();
        node_setup("--gate --require-gate").unwrap();
        assert!(
            nri_is_on() && doctor().1.contains("gate: running"),
            "{name}"
        );
        // A key that the file quotes in two ways is written in the first of them.
        let edited = fs::read_to_string(CONFIG).unwrap().replace('\'', "\"");
        let own = sample.replace('\'', "\"");
        let mut lines = edited.lines();
        let keeps_each_line = own.lines().all(|own| lines.any(|line| line == own));
        assert!(keeps_each_line, "{name}: {edited}");
        node_setup("--undo").unwrap();
        assert_eq!(fs::read_to_string(CONFIG).unwrap(), sample);
    }
    fs::write(CONFIG, original).unwrap();
    Service("containerd").restart();
    Service("kubelet").start("");
}

#[test]
fn c_user_data_does_the_same_through_an_import() {
    let original = fs::read_to_string(CONFIG).unwrap();
    let (rest, nri) = original.split_at(original.find("[plugins.\"io.containerd.nri").unwrap());
    fs::create_dir_all("/etc/containerd/more").unwrap();
    fs::write(
        "/etc/containerd/more/nri.toml",
        format!("version = 2\n{nri}"),
    )
    .unwrap();
    fs::write(CONFIG, format!("imports = [\"./more/*.toml\"]\n{rest}")).unwrap();
    let script = node_setup(&format!("--gate --print --image {}", image::BOOKEND)).unwrap();
    run(&mut command("sh -c", &[&script])).unwrap();
    assert!(nri_is_on() && doctor().1.contains("gate: running"));
    node_setup("--undo").unwrap();
    assert!(
        !nri_is_on()
            && fs::read_to_string("/etc/containerd/more/nri.toml")
                .unwrap()
                .contains("disable = true")
    );
    fs::write(CONFIG, original).unwrap();
}

#[test]
fn d_bookend_with_no_helper_is_its_own_gate() {
    let team = team("no-helper");
    let alone = format!("{}/bookend-alone", node::FOLDER);
    fs::copy(PROGRAM, &alone).unwrap();
    let setup = format!("{alone} node-setup --gate --restart-command");
    let said = run(&mut command(&setup, &[&node::RESTART_CONTAINERD])).unwrap();
    let gate = daemon::Gate;
    assert!(said.contains("the gate is this whole program"), "{said}");
    assert!(is_copy_of(GATE, PROGRAM));
    gate.pair();
    let asks = Template::new([idle("app")]).azure().account("app");
    team.pod("asks", &asks).event("bookend gate");
    team.delete("pods", Some(0));
    fs::remove_file(alone).unwrap();
}

#[test]
fn d_programs_installed_from_git_and_from_the_package_do_the_main_job() {
    let team = team("installed");
    let _gate = daemon::Gate::install();
    daemon::allow_audiences();
    for source in ["git", "package"] {
        let program = format!(
            "{}/{source}/bin/bookend",
            std::env::var("BOOKEND_INSTALLED").unwrap()
        );
        let said = must(&format!("{program} node-setup --gate --dry-run"));
        assert!(!said.contains("this whole program"), "{said}");
        // With no configuration, and no flag but these.
        let mut daemon = command(
            &format!(
                "{program} run --kubeconfig {} --node-name {}",
                node::KUBECONFIG,
                node::NAME
            ),
            &[],
        );
        let mut daemon = daemon.stderr(std::process::Stdio::null()).spawn().unwrap();
        until_true("the daemon", || daemon::status()["nri"]["ok"] == true);
        team.job(
            source,
            &Template::new([
                sidecar("azwi-proxy", "--on exit:2"),
                needs_identity("main", "true"),
            ])
            .azure()
            .account("app"),
        );
        assert_eq!(team.outcome(source), "Complete");
        daemon.kill().unwrap();
        daemon.wait().unwrap();
    }
    must("kubectl delete clusterrolebinding audiences");
}

#[test]
fn e_the_chart_installs_upgrades_under_load_and_uninstalls_while_crashing() {
    let team = team("chart");
    vault::start();
    chart::apply(json!({}));
    let first = chart::rolled_out();
    let inside = |what: &str| {
        must(&format!(
            "kubectl -n bookend exec ds/bookend -c bookend -- bookend {what}"
        ))
    };
    let running = team.pod(
        "running",
        &Template::new([idle("app")])
            .azure()
            .account("app")
            .vault(&[vault::PASSWORD_FILE]),
    );
    running.reaches("app", "running");
    assert!(inside("doctor").contains("ok    tracing: a container's process is within reach"));
    let status = inside("status");
    assert!(status.contains("chart/running\n  azure     ready, expires 20"));
    assert!(
        status.contains("running\n            version 0."),
        "{status}"
    );
    let self_test = must("bookend self-test");
    for feature in ["an Azure token", "an AWS token", "waiting for a sidecar"] {
        assert!(
            self_test.contains(&format!("worked     {feature}")),
            "{self_test}"
        );
    }
    let rights = run(&mut command(
        "kubectl auth can-i get serviceaccounts -A --as system:serviceaccount:bookend:bookend",
        &[],
    ));
    assert!(
        rights.is_err(),
        "from 1.34 the DaemonSet's own account has no rights"
    );

    // The schema cannot tell that this is no duration.
    let bad = json!({"config": {"vault": {"renderInterval": "5 moons"}}});
    let error = chart::try_apply(bad).unwrap_err().to_string();
    assert!(error.contains("bookend-check-config"), "{error}");
    let log = must("kubectl -n bookend logs job/bookend-check-config");
    assert!(log.contains("vault.renderInterval"), "{log}");
    assert!(!must("kubectl -n bookend get configmap bookend -o yaml").contains("moons"));
    // The API server has not let the check go to a node that is down.
    let check = must("kubectl -n bookend get pods -l job-name=bookend-check-config -o json");
    assert!(
        check.contains("node.kubernetes.io/unreachable") && !check.contains("tolerationSeconds")
    );

    let job = Template::new([
        sidecar("azwi-proxy", "--on exit:2"),
        needs_identity("main", "test -s /vault/secrets/password"),
    ]);
    let job = job.azure().account("app").vault(&[vault::PASSWORD_FILE]);
    let mut jobs = 0;
    std::thread::scope(|scope| {
        let upgrade = scope.spawn(|| {
            pause(2.0);
            chart::apply(json!({"podAnnotations": {"release": "next"}}));
            assert_ne!(chart::rolled_out().uid, first.uid);
            pause(2.0);
        });
        while !upgrade.is_finished() {
            // Were Jobs to pile up on a slow machine, they would slow the upgrade, and so pile up further.
            let all = api::items(&team.path("jobs"));
            if all
                .iter()
                .filter(|job| api::job_outcome(job).is_none())
                .count()
                < JOBS_AT_ONCE
            {
                team.create(
                    "jobs",
                    &api::Namespace::job_object(&format!("n{jobs}"), &job),
                );
                jobs += 1;
            }
            pause(0.7);
        }
    });
    assert!(jobs > 5 && (0..jobs).all(|n| team.outcome(&format!("n{n}")) == "Complete"));

    // A kubeconfig that is no kubeconfig keeps the daemon crashing.
    fs::write("/etc/broken.conf", "").unwrap();
    chart::apply(json!({"kubelet": {"kubeconfig": "/etc/broken.conf"}}));
    must("kubectl -n bookend delete pods --all");
    let crashing = || {
        api::items("/api/v1/namespaces/bookend/pods")
            .iter()
            .any(|pod| api::container_status(pod, "bookend")["restartCount"].as_u64() > Some(0))
    };
    until_true("a crash loop", crashing);
    let held = team.pod("held", &Template::new([idle("app")]).azure().account("app"));
    held.event("bookend gate");
    must("helm uninstall bookend -n bookend");
    held.reaches("app", "running");
    until_true("Bookend's pods to go", || {
        api::items("/api/v1/namespaces/bookend/pods").is_empty()
    });
    assert_eq!(
        running.exec(
            "app",
            &format!("test -s {AZURE_TOKEN}; cat /vault/secrets/password")
        ),
        vault::PASSWORD
    );
    assert_eq!(running.status("app")["restartCount"], 0);

    chart::apply(json!({}));
    chart::rolled_out();
    assert_eq!(
        text(&daemon::status()["gate"]),
        "running",
        "a new install on {} switches the gate on again",
        node::NAME
    );
}

#[test]
fn f_one_manifest_switches_the_gate_off_while_the_image_is_gone_and_its_deletion_switches_it_on() {
    let team = team("gate-off");
    let manifest = testkit::root().join("daemonset/manifests/gate-off.yaml");
    let switch = |verb: &str| must(&format!("kubectl {verb} -f {}", manifest.display()));
    chart::apply(json!({}));
    chart::rolled_out();
    chart::apply(json!({"image": {"tag": "gone", "pullPolicy": "Never"}, "checkConfig": false}));
    must("kubectl -n bookend delete pods --all");
    let held = team.pod("held", &Template::new([idle("app")]).azure().account("app"));
    held.event("bookend gate");

    switch("apply");
    held.reaches("app", "running");
    must("helm uninstall bookend -n bookend --no-hooks");

    chart::apply(json!({}));
    chart::rolled_out();
    // The daemon looks every 5 s, and has to leave the switch alone while the DaemonSet is there.
    pause(6.0);
    assert_eq!(daemon::metric("bookend_gate_off", ""), 1.0);
    let (is_healthy, report) = doctor();
    assert!(
        !is_healthy && report.contains("delete the DaemonSet"),
        "{report}"
    );
    switch("delete");
    until_true("the gate to be on", || {
        daemon::status()["gate"] == "running"
    });
}
