//! The chart's life on a node with systemd, cgroup v2 and a security module. The tests run in the order of their names.

use node_tests::sidecars::kinds;
use node_tests::{holds, keep_alive, needs_identity, restricted, server, under_handler};
use serde_json::{Value, json};
use testkit::api::{self, Namespace, Pod, text};
use testkit::guest::{self, sh};
use testkit::pod::*;
use testkit::{chart, cloud, must, node, until_true, vault};

const MAIN_PORT: u16 = 7000;

fn install(more: Value) -> Pod {
    let mut values = json!({
        "nodeSetup": {"restartCommand": "systemctl restart containerd", "purgeOnUninstall": true, "uninstallWait": "40s"},
    });
    if guest::has_selinux() {
        values["seLinuxOptions"] = json!({"type": "spc_t"});
        values["nodeSetup"] = json!({"enabled": false, "gate": false});
    }
    chart::apply(with(values, more));
    chart::rolled_out()
}

/// Debian's SELinux policy does not let containerd relabel the volume of the API server's token, so pods go without it.
fn team(name: &str) -> Namespace {
    let team = node_tests::team(name);
    if guest::has_selinux() {
        for account in ["serviceaccounts/default", "serviceaccounts/app"] {
            let no_token = json!({"automountServiceAccountToken": false});
            api::send("PATCH", &team.path(account), &no_token);
        }
    }
    team
}

fn bookend(arguments: &str) -> String {
    must(&format!(
        "kubectl -n bookend exec ds/bookend -c bookend -- bookend {arguments}"
    ))
}

/// Restricted, and under the runtime's AppArmor profile where there is one.
fn confined(container: Value) -> Value {
    let mut container = restricted(container);
    if !guest::has_selinux() {
        container["securityContext"]["appArmorProfile"] = json!({"type": "RuntimeDefault"});
    }
    container
}

/// The main container ends at its first connection. To poll or to exec would cost an emulated guest far more.
fn beside_main(sidecar: Value) -> Template {
    let main = shell("main", &format!("exec nc -l -p {MAIN_PORT}"));
    Template::new([sidecar, main]).bookend("sidecars", "side")
}

fn finish(pod: &Pod) {
    pod.logs("side", "ready");
    holds::call(pod, MAIN_PORT);
}

#[track_caller]
fn assert_stopped(team: &Namespace, job: &str, pod: &Pod, message: &str) {
    assert_eq!(team.outcome(job), "Complete", "{job}");
    let ended = pod.reaches("side", "terminated");
    assert!(
        ended["exitCode"] == 0 && text(&ended["message"]).contains(message),
        "{job}: {ended}"
    );
}

/// A pod that fails unless it has all three identities.
fn needs_everything(script: &str) -> Template {
    let check = format!(
        "test $(cat /vault/secrets/password) = {}; {script}",
        vault::PASSWORD
    );
    Template::new([needs_identity("main", &check)])
        .azure()
        .account("app")
        .vault(&[vault::PASSWORD_FILE])
}

#[test]
fn a_the_guest_is_like_a_production_node() {
    guest::start();
    let security = match guest::has_selinux() {
        true => ("SELinux", "getenforce", "Enforcing"),
        false => (
            "AppArmor",
            "cat /sys/module/apparmor/parameters/enabled",
            "Y",
        ),
    };
    for (fact, script, want) in [
        (
            "system",
            ". /etc/os-release; echo $PRETTY_NAME, Linux $(uname -r)",
            "Debian",
        ),
        ("first process", "cat /proc/1/comm", "systemd"),
        ("cgroups", "stat -fc %T /sys/fs/cgroup", "cgroup2fs"),
        (
            "cgroup driver",
            "systemctl is-active kubepods.slice",
            "active",
        ),
        security,
        ("Yama", "sysctl -n kernel.yama.ptrace_scope", "1"),
        ("/run", "findmnt -no OPTIONS /run", "noexec"),
        (
            "units",
            "systemctl is-active containerd kubelet | xargs",
            "active active",
        ),
        ("containerd", "containerd --version", "containerd"),
        (
            "NRI",
            "test -S /run/nri/nri.sock && echo on || echo off",
            "off",
        ),
        (
            "default route",
            "ip route | grep default || echo none",
            "none",
        ),
    ] {
        let found = sh(script);
        println!("{fact}: {found}");
        assert!(found.contains(want), "{fact}");
    }
}

