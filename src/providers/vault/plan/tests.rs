mod agent;

use super::*;
use crate::model::pod::tests::from_yaml;
use crate::providers::vault::secrets::{Place, SecretFile};

const APP: &str = "containers: [{name: app}]";

/// `annotations` is `key=value` pairs with `|` between them, on top of a minimal set. A key may have a prefix of its own.
pub(crate) fn pod_with(annotations: &str, spec: &str) -> Pod {
    let mut pod: Pod = from_yaml(&format!("spec: {{{spec}}}"));
    let all = format!("agent-inject=true|role=r|{annotations}");
    for (key, value) in all.split('|').filter_map(|pair| pair.split_once('=')) {
        let prefix = if key.contains('/') { "" } else { PREFIX };
        pod.metadata
            .annotations
            .insert(format!("{prefix}{key}"), value.into());
    }
    pod
}

fn planned(annotations: &str, spec: &str, config: &str) -> Result<Plan, String> {
    let pod = pod_with(annotations, spec);
    plan(
        &pod,
        &config::parse(format!("vault: {{address: 'https://v:8200', {config}}}").as_bytes())
            .unwrap()
            .vault,
        &[],
    )
    .map_err(|mistake| mistake.why)
}

pub(crate) fn setup(annotations: &str, pod: &str, config: &str) -> Setup {
    Setup::of(planned(annotations, pod, config).unwrap().grant().unwrap()).unwrap()
}

pub(crate) fn spec(annotations: &str, pod: &str) -> Secrets {
    setup(annotations, pod, "").secrets
}

#[test]
fn files_land_where_the_injector_puts_them() {
    for (annotations, want) in [
        (
            "agent-inject-secret-DB.env=kv/a",
            "/vault/secrets/db.env None",
        ),
        (
            "agent-inject-template-A=x|preserve-secret-case=true",
            "/vault/secrets/A None",
        ),
        (
            "agent-inject-template-A=x|preserve-secret-case=true|preserve-secret-case-A=false",
            "/vault/secrets/a None",
        ),
        (
            "agent-inject-secret-a=p|agent-inject-file-a=/sub//b|agent-inject-perms-a=4750",
            "/vault/secrets/sub/b Some(750)",
        ),
        (
            "agent-inject-secret-a=p|secret-volume-path=/etc/s/",
            "/etc/s/a None",
        ),
        (
            "agent-inject-secret-a=p|secret-volume-path-a=/other",
            "/other/a None",
        ),
        (
            "agent-inject-template-a=x|agent-inject-template-file-a=/f",
            "/vault/secrets/a None",
        ),
        ("agent-inject-secret-a= ", ""),
    ] {
        let spec = spec(annotations, APP);
        let show = |f: &SecretFile| {
            format!(
                "{}/{} {:?}",
                spec.folders[f.place.folder],
                f.place.path,
                f.mode.map(|m| format!("{m:o}"))
            )
        };
        assert_eq!(
            spec.files
                .iter()
                .map(show)
                .collect::<String>()
                .replace('"', ""),
            want,
            "{annotations}"
        );
    }
}

#[test]
fn what_cannot_be_done_names_the_annotation() {
    let many = |key: &str, value: &str| {
        (0..130)
            .map(|n| format!("|agent-inject-secret-{n}=p|{key}-{n}={value}{n}"))
            .collect::<String>()
    };
    for (annotations, config, want) in [
        ("agent-inject=maybe", "", "agent-inject is \"maybe\""),
        ("role=", "", "role is missing"),
        (
            "service=https://evil:8200",
            "",
            "service: https://evil:8200 is not in vault.allowedAddresses",
        ),
        ("service=https://v:8200@evil", "", "service is"),
        ("service=http://v:8200", "", "not in vault.allowedAddresses"),
        ("auth-path=auth/../sys", "", "auth-path is"),
        (
            "auth-path=auth/cert",
            "clientCertFile: /c, clientKeyFile: /k",
            "not in vault.allowedAuthPaths",
        ),
        (
            "agent-inject-secret-a=p|agent-inject-file-a=../../x",
            "",
            "agent-inject-file-a is \"../../x\"",
        ),
        ("agent-inject-secret-..=p", "", "cannot be a file's name"),
        (
            "agent-inject-secret-a=p|agent-inject-secret-A=q",
            "",
            "both write /vault/secrets/a",
        ),
        (
            "agent-inject-secret-a=p|agent-inject-perms-a=rw",
            "",
            "agent-inject-perms-a is",
        ),
        ("secret-volume-path=/", "", "secret-volume-path is"),
        ("secret-volume-path=/proc/x", "", "secret-volume-path is"),
        (
            "agent-inject-default-template=xml",
            "",
            "must be map or json",
        ),
        ("agent-run-as-same-user=true", "", "needs a runAsUser"),
        (
            "agent-service-account-token-volume-name=none",
            "",
            "no volume \"none\"",
        ),
        (
            "auth-type=jwt|auth-config-path=/etc/shadow",
            "",
            "auth-config-path is not a projected",
        ),
        (&many("agent-inject-file", "f"), "", "more than 128 files"),
        (
            &many("secret-volume-path", "/f")[..2000],
            "",
            "more than 16 folders",
        ),
        (
            &format!("agent-inject-template-a={}", "x".repeat(70_000)),
            "",
            "limit of 65536 bytes",
        ),
    ] {
        let got = planned(annotations, APP, config).expect_err(annotations);
        assert!(text::matches(&format!("*{want}*"), &got), "{want}\n{got}");
    }
    assert!(
        planned("", "automountServiceAccountToken: false", "")
            .unwrap_err()
            .contains("no token to log in with")
    );
    assert!(
        planned(
            "",
            "containers: [{name: a, volumeMounts: [{mountPath: /vault/secrets}]}]",
            ""
        )
        .unwrap_err()
        .contains("mount of its own")
    );
}

