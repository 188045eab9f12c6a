//! Secrets as variables, where the test needs a daemon of its own.

use std::fs;
use std::time::Duration;

use node_tests::providers::{asking, with_variables};
use node_tests::team;
use serde_json::{Value, json};
use testkit::api::{Pod, text};
use testkit::daemon::{self, Daemon};
use testkit::frozen::Frozen;
use testkit::pod::*;
use testkit::{until_true, vault};

fn config(more: Value) -> Value {
    json!({"vault": with(json!({"env": {"enabled": true, "role": "app"}}), more)})
}

fn until_restarted(pod: &Pod) {
    until_true("the restart", || {
        let status = pod.status("app");
        status["restartCount"] == 1 && status["state"]["running"].is_object()
    });
}

#[test]
fn with_a_slow_vault_a_container_starts_after_an_init_container_and_at_a_restart() {
    let team = team("variables-slow");
    let address = vault::behind_proxy(8281, |_| {
        std::thread::sleep(Duration::from_millis(500));
        None
    });
    let daemon = Daemon::start(config(json!({"address": address, "renderInterval": "1s"})));
    let store = |value| vault::write("secret/data/slow", &json!({"data": {"v": value}}));
    store("first");
    let secret = [("SECRET", "vault:secret/data/slow#v")];
    let template =
        asking([with_variables(idle("app"), &secret)]).spec(json!({"restartPolicy": "Always"}));
    let init = json!({"initContainers": [shell("init", "sleep 4")]});
    // Kubelet tries to create this one's next run only once, since the run that it stops exits with 0.
    let probe = json!({"exec": {"command": ["test", "!", "-e", "/tmp/sick"]}, "periodSeconds": 1, "timeoutSeconds": 30, "failureThreshold": 1});
    let main = shell("app", "trap 'exit 0' TERM; sleep 1000 & wait");
    let main = with(
        with_variables(main, &secret),
        json!({"livenessProbe": probe}),
    );
    let on_failure = asking([main]).spec(json!({"restartPolicy": "OnFailure"}));
    let one_try = team.pod("one-try", &on_failure);
    let after_init = team.pod("after-init", &template.clone().spec(init));
    let restarted = team.pod("restarted", &template);

    restarted.logs("app", "ready");
    store("second");
    restarted.terminate("app");
    until_restarted(&restarted);
    assert_eq!(restarted.exec("app", "echo $SECRET").trim(), "second");
    after_init.reaches("app", "running");
    let secret = after_init.exec("app", "echo $SECRET");
    assert!(["first", "second"].contains(&secret.trim()), "{secret}");

    one_try.reaches("app", "running");
    // A worker on a busy node can be as slow as this.
    let _frozen = Frozen::new(daemon.worker().unwrap());
    let last = one_try.exec("app", "echo $SECRET; touch /tmp/sick");
    until_restarted(&one_try);
    assert_eq!(one_try.exec("app", "echo $SECRET"), last);
}

#[test]
fn a_hundred_containers_that_wait_hold_no_more_than_their_pods_budget() {
    let team = team("variables-many");
    vault::start();
    let large = json!({"data": {"v": "x".repeat(120_000)}});
    vault::write("secret/data/many", &large);
    let daemon = Daemon::start(config(json!({})));
    let ordinary = |name| {
        let password = [("SECRET", "vault:secret/data/app#password")];
        let pod = team.pod(name, &asking([with_variables(idle("app"), &password)]));
        pod.reaches("app", "running");
        assert_eq!(pod.exec("app", "echo $SECRET").trim(), vault::PASSWORD);
    };
    ordinary("before");
    let before = daemon.private_memory();

    let references = ["A", "B", "C"].map(|name| (name, "vault:secret/data/many#v"));
    let container = |n| {
        let never_created = json!({"image": "bookend.test/absent", "imagePullPolicy": "Never"});
        let container = with(idle(&format!("c{n}")), never_created);
        with_variables(container, &references)
    };
    let all_at_once = asking((0..100).map(container));
    let init = with_variables(idle("init"), &references[..1]);
    let behind_init = all_at_once.clone().spec(json!({"initContainers": [init]}));
    let behind_init = team.pod("behind-init", &behind_init);
    let all_at_once = team.pod("all-at-once", &all_at_once);
    until_true("its first references to be fetched", || {
        behind_init.folder().join("vault-env-fetched.json").exists()
    });
    behind_init.reaches("init", "running");
    ordinary("after");
    let growth = daemon.private_memory() - before;
    assert!(growth < 20.0, "{growth} MB");
    until_true("the budget to be named", || {
        daemon::status_of(&all_at_once)
            .to_string()
            .contains("the variables of the pod's containers are over the limit")
    });
}

#[test]
fn a_plan_or_a_session_that_cannot_be_read_is_waited_for_and_not_made_again() {
    let team = team("variables-unreadable");
    vault::start();
    let first = Daemon::start(config(json!({})));
    let app = with_variables(idle("app"), &[("VAULT_TOKEN", "vault:login")]);
    let template = asking([app]).spec(json!({"restartPolicy": "Always"}));
    let pod = team.pod("app", &template);
    pod.logs("app", "ready");
    let token = pod.exec("app", "echo $VAULT_TOKEN");
    first.stop();

    // To read a folder in a record's place fails, even for root.
    let records = ["vault-env.json", "vault-env-session.json"];
    let paths = records.map(|record| pod.folder().join(record));
    for path in &paths {
        fs::rename(path, path.with_extension("aside")).unwrap();
        fs::create_dir(path).unwrap();
    }
    let _second = Daemon::start(config(json!({})));
    for path in &paths {
        let cause = format!("cannot read {}", path.display());
        until_true(&cause, || {
            text(&daemon::status_of(&pod)["lastProblem"]).contains(&cause)
        });
        // In one step, so that the record is never absent.
        let aside = path.with_extension("aside");
        let exchange = nix::fcntl::RenameFlags::RENAME_EXCHANGE;
        let here = nix::fcntl::AT_FDCWD;
        nix::fcntl::renameat2(here, &aside, here, path, exchange).unwrap();
    }
    pod.terminate("app");
    until_restarted(&pod);
    assert_eq!(pod.exec("app", "echo $VAULT_TOKEN"), token);
}