/// Debian's policy lets no pod restart containerd, and does not let containerd run the gate.
fn install_under_selinux() {
    sh("sed -i 's/disable = true/disable = false/' /etc/containerd/config.toml");
    sh("systemctl restart containerd");
    install(json!({}));
}

fn install_with_node_setup() {
    let pod = install(json!({}));
    let said = pod.log("node-setup");
    assert!(
        said.contains("restarting containerd") && said.contains("the gate is running"),
        "{said}"
    );
    // Its own container is the only one, and so the first that it could try to reach.
    let report = bookend("doctor");
    assert!(
        report.contains("ok    gate: running, with a supervisor"),
        "{report}"
    );
    assert!(
        report.contains("ok    tracing: not checked: no other container"),
        "{report}"
    );
}

#[test]
fn b_the_chart_installs_and_doctor_reaches_a_confined_container() {
    vault::start();
    if guest::has_selinux() {
        install_under_selinux();
    } else {
        install_with_node_setup();
    }
    let team = team("doctor");
    let other = team.pod("other", &Template::new([confined(idle("app"))]));
    other.reaches("app", "running");
    let confinement = other.exec("app", "cat /proc/1/attr/current");
    println!("a pod's confinement: {confinement}");
    assert!(
        confinement.contains("(enforce)") || confinement.contains(":container_t:"),
        "{confinement}"
    );
    assert!(bookend("doctor").contains("ok    tracing: a container's process is within reach"));
}

#[test]
fn c_every_kind_of_sidecar_is_stopped() {
    let team = team("kinds");
    for kinds in kinds().chunks(5) {
        let pods = kinds.iter().map(|kind| {
            let grace = if kind.needs_its_timeout { 3 } else { 3000 };
            let template = beside_main(kind.container.clone())
                .spec(json!({"terminationGracePeriodSeconds": grace}));
            (kind, team.job(kind.name, &template))
        });
        let pods: Vec<_> = pods.collect();
        pods.iter().for_each(|(_, pod)| finish(pod));
        for (kind, pod) in pods {
            assert_stopped(&team, kind.name, &pod, kind.message);
        }
    }
}

#[test]
fn d_a_confined_sidecar_is_stopped() {
    let team = team("confined");
    for (name, flags, message) in [
        ("exits", "--on exit:2", "exited with 2"),
        ("no-handler", "--on nothing", "no handler"),
    ] {
        let pod = team.job(name, &beside_main(confined(sidecar("side", flags))));
        finish(&pod);
        assert_stopped(&team, name, &pod, message);
    }
}

