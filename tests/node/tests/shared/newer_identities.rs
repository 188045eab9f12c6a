//! EKS Pod Identity, and AKS's identity bindings.

use std::fs;

use node_tests::sdk_pod;
use node_tests::secrets::{BINDING, FOLDER, POD_IDENTITY, add_reader, with_files};
use serde_json::json;
use testkit::pod::*;
use testkit::secrets::{self, Store};
use testkit::{cloud, node};

use crate::team;

#[test]
fn pod_identity_wins_over_irsa_and_serves_boto3_and_the_pods_secrets() {
    let team = team("pod-identity");
    let role = secrets::role("by-agent");
    team.account("associated", &[POD_IDENTITY, ROLE]);
    team.account("forgotten", &[POD_IDENTITY]);
    cloud::associate(&role, "pod-identity", "associated");
    let reference = Store::ParameterStore.put("by-agent", "db", "value");
    let prelude = format!("echo $AWS_REGION ${{AWS_ROLE_ARN:-none}} $(cat {FOLDER}/db);");
    let template = sdk_pod(&prelude, "aws")
        .spec(json!({"hostNetwork": true}))
        .bookend("secret-file.db", &reference);
    let pod = team.pod("app", &template.clone().account("associated"));
    let forgotten = team.pod("forgotten", &template.account("forgotten"));
    assert_eq!(
        pod.output("main"),
        format!("eu-west-1 none value\n{role}|app\n")
    );
    forgotten.event("the Pod Identity agent said 404: no association");
}

#[test]
fn a_binding_gives_its_own_audience_and_its_proxy_and_reads_the_pods_secrets() {
    let team = team("binding");
    let owner = add_reader(&team);
    let reference = Store::KeyVault.put(&owner, "db", "value");
    let template = with_files(idle("app"), &[("db", &reference)]).annotate(BINDING.0, BINDING.1);
    let pod = team.pod("app", &template);
    pod.reaches("app", "running");
    let token = pod.exec("app", "cat $AZURE_FEDERATED_TOKEN_FILE");
    cloud::verify(&token, cloud::BINDING_AUDIENCE).unwrap();
    let proxy = pod.exec(
        "app",
        "echo $AZURE_KUBERNETES_TOKEN_PROXY $AZURE_KUBERNETES_SNI_NAME",
    );
    assert_eq!(
        proxy,
        format!("{} {}\n", cloud::BINDING_PROXY, cloud::SNI_NAME)
    );
    let authority = pod.exec("app", "cat $AZURE_KUBERNETES_CA_FILE");
    assert_eq!(authority, fs::read_to_string(node::CA).unwrap());
    assert_eq!(pod.exec("app", &format!("cat {FOLDER}/db")), "value");
}
