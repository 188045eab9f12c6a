use node_tests::{needs_identity, sdk_pod};
use serde_json::{Value, json};
use testkit::api::{self, text};
use testkit::pod::*;
use testkit::server::{Response, serve};
use testkit::{cloud, daemon, must, node, until, until_true};

use crate::team;

#[test]
fn an_azure_job_gets_its_identity_and_completes_despite_its_proxy() {
    let team = team("azure-job");
    let main = shell(
        "main",
        &format!(
            "env | grep ^AZURE_ | sort; cat {AZURE_TOKEN}; echo; ! touch {AZURE_TOKEN} 2>/dev/null"
        ),
    );
    let pod = team.job(
        "job",
        &Template::new([sidecar("azwi-proxy", ""), main])
            .azure()
            .account("app"),
    );
    assert_eq!(team.outcome("job"), "Complete");
    let log = pod.log("main");
    let lines: Vec<_> = log.lines().collect();
    let want = [
        format!("AZURE_AUTHORITY_HOST={}/", cloud::ENTRA),
        "AZURE_CLIENT_ID=azure-job".into(),
        format!("AZURE_FEDERATED_TOKEN_FILE={AZURE_TOKEN}"),
        format!("AZURE_TENANT_ID={}", cloud::TENANT),
    ];
    assert_eq!(lines[..4], want);
    let review = json!({"spec": {"token": lines[4], "audiences": ["api://AzureADTokenExchange"]}});
    let user = &api::send(
        "POST",
        "/apis/authentication.k8s.io/v1/tokenreviews",
        &review,
    )["status"]["user"];
    assert_eq!(user["username"], "system:serviceaccount:azure-job:app");
    assert_eq!(
        user["extra"]["authentication.kubernetes.io/pod-uid"],
        json!([pod.uid])
    );
    until_true("the finished pod's files to go", || !pod.folder().exists());

    assert_eq!(daemon::logged(&pod, "stopped"), "it exited with 0");
    let logged = std::fs::read_to_string(daemon::LOG).unwrap();
    assert!(
        [lines[4], cloud::TENANT, ROLE.1]
            .iter()
            .all(|value| !logged.contains(value)),
        "a token or a value is in the log"
    );
    let calls = api::calls_by_bookend();
    let about_pod: Vec<_> = calls
        .iter()
        .filter(|c| {
            c["objectRef"]["namespace"] == "azure-job"
                && c["responseStatus"]["code"].as_u64() < Some(300)
        })
        .collect();
    assert_eq!(
        about_pod
            .iter()
            .map(|call| text(&call["verb"]))
            .collect::<Vec<_>>(),
        ["get", "create", "create"]
    );
    assert_eq!(api::writes_by_bookend(), [Value::Null; 0]);
}

#[test]
fn a_deployment_gets_irsa_in_every_container_and_keeps_its_native_sidecar() {
    let team = team("irsa");
    let native = with(idle("istio-proxy"), json!({"restartPolicy": "Always"}));
    let init = shell(
        "init",
        &format!("test -n \"$AWS_ROLE_ARN\"; test -s {AWS_TOKEN}"),
    );
    let own = with(
        idle("app"),
        json!({"env": [{"name": "AWS_REGION", "value": "mine"}]}),
    );
    let template = Template::new([own])
        .label("app", "web")
        .account("app")
        .spec(json!({"restartPolicy": "Always", "initContainers": [init, native]}));
    team.create("deployments", &json!({"metadata": {"name": "web"}, "spec": {"selector": {"matchLabels": {"app": "web"}}, "template": template.0}}));
    until_true("the Deployment to be Ready", || {
        api::get(&team.path("deployments/web")).unwrap()["status"]["readyReplicas"] == 1
    });
    let pod = team.labelled("app=web");
    for (container, region) in [("app", "mine/"), ("istio-proxy", "eu-west-1/eu-west-1")] {
        let seen = pod.exec(
            container,
            "echo $AWS_ROLE_ARN $AWS_REGION/$AWS_DEFAULT_REGION $AWS_STS_REGIONAL_ENDPOINTS",
        );
        assert_eq!(seen.trim(), format!("{} {region} regional", ROLE.1));
        let claims = cloud::verify(
            &pod.exec(container, "cat $AWS_WEB_IDENTITY_TOKEN_FILE"),
            "sts.amazonaws.com",
        )
        .unwrap();
        assert_eq!(claims["kubernetes.io"]["pod"]["uid"], pod.uid);
    }
    pod.terminate("app");
    until_true("the app to be restarted", || {
        pod.status("app")["restartCount"] == 1 && pod.status("app")["ready"] == true
    });
    pod.exec("app", &format!("test -s {AWS_TOKEN}"));
    pod.assert_undisturbed("istio-proxy");
    assert_eq!(
        [
            &pod.status("istio-proxy")["restartCount"],
            &pod.status("init")["restartCount"]
        ],
        [0, 0]
    );
}

