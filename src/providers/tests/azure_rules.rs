use super::*;

const BINDINGS: &str = "azure: {tenantId: t, identityBinding: {sniName: a.ests.aks}}";

#[test]
fn azure_gives_four_variables_and_both_layouts() {
    let plan = plan(
        "azure",
        AZURE,
        "initContainers: [{name: init}], containers: [{name: app}]",
        CLIENT,
        "azure: {tenantId: t}",
    );
    for container in ["init", "app"] {
        let want = [
            "AZURE_CLIENT_ID=c",
            "AZURE_TENANT_ID=t",
            "AZURE_FEDERATED_TOKEN_FILE=/var/run/secrets/azure/tokens/azure-identity-token",
            "AZURE_AUTHORITY_HOST=https://login.microsoftonline.com/",
        ];
        assert_eq!(env(&plan, container), want);
        assert_eq!(
            mounts(&plan, container),
            ["/var/run/secrets/azure/tokens", "/var/run/secrets/azure/wi"]
        );
    }
}

#[test]
fn azure_triggers_and_refusals() {
    let with = |annotation: &str| {
        format!("{AZURE}, annotations: {{azure.workload.identity/{annotation}}}")
    };
    let life = |value: &str| with(&format!("service-account-token-expiration: '{value}'"));
    let account_life = |value: &str| format!("{}: '{value}'", azure::EXPIRATION);
    let served = |volume| {
        format!(
            "containers: [{{name: a, env: [{{name: AZURE_FEDERATED_TOKEN_FILE}}, {{name: AZURE_TENANT_ID}}, {{name: AZURE_AUTHORITY_HOST}}], volumeMounts: [{{name: {volume}}}]}}]"
        )
    };
    let opt_in = "labels: {bookend.dev/identity: 'true'}";
    let tenant = "azure: {tenantId: t}";
    let hour = "token \"api://AzureADTokenExchange\" 3600s";
    check(
        "azure",
        &[
            (AZURE, APP, "", "", hour),
            ("", APP, CLIENT, "", "nothing: the pod lacks the label*"),
            (
                "labels: {azure.workload.identity/use: 'false'}",
                APP,
                CLIENT,
                "",
                "nothing*",
            ),
            (
                "labels: {azure.workload.identity/use: 'True'}",
                APP,
                CLIENT,
                "",
                hour,
            ),
            (opt_in, APP, CLIENT, "", hour),
            (
                opt_in,
                APP,
                "",
                "",
                "nothing: the ServiceAccount default has no*client-id",
            ),
            (
                AZURE,
                APP,
                "",
                "azure: {enabled: false}",
                "nothing: azure.enabled is false",
            ),
            (
                AZURE,
                APP,
                "",
                "azure: {namespaces: {exclude: [n*]}}",
                "nothing: azure.namespaces leaves out ns",
            ),
            (
                AZURE,
                APP,
                "",
                "azure: {audience: other}",
                "token \"other\" 3600s",
            ),
            (&life("86400"), APP, &account_life("junk"), "", "* 86400s"),
            (&life(""), APP, &account_life("7200"), "", "* 7200s"),
            (&life(" 3600 "), APP, "", "", hour),
            (
                &life("3599"),
                APP,
                "",
                "",
                "refuse: *expiration on the pod is \"3599\"*3600 to 86400",
            ),
            (&life("86401"), APP, "", "", "refuse*"),
            (
                AZURE,
                APP,
                &account_life("1h"),
                "",
                "refuse: *on the ServiceAccount is \"1h\"*",
            ),
            (
                &with("use-identity-binding: 'TRUE'"),
                APP,
                "",
                "",
                "refuse: *use-identity-binding needs azure.identityBinding.sniName*",
            ),
            (
                &with("use-identity-binding: 'TRUE'"),
                APP,
                "",
                BINDINGS,
                "token \"api://AKSIdentityBinding\" 3600s",
            ),
            (AZURE, APP, "", BINDINGS, hour),
            (
                &with(
                    "use-identity-binding: 'true', azure.workload.identity/inject-proxy-sidecar: 'true'",
                ),
                APP,
                "",
                BINDINGS,
                "refuse: *metadata endpoint does not work with*",
            ),
            (&with("use-identity-binding: 'false'"), APP, "", "", hour),
            (
                &with("inject-proxy-sidecar: 'true'"),
                "hostNetwork: true",
                "",
                tenant,
                "refuse: *hostNetwork*",
            ),
            (
                &with("inject-proxy-sidecar: 'true'"),
                APP,
                "",
                "",
                "refuse: *needs a tenant*",
            ),
            (
                &with("inject-proxy-sidecar: 'true'"),
                APP,
                "azure.workload.identity/tenant-id: ../x",
                "",
                "refuse: *needs a tenant*",
            ),
            (
                &with("inject-proxy-sidecar: '', azure.workload.identity/proxy-sidecar-port: ''"),
                APP,
                "",
                tenant,
                "refuse: *port*",
            ),
            (&with("proxy-sidecar-port: junk"), APP, "", "", hour),
            (
                AZURE,
                APP,
                &format!("{}: {}", azure::CLIENT_ID, "x".repeat(3000)),
                "",
                "refuse: *limit of 2048 bytes",
            ),
            (
                AZURE,
                APP,
                "azure.workload.identity/client-id: \"a\\0b\"",
                "",
                "refuse: *control character",
            ),
            (
                AZURE,
                &format!("containers: [{}]", "{},".repeat(257)),
                "",
                "",
                "refuse: *more than 256 containers*",
            ),
            (
                AZURE,
                &served("azure-identity-token"),
                "",
                "",
                "nothing: the webhook has served this pod",
            ),
            (
                AZURE,
                &served("azure-workload-identity-reserved-0a"),
                "",
                "",
                "nothing: the webhook*",
            ),
            (AZURE, &served("mine"), "", "", hour),
            (
                "labels: {azure.workload.identity/use: 'true', bookend.dev/daemon: 'true'}",
                APP,
                "",
                "",
                "nothing: *own pod",
            ),
        ],
    );
}

