//! The way from the webhooks: `check` with no Bookend, then observing, then one namespace enforced.

use node_tests::{needs_identity, team};
use serde_json::json;
use testkit::api::{self, Namespace};
use testkit::daemon::{self, Daemon};
use testkit::laptop::{bookend, verdicts};
use testkit::pod::*;
use testkit::{until_true, vault};

/// A pod in the shape that the injector leaves. The suite `peers` has the real one.
fn injected(annotations: &[(&str, &str)]) -> Template {
    let mount = json!({"volumeMounts": [{"name": "vault-secrets", "mountPath": "/vault/secrets"}]});
    let requests = json!({"resources": {"requests": {"cpu": "25m", "memory": "64Mi"}}});
    let agent = with(with(idle("vault-agent"), mount.clone()), requests);
    Template::new([with(idle("app"), mount), agent])
        .vault(&[vault::PASSWORD_FILE, ("agent-inject-status", "injected")])
        .vault(annotations)
        .spec(json!({"volumes": [{"name": "vault-secrets", "emptyDir": {}}]}))
}

fn fill(team: &Namespace) {
    let app = Template::new([idle("app")])
        .azure()
        .account("app")
        .label("app", "web")
        .spec(json!({"restartPolicy": "Always"}));
    let spec =
        json!({"replicas": 2, "selector": {"matchLabels": {"app": "web"}}, "template": app.0});
    team.create(
        "deployments",
        &json!({"metadata": {"name": "web"}, "spec": spec}),
    );

    let expands = with(
        idle("app"),
        json!({"env": [{"name": "A", "value": "$(AWS_ROLE_ARN)"}]}),
    );
    let job = Namespace::job_object("nightly", &Template::new([expands]).account("app"));
    let spec =
        json!({"schedule": "0 0 1 1 *", "suspend": true, "jobTemplate": {"spec": job["spec"]}});
    let cron_jobs = format!("/apis/batch/v1/namespaces/{}/cronjobs", team.0);
    api::send(
        "POST",
        &cron_jobs,
        &json!({"metadata": {"name": "nightly"}, "spec": spec}),
    );

    let mut owned = injected(&[]);
    // No such kind is installed, so the garbage collector leaves the pod alone.
    owned.0["metadata"]["ownerReferences"] = json!([{"apiVersion": "example.com/v1", "kind": "Rollout", "name": "served", "uid": "1", "controller": true}]);
    team.pod("served", &owned).reaches("app", "running");
    team.pod("blocked", &injected(&[("auth-type", "aws")]))
        .reaches("app", "running");
    team.pod("plain", &Template::new([idle("app")]));
    team.account(
        "own",
        &[ROLE, ("eks.amazonaws.com/audience", "sts.example")],
    );
    team.pod(
        "wrong-audience",
        &Template::new([idle("app")]).account("own"),
    );
    for sidecar_name in ["istio-proxy", "fluentd"] {
        let pod = team.job(
            sidecar_name,
            &Template::new([shell("main", "true"), sidecar(sidecar_name, "")]),
        );
        pod.reaches("main", "terminated");
        pod.reaches(sidecar_name, "running");
    }
    until_true("the Deployment's pods", || {
        api::items(&team.path("pods?labelSelector=app=web")).len() == 2
    });
}

fn assert_checked() {
    let outcome = bookend("check -n moving -o json");
    let report = outcome.json();
    let want = [
        "CronJob/nightly change 0",
        "Deployment/web unchanged 2",
        "Job/fluentd unknown 1",
        "Job/istio-proxy unchanged 1",
        "Pod/blocked stay 1",
        "Pod/plain unchanged 1",
        "Pod/wrong-audience change 1",
        "Rollout/served unknown 1",
    ];
    assert_eq!(
        (outcome.code, verdicts(&report)),
        (1, want.map(String::from).into())
    );
    assert_eq!(
        report["totals"],
        json!({"pods": 8, "unchanged": 3, "unused": 1, "unknown": 2, "change": 2, "stay": 1})
    );
    assert_eq!(
        report["givenBack"],
        json!({"containers": 1, "millicores": 25, "memoryBytes": 64 << 20})
    );
    assert_eq!(
        report["causes"][0],
        json!({"weight": "stay", "cause": "vault.hashicorp.com/auth-type", "workloads": 1})
    );
    let hanging = report["hanging"].as_array().unwrap().iter();
    let hanging: Vec<_> = hanging
        .map(|job| json!([job["name"], job["bookendEndsIt"]]))
        .collect();
    assert_eq!(
        hanging,
        [json!(["fluentd", false]), json!(["istio-proxy", true])]
    );

    let text = bookend("check -n moving").output;
    assert!(
        text.contains(r#"{bookend.dev/sidecars: "fluentd"}"#),
        "{text}"
    );
    let markdown = bookend("check -n moving -o markdown").output;
    for (report, heading) in [
        (&text, "== For the platform"),
        (&markdown, "## For the platform"),
    ] {
        for want in [
            heading,
            "may not ask for the audience \"sts.example\"",
            "Bookend will stop, when the main containers have finished: istio-proxy",
            "Bookend takes over from the webhook of: vault",
        ] {
            assert!(report.contains(want), "{want}\n{report}");
        }
    }
    assert!(
        markdown.contains("| moving | 2 | 2 | 2 | 1 | 1 |"),
        "{markdown}"
    );
    println!("{text}");
    assert_eq!(bookend("check -n default").code, 0);
    let denied = bookend("check -A --as nobody");
    assert!(
        denied.code == 2 && denied.errors.lines().count() == 1,
        "{}",
        denied.errors
    );
    assert!(
        denied
            .errors
            .contains(r#""nobody" cannot list resource "pods""#),
        "{}",
        denied.errors
    );
}

#[test]
fn check_needs_no_bookend_and_observing_goes_on_beside_an_enforced_namespace() {
    let observed = team("moving");
    let enforced = team("moving-enforced");
    fill(&observed);
    assert_checked();

    let daemon = Daemon::start(json!({"mode": "observe", "enforceNamespaces": ["*-enforced"]}));
    let served = observed.pod("later", &injected(&[]));
    let blocked = observed.pod("later-blocked", &injected(&[("auth-type", "aws")]));
    let needy = Template::new([needs_identity("main", "true"), sidecar("istio-proxy", "")])
        .azure()
        .account("app");
    let in_enforced = enforced.pod("app", &needy);
    daemon::logged(&served, "would inject");
    assert!(daemon::logged(&blocked, "would refuse").contains("auth-type"));
    blocked.reaches("app", "running");
    assert_eq!(in_enforced.end(), "Succeeded");
    let hanging = observed.labelled("job-name=istio-proxy");
    daemon::logged(&hanging, "would stop");
    hanging.assert_undisturbed("istio-proxy");
    let why = bookend(&format!(
        "why -n moving {} --config {}",
        hanging.name,
        daemon.config_file()
    ));
    assert!(
        why.code == 1
            && why.output.contains("only observed")
            && why.output.contains("gets       nothing"),
        "{}",
        why.output
    );
    assert_eq!(api::writes_by_bookend(), [] as [serde_json::Value; 0]);
}
