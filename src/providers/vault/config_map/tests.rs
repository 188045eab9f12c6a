use super::*;
use crate::providers::vault::plan::tests::{pod_with, setup};
use crate::providers::vault::template::Bytes;

const LOGIN: &str = r#"auto_auth { method "kubernetes" { config = { role = "r" } } }"#;

fn applied(files: &[&str]) -> Result<Setup, String> {
    let annotations = "agent-configmap=c|agent-extra-secret=s";
    let mut setup = setup(annotations, "", "");
    for text in files {
        apply(
            "config.hcl",
            text.as_bytes(),
            &pod_with(annotations, ""),
            &config::Vault::default(),
            &mut setup,
        )
        .map_err(|mistake| mistake.why)?;
    }
    Ok(setup)
}

#[test]
fn each_style_gives_the_plan_that_annotations_give() {
    let annotations = "agent-inject-template-a=x|agent-inject-perms-a=0400|agent-inject-command-a=pkill app|\
                       agent-cache-enable=true|template-static-secret-render-interval=9s|namespace=n";
    let want = setup(annotations, "", "");
    let quoted = r#""auto_auth" = { "method" = { "config" = { "role" = "r" } "type" = "kubernetes" "namespace" = "n" }
            "sink" = { "config" = { "path" = "/home/vault/.token" } "type" = "file" } }
        "exit_after_auth" = false
        "template" = { "contents" = "x" "destination" = "/vault/secrets/a" "perms" = "0400" "command" = "pkill app" }
        template_config { static_secret_render_interval = "9s" }
        "vault" = { "address" = "https://overridden" }
        cache { use_auto_auth_token = "true" }
        listener "tcp" { address = "127.0.0.1:8200" tls_disable = true }"#;
    let json = r#"{"auto_auth": {"method": [{"kubernetes": [{"config": [{"role": "r"}]}]}]}, "vault": {"namespace": "n"},
        "template": [{"contents": "x", "destination": "/vault/secrets/a", "perms": "400", "exec": {"command": ["pkill", "app"]}}],
        "template_config": {"static_secret_render_interval": 9}, "api_proxy": {"use_auto_auth_token": true},
        "listener": [{"type": "tcp", "tls_disable": "true"}]}"#;
    for text in [quoted, json] {
        let mut found = applied(&[text]).unwrap();
        found.agent.config_files.clear();
        found.secrets.files[0].template.name = want.secrets.files[0].template.name.clone();
        assert_eq!(found, want);
    }
}

#[test]
fn the_sidecars_file_adds_to_the_init_containers() {
    let template = |name: &str, source: &str| {
        format!("template {{ destination = \"/vault/secrets/{name}\" {source} }}")
    };
    let first = [
        LOGIN,
        &template("a", "contents = \"1\""),
        &template("b", "source = \"/vault/configs/b\""),
    ]
    .join("\n");
    let second = [
        LOGIN,
        &template("b", "contents = \"2\""),
        &template("c", "source = \"/vault/configs/c\""),
    ]
    .join("\n");
    let setup = applied(&[&first, &second]).unwrap();
    assert_eq!(
        Vec::from_iter(setup.secrets.files.iter().map(|file| &file.template.text)),
        ["1", "2", ""]
    );
    assert_eq!(setup.agent.sources, [(2, "/vault/configs/c".into())].into());
}

#[test]
fn what_cannot_be_done_has_its_name_and_line() {
    let after_login = |text: &str| format!("{LOGIN}\n{text}");
    for (text, want) in [
        (
            after_login("exec { command = [\"a\"] }"),
            "config.hcl, line 2: the key \"exec\" is not supported",
        ),
        (
            after_login(
                "template {\n destination = \"/vault/secrets/a\" contents = \"x\"\n sandbox_path = \"/a\" }",
            ),
            "line 4: the key \"sandbox_path\"",
        ),
        (
            after_login("template { destination = \"/etc/cron.d/a\" }"),
            "line 2: destination: must be inside /vault/secrets",
        ),
        (
            after_login("template { destination = \"/vault/secrets/../a\" }"),
            "destination: must be inside",
        ),
        (
            after_login("template { destination = \"/vault/secrets/a\" }"),
            "either contents or a source",
        ),
        (
            after_login("listener \"tcp\" { address = \"0.0.0.0:8200\" }"),
            "address: must be a port of 127.0.0.1",
        ),
        (
            after_login(
                "auto_auth { sink \"file\" { wrap_ttl = \"1m\" config = { path = \"/home/vault/t\" } } }",
            ),
            "the key \"wrap_ttl\"",
        ),
        (
            r#"auto_auth { method "aws" { } }"#.into(),
            "line 1: the login \"aws\" is not supported",
        ),
        (
            r#"auto_auth { method "approle" { } }"#.into(),
            "role_id_file_path is missing",
        ),
        (
            r#"auto_auth { method "cert" { } }"#.into(),
            "the pod's own certificate",
        ),
        ("pid_file = \"x\"".into(), "there is no auto_auth"),
    ] {
        let why = applied(&[&text]).unwrap_err();
        assert!(why.contains(want), "{text}\n{why}");
    }
}

