//! The webhooks' contracts, a row for each rule.

mod aws_rules;
mod azure_rules;
mod defined_rules;
mod gcp_rules;

use super::aws::plan as aws;
use super::azure::plan as azure;
use super::plan::Plan;
use crate::model::pod::tests::from_yaml;
use crate::model::text;

const AZURE: &str = "labels: {azure.workload.identity/use: 'true'}";
const CLIENT: &str = "azure.workload.identity/client-id: c";
const ROLE: &str = "eks.amazonaws.com/role-arn: 'arn:aws:iam::1:role/r'";
const APP: &str = "containers: [{name: app}]";

/// The plan for a pod's metadata and spec, its account's annotations and a configuration, all in YAML's flow style.
fn plan(provider: &str, metadata: &str, spec: &str, account: &str, config: &str) -> Plan {
    let pod = from_yaml(&format!(
        "{{spec: {{{spec}}}, metadata: {{namespace: ns, {metadata}}}}}"
    ));
    let account = from_yaml(&format!("metadata: {{annotations: {{{account}}}}}"));
    let config = crate::model::config::parse(config.as_bytes()).unwrap();
    super::named(&config, provider).plan_for(&pod, &account)
}

fn env(plan: &Plan, container: &str) -> Vec<String> {
    let injection = plan
        .grant()
        .unwrap_or_else(|| panic!("{plan:?}"))
        .containers
        .get(container);
    injection
        .iter()
        .flat_map(|i| &i.env)
        .map(|(name, value)| format!("{name}={value}"))
        .collect()
}

fn mounts(plan: &Plan, container: &str) -> Vec<String> {
    let injection = plan.grant().unwrap().containers.get(container);
    injection
        .iter()
        .flat_map(|i| &i.mounts)
        .map(|mount| mount.destination.clone())
        .collect()
}

/// `nothing: why`, `refuse: why`, or the token's audience and life.
fn outcome(plan: &Plan) -> String {
    match plan {
        Plan::Nothing(why) => format!("nothing: {why}"),
        Plan::Refuse(mistake) => format!("refuse: {}", mistake.why),
        Plan::Grant(grant) => grant
            .token
            .iter()
            .map(|t| format!("token {:?} {}s", t.audience, t.seconds))
            .collect(),
    }
}

/// Each row has the pod's metadata, its spec, its account's annotations, the configuration, and a
/// pattern for the `outcome`.
#[track_caller]
fn check(provider: &str, rows: &[(&str, &str, &str, &str, &str)]) {
    for (metadata, spec, account, config, want) in rows {
        let got = outcome(&plan(provider, metadata, spec, account, config));
        assert!(
            text::matches(want, &got),
            "{metadata} | {spec} | {account} | {config}\n got: {got}\nwant: {want}"
        );
    }
}

#[test]
fn skip_lists_are_read_as_meant() {
    let spec = "initContainers: [{name: a}], containers: [{name: b}, {name: c}]";
    for list in ["a;b", "a; b", "a,b", "a, b,", "\"a\",b"] {
        let metadata = format!(
            "{AZURE}, annotations: {{{}: '{list}', eks.amazonaws.com/skip-containers: '{list}'}}",
            azure::SKIP
        );
        for provider in ["azure", "aws"] {
            let plan = plan(provider, &metadata, spec, ROLE, "");
            assert_eq!(
                plan.grant().unwrap().containers.keys().collect::<Vec<_>>(),
                ["c"],
                "{provider} {list}"
            );
        }
    }
}

#[test]
fn a_handwritten_volume_keeps_its_mount_and_gets_the_variables() {
    let spec = |name, path| {
        format!("containers: [{{name: app, volumeMounts: [{{name: {name}, mountPath: {path}}}]}}]")
    };
    let azure = plan(
        "azure",
        AZURE,
        &spec("azure-identity-token", "/var/run/secrets/azure/tokens"),
        CLIENT,
        "",
    );
    assert_eq!(
        (env(&azure, "app").len(), mounts(&azure, "app")),
        (3, vec!["/var/run/secrets/azure/wi".to_owned()])
    );
    let aws = plan(
        "aws",
        "",
        &spec(
            "aws-iam-token",
            "/var/run/secrets/eks.amazonaws.com/serviceaccount",
        ),
        ROLE,
        "",
    );
    assert_eq!((env(&aws, "app").len(), mounts(&aws, "app").len()), (2, 0));
}

#[test]
fn beside_a_container_with_its_own_token_each_gets_what_it_lacks() {
    let spec = |volume, variable| {
        format!(
            "containers: [{{name: own, env: [{{name: {variable}}}], volumeMounts: [{{name: {volume}, mountPath: /t}}]}}, {{name: other}}]"
        )
    };
    let azure = plan(
        "azure",
        AZURE,
        &spec("azure-identity-token", azure::TOKEN_VARIABLE),
        CLIENT,
        "",
    );
    assert_eq!(env(&azure, "own")[0], "AZURE_CLIENT_ID=c");
    assert_eq!(
        [mounts(&azure, "own").len(), mounts(&azure, "other").len()],
        [0, 2]
    );

    let spec = spec("aws-iam-token", aws::ROLE_VARIABLE);
    let aws = plan("aws", "", &spec, ROLE, "aws: {region: r}");
    assert_eq!(env(&aws, "own"), ["AWS_DEFAULT_REGION=r", "AWS_REGION=r"]);
    assert_eq!(
        [mounts(&aws, "own").len(), mounts(&aws, "other").len()],
        [0, 1]
    );
    assert!(aws.grant().unwrap().containers["own"].extras_only);

    let skipping = plan(
        "aws",
        "annotations: {eks.amazonaws.com/skip-containers: other}",
        &spec,
        ROLE,
        "",
    );
    assert_eq!(
        outcome(&skipping),
        "nothing: the webhook has served this pod"
    );
}

#[test]
fn a_vault_login_with_a_clouds_token_gets_that_tokens_audience() {
    let irsa = "/var/run/secrets/eks.amazonaws.com/serviceaccount/token";
    for (path, account, want) in [
        (irsa, "", "sts.amazonaws.com"),
        (irsa, "eks.amazonaws.com/audience: own", "own"),
        (
            "/var/run/secrets/azure/tokens/azure-identity-token",
            "",
            "api://AzureADTokenExchange",
        ),
        (
            "/run/secrets/azure/wi/token/azure-identity-token",
            "",
            "api://AzureADTokenExchange",
        ),
    ] {
        let pairs = [
            ("agent-inject", "true"),
            ("auth-type", "jwt"),
            ("auth-config-path", path),
        ];
        let pairs = pairs
            .map(|(key, value)| format!("vault.hashicorp.com/{key}: '{value}'"))
            .join(",");
        let plan = plan(
            "vault",
            &format!("annotations: {{{pairs}}}"),
            APP,
            account,
            "vault: {address: 'http://v'}",
        );
        assert_eq!(
            plan.grant()
                .and_then(super::vault::secrets_of)
                .unwrap()
                .audience,
            want,
            "{path} {account}"
        );
    }
}

#[test]
fn the_first_releases_plans_open_whole() {
    let read = |json: &str| {
        let plan: Plan = serde_json::from_str(json).unwrap();
        plan.grant().unwrap().clone()
    };
    let azure = read(include_str!("../../tests/state-v1/azure.json"));
    let vault = read(include_str!("../../tests/state-v1/vault.json"));
    assert!(azure.token.is_some() && super::azure::endpoint_of(&azure).is_some());
    assert!(!super::vault::secrets_of(&vault).unwrap().files.is_empty());
}