#[test]
fn azure_variables_are_decided_one_by_one() {
    let tenant = |value| format!("azure.workload.identity/tenant-id: '{value}'");
    for (spec, account, config, name, want) in [
        (APP, "", "", "AZURE_CLIENT_ID", None),
        (APP, "", "", "AZURE_TENANT_ID", None),
        (
            APP,
            &tenant("own"),
            "tenantId: t",
            "AZURE_TENANT_ID",
            Some("own"),
        ),
        (APP, &tenant(""), "tenantId: t", "AZURE_TENANT_ID", None),
        (
            "containers: [{name: app, env: [{name: AZURE_CLIENT_ID}]}]",
            CLIENT,
            "",
            "AZURE_CLIENT_ID",
            None,
        ),
        (
            "containers: [{name: app, env: [{name: AZURE_CLIENT_ID}]}]",
            CLIENT,
            "tenantId: t",
            "AZURE_TENANT_ID",
            Some("t"),
        ),
        (
            APP,
            "",
            "tokenPath: v1.6",
            azure::TOKEN_VARIABLE,
            Some("/var/run/secrets/azure/wi/token/azure-identity-token"),
        ),
        (
            APP,
            "",
            "cloud: azurecloud",
            "AZURE_AUTHORITY_HOST",
            Some("https://login.microsoftonline.com/"),
        ),
        (
            APP,
            "",
            "cloud: AzureUSGovernment",
            "AZURE_AUTHORITY_HOST",
            Some("https://login.microsoftonline.us/"),
        ),
        (
            APP,
            "",
            "cloud: AzureUSGovernmentCloud",
            "AZURE_AUTHORITY_HOST",
            Some("https://login.microsoftonline.us/"),
        ),
        (
            APP,
            "",
            "cloud: AZURECHINACLOUD",
            "AZURE_AUTHORITY_HOST",
            Some("https://login.chinacloudapi.cn/"),
        ),
        (
            APP,
            "",
            "cloud: AzureGermanCloud",
            "AZURE_AUTHORITY_HOST",
            Some("https://login.microsoftonline.de/"),
        ),
        (
            APP,
            "",
            "cloud: AzureStackCloud, authorityHost: 'https://s/adfs'",
            "AZURE_AUTHORITY_HOST",
            Some("https://s/adfs/"),
        ),
    ] {
        let env = env(
            &plan(
                "azure",
                AZURE,
                spec,
                account,
                &format!("azure: {{{config}}}"),
            ),
            "app",
        );
        assert_eq!(
            env.iter()
                .find_map(|pair| pair.strip_prefix(&format!("{name}="))),
            want,
            "{spec} {account} {config}"
        );
    }
}

#[test]
fn the_endpoint_is_for_annotated_pods_without_the_proxy() {
    let endpoint = |value: &str, spec| {
        let metadata = format!("{AZURE}, annotations: {{{}: '{value}'}}", azure::PROXY);
        let plan = plan("azure", &metadata, spec, CLIENT, "azure: {tenantId: t}");
        plan.grant()
            .and_then(crate::providers::azure::endpoint_of)
            .is_some()
    };
    assert!(endpoint("true", APP) && endpoint("false", APP));
    assert!(!endpoint("true", "containers: [{name: azwi-proxy}]"));
    assert!(!endpoint(
        "true",
        "initContainers: [{name: azwi-proxy-init}]"
    ));
}

#[test]
fn a_binding_adds_its_proxy_to_the_usual_variables() {
    let metadata = format!("{AZURE}, annotations: {{{}: 'true'}}", azure::BINDING);
    let plan = plan("azure", &metadata, APP, CLIENT, BINDINGS);
    let want = [
        "AZURE_KUBERNETES_TOKEN_PROXY=https://kubernetes.default.svc.cluster.local",
        "AZURE_KUBERNETES_SNI_NAME=a.ests.aks",
        "AZURE_KUBERNETES_CA_FILE=/var/run/secrets/azure/wi/ca-cert/ca.crt",
    ];
    assert_eq!(env(&plan, "app")[4..], want);
}
