use proptest::prelude::*;

use super::access::{Access, AwsIdentity};
use super::plan::Files;
use super::reference::{self, Secret};
use crate::model::config::{self, Config};
use crate::model::pod::tests::from_yaml;
use crate::model::pod::{Pod, ServiceAccount, Syntax};
use crate::providers::plan::Plan;
use crate::providers::questions::Questions;

pub(super) const ARN: &str = "arn:aws:secretsmanager:eu-west-1:123456789012:secret:db";
const PARAMETER: &str = "arn:aws:ssm:eu-west-1:123456789012:parameter";
const IN_VAULT: &str = "@Microsoft.KeyVault(VaultName=team;SecretName=db)";
const VERSION: &str = "0123456789abcdef0123456789abcdef";
const BOTH: &str = "eks.amazonaws.com/role-arn: 'arn:aws:iam::123456789012:role/r', azure.workload.identity/client-id: c";
const LABEL: &str = "labels: {azure.workload.identity/use: 'true'}";

/// Both clouds' secrets are on, with these further keys.
fn config(aws: &str, azure: &str) -> Config {
    let text = format!(
        "aws: {{secrets: {{enabled: true}}, {aws}}}\nazure: {{tenantId: t, secrets: {{enabled: true}}, {azure}}}"
    );
    config::parse(text.as_bytes()).unwrap()
}

fn account(annotations: &str) -> ServiceAccount {
    from_yaml(&format!("metadata: {{annotations: {{{annotations}}}}}"))
}

/// As the daemon has it. Each `secret-` in its annotations stands for `bookend.dev/secret-`.
fn pod(annotations: &str, spec: &str) -> Pod {
    let annotations = annotations.replace("secret-", "bookend.dev/secret-");
    let mut pod: Pod = from_yaml(&format!(
        "{{metadata: {{name: p, namespace: ns, {LABEL}, annotations: {{{annotations}}}}}, spec: {{{spec}}}}}"
    ));
    pod.slim();
    pod
}

fn plan(provider: &str, pod: &Pod, annotations: &str) -> Plan {
    crate::providers::named(&config("", ""), provider).plan_for(pod, &account(annotations))
}

fn outcome(plan: &Plan) -> &str {
    match plan {
        Plan::Nothing(why) => why,
        Plan::Refuse(mistake) => &mistake.why,
        Plan::Grant(_) => "granted",
    }
}

pub(super) fn files(annotations: &str) -> Files {
    let plan = plan(
        "secret-files",
        &pod(annotations, "containers: [{name: app}]"),
        BOTH,
    );
    Files::of(plan.grant().unwrap()).unwrap()
}

#[test]
fn a_reference_as_people_type_it_reads_like_a_clean_one() {
    let uri = |rest: &str| format!("@Microsoft.KeyVault(SecretUri=https://{rest})");
    let latest = uri("team.vault.azure.net/secrets/db");
    for (clean, typed) in [
        (ARN.into(), format!("{ARN}:::")),
        (ARN.into(), format!("\u{feff} \"{ARN}\"\r\n")),
        (format!("{PARAMETER}/a/b"), format!("{PARAMETER}//a/b")),
        (
            IN_VAULT.into(),
            "@microsoft.keyvault( secretname = DB; VaultName=Team; SecretVersion=;)\n".into(),
        ),
        (latest.clone(), uri("team.vault.azure.net/secrets/db/")),
        (latest, uri("Team.vault.azure.net:443/secrets/DB")),
    ] {
        let typed: String = typed;
        let clean: String = clean;
        assert!(Syntax::Cloud.is_reference(&typed), "{typed}");
        assert_eq!(
            reference::parse(&typed),
            Ok(reference::parse(&clean).unwrap())
        );
    }
}

#[test]
fn each_part_of_a_reference_is_read() {
    let read = reference::parse(&format!("{ARN}:user:AWSPREVIOUS:1-2")).unwrap();
    let Secret::SecretsManager(secret) = read.secret else {
        panic!("another store")
    };
    assert_eq!(secret.arn, ARN);
    let parts = [read.key, secret.stage, secret.version].map(Option::unwrap);
    assert_eq!(parts, ["user", "AWSPREVIOUS", "1-2"]);

    let uri =
        format!("@Microsoft.KeyVault(SecretUri=https://team.vault.azure.net/secrets/db/{VERSION})");
    let Secret::KeyVault(secret) = reference::parse(&uri).unwrap().secret else {
        panic!("another store")
    };
    assert_eq!(
        [secret.vault, secret.name, secret.version.unwrap()],
        ["team", "db", VERSION]
    );
}