#[test]
fn what_is_harmless_or_replaced_is_accepted() {
    for (annotations, config) in [
        (
            "agent-image=i|agent-limits-cpu=1|log-level=debug|agent-cache-enable=false|agent-inject-status=update",
            "",
        ),
        (
            "tls-secret=s|ca-cert=/vault/tls/ca.crt|tls-server-name=v",
            "caFile: /ca",
        ),
        (
            "service=https://OTHER:8200/",
            "allowedAddresses: ['https://other:8200']",
        ),
        ("role=|auth-config-role=r", ""),
        (
            "role=|auth-type=jwt|auth-config-path=/var/run/secrets/kubernetes.io/serviceaccount/token",
            "",
        ),
    ] {
        assert!(
            planned(annotations, APP, config).unwrap().grant().is_some(),
            "{annotations}"
        );
    }
    assert!(
        planned("agent-enable-quit=true", APP, "")
            .unwrap()
            .grant()
            .unwrap()
            .notes[0]
            .contains("no agent to quit")
    );
    for (annotations, pod) in [
        ("agent-inject=false", APP),
        ("agent-inject-status=injected", APP),
        ("", "containers: [{name: vault-agent}]"),
    ] {
        assert!(
            matches!(planned(annotations, pod, ""), Ok(Plan::Nothing(_))),
            "{annotations} {pod}"
        );
    }
}

#[test]
fn who_gets_the_mount_and_who_waits_for_the_files() {
    for (annotations, want) in [
        ("", "init:early a:waits b:waits"),
        ("agent-init-first=true", "init:waits a:waits b:waits"),
        ("agent-pre-populate=false", "a:early b:early"),
        ("agent-pre-populate=", "a:early b:early"),
        ("agent-inject-containers=x, b", "init:early b:waits"),
        ("agent-inject-containers=", "init:early"),
    ] {
        let plan = planned(
            annotations,
            "initContainers: [{name: init}], containers: [{name: a}, {name: b}]",
            "",
        )
        .unwrap();
        let got = plan
            .grant()
            .unwrap()
            .containers
            .iter()
            .map(|(name, i)| format!("{name}:{}", if i.early { "early" } else { "waits" }));
        assert_eq!(got.collect::<Vec<_>>().join(" "), want, "{annotations}");
    }
}

#[test]
fn owners_audiences_and_revocation() {
    assert_eq!(spec("", APP).owner, (100, 1000));
    assert_eq!(
        spec("agent-run-as-user=5|agent-run-as-group=6", APP).owner,
        (5, 6)
    );
    assert_eq!(
        spec(
            "agent-run-as-same-user=true",
            "securityContext: {fsGroup: 9}, containers: [{securityContext: {runAsUser: 7}}]"
        )
        .owner,
        (7, 9)
    );
    let projected = "volumes: [{name: v, projected: {sources: [{serviceAccountToken: {audience: vault, path: t}}]}}], \
                     containers: [{volumeMounts: [{name: v, mountPath: /tokens}]}]";
    assert_eq!(spec("", projected).audience, "");
    assert_eq!(
        spec("agent-service-account-token-volume-name=v", projected).audience,
        "vault"
    );
    assert_eq!(
        spec("auth-type=jwt|auth-config-path=/tokens/t", projected).audience,
        "vault"
    );
    assert_eq!(
        spec("agent-revoke-on-shutdown=true", APP).revoke_after,
        Some(Duration::from_secs(5))
    );
    assert_eq!(
        spec(
            "agent-revoke-on-shutdown=true|agent-pre-populate-only=true",
            APP
        )
        .revoke_after,
        None
    );
}

