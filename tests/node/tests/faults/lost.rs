//! Containers whose state containerd has lost in a restart. Kubelet stops those and runs them again, even under `Never`.

use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use node_tests::holds::{self, assert_held_by_hook, let_side_listen, tcp_side, waiting};
use node_tests::team;
use serde_json::json;
use testkit::api::Pod;
use testkit::daemon::{self, Daemon};
use testkit::node::Service;
use testkit::pod::{Template, shell, sidecar, with};
use testkit::{must, until_true};

const RECORDS: &str = "/var/lib/containerd/io.containerd.grpc.v1.cri/containers";

/// Leaves each container as containerd does when it dies during a creation: with no process, and no record of its state.
/// Nobody sees that before kubelet does.
fn lose(containers: &[(&Pod, &str)], daemon: Daemon) -> Daemon {
    let find = |(pod, name): &(&Pod, &str)| {
        let pid = Pid::from_raw(pod.pid(name));
        let id = pod.container_id(name);
        (pid, id)
    };
    let runs: Vec<_> = containers.iter().map(find).collect();
    drop(daemon);
    Service("kubelet").stop();
    for (pid, id) in &runs {
        kill(*pid, Signal::SIGKILL).unwrap();
        until_true("its task to go", || {
            !must("ctr --namespace k8s.io task list --quiet").contains(id)
        });
    }
    Service("containerd").stop();
    for (_, id) in &runs {
        fs::remove_file(format!("{RECORDS}/{id}/status")).unwrap();
    }
    Service("containerd").start("");
    let daemon = Daemon::start(json!({}));
    Service("kubelet").start("");
    daemon
}

#[test]
fn a_lost_container_that_kubelet_runs_again_has_not_ended() {
    let team = team("lost");
    let daemon = Daemon::start(json!({}));
    let script = "
        if [ -e /shared/ran ]; then sleep 3; wget -qO- 127.0.0.1:8080; exit; fi
        touch /shared/ran
        echo first
        exec sleep 1000";
    let mount = json!({"volumeMounts": [{"name": "shared", "mountPath": "/shared"}]});
    let main = with(shell("main", script), mount);
    let side = sidecar("side", "--on exit:143 --listen 8080");
    // It is lost too, and its hook keeps kubelet from the main container for a while.
    let pause = json!({"lifecycle": {"postStart": {"sleep": {"seconds": 2}}}});
    let slow = with(sidecar("slow", "--on exit:143"), pause);
    let template = Template::new([side, slow, main])
        .bookend("sidecars", "side,slow")
        .spec(json!({"volumes": [{"name": "shared", "emptyDir": {}}]}));
    let loses_main = team.pod("main", &template);
    let loses_side = team.pod("side", &waiting([holds::main(), tcp_side()]));
    loses_main.logs("main", "first");
    assert_held_by_hook(&loses_side);

    let lost = [
        (&loses_main, "slow"),
        (&loses_main, "main"),
        (&loses_side, "side"),
    ];
    let _daemon = lose(&lost, daemon);

    assert_eq!(loses_main.output("main"), "the app\n");
    assert!(daemon::lines(&loses_side, "not started").is_empty());
    let_side_listen(&loses_side);
    assert_eq!(loses_side.end(), "Succeeded");
}