#[test]
fn a_reference_with_a_mistake_is_still_one_and_names_its_cause() {
    let uri = |rest: &str| format!("@Microsoft.KeyVault(SecretUri={rest})");
    for (value, want) in [
        (format!("{ARN}:password"), ":secret:NAME:KEY::"),
        (format!("{ARN},{ARN}"), ":secret:NAME"),
        (ARN.replace("eu-west-1", "s3-us-west-2"), "is not a region"),
        (ARN.replace("eu-west-1", "evil.example/"), "is not a region"),
        (
            ARN.replace("eu-west-1", "cn-north-1"),
            "starts with arn:aws-cn:",
        ),
        (ARN.replace("123456789012", ""), "12 digits"),
        (format!("{PARAMETER}/a:key::"), "no JSON key"),
        (format!("{PARAMETER}/a b"), "only letters"),
        (
            format!("Password=hunter2;Key={IN_VAULT}"),
            "the whole value",
        ),
        (
            IN_VAULT.replace(')', ";SecretName=other)"),
            "the whole value",
        ),
        (
            IN_VAULT.replace("team", "evil.example/"),
            "a key vault's name",
        ),
        (IN_VAULT.replace("db", "db/../x"), "a secret's name"),
        (
            IN_VAULT.replace(')', ";SecretVersion=latest)"),
            "leave it out",
        ),
        (
            uri("http://team.vault.azure.net/secrets/db"),
            "has the form",
        ),
        (
            uri("https://team.vault.azure.net@evil.example/secrets/db"),
            "has the form",
        ),
        (
            uri("https://team.vault.azure.net/certificates/db"),
            "under /secrets/ too",
        ),
    ] {
        assert!(Syntax::Cloud.is_reference(&value), "{value}");
        let why = reference::parse(&value).unwrap_err();
        assert!(
            why.contains(want) && !why.contains("hunter2"),
            "{value}: {why}"
        );
    }
}

#[test]
fn each_provider_sees_only_the_references_in_its_own_syntax() {
    let variables = [
        ("A", ARN),
        ("B", "vault:kv/a#b"),
        ("C", "arn:aws:iam::123456789012:role/r"),
        ("D", "arn:aws:ssm:eu-west-1:123456789012:document/d"),
        ("E", "someone@microsoft.com"),
    ];
    let variables = variables.map(|(name, value)| (name.into(), value.into()));
    let questions = Questions::about("app", 0, variables.into_iter());
    for (syntax, want) in [(Syntax::Cloud, "A"), (Syntax::Vault, "B")] {
        let references = &questions.of(syntax).references;
        assert_eq!(
            Vec::from_iter(references.iter().map(|(name, _)| name)),
            [want]
        );
    }
}