#[test]
fn e_pods_get_their_identities_and_the_metadata_endpoint() {
    let team = team("identity");
    let url = format!(
        "http://{}/metadata/identity/oauth2/token?resource=r",
        node::METADATA_ADDRESS
    );
    let script = format!("cat {AZURE_TOKEN}; echo; cat {AWS_TOKEN}; echo; wget -qO- '{url}'");
    let mut template = needs_everything(&script).endpoint();
    template.0["spec"]["containers"][0] = confined(template.0["spec"]["containers"][0].take());
    // A node gets a token for Vault's login only if the pod lists one. It need not be mounted.
    let token = json!({"name": "login", "projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}});
    let template = template.spec(json!({"volumes": [token]}));
    let output = team.pod("all", &template).output("main");
    let lines: Vec<_> = output.lines().collect();
    cloud::verify(lines[0], "api://AzureADTokenExchange").unwrap();
    cloud::verify(lines[1], "sts.amazonaws.com").unwrap();
    assert!(lines[2].contains("access_token"), "{output}");
}

#[test]
fn f_a_pod_in_a_user_namespace_is_served_and_its_sidecar_stopped() {
    let team = team("user-namespace");
    let own_users = json!({"hostUsers": false});
    let map = team
        .pod(
            "identity",
            &needs_everything("cat /proc/self/uid_map").spec(own_users.clone()),
        )
        .output("main");
    assert_ne!(map.split_whitespace().nth(1), Some("0"), "{map}");
    let pod = team.job(
        "job",
        &beside_main(sidecar("side", "--on exit:2")).spec(own_users),
    );
    finish(&pod);
    assert_stopped(&team, "job", &pod, "exited with 2");
}

#[test]
fn g_under_gvisor_files_are_served_and_only_safe_sidecars_are_stopped() {
    if guest::has_selinux() {
        return println!("not run: gVisor does not support SELinux");
    }
    guest::keep_pods_controllers_on();
    let team = team("gvisor");
    let sandboxed = |template: Template| under_handler("runsc", template);

    let kernel_log = team
        .pod("identity", &sandboxed(needs_everything("dmesg")))
        .output("main");
    assert!(kernel_log.contains("gVisor"), "{kernel_log}");
    team.pod("endpoint", &sandboxed(needs_everything("true").endpoint()))
        .event("metadata endpoint");

    let safe = team.job(
        "safe",
        &sandboxed(beside_main(sidecar("side", "--on exit:0")).bookend("exit-code", "keep")),
    );
    let unknown = team.job(
        "unknown",
        &sandboxed(beside_main(sidecar("side", "--on exit:2"))),
    );
    finish(&unknown);
    finish(&safe);
    assert_eq!(team.outcome("safe"), "Complete");
    until_true("the other to be reported", || {
        bookend("status").contains("left running")
    });
    sh("systemctl daemon-reload");
    holds::under_a_sandboxed_runtime_the_main_is_refused(&team, "runsc");
    unknown.assert_undisturbed("side");
}

#[test]
fn g_sidecars_are_kept_alive_when_confined_and_under_gvisor() {
    if !node::containerd_changes_commands() || guest::has_selinux() {
        return println!("not run: it needs containerd 2.2 or later, and gVisor");
    }
    guest::keep_pods_controllers_on();
    let team = team("kept-alive");
    // Under gVisor the tracer has to leave such a sidecar running.
    let crashes_once = "test -e /dev/shm/crashed || { touch /dev/shm/crashed; exit 1; }; exec /sidecar --on exit:2";
    let job = beside_main(confined(shell("side", crashes_once))).kept_alive();
    let drained = keep_alive::draining(json!({})).kept_alive();
    let sandboxed = [&job, &drained].map(|template| under_handler("runsc", template.clone()));
    for (name, [job, drained]) in [("runc", [job, drained]), ("gvisor", sandboxed)] {
        let pod = team.job(name, &job);
        finish(&pod);
        assert_eq!(team.outcome(name), "Complete");
        pod.logs("side", "the sidecar has crashed");
        let ended = pod.reaches("side", "terminated");
        assert!(text(&ended["message"]).contains("exited with 2"), "{ended}");

        let pod = team.pod(name, &drained);
        keep_alive::until_running(&pod);
        team.delete(&format!("pods/{name}"), None);
        until_true("the pod to go", || pod.get().is_null());
        let calls = sh(&format!("cat {}/{}/calls", keep_alive::OUTPUT, pod.uid));
        assert_eq!(calls.matches("ok").count(), 5, "{name}: {calls}");
    }
}

#[test]
fn h_mains_wait_for_their_sidecars() {
    let team = team("holds");
    holds::each_kind_of_probe_holds_the_main_wherever_it_is_listed(&team);
    holds::the_main_waits_for_both_of_two_sidecars(&team);
    holds::where_the_hook_is_not_safe_the_main_is_refused_until_the_sidecar_is_ready(&team);
    holds::at_its_timeout_the_main_fails_without_having_run(&team, "20s");
    holds::when_the_sidecar_crashes_the_main_fails_at_once(&team);
    holds::a_hold_outlives_the_daemon(&team, |check| {
        let daemon = chart::rolled_out();
        let id = daemon.container_id("bookend");
        sh(&format!("ctr -n k8s.io tasks kill --signal SIGKILL {id}"));
        check();
        until_true("a new daemon", || {
            daemon.status("bookend")["restartCount"] != 0
        });
    });
    holds::a_deployment_starts_with_no_restart_and_is_not_ready_meanwhile(&team);
}

#[test]
fn i_an_upgrade_keeps_a_running_pods_files_and_does_not_restart_containerd() {
    let team = team("upgrade");
    let running = team.pod("running", &server().vault(&[vault::PASSWORD_FILE]));
    running.reaches("app", "running");
    let containerd = || sh("systemctl show -p MainPID containerd");
    let before = containerd();
    let old = chart::rolled_out();

    // The new daemon looks for the kubeconfig on the host, and has none mounted.
    let new =
        install(json!({"kubelet": {"kubeconfig": ""}, "config": {"tokens": {"maxAge": "20s"}}}));
    assert_ne!(new.uid, old.uid);
    assert_eq!(containerd(), before);
    let token = || running.exec("app", &format!("cat {AZURE_TOKEN}"));
    let first = token();
    until_true("the new daemon to refresh the token", || token() != first);
    assert_eq!(
        running.exec("app", "cat /vault/secrets/password"),
        vault::PASSWORD
    );
    assert_eq!(
        team.pod("later", &needs_everything("true")).end(),
        "Succeeded"
    );
}

#[test]
fn j_after_a_reboot_no_container_starts_without_its_identity() {
    let team = team("reboot");
    // A container that started bare would stay bare, where a failing one would be restarted and hide it.
    let running = team.pod("running", &server().vault(&[vault::PASSWORD_FILE]));
    running.reaches("app", "running");
    let mut scheduled = Vec::new();
    guest::reboot(|| {
        let template = needs_everything("true").spec(json!({"nodeName": node::NAME}));
        scheduled.extend((0..3).map(|n| team.pod(&format!("scheduled-{n}"), &template)));
    });
    for pod in scheduled {
        assert_eq!(pod.end(), "Succeeded", "{}", pod.name);
    }
    until_true("the running pod to be back", || {
        let status = running.status("app");
        status["restartCount"] == 1 && status["ready"] == true
    });
    let script = "test -s $AZURE_FEDERATED_TOKEN_FILE -a -s $AWS_WEB_IDENTITY_TOKEN_FILE && cat /vault/secrets/password";
    assert_eq!(running.exec("app", script), vault::PASSWORD);
    chart::rolled_out();
    assert!(bookend("doctor").contains("ok    gate: running"));
}

#[test]
fn k_an_uninstall_leaves_nothing() {
    let is_bookends = |pod: &Value| pod["metadata"]["namespace"] == chart::NAMESPACE;
    until_true("the other pods to go", || {
        api::items("/api/v1/pods").iter().all(is_bookends)
    });
    let _disturbance = node::incidents::Disturbance::loses_nri();
    must("helm uninstall bookend -n bookend --timeout 15m");
    until_true("Bookend's pods to go", || {
        api::items("/api/v1/pods").is_empty()
    });
    assert_eq!(
        sh("cat /etc/containerd/config.toml"),
        guest::containerd_config().trim()
    );
    // The image stays in containerd's store, until kubelet collects it. The logs stay too.
    let files = "find /etc /opt /run /var -path /var/lib/containerd -prune -o -path /var/log/pods -prune \
                 -o -path /var/log/containers -prune -o -path /var/log/bookend -prune -o -name '*bookend*' -print";
    assert_eq!(sh(files), "");
    assert_eq!(
        sh("grep bookend /proc/1/mounts /proc/[0-9]*/comm || true"),
        ""
    );
    assert!(!must("kubectl get clusterroles,clusterrolebindings -o name").contains("bookend"));
    let bare = Template::new([shell("main", "true")]).azure();
    assert_eq!(
        Namespace::new("afterwards").pod("app", &bare).end(),
        "Succeeded"
    );
}