#[test]
fn the_real_sdks_get_credentials() {
    let team = team("sdks");
    cloud::federate(ROLE.1, "sdks", "app");
    let output = team
        .pod(
            "client",
            &sdk_pod("", "aws workload").azure().account("app"),
        )
        .output("main");
    assert_eq!(
        output,
        format!(
            "{}|client\nsdks|client|https://storage.azure.com/.default|1\n",
            ROLE.1
        )
    );

    // The stand-ins are no rubber stamps.
    team.account("other", &[ROLE]);
    let stranger = team.pod("stranger", &sdk_pod("", "aws").account("other"));
    assert_eq!(stranger.end(), "Failed");
    assert!(
        stranger
            .log("main")
            .contains("no matching federated identity record")
    );
}

#[test]
fn files_have_kubelets_modes_and_both_azure_paths() {
    let team = team("modes");
    let script = format!(
        "cmp {AZURE_TOKEN} /var/run/secrets/azure/wi/token/azure-identity-token; stat -c '%a %u:%g' {AZURE_TOKEN}; stat -f -c %T {AWS_TOKEN}"
    );
    // Each row has the pod's securityContext, and what the script should print.
    let cases = [
        (json!({}), "644 0:0"),
        (json!({"runAsUser": 7}), "600 7:0"),
        (json!({"runAsUser": 7, "fsGroup": 9}), "640 7:9"),
    ];
    let pods = cases.map(|(security, want)| {
        let template = Template::new([needs_identity("main", &script)])
            .azure()
            .account("app")
            .spec(json!({"securityContext": security}));
        (team.pod(&format!("mode-{}", &want[..3]), &template), want)
    });
    for (pod, want) in pods {
        assert_eq!(pod.output("main"), format!("{want}\ntmpfs\n"));
    }
}

#[test]
fn a_pod_in_a_user_namespace_reads_its_files() {
    let team = team("userns");
    testkit::vault::start();
    let script = format!(
        "cat {AZURE_TOKEN} /vault/secrets/password >/dev/null; awk '{{print ($2 > 0)}}' /proc/self/uid_map"
    );
    let template = Template::new([needs_identity("main", &script)])
        .azure()
        .account("app");
    let template = template.vault(&[
        testkit::vault::PASSWORD_FILE,
        ("agent-inject-perms-password", "0400"),
    ]);
    let pod = team.pod(
        "mapped",
        &template.spec(json!({"hostUsers": false, "securityContext": {"runAsUser": 7}})),
    );
    if must("containerd --version").contains(" 1.7.") {
        pod.event("user namespaces"); // kubelet itself refuses such a pod here
    } else {
        assert_eq!(pod.output("main"), "1\n");
    }
}