#[test]
fn a_host_is_a_checked_word_under_the_operators_suffix() {
    let in_region =
        |partition: &str, region: &str| ARN.replace("aws:", partition).replace("eu-west-1", region);
    let of_gov = in_region("aws-us-gov:", "us-gov-west-1");
    let uri = |host: &str| format!("@Microsoft.KeyVault(SecretUri=https://{host}/secrets/db)");
    let gov = "region: us-gov-east-1, fips: true";
    for (aws, azure, value, want) in [
        ("", "", ARN.into(), "secretsmanager.eu-west-1.amazonaws.com"),
        (
            "fips: true",
            "",
            format!("{PARAMETER}/a"),
            "ssm-fips.eu-west-1.amazonaws.com",
        ),
        (
            "dnsSuffix: .api.aws",
            "",
            ARN.into(),
            "secretsmanager.eu-west-1.api.aws",
        ),
        (
            "region: cn-north-1",
            "",
            in_region("aws-cn:", "cn-northwest-1"),
            "secretsmanager.cn-northwest-1.amazonaws.com.cn",
        ),
        (
            "region: eusc-de-east-1",
            "",
            in_region("aws-eusc:", "eusc-de-east-1"),
            "secretsmanager.eusc-de-east-1.amazonaws.eu",
        ),
        (
            gov,
            "",
            of_gov.clone(),
            "secretsmanager-fips.us-gov-west-1.amazonaws.com",
        ),
        (
            gov,
            "",
            "arn:aws-us-gov:ssm:us-gov-west-1:123456789012:parameter/a".into(),
            "ssm.us-gov-west-1.amazonaws.com",
        ),
        (
            "",
            "",
            of_gov,
            "us-gov-west-1 is not in aws, the partition of aws.region",
        ),
        (
            "namespaces: {exclude: [ns]}",
            "",
            ARN.into(),
            "aws.namespaces leaves out ns",
        ),
        ("", "", IN_VAULT.into(), "team.vault.azure.net"),
        (
            "",
            "cloud: AzureChinaCloud",
            uri("team.vault.azure.cn"),
            "team.vault.azure.cn",
        ),
        (
            "",
            "",
            uri("team.vault.azure.net.evil.example"),
            "its SecretUri is under vault.azure.net.evil.example, and this cluster's key vaults are under vault.azure.net",
        ),
    ] {
        let access = Access::of(
            &pod("", "containers: [{name: app}]"),
            &account(BOTH),
            &config(aws, azure),
        );
        let (Ok(found) | Err(found)) = access.host(&reference::parse(&value).unwrap().secret);
        assert_eq!(found, want);
    }
}

#[test]
fn the_identity_is_the_one_that_the_pods_containers_have() {
    let role = |name: &str| {
        format!("{{name: AWS_ROLE_ARN, value: {name}}}, {{name: AWS_WEB_IDENTITY_TOKEN_FILE}}")
    };
    let [x, y] = ["x", "y"].map(|name| format!("{{name: {name}, env: [{}]}}", role(name)));
    let projected = "volumes: [{name: aws-iam-token, projected: {sources: [{serviceAccountToken: {audience: own}}]}}]";
    let opt_in = format!("{BOTH}, bookend.dev/eks-pod-identity: 'true'");
    let of_account = "arn:aws:iam::123456789012:role/r for sts.amazonaws.com";
    let by_agent = "the agent for pods.eks.amazonaws.com";
    for (spec, annotations, want) in [
        ("containers: [{name: app}]".to_owned(), BOTH, of_account),
        ("containers: [{name: app}]".into(), &opt_in, by_agent),
        (
            "volumes: [{name: eks-pod-identity-token}]".into(),
            BOTH,
            by_agent,
        ),
        (format!("containers: [{x}], {projected}"), "", "x for own"),
        (
            format!("containers: [{x}]"),
            BOTH,
            "x for sts.amazonaws.com",
        ),
        (format!("containers: [{x}, {y}]"), BOTH, of_account),
        (
            format!("containers: [{x}, {y}]"),
            "",
            "the pod's containers differ in their AWS_ROLE_ARN",
        ),
        (
            "containers: [{name: app}]".into(),
            "",
            "the pod has no AWS identity: the ServiceAccount default has no eks",
        ),
    ] {
        let access = Access::of(
            &pod("secret-env: 'true'", &spec),
            &account(annotations),
            &config("", ""),
        );
        let found = access.aws.map(|aws| match aws.identity {
            AwsIdentity::Role { arn, .. } => format!("{arn} for {}", aws.audience),
            AwsIdentity::PodIdentity { .. } => format!("the agent for {}", aws.audience),
        });
        let (Ok(found) | Err(found)) = found;
        assert!(found.starts_with(want), "{spec} {annotations}: {found}");
    }
}

