use super::*;
use crate::model::config;
use crate::model::pod::BANK_VAULTS;
use crate::model::pod::references::SECRETS_WEBHOOK;
use crate::model::pod::tests::from_yaml;

const ASKS: &str = "bookend.dev/vault-env: 'true'";
const REFERENCE: &str = "{name: A, value: 'vault:a#k'}";

/// As the daemon has it. The annotations have `B/` and `S/` for the prefixes of bank-vaults' older and newer webhook, and
/// `H/` for the injector's.
fn pod(annotations: &str, spec: &str) -> Pod {
    let annotations = annotations
        .replace("B/", BANK_VAULTS)
        .replace("S/", SECRETS_WEBHOOK)
        .replace("H/", "vault.hashicorp.com/");
    let mut pod: Pod = from_yaml(&format!(
        "{{metadata: {{namespace: ns, annotations: {{{annotations}}}}}, spec: {{serviceAccountName: sa, {spec}}}}}"
    ));
    pod.slim();
    pod
}

fn planned(pod: &Pod, more_config: &str) -> Plan {
    let config = format!("vault: {{address: 'https://v', env: {{enabled: true}}, {more_config}}}");
    let config = config::parse(config.as_bytes()).unwrap();
    crate::providers::named(&config, "vault-env").plan_for(pod, &ServiceAccount::default())
}

#[test]
fn the_second_releases_settings_open() {
    let sample = include_str!("../../../../tests/state-v1/second-release/vault-env.json");
    let plan: Plan = serde_json::from_str(sample).unwrap();
    let settings = Settings::of(plan.grant().unwrap()).unwrap();
    assert_eq!(settings.own_login.unwrap().role, "app");
}

fn settings(pod: &Pod) -> Settings {
    Settings::of(planned(pod, "").grant().unwrap()).unwrap()
}

/// The login, and what the container `app` is shown to get.
fn shown(plan: Plan) -> String {
    let grant = match plan {
        Plan::Nothing(why) => return format!("nothing: {why}"),
        Plan::Refuse(mistake) => return format!("refuse: {}", mistake.why),
        Plan::Grant(grant) => grant,
    };
    let login = Settings::of(&grant).unwrap().own_login.map(|login| {
        let namespace = login.target.namespace;
        let unchecked = if login.target.skip_verify { "!" } else { "" };
        format!("{unchecked}{namespace} {} {}", login.auth_path, login.role)
    });
    let login = login.as_deref().unwrap_or("shared").trim();
    let injection = &grant.containers["app"];
    let mounts = injection.mounts.iter();
    let mounts: String = mounts
        .map(|mount| format!(" {}", mount.destination))
        .collect();
    format!("{login} {:?}{mounts}", injection.env)
}

fn outcome(annotations: &str, value: &str) -> String {
    let spec = format!("containers: [{{name: app, env: [{{name: A, value: '{value}'}}]}}]");
    shown(planned(&pod(annotations, &spec), ""))
}

fn start(container: &str, variables: &[(&str, &str)]) -> Question {
    let owned = variables
        .iter()
        .map(|&(name, value)| (name.into(), value.into()));
    Question::about(Syntax::Vault, container, 0, &owned.collect())
}