#[test]
fn a_blank_annotation_overrides_the_operators_default() {
    let read = |annotations| {
        let plan = planned(
            annotations,
            APP,
            "vaultNamespace: admin, revokeOnShutdown: true",
        )
        .unwrap();
        let spec = plan
            .grant()
            .and_then(crate::providers::vault::secrets_of)
            .unwrap();
        (
            spec.target.namespace,
            spec.revoke_after.is_some(),
            spec.threshold,
        )
    };
    assert_eq!(
        read("template-lease-renewal-threshold=0.5"),
        ("admin".into(), true, 0.5)
    );
    assert_eq!(
        read("namespace=|agent-revoke-on-shutdown=|template-lease-renewal-threshold=0"),
        (String::new(), false, 0.9)
    );
}

#[test]
fn a_path_belongs_to_the_deepest_folder_that_holds_it() {
    let spec = spec(
        "agent-inject-secret-a=p|secret-volume-path-a=/vault/secrets/sub",
        APP,
    );
    assert_eq!(
        spec.place("/vault/secrets/sub/x"),
        Some(Place {
            folder: 1,
            path: "x".into()
        })
    );
    for outside in [
        "/etc/passwd",
        "/vault/secrets/../x",
        "/vault/secretsx",
        "/vault/secrets/.\t./x",
        "/vault/secrets",
        "vault/secrets/x",
    ] {
        assert_eq!(spec.place(outside), None, "{outside}");
    }
}

#[test]
fn annotations_that_change_nothing_for_the_agent_refuse_nothing() {
    for (annotations, config) in [
        (
            "tls-skip-verify=true|tls-secret=s|ca-cert=/c|ca-key=/k|tls-server-name=other",
            "",
        ),
        (
            "service=http://v|tls-server-name=other|client-cert=/c",
            "allowedAddresses: ['http://v']",
        ),
        ("agent-cache-enable=true|agent-pre-populate-only=true", ""),
    ] {
        assert!(
            planned(annotations, APP, config).unwrap().grant().is_some(),
            "{annotations}"
        );
    }
}

#[test]
fn without_a_security_context_the_pods_own_user_owns_the_files() {
    for (security, want_owner) in [
        ("{}", (100, 1000)),
        ("{runAsUser: 7}", (7, 0)),
        ("{runAsUser: 7, runAsGroup: 8}", (7, 8)),
        ("{runAsUser: 7, runAsGroup: 8, fsGroup: 9}", (7, 9)),
    ] {
        let pod = format!("securityContext: {security}, {APP}");
        assert_eq!(
            spec("agent-set-security-context=false|agent-run-as-user=5", &pod).owner,
            want_owner,
            "{security}"
        );
    }
}

#[test]
fn a_tokens_path_wins_over_a_volumes_name() {
    let volume = |name| {
        format!(
            "{{name: {name}, projected: {{sources: [{{serviceAccountToken: {{audience: {name}, path: t}}}}]}}}}"
        )
    };
    let pod = format!(
        "volumes: [{}, {}], containers: [{{volumeMounts: [{{name: mounted, mountPath: /m}}]}}]",
        volume("named"),
        volume("mounted")
    );
    for (path, want_audience) in [
        ("/m/t", "mounted"),
        ("/var/run/secrets/kubernetes.io/serviceaccount/token", ""),
        (
            "/var/run/secrets/vault.hashicorp.com/serviceaccount/t",
            "named",
        ),
    ] {
        let annotations =
            format!("agent-service-account-token-volume-name=named|auth-config-token-path={path}");
        assert_eq!(spec(&annotations, &pod).audience, want_audience, "{path}");
    }
}

#[test]
fn the_operator_has_the_injectors_defaults() {
    let config = "authType: jwt, runAsSameUser: true, leaseRenewalThreshold: 0.5";
    let plan = planned(
        "role=",
        "containers: [{securityContext: {runAsUser: 7}}]",
        config,
    )
    .unwrap();
    let spec = plan
        .grant()
        .and_then(crate::providers::vault::secrets_of)
        .unwrap();
    assert_eq!(
        (spec.role.as_str(), spec.owner.0, spec.threshold),
        ("", 7, 0.5)
    );
    assert!(
        planned("role=|auth-type=kubernetes", APP, "authType: jwt")
            .unwrap_err()
            .contains("role is missing")
    );
}

#[test]
fn a_variable_that_templates_cannot_see_and_a_bad_timeout_get_a_note() {
    let notes = |annotations| {
        planned(annotations, APP, "")
            .unwrap()
            .grant()
            .unwrap()
            .notes
            .join("\n")
    };
    assert_eq!(
        notes(
            "client-timeout=90s|agent-inject-template-a={{ env \"HOSTNAME\" }}{{ envOrDefault `X` `d` }}"
        ),
        ""
    );
    assert!(
        notes("agent-inject-template-a={{ env \"VAULT_PORT\" }}")
            .contains("env \"VAULT_PORT\" is empty")
    );
    assert!(notes("client-timeout=1h").contains("counts as 5m"));
    assert!(notes("client-timeout=soon").contains("is ignored"));
}