#[test]
fn harmless_settings_are_taken_and_a_mode_is_read_as_the_agent_reads_it() {
    for (written, want) in [("420", 0o644), ("0640", 0o640), ("\"420\"", 0o420)] {
        let text = format!(
            r#"{LOGIN} log_file = "/a"
            auto_auth {{ sink "file" {{ config = {{ path = "/vault/secrets/t" mode = {written} }} }} }}
            template {{ destination = "/vault/secrets/a" contents = "x" perms = {written} backup = true
                wait {{ min = "1s" }} }}"#
        );
        let setup = applied(&[&text]).unwrap();
        assert_eq!(setup.secrets.files[0].mode, Some(want), "{written}");
        assert_eq!(setup.token_mode(&setup.token_places()[0]), want);
        assert_eq!(setup.agent.backups, [0].into());
    }
}

#[test]
fn an_empty_dir_in_memory_takes_files_only_if_it_is_small() {
    let annotations = "agent-configmap=c|agent-copy-volume-mounts=app";
    let text = format!(r#"{LOGIN} template {{ destination = "/work/a" contents = "x" }}"#);
    for (size, is_taken) in [
        ("16Mi", true),
        ("17Mi", false),
        ("0", false),
        ("null", false),
    ] {
        let spec = format!(
            "volumes: [{{name: work, emptyDir: {{medium: Memory, sizeLimit: {size}}}}}], \
             containers: [{{name: app, volumeMounts: [{{name: work, mountPath: /work}}]}}]"
        );
        let pod = pod_with(annotations, &spec);
        let mut setup = setup(annotations, &spec, "");
        let config = config::Vault::default();
        match apply("c", text.as_bytes(), &pod, &config, &mut setup) {
            Ok(()) => assert!(is_taken, "{size}"),
            Err(Mistake { why, .. }) => {
                assert!(!is_taken && why.contains("at most 16Mi"), "{size}: {why}")
            }
        }
    }
}

#[test]
fn a_destination_may_be_in_a_folder_of_a_shared_empty_dir_and_in_no_other_volume() {
    let annotations = "agent-configmap=c|agent-copy-volume-mounts=app";
    let spec = "volumes: [{name: work, emptyDir: {}}, {name: host, hostPath: {path: /}}], containers: [{name: app, volumeMounts: [
        {name: work, mountPath: /work}, {name: work, mountPath: /sub, subPath: s}, {name: host, mountPath: /work/host},
        {name: work, mountPath: /work/file, subPath: other}, {name: work, mountPath: /up, subPath: ..}]}]";
    for (destination, want) in [
        ("/work/a", Some("")),
        ("/work/b/c/a", Some("b/c")),
        ("/sub/a", Some("s")),
        ("/work", None),
        ("work/a", None),
        ("/work/file", None),
        ("/work/host/a", None),
        ("/work/../a", None),
        ("/up/a", None),
    ] {
        let mut setup = setup(annotations, spec, "");
        let text =
            format!(r#"{LOGIN} template {{ destination = "{destination}" contents = "x" }}"#);
        let pod = pod_with(annotations, spec);
        let result = apply(
            "c",
            text.as_bytes(),
            &pod,
            &config::Vault::default(),
            &mut setup,
        );
        let folder = setup.agent.empty_dirs.get(&1);
        assert_eq!(
            folder.map(|folder| folder.path.as_str()),
            want,
            "{destination}"
        );
        match result {
            Ok(()) => assert_eq!(setup.file_paths(), [destination]),
            Err(Mistake { why, .. }) => assert!(why.contains("must be inside"), "{why}"),
        }
    }
}

#[test]
fn a_file_counts_for_each_template_that_names_it() {
    let annotations = "agent-configmap=c";
    let with_templates = |count: usize| {
        let template = |number| {
            format!(
                "template {{ destination = \"/vault/secrets/{number}\" source = \"/vault/configs/large\" }}\n"
            )
        };
        let text = format!("{LOGIN}\n{}", String::from_iter((0..count).map(template)));
        let stored = setup(annotations, "", "");
        let config_files = stored.agent.config_files.iter();
        let mut files: Files = config_files
            .map(|path| (path.clone(), Bytes(text.clone().into())))
            .collect();
        let large = Bytes(vec![b'a'; limits::TEMPLATE_BYTES]);
        files.insert("/vault/configs/large".into(), large);
        let pod = pod_with(annotations, "");
        complete(&stored, &pod, &config::Vault::default(), &files)
    };
    assert!(with_templates(16).is_ok());
    let Err(Incomplete::Wrong(mistake)) = with_templates(17) else {
        panic!("17 are taken");
    };
    assert!(mistake.why.contains("the limit is 1048576"), "{mistake:?}");
}
