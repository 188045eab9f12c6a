use super::*;
use crate::model::pod::{Meta, tests::from_yaml};

#[test]
fn the_gate_refuses_only_what_needs_the_daemon() {
    let azure = "labels: {azure.workload.identity/use: 'true'}";
    let vault = "annotations: {vault.hashicorp.com/agent-inject: 'true'}";
    let one_enforced = "{mode: observe, enforceNamespaces: [a]}";
    let none = None;
    let on = Some("vault: {address: 'http://v'}");
    for (config, metadata, env, want_refused_for) in [
        (none, "", "", None),
        (none, azure, "", Some("azure")),
        (none, vault, "", Some("vault")),
        (
            none,
            "labels: {bookend.dev/identity: 'true'}",
            "",
            Some("azure"),
        ),
        (
            none,
            "annotations: {openbao.org/agent-inject: 'true'}",
            "",
            Some("vault"),
        ),
        (
            none,
            "annotations: {openbao.org/agent-inject: '', vault.hashicorp.com/agent-inject: 'true'}",
            "",
            None,
        ),
        (
            none,
            "annotations: {openbao.org/agent-inject: 'true', openbao.org/agent-inject-status: injected}",
            "",
            None,
        ),
        (on, "", "", Some("aws")),
        (
            on,
            azure,
            "AZURE_FEDERATED_TOKEN_FILE=/unmounted",
            Some("azure"),
        ),
        (on, "namespace: kube-system", "", None),
        (
            on,
            "namespace: kube-system, labels: {bookend.dev/identity: 'true'}",
            "AZURE_FEDERATED_TOKEN_FILE=/t",
            Some("aws"),
        ),
        (
            on,
            "labels: {eks.amazonaws.com/skip-pod-identity-webhook: ''}",
            "",
            None,
        ),
        (
            on,
            "annotations: {eks.amazonaws.com/skip-containers: 'x, app'}",
            "",
            None,
        ),
        (on, "", "AWS_WEB_IDENTITY_TOKEN_FILE=/t", None),
        (on, azure, "AZURE_FEDERATED_TOKEN_FILE=/t", None),
        (on, vault, "AZURE_FEDERATED_TOKEN_FILE=/t", Some("vault")),
        (
            on,
            "annotations: {vault.hashicorp.com/agent-inject: 'true', vault.hashicorp.com/agent-inject-status: injected}",
            "",
            None,
        ),
        (
            on,
            &format!("{azure}, annotations: {{kubernetes.io/config.source: file}}"),
            "",
            None,
        ),
        (on, "labels: {bookend.dev/daemon: 'true'}", "", None),
        (Some("mode: observe"), azure, "", None),
        (
            Some(one_enforced),
            &format!("namespace: a, {azure}"),
            "",
            Some("azure"),
        ),
        (
            Some(one_enforced),
            &format!("namespace: b, {azure}"),
            "",
            None,
        ),
        (Some("mode: drain"), azure, "", None),
        (Some("aws: {enabled: false}"), vault, "", None),
        (
            Some("{aws: {enabled: false}, azure: {namespaces: {include: [other]}}}"),
            azure,
            "",
            None,
        ),
    ] {
        let policy = config
            .map(|text| Policy::of(&crate::model::config::parse(text.as_bytes()).unwrap()))
            .unwrap_or_default();
        let Meta {
            namespace,
            labels,
            annotations,
            ..
        } = from_yaml(&format!("{{{metadata}}}"));
        let pod = Sandbox {
            namespace,
            labels,
            annotations,
            ..Default::default()
        };
        let mount = crate::clients::nri::wire::Mount {
            destination: "/t".into(),
            ..Default::default()
        };
        let mut container = Container {
            name: "app".into(),
            env: vec![env.into()],
            mounts: vec![mount],
            ..Default::default()
        };
        assert_eq!(
            policy.refusal_by_gate(&pod, &container, &[]),
            want_refused_for,
            "{config:?} {metadata} {env}"
        );
        container.annotations.insert(SEEN.into(), "true".into());
        assert_eq!(policy.refusal_by_gate(&pod, &container, &[]), None);
    }
}

#[test]
fn the_gate_refuses_the_first_start_in_a_pod_that_may_have_to_wait() {
    assert_gate_refuses_first_starts("waitForSidecars: true", start::WAIT);
}

