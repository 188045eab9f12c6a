//! What goes beyond templates in annotations: files of the agent's, other logins, the listener and OpenBao's prefix.

use super::{APP, planned, pod_with, setup};
use crate::model::pod::tests::from_yaml;
use crate::model::text;
use crate::providers::vault::plan::{Login, allowed_auth_path};

const OPERATORS_FILES: &str =
    "caFile: /ca, clientCertFile: /c, clientKeyFile: /k, allowedAuthPaths: [auth/cert]";
const OWN_FILES: &str =
    "tls-secret=s|ca-cert=/vault/tls/ca|client-cert=/vault/tls/c|client-key=/vault/tls/k";

#[test]
fn what_cannot_be_done_names_the_annotation() {
    for (annotations, pod, want) in [
        (
            "agent-inject-secret-a=p|agent-inject-command-a=kill 1",
            APP,
            "agent-inject-command-a: a process's number",
        ),
        (
            "agent-inject-template-file-a=/etc/shadow",
            APP,
            "agent-inject-template-file-a: *in none of",
        ),
        ("ca-cert=/vault/tls/ca.crt", APP, "ca-cert: *in none of"),
        (
            "tls-secret=s|client-cert=/vault/tls/c",
            APP,
            "certificate and key",
        ),
        (
            "auth-type=aws",
            APP,
            "auth-type: the login \"aws\" is not supported",
        ),
        (
            "auth-type=azure",
            APP,
            "auth-type: the login \"azure\" is not supported",
        ),
        (
            "auth-type=approle",
            APP,
            "auth-config-role-id-file-path is missing",
        ),
        (
            "proxy-address=p:3128",
            APP,
            "proxy-address: http://p:3128 is not in vault.allowedProxies",
        ),
        ("tls-server-name=0x7f.1", APP, "must be a host's name"),
        (
            "agent-cache-enable=true",
            "hostNetwork: true",
            "agent-cache-enable: with hostNetwork",
        ),
        (
            "openbao.org/agent-inject=true|openbao.org/role=",
            APP,
            "openbao.org/role is missing",
        ),
    ] {
        let got = planned(annotations, pod, "").expect_err(annotations);
        assert!(text::matches(&format!("*{want}*"), &got), "{want}\n{got}");
    }
}

#[test]
fn the_operators_files_stand_in_only_for_what_cannot_be_read_and_never_for_a_login() {
    let listed = "volumes: [{name: v, secret: {secretName: s}}]";
    let by_certificate = format!("{OWN_FILES}|auth-type=cert|auth-path=auth/cert");
    for (annotations, pod, config, want_own_files) in [
        (OWN_FILES, APP, "", 3),
        (OWN_FILES, APP, OPERATORS_FILES, 0),
        (OWN_FILES, listed, OPERATORS_FILES, 3),
        (&by_certificate, APP, OPERATORS_FILES, 2),
        (
            "tls-secret=s|ca-cert=/vault/tls/ca|tls-skip-verify=true",
            APP,
            "",
            0,
        ),
    ] {
        assert_eq!(
            setup(annotations, pod, config).agent.paths().len(),
            want_own_files,
            "{annotations} {pod} {config}"
        );
    }
    let with_none_of_its_own = planned("auth-type=cert|auth-path=auth/cert", APP, OPERATORS_FILES);
    assert!(
        with_none_of_its_own
            .unwrap_err()
            .contains("the pod's own certificate")
    );
}

#[test]
fn only_a_plan_that_the_first_release_can_keep_is_stored_under_its_key() {
    for (annotations, want) in [
        ("openbao.org/agent-inject=true", "vault"),
        ("agent-cache-enable=true", "vaultAgent"),
    ] {
        let plan = planned(annotations, APP, "").unwrap();
        assert_eq!(Vec::from_iter(plan.grant().unwrap().details.keys()), [want]);
    }
}

#[test]
fn openbaos_prefix_wins_key_by_key_and_gets_both_folders() {
    let annotations = "openbao.org/agent-inject=true|agent-inject-secret-a=old|openbao.org/agent-inject-secret-a=new|\
                       agent-inject-secret-b=kept|agent-inject-secret-c=blanked|openbao.org/agent-inject-secret-c=";
    let secrets = setup(annotations, APP, "").secrets;
    let [a, b] = &secrets.files[..] else {
        panic!("not two files")
    };
    assert!(
        secrets.role == "r" && a.template.text.contains("new") && b.template.text.contains("kept")
    );
    let plan = planned(annotations, APP, "").unwrap();
    let mounts = plan.grant().unwrap().containers["app"].mounts.iter();
    let mounts: Vec<_> = mounts
        .map(|mount| format!("{} {}", mount.source, mount.destination))
        .collect();
    assert_eq!(
        mounts,
        ["vault/0 /vault/secrets", "vault/0 /openbao/secrets"]
    );
}

#[test]
fn the_operators_certificate_is_for_no_login_and_no_server_of_the_pods_choosing() {
    let why = planned("auth-path=auth/cert", APP, OPERATORS_FILES).unwrap_err();
    assert!(why.contains("logs no pod in"), "{why}");
    let config = from_yaml(&format!("{{{OPERATORS_FILES}}}"));
    assert!(allowed_auth_path("auth/cert".into(), &config).is_err());

    for choice in ["tls-skip-verify=true", "tls-server-name=other"] {
        let plan = planned(choice, APP, OPERATORS_FILES).unwrap();
        assert!(
            plan.grant()
                .unwrap()
                .notes
                .concat()
                .contains("is not shown")
        );
        let with_own = setup(&format!("{OWN_FILES}|{choice}"), APP, OPERATORS_FILES);
        assert!(with_own.agent.tls.key.is_some(), "{choice}");
    }
}

#[test]
fn only_the_injectors_annotations_take_a_token_from_any_serviceaccount_folder() {
    let spec = "volumes: [{name: v, projected: {sources: [{serviceAccountToken: {audience: cloud, path: token}}]}}], \
        containers: [{name: app, volumeMounts: [{name: v, mountPath: /var/run/secrets/eks.amazonaws.com/serviceaccount}]}]";
    let mut setup = setup("", spec, "");
    assert_eq!(setup.secrets.audience, "cloud");

    let mut login = Login::new("kubernetes", |option| option.into());
    login.options.insert("role", "r".into());
    login.apply(&pod_with("", spec), &mut setup).unwrap();
    assert_eq!(setup.secrets.audience, "");
    let with_no_other = pod_with("", &format!("{spec}, automountServiceAccountToken: false"));
    let why = login.apply(&with_no_other, &mut setup).unwrap_err();
    assert!(why.contains("no token to log in with"), "{why}");
}

#[test]
fn a_command_that_could_never_run_refuses_the_pod_and_a_late_one_is_noted() {
    let spec = "initContainers: [{name: init}, {name: native, restartPolicy: Always}], containers: [{name: app}]";
    let with = |container: &str, more: &str| {
        let annotations = format!(
            "agent-inject-secret-a=p|agent-inject-command-a=tar x|bookend.dev/vault-command-container={container}|{more}"
        );
        let plan = planned(&annotations, spec, "allowCommands: true");
        plan.map_or_else(|why| why, |plan| plan.grant().unwrap().notes.concat())
    };
    assert!(with("app", "agent-pre-populate-only=true").contains("cannot run before"));
    assert!(with("init", "").contains("an init container"));
    assert!(with("native", "").contains("soon after \"native\" has started"));
}