#[test]
fn a_pod_is_refused_for_what_its_spec_shows() {
    let with =
        |value: &str| format!("containers: [{{name: app, env: [{{name: A, value: '{value}'}}]}}]");
    let on = "secret-env: 'true'";
    let file = |name: &str| format!("secret-file.{name}: '{ARN}'");
    let many = |count, value: &dyn Fn(usize) -> String| {
        let files = (0..count).map(|n| format!("secret-file.f{n}: '{}'", value(n)));
        Vec::from_iter(files).join(", ")
    };
    let mounted = "containers: [{name: app, volumeMounts: [{mountPath: /run/secrets/bookend}]}]";
    for (provider, annotations, spec, account, want) in [
        (
            "env",
            String::new(),
            with(ARN),
            BOTH,
            "lacks the annotation",
        ),
        ("env", on.into(), with(ARN), BOTH, "granted"),
        ("env", on.into(), with("plain"), "", "granted"),
        (
            "env",
            on.into(),
            with("arn:aws:ssm:$(REGION):1:parameter/a"),
            BOTH,
            "granted",
        ),
        (
            "env",
            "secret-env: ture".into(),
            with(ARN),
            BOTH,
            "must be true or false",
        ),
        (
            "env",
            on.into(),
            with(ARN),
            "",
            "app: A: the pod has no AWS identity",
        ),
        (
            "env",
            on.into(),
            with(IN_VAULT),
            "",
            "app: A: the pod has no AZURE_CLIENT_ID",
        ),
        (
            "env",
            format!("{on}, secret-skip-containers: app"),
            with(ARN),
            "",
            "granted",
        ),
        ("files", file(".env"), with(""), BOTH, "granted"),
        ("files", file("."), with(""), BOTH, "a file's name"),
        ("files", file("a/b"), with(""), BOTH, "a file's name"),
        (
            "files",
            "secret-file.a: db".into(),
            with(""),
            BOTH,
            "bookend.dev/secret-file.a: it is neither",
        ),
        ("files", file("a"), mounted.into(), BOTH, "has a volume at"),
        (
            "files",
            file("a") + ", secret-refresh: soon",
            with(""),
            BOTH,
            "is not a duration",
        ),
        (
            "files",
            file("a") + ", secret-refresh: '0'",
            with(""),
            BOTH,
            "is zero",
        ),
        (
            "files",
            many(128, &|_| ARN.into()),
            with(""),
            BOTH,
            "granted",
        ),
        (
            "files",
            many(129, &|_| ARN.into()),
            with(""),
            BOTH,
            "more than 128 references",
        ),
        (
            "files",
            many(17, &|n| IN_VAULT.replace("team", &format!("team{n}"))),
            with(""),
            BOTH,
            "more than 16 key vaults",
        ),
    ] {
        let plan = plan(
            &format!("secret-{provider}"),
            &pod(&annotations, &spec),
            account,
        );
        assert!(
            outcome(&plan).contains(want),
            "{annotations} {spec}: {}",
            outcome(&plan)
        );
    }
}

#[test]
fn a_refresh_is_hourly_and_at_least_ten_seconds_apart() {
    for (written, want) in [("", 3600), ("2m", 120), ("1s", 10)] {
        let settings = files(&format!(
            "secret-file.a: '{ARN}', secret-refresh: '{written}'"
        ));
        assert_eq!(settings.refresh.as_secs(), want);
    }
}

#[test]
fn an_older_definition_keeps_its_name_until_the_secrets_are_turned_on() {
    let defined = "providers: [{name: secret-env, prefix: a.example, values: {a: {}}, token: {audience: a, path: /var/run/secrets/bookend/t}}]";
    let config = config::parse(defined.as_bytes()).unwrap();
    assert_eq!(
        crate::providers::named(&config, "secret-env").audience(),
        Some("a")
    );
    let both = format!("{defined}\naws: {{secrets: {{enabled: true}}}}");
    let why = config::parse(both.as_bytes()).unwrap_err().to_string();
    assert!(
        why.contains("name: is taken") && why.contains("token.path"),
        "{why}"
    );
}

proptest! {
    #![proptest_config(crate::seeded(2000))]

    #[test]
    fn a_damaged_reference_never_names_another_host(which in 0..3usize, at in 0..60usize, insert in "[ -~é]{0,4}") {
        let mut value = [ARN, IN_VAULT, "@Microsoft.KeyVault(SecretUri=https://team.vault.azure.net/secrets/db)"][which].to_owned();
        value.insert_str(at.min(value.len()), &insert);
        reference::check_properties(&value);
    }
}