#[test]
fn the_gate_refuses_the_first_start_in_a_pod_whose_sidecars_may_need_the_init() {
    assert_gate_refuses_first_starts("keepAlive: true", keep_alive::KEY);
}

/// `for_all` is the setting, and `key` the annotation that does the same for one pod.
fn assert_gate_refuses_first_starts(for_all: &str, key: &str) {
    for (sidecars, namespace, annotation, restarts, want) in [
        ("", "team", "", "0", false),
        ("", "team", "true", "0", true),
        ("", "kube-system", "true", "0", true),
        ("", "team", "true", "1", false),
        ("enabled: false", "team", "true", "0", false),
        (for_all, "team", "", "0", true),
        (for_all, "team", "false", "0", false),
        (for_all, "kube-system", "", "0", false),
    ] {
        let config = format!("{{aws: {{enabled: false}}, sidecars: {{{sidecars}}}}}");
        let policy = Policy::of(&from_yaml(&config));
        let pod = Sandbox {
            namespace: namespace.into(),
            annotations: [(key.into(), annotation.into())].into(),
            ..Default::default()
        };
        let count = "io.kubernetes.container.restartCount";
        let container = Container {
            annotations: [(count.into(), restarts.into())].into(),
            ..Default::default()
        };
        assert_eq!(
            policy.refusal_by_gate(&pod, &container, &[]),
            want.then_some(hold::NAME),
            "{sidecars} {namespace} {annotation} {restarts}"
        );
    }
}

#[test]
fn the_gate_refuses_any_start_of_a_main_that_is_still_held() {
    let count = "io.kubernetes.container.restartCount";
    for (mode, name, want) in [
        ("enforce", "main", Some(hold::NAME)),
        ("enforce", "side", None),
        ("observe", "main", None),
        ("drain", "main", None),
    ] {
        let config = format!("{{mode: {mode}, aws: {{enabled: false}}}}");
        let policy = Policy::of(&from_yaml(&config));
        let container = Container {
            name: name.into(),
            annotations: [(count.into(), "1".into())].into(),
            ..Default::default()
        };
        assert_eq!(
            policy.refusal_by_gate(&Sandbox::default(), &container, &["main".into()]),
            want,
            "{mode} {name}"
        );
    }
}

#[test]
fn the_gate_holds_the_pods_of_a_provider_that_is_off_by_default_only_once_it_is_on() {
    let variables = "vault: {address: 'https://v', env: {enabled: true}}";
    let defined = "providers: [{name: acme, env: {FILE: '${token}'}}]";
    let role = "vault.security.banzaicloud.io/vault-role: r";
    let newer = "secrets-webhook.security.bank-vaults.io/provider: bao";
    for (config, annotations, variable, want) in [
        ("", role, "", None),
        (variables, "", "A=vault:8200", None),
        (variables, role, "", Some("vault-env")),
        (
            variables,
            "bookend.dev/vault-env: 'true'",
            "",
            Some("vault-env"),
        ),
        (
            variables,
            &format!("{role}, vault.security.banzaicloud.io/mutate: skip"),
            "",
            None,
        ),
        (variables, role, "VAULT_ENV_PASSTHROUGH=", None),
        (variables, newer, "", Some("vault-env")),
        (variables, newer, "BAO_PASSTHROUGH=", None),
        (variables, newer, "VAULT_PASSTHROUGH=", None),
        (
            variables,
            &format!("{newer}, secrets-webhook.security.bank-vaults.io/mutate: skip"),
            "",
            None,
        ),
        (
            variables,
            &format!("{role}, bookend.dev/vault-env-skip-containers: app"),
            "",
            None,
        ),
        ("gcp: {enabled: true}", "", "", Some("gcp")),
        (defined, "", "", Some("acme")),
    ] {
        let policy = Policy::of(&from_yaml(&format!(
            "{{aws: {{enabled: false}}, {config}}}"
        )));
        let stored: Policy = serde_json::from_value(serde_json::json!(policy)).unwrap();
        let pod = Sandbox {
            namespace: "team".into(),
            annotations: from_yaml(&format!("{{{annotations}}}")),
            ..Default::default()
        };
        let container = Container {
            name: "app".into(),
            env: vec![variable.into()],
            ..Default::default()
        };
        assert_eq!(
            stored.refusal_by_gate(&pod, &container, &[]),
            want,
            "{config} {annotations}"
        );
    }
}
