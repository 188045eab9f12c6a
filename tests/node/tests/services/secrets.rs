//! The clouds' secrets: their hosts, a daemon that goes away, and a pod that asks for too much.

use std::collections::BTreeSet;
use std::time::Instant;

use node_tests::providers::{all_on, with_variables};
use node_tests::secrets::{FOLDER, add_reader, reading, with_files};
use node_tests::team;
use serde_json::json;
use testkit::daemon::{self, Daemon, Gate};
use testkit::pod::*;
use testkit::secrets::{self, Refusal, Store, VAULT_HOST, calls_by};
use testkit::{node, pause, until_true};

#[test]
fn with_no_endpoint_each_store_is_called_at_its_own_host() {
    let team = team("cloud-hosts");
    let owner = add_reader(&team);
    let [sts, managed, ssm] = ["sts", "secretsmanager", "ssm"]
        .map(|service| format!("{service}-fips.eu-west-1.amazonaws.com"));
    secrets::resolve(&[&sts, &managed, &ssm, VAULT_HOST]);
    let on = json!({"enabled": true});
    let _daemon = Daemon::start(
        json!({"aws": {"secrets": on, "fips": true, "caFile": node::CA}, "azure": {"secrets": on}}),
    );
    let [a, b, c] = Store::ALL.map(|store| store.put(&owner, "db", "x"));
    let main = with_variables(
        shell("main", "echo $A$B$C"),
        &[("A", &a), ("B", &b), ("C", &c)],
    );
    let elsewhere = c.replace(VAULT_HOST, &format!("{VAULT_HOST}.example"));
    let astray = team.pod("astray", &with_files(idle("app"), &[("db", &elsewhere)]));
    let misspelt = team.pod(
        "misspelt",
        &with_files(idle("app"), &[("db", &c.replace("shop.", "chop."))]),
    );

    assert_eq!(team.pod("app", &reading([main])).output("main"), "xxx\n");
    let hosts = BTreeSet::from_iter(calls_by(&owner).into_iter().map(|call| call.host));
    assert_eq!(hosts, [managed, ssm, VAULT_HOST.into()].into());
    astray.event("this cluster's key vaults are under vault.azure.net");
    misspelt.event("cannot reach Key Vault at chop.vault.azure.net from the node");
}

#[test]
fn the_gate_holds_new_pods_and_a_new_daemon_reads_nothing_again() {
    let team = team("cloud-restarts");
    let owner = add_reader(&team);
    let _gate = Gate::install();
    // In this namespace, the gate holds a pod only for what the pod itself shows.
    let config = with(all_on(), json!({"failClosed": {"include": []}}));
    let daemon = Daemon::start(config.clone());
    let reference = Store::SecretsManager.put(&owner, "db", "value");
    let of_reader =
        |template: Template| Template(with(template.0, json!({"metadata": {"labels": null}})));
    let app = with_variables(idle("app"), &[("VALUE", &reference)]);
    let both = with_files(app.clone(), &[("db", &reference)]).bookend("secret-env", "true");
    let running = team.pod("running", &both);
    running.reaches("app", "running");
    let calls = calls_by(&owner).len();

    drop(daemon);
    let variable = team.pod("variable", &of_reader(reading([app])));
    let file = team.pod(
        "file",
        &of_reader(with_files(idle("app"), &[("db", &reference)])),
    );
    assert!(variable.event("bookend gate").contains("secret-env"));
    assert!(file.event("bookend gate").contains("secret-files"));
    let _daemon = Daemon::start(config);
    for (pod, script) in [
        (variable, "printf $VALUE".into()),
        (file, format!("cat {FOLDER}/db")),
    ] {
        pod.reaches("app", "running");
        assert_eq!(pod.exec("app", &script), "value");
    }
    let of_running = calls_by(&owner)
        .into_iter()
        .filter(|call| call.holder.pod == "running");
    assert_eq!(of_running.count(), calls);
}

#[test]
fn a_pod_with_the_most_secrets_that_all_fail_keeps_to_its_budget() {
    let greedy = team("cloud-greedy");
    let ordinary = team("cloud-ordinary");
    let glutton = add_reader(&greedy);
    let owner = add_reader(&ordinary);
    let _daemon = Daemon::start(all_on());
    let files = Vec::from_iter((0..128).map(|n| {
        let name = format!("f{n}");
        let reference = Store::SecretsManager.put(&glutton, &name, "x");
        Store::SecretsManager.refuse(&glutton, &name, Some(Refusal::Disabled));
        (name, reference)
    }));
    let files = Vec::from_iter(
        files
            .iter()
            .map(|(name, reference)| (name.as_str(), reference.as_str())),
    );
    let began = Instant::now();
    let pod = greedy.pod("greedy", &with_files(idle("app"), &files));
    until_true("its budget to be used up", || {
        daemon::metric("bookend_budget_reached_total", "calls to the clouds") > 0.0
    });

    let reference = Store::SecretsManager.put(&owner, "db", "value");
    let main = with_variables(shell("main", "printf $VALUE"), &[("VALUE", &reference)]);
    assert_eq!(
        ordinary.pod("ordinary", &reading([main])).output("main"),
        "value"
    );
    pause(2.0);
    let calls = calls_by(&glutton).len() as f64;
    assert!(
        calls <= 300.0 + 4.0 * began.elapsed().as_secs_f64(),
        "{calls}"
    );
    pod.event("marked for deletion");
}
