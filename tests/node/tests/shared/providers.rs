//! Google Cloud, and the identities that the manual's examples define.

use node_tests::providers::ACME_TOKEN;
use node_tests::{restricted, sdk_pod};
use serde_json::{Value, json};
use testkit::pod::*;
use testkit::{api, cloud, daemon, until, until_true, vault};

use crate::team;

#[test]
fn one_pod_without_root_has_five_identities_and_googles_library_gets_a_token() {
    let team = team("five");
    vault::start();
    let email = "app@project.iam.gserviceaccount.com";
    let awkward = r#"a", "role": "admin"#;
    team.account(
        "all",
        &[
            (CLIENT_ID, "five-all"),
            (ROLE.0, "arn:aws:iam::123456789012:role/five"),
            (
                "cloud.google.com/workload-identity-provider",
                cloud::GOOGLE_POOL,
            ),
            ("cloud.google.com/service-account-email", email),
            ("acme.example/role", "reader"),
            ("acme.example/team", awkward),
        ],
    );
    for identity in ["five-all", "arn:aws:iam::123456789012:role/five", email] {
        cloud::federate(identity, "five", "all");
    }
    let prelude = "cat /vault/secrets/password; echo; cat /var/run/secrets/acme/config.json; echo; cat /etc/acme.conf; echo; \
        cat $ACME_TOKEN_FILE; echo; touch $CLOUDSDK_CONFIG/log; cmp $GOOGLE_APPLICATION_CREDENTIALS $CLOUDSDK_CONFIG/federation.json; \
        grep -qx \"gs_external_account_file = $GOOGLE_APPLICATION_CREDENTIALS\" ${BOTO_PATH##*:}; \
        echo $CLOUDSDK_CORE_PROJECT $ACME_ROLE $ACME_TOKEN_FILE; HOME=/tmp";
    let template = sdk_pod(prelude, "google aws workload")
        .azure()
        .account("all")
        .vault(&[vault::PASSWORD_FILE])
        .spec(json!({"securityContext": {"runAsUser": 1000}}));
    let output = team.pod("all", &template).output("main");
    let [password, file, text, token, variables, google, aws, azure] =
        Vec::from_iter(output.lines())[..]
    else {
        panic!("{output}");
    };
    assert_eq!(password, vault::PASSWORD);
    assert_eq!(
        file.parse::<Value>().unwrap(),
        json!({"role": "reader", "team": awkward})
    );
    assert_eq!(text, "account = five/all");
    cloud::verify(token, "sts.acme.example").unwrap();
    assert_eq!(variables, format!("project reader {ACME_TOKEN}"));
    assert_eq!(google, format!("{email}|all"));
    assert!(
        aws.ends_with("role/five|all") && azure.starts_with("five-all|all|"),
        "{output}"
    );
    for provider in ["gcp", "acme"] {
        let labels = format!("namespace=\"five\",provider=\"{provider}\"");
        assert_eq!(daemon::metric("bookend_injected_total", &labels), 1.0);
    }
}

#[test]
fn each_example_gives_its_variables_and_its_token() {
    let team = team("examples");
    team.account(
        "examples",
        &[
            ("pod-identity.alibabacloud.com/role-name", "reader"),
            ("databricks.example/client-id", "0123-abcd"),
        ],
    );
    team.account("wrong", &[("acme.example/role", "Not A Role")]);
    let template = Template::new([restricted(idle("app"))]);
    let pod = team.pod("examples", &template.clone().account("examples"));
    let wrong = team.pod("wrong", &template.account("wrong"));
    pod.reaches("app", "running");
    for (variable, audience) in [
        ("ALIBABA_CLOUD_OIDC_TOKEN_FILE", "sts.aliyuncs.com"),
        ("DATABRICKS_OIDC_TOKEN_FILEPATH", "databricks"),
    ] {
        cloud::verify(
            pod.exec("app", &format!("cat ${variable}")).trim(),
            audience,
        )
        .unwrap();
    }
    let shown = pod.exec("app", "echo $ALIBABA_CLOUD_ROLE_ARN $DATABRICKS_CLIENT_ID");
    assert_eq!(
        shown.trim(),
        "acs:ram::1234567890123456:role/reader 0123-abcd"
    );
    wrong.event("must match [a-z0-9-]+");
}

#[test]
fn a_volume_with_no_csi_driver_object_is_named_as_what_keeps_the_token_away() {
    let team = team("unknown-driver");
    team.account("acme", &[("acme.example/role", "reader")]);
    let driver = "unknown.csi.example";
    let volume = json!({"metadata": {"name": "unknown-driver"}, "spec": {
        "capacity": {"storage": "1Mi"},
        "accessModes": ["ReadWriteOnce"],
        "csi": {"driver": driver, "volumeHandle": "one"},
    }});
    api::send("POST", "/api/v1/persistentvolumes", &volume);
    let claim = json!({"metadata": {"name": "data"}, "spec": {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "1Mi"}},
        "volumeName": "unknown-driver",
    }});
    team.create("persistentvolumeclaims", &claim);
    let volumes =
        json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]});
    let template = Template::new([idle("app")]).account("acme").spec(volumes);
    let pod = team.pod("app", &template);

    let problem = until("the API server's refusal", || {
        let problem = api::text(&daemon::status_of(&pod)["lastProblem"]).to_owned();
        problem.contains(driver).then_some(problem)
    });
    assert!(problem.contains("create a CSIDriver object"), "{problem}");
    let object = json!({"metadata": {"name": driver}, "spec": {}});
    api::send("POST", "/apis/storage.k8s.io/v1/csidrivers", &object);
    until_true("the token", || {
        pod.folder().join("acme-token.json").exists()
    });
}