#[test]
fn a_refused_pod_says_why_and_then_starts_in_order() {
    let team = team("refused");
    let audience = "api://not-allowed-yet";
    team.account("custom", &[ROLE, ("eks.amazonaws.com/audience", audience)]);
    let containers = [
        shell("first", &format!("test -s {AWS_TOKEN}")),
        shell("skipped", "test -z \"$AWS_ROLE_ARN\""),
    ];
    let pod = team.pod(
        "waits",
        &Template::new(containers)
            .account("custom")
            .annotate("eks.amazonaws.com/skip-containers", "x, skipped"),
    );
    assert!(
        pod.event("request-serviceaccounts-token-audience")
            .contains(&format!("resources: [\"{audience}\"]"))
    );
    pod.event("first comes first in the pod");
    assert!(
        daemon::metric(
            "bookend_refused_total",
            "namespace=\"refused\",provider=\"aws\""
        ) >= 1.0
    );

    api::allow(
        "late",
        ("Group", "system:nodes"),
        &json!({"apiGroups": [""], "verbs": ["request-serviceaccounts-token-audience"], "resources": [audience]}),
    );
    assert_eq!(pod.end(), "Succeeded");
    let log = std::fs::read(format!("{}/containerd.log", testkit::node::FOLDER)).unwrap();
    let log = String::from_utf8_lossy(&log);
    let [first, skipped] = ["first", "skipped"].map(|container| {
        let id = pod.container_id(container);
        log.find(&format!(r#"returns container id \"{id}"#))
            .unwrap()
    });
    assert!(first < skipped);
    assert_eq!(pod.status("first")["restartCount"], 0);
}

#[test]
fn an_invalid_annotation_holds_only_its_own_pod_until_it_is_corrected() {
    let team = team("invalid");
    let key = "azure.workload.identity/service-account-token-expiration";
    let template = Template::new([needs_identity("main", "true")])
        .azure()
        .account("app");
    let bad = team.pod("bad", &template.clone().annotate(key, "60"));
    assert!(bad.event(key).contains("3600 to 86400"));
    assert_eq!(team.pod("good", &template).end(), "Succeeded");
    assert_eq!(daemon::status_of(&bad)["identity"][0]["state"], "refused");
    api::send(
        "PATCH",
        &bad.path(),
        &json!({"metadata": {"annotations": {key: "7200"}}}),
    );
    assert_eq!(bad.end(), "Succeeded");
}

#[test]
fn deleting_a_namespace_removes_it_and_its_token_files() {
    let team = team("doomed");
    let pod = team.job(
        "job",
        &Template::new([idle("main"), sidecar("azwi-proxy", "")])
            .azure()
            .account("app"),
    );
    pod.reaches("main", "running");
    assert!(
        pod.folder()
            .join("azure/token/azure-identity-token")
            .exists()
    );
    api::call("DELETE", "/api/v1/namespaces/doomed", None);
    until_true("the namespace and the files to go", || {
        api::get("/api/v1/namespaces/doomed").is_none() && !pod.folder().exists()
    });
}

/// Serves Azure as the real webhook does, for pods that are labelled `webhook: "yes"`.
fn install_webhook(namespace: &str) {
    serve("192.0.2.1:8444", true, |request| {
        let review: Value = serde_json::from_slice(&request.body).unwrap();
        let add = |path: &str, value| json!({"op": "add", "path": format!("/spec/{path}"), "value": value});
        let token = json!({"serviceAccountToken": {"audience": "api://AzureADTokenExchange", "path": "azure-identity-token"}});
        let patch = json!([
            add(
                "volumes/-",
                json!({"name": "azure-identity-token", "projected": {"sources": [token]}})
            ),
            add(
                "containers/0/volumeMounts/-",
                json!({"name": "azure-identity-token", "mountPath": "/var/run/secrets/azure/tokens"})
            ),
            add(
                "containers/0/env",
                json!([
                    {"name": "AZURE_CLIENT_ID", "value": "id"},
                    {"name": "AZURE_TENANT_ID", "value": cloud::TENANT},
                    {"name": "AZURE_FEDERATED_TOKEN_FILE", "value": AZURE_TOKEN},
                    {"name": "AZURE_AUTHORITY_HOST", "value": cloud::ENTRA},
                ])
            ),
        ]);
        let response = json!({"uid": review["request"]["uid"], "allowed": true, "patchType": "JSONPatch", "patch": testkit::base64(patch.to_string())});
        Response::new(
            200,
            json!({"apiVersion": review["apiVersion"], "kind": "AdmissionReview", "response": response}),
        )
    });
    api::send(
        "POST",
        "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations",
        &json!({"metadata": {"name": "azure"}, "webhooks": [{
            "name": "azure.bookend.test", "sideEffects": "None", "admissionReviewVersions": ["v1"],
            "clientConfig": {"url": "https://192.0.2.1:8444/", "caBundle": testkit::base64(std::fs::read(node::CA).unwrap())},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "objectSelector": {"matchLabels": {"webhook": "yes"}},
        }]}),
    );
}

#[test]
fn a_pod_that_a_webhook_served_is_left_alone_and_one_that_it_missed_is_served() {
    let team = team("webhook");
    team.account("azure", &[(CLIENT_ID, "id")]);
    install_webhook("webhook");
    let template = Template::new([shell(
        "main",
        "env | grep -c ^AZURE_; grep -c secrets/azure /proc/mounts",
    )])
    .account("azure");
    let hooked = template.clone().azure().label("webhook", "yes");
    let probe = with(hooked.0.clone(), json!({"metadata": {"name": "probe"}}));
    until("the webhook to take effect", || {
        team.create("pods?dryRun=All", &probe)["spec"]["containers"][0]
            .get("env")
            .cloned()
    });
    let served = team.pod("served", &hooked);
    let missed = team.pod("missed", &template.clone().azure());
    let moved = team.pod("moved", &template.label("bookend.dev/identity", "true"));
    assert_eq!(
        [&served, &missed, &moved].map(|pod| pod.output("main")),
        ["4\n1\n", "4\n2\n", "4\n2\n"]
    );
    let injections = |pod| daemon::lines(pod, "injected").len();
    assert_eq!([&served, &missed].map(injections), [0, 1]);
    assert!(daemon::lines(&served, "nothing to inject").is_empty());
}