#[test]
fn a_pod_asks_and_logs_in_as_its_annotations_say() {
    const FILES: &str = "H/agent-inject: 'true', H/role: files";
    for (annotations, value, want) in [
        ("", "vault:8200", "nothing: the pod lacks*"),
        ("B/vault-role: r, B/mutate: skip", "vault:a#k", "nothing: *"),
        (
            "B/vault-role: r, bookend.dev/vault-env: 'false'",
            "vault:a#k",
            "nothing: *",
        ),
        (
            &format!("{ASKS}, B/mutate: skip"),
            "vault:a#k",
            r#"auth/kubernetes sa [("A", "vault:a#k")]"#,
        ),
        (ASKS, "https://vault:8200", "auth/kubernetes sa []"),
        (
            "B/vault-role: '{{ .namespace }}-x', B/vault-path: k, B/vault-namespace: t",
            "",
            "t auth/k ns-x []",
        ),
        ("B/vault-role: ''", "", "auth/kubernetes default []"),
        (&format!("{ASKS}, {FILES}"), "", "shared []"),
        (&format!("B/vault-role: files, {FILES}"), "", "shared []"),
        (
            &format!("B/vault-role: other, {FILES}"),
            "",
            "auth/kubernetes other []",
        ),
        (
            &format!("{ASKS}, {FILES}, H/agent-pre-populate-only: 'true'"),
            "",
            "auth/kubernetes sa []",
        ),
        (
            "bookend.dev/vault-env: maybe",
            "",
            "refuse: *must be true or false",
        ),
        (ASKS, "vault:8200", "refuse: app: A: it starts with vault:*"),
        (
            "B/vault-addr: 'https://other'",
            "",
            "refuse: *vault-addr: *allowedAddresses*",
        ),
        ("B/vault-role: '{{ .name }}'", "", "refuse: *vault-role: *"),
        (
            "B/vault-env-daemon: 'true'",
            "",
            "refuse: *vault-env-daemon is not supported*",
        ),
        (
            "B/vault-env-daemon: 'false', B/vault-env-delay: 0s",
            "",
            "auth/kubernetes sa []",
        ),
        (
            "B/vault-ct-configmap: c",
            "",
            "refuse: *vault-ct-configmap is not supported*",
        ),
        (
            "B/vault-auth-method: aws-iam",
            "",
            "refuse: *vault-auth-method is not supported*",
        ),
        ("B/vault-skip-verify: 'true'", "", "! auth/kubernetes sa []"),
        (
            &format!("B/vault-skip-verify: 'true', {FILES}"),
            "",
            "! auth/kubernetes files []",
        ),
        (
            &format!("B/vault-skip-verify: 'true', {FILES}, H/tls-skip-verify: 'true'"),
            "",
            "shared []",
        ),
        ("B/vault-tls-secret: s", "", "refuse: *vault.caFile"),
        (
            "B/vault-env-from-path: 'a,b#x'",
            "",
            "refuse: *from-path: *version*",
        ),
    ] {
        let got = outcome(annotations, value);
        assert!(text::matches(want, &got), "{annotations}: {got}");
    }
}

#[test]
fn the_newer_webhooks_annotations_count_as_the_older_ones_do() {
    for (annotations, value, want) in [
        (
            "S/provider: vault",
            "vault:a#k",
            r#"* sa [("A", "vault:a#k")]"#,
        ),
        ("S/provider: bao", "bao:a#k", r#"* sa [("A", "bao:a#k")]"#),
        ("S/provider: bao", "bao:8200", "* sa []"),
        ("S/vault-role: new, B/vault-role: old", "", "* new []"),
        ("S/provider: vault, B/vault-role: old", "", "* old []"),
        ("S/bao-role: b, S/bao-path: k", "", "auth/k b []"),
        ("S/provider: bao, B/vault-role: old", "", "* sa []"),
        ("S/provider: vault, S/bao-role: b", "", "* sa []"),
        ("S/vault-role: r, S/mutate: skip", "", "nothing: *"),
        ("S/provider: aws", "", r#"refuse: *"aws" is not supported*"#),
        ("S/aws-region: r", "", r#"refuse: *"aws" is not supported*"#),
        (
            "S/secret-init-daemon: 'true'",
            "",
            "refuse: *secret-init-daemon is not*",
        ),
        (
            "S/bao-transit-key-id: k",
            "",
            "refuse: *bao-transit-key-id is not*",
        ),
        (
            "S/vault-token-auth-mount: a",
            "",
            "refuse: *vault-token-auth-mount is not*",
        ),
        (
            "S/vault-from-path: 'b#x'",
            "",
            "refuse: *io/vault-from-path: *",
        ),
    ] {
        let got = outcome(annotations, value);
        assert!(text::matches(want, &got), "{annotations}: {got}");
    }
}

#[test]
fn a_pod_that_the_newer_webhook_has_served_is_left_alone() {
    for (folder, want) in [("/bao/", "nothing: *has served*"), ("/own", "* sa []")] {
        let spec = format!(
            "volumes: [{{name: secret-init}}], containers: [{{name: app, volumeMounts: [{{name: secret-init, mountPath: {folder}}}]}}]"
        );
        let got = shown(planned(&pod("S/provider: bao", &spec), ""));
        assert!(text::matches(want, &got), "{folder}: {got}");
    }
}

#[test]
fn the_launchers_variables_and_the_authority_are_passed_on() {
    const TLS: &str = "B/vault-tls-secret: s";
    let token = "{name: VAULT_TOKEN, value: 'vault:login'}";
    for (annotations, variables, volumes, want) in [
        (
            "B/vault-role: r, B/vault-env-passthrough: 'VAULT_ADDR, VAULT_ROLE,VAULT_PATH,OTHER'",
            REFERENCE,
            "",
            r#"* [("A", *), ("VAULT_ADDR", "https://v"), ("VAULT_PATH", "kubernetes"), ("VAULT_ROLE", "r")]"#,
        ),
        (
            "B/vault-env-passthrough: VAULT_ADDR",
            &format!("{REFERENCE}, {{name: VAULT_ADDR, value: own}}"),
            "",
            r#"* [("A", "vault:a#k")]"#,
        ),
        (
            &format!("{TLS}, B/vault-env-passthrough: VAULT_ADDR"),
            "",
            "",
            "* []",
        ),
        (TLS, REFERENCE, "", r#"* [("A", "vault:a#k")] /vault/tls"#),
        (
            TLS,
            token,
            "",
            r#"*("VAULT_CACERT", "/vault/tls/ca.crt")* /vault/tls"#,
        ),
        (
            TLS,
            token,
            "{name: vault-tls}",
            r#"*"/vault-env/tls/ca.crt")* /vault-env/tls"#,
        ),
        ("S/bao-tls-secret: s", REFERENCE, "", "* /bao/tls"),
        (
            "B/vault-skip-verify: 'true'",
            token,
            "",
            r#"*("VAULT_SKIP_VERIFY", "true")*"#,
        ),
    ] {
        let spec = format!("volumes: [{volumes}], containers: [{{name: app, env: [{variables}]}}]");
        let got = shown(planned(&pod(annotations, &spec), "caFile: /ca"));
        assert!(text::matches(want, &got), "{annotations}: {got}");
    }
}

#[test]
fn a_containers_namespace_counts_if_nobody_else_names_one() {
    let within = |namespace| format!("{REFERENCE}, {{name: VAULT_NAMESPACE, value: {namespace}}}");
    for (annotations, of_other, config, want) in [
        (ASKS, "", "", "own auth/*"),
        (ASKS, &within("own"), "", "own auth/*"),
        (
            ASKS,
            &within("other"),
            "",
            "refuse: *differ in VAULT_NAMESPACE*",
        ),
        (ASKS, REFERENCE, "", "refuse: *differ in VAULT_NAMESPACE*"),
        (
            "B/vault-namespace: pods",
            &within("other"),
            "",
            "pods auth/*",
        ),
        (ASKS, "", "vaultNamespace: operators", "operators auth/*"),
    ] {
        let own = within("own");
        let spec = format!(
            "containers: [{{name: app, env: [{own}]}}, {{name: other, env: [{of_other}]}}]"
        );
        let got = shown(planned(&pod(annotations, &spec), config));
        assert!(text::matches(want, &got), "{annotations} {of_other}: {got}");
    }

    let late = start("app", &[("VAULT_NAMESPACE", "late")]);
    let check = |annotations| {
        settings(&pod(annotations, "containers: [{name: app}]")).check_namespace(&late)
    };
    assert!(check(ASKS).is_err());
    assert_eq!(check("B/vault-namespace: pods"), Ok(()));
}

#[test]
fn a_containers_paths_count_unless_the_pod_names_some() {
    let spec = "containers: [{name: app, env: [{name: VAULT_ENV_FROM_PATH, value: 'a, b#2'}]}]";
    for (annotations, want) in [(ASKS, "a b?version=2"), ("B/vault-env-from-path: c", "c")] {
        let pod = pod(annotations, spec);
        let settings = settings(&pod);
        let first = settings.first_start(&pod.spec.containers[0]).unwrap();
        let calls = settings.paths_for(&first).unwrap();
        let paths: Vec<_> = calls.into_iter().map(|call| call.path).collect();
        assert_eq!(paths.join(" "), want);
    }
}

#[test]
fn an_image_gets_its_references_only_if_its_containers_spec_may_have_one() {
    let variables = [("A", "vault:a#k"), ("OF_IMAGE", "vault:b#k")];
    for (annotations, containers, want) in [
        (ASKS, "{name: app}, {name: other}", false),
        (ASKS, "{name: app, env: [{name: B}]}, {name: other}", false),
        (ASKS, "{name: app, env: [{name: A}]}, {name: other}", true),
        (
            ASKS,
            "{name: app, envFrom: [{secretRef: {name: s}}]}, {name: other}",
            true,
        ),
        (
            "B/vault-env-from-path: a",
            "{name: app}, {name: other}",
            true,
        ),
        (ASKS, "{name: app}", true),
    ] {
        let pod = pod(annotations, &format!("containers: [{containers}]"));
        let is_served = settings(&pod).serves(&pod.spec.containers[0], &start("app", &variables));
        assert_eq!(is_served, want, "{annotations} {containers}");
    }
}

#[test]
fn a_skipped_containers_values_are_not_read() {
    let annotations = format!("{ASKS}, {VAULT_ENV_SKIP}: 'proxy, typo'");
    let spec = "containers: [{name: app}, {name: proxy, env: [{name: HOST, value: 'vault:8200'}]}]";
    let plan = planned(&pod(&annotations, spec), "");
    let grant = plan.grant().unwrap();
    assert_eq!(Vec::from_iter(grant.containers.keys()), ["app"]);
    assert!(grant.passed_over["proxy"].contains(VAULT_ENV_SKIP));
    assert!(grant.notes[0].contains("typo"));
}

#[test]
fn a_setting_of_the_launcher_that_has_no_effect_is_warned_of() {
    for (annotations, variable, want) in [
        (ASKS, "OTHER", ""),
        (
            ASKS,
            "VAULT_TOKEN",
            "app sets VAULT_TOKEN*logs in as the pod",
        ),
        (ASKS, "SECRET_INIT_DAEMON", "app sets SECRET_INIT_DAEMON*"),
        ("B/vault-client-timeout: 10s", "OTHER", ""),
        ("B/vault-client-timeout: 2m", "OTHER", "*a call 60 s*"),
        (
            "B/vault-skip-verify: 'true'",
            "OTHER",
            "*clientCertFile is not shown*",
        ),
    ] {
        let spec = format!("containers: [{{name: app, env: [{REFERENCE}, {{name: {variable}}}]}}]");
        let plan = planned(
            &pod(annotations, &spec),
            "clientCertFile: /c, clientKeyFile: /k",
        );
        let got = plan.grant().unwrap().notes.concat();
        assert!(text::matches(want, &got), "{annotations} {variable}: {got}");
    }
}

#[test]
fn a_containers_namespace_counts_though_its_spec_shows_no_reference() {
    const TEAM: &str = "env: [{name: VAULT_NAMESPACE, value: team}]";
    const OTHER: &str = "env: [{name: VAULT_NAMESPACE, value: other}]";
    const ENV_FROM: &str = "envFrom: [{secretRef: {name: s}}]";
    let with_reference = format!("env: [{REFERENCE}]");
    let annotations = format!("{ASKS}, {VAULT_ENV_SKIP}: skipped");
    for (of_app, of_sidecar, want) in [
        (TEAM, "", "team"),
        (TEAM, TEAM, "team"),
        (&format!("{TEAM}, {ENV_FROM}"), OTHER, "team"),
        (TEAM, OTHER, ""),
        (ENV_FROM, OTHER, ""),
        (&with_reference, OTHER, ""),
    ] {
        let spec = format!(
            "containers: [{{name: app, {of_app}}}, {{name: sidecar, {of_sidecar}}}, {{name: skipped, {OTHER}}}]"
        );
        let settings = settings(&pod(&annotations, &spec));
        let created = start("app", &[("A", "vault:a#k"), ("VAULT_NAMESPACE", "team")]);
        assert_eq!(settings.check_namespace(&created).is_ok(), want == "team");
        assert_eq!(settings.own_login.unwrap().target.namespace, want, "{spec}");
    }
}

#[test]
fn paths_from_an_object_are_served_and_those_of_a_sidecars_image_are_not() {
    const ENV_FROM: &str = "envFrom: [{secretRef: {name: s}}]";
    for (of_app, variable, want_asked, want_served) in [
        (ENV_FROM, "VAULT_ENV_FROM_PATH", true, true),
        (ENV_FROM, "VAULT_FROM_PATH", true, true),
        (ENV_FROM, "BAO_FROM_PATH", true, false),
        (ENV_FROM, "VAULT_NAMESPACE", false, false),
        ("", "VAULT_ENV_FROM_PATH", true, false),
    ] {
        let spec = format!("containers: [{{name: app, {of_app}}}, {{name: other}}]");
        let pod = pod(ASKS, &spec);
        let created = start("app", &[(variable, "a")]);
        assert_eq!(created.may_need_secrets(), want_asked, "{variable}");
        let is_served = settings(&pod).serves(&pod.spec.containers[0], &created);
        assert_eq!(is_served, want_served, "{of_app} {variable}");
    }
}
