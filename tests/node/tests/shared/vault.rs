use serde_json::json;
use testkit::api::{Pod, text};
use testkit::pod::*;
use testkit::vault::{self, PASSWORD, PASSWORD_FILE};
use testkit::{command, daemon, node, run, until, until_true};

fn team(name: &str) -> testkit::api::Namespace {
    vault::start();
    crate::team(name)
}

/// A file of the pod's secrets, from the node's side.
pub fn file(pod: &Pod, name: &str) -> Vec<u8> {
    std::fs::read(pod.folder().join("vault/0").join(name)).unwrap_or_default()
}

#[test]
fn a_job_reads_its_secret_and_completes_with_no_extra_container() {
    let team = team("vault-job");
    let script = "cat /vault/secrets/password; echo; stat -c '%a %u:%g' /vault/secrets/password /etc/app/sub/DB /vault/secrets/token";
    let annotations = [
        PASSWORD_FILE,
        ("agent-init-first", "true"),
        ("agent-inject-token", "true"),
        ("agent-inject-secret-db", "secret/app"),
        ("agent-inject-file-db", "sub/DB"),
        ("agent-inject-perms-db", "4550"),
        ("secret-volume-path-db", "/etc/app"),
        ("agent-limits-cpu", "1"),
    ];
    let init = json!({"initContainers": [shell("init", "test -s /vault/secrets/password")]});
    let pod = team.job(
        "job",
        &Template::new([shell("main", script)])
            .vault(&annotations)
            .spec(init),
    );
    assert_eq!(team.outcome("job"), "Complete");
    assert_eq!(
        pod.log("main"),
        format!("{PASSWORD}\n644 100:1000\n550 100:1000\n640 100:1000\n")
    );
    assert_eq!(
        vault::requests_from("vault-job")
            .iter()
            .filter(|path| *path == "secret/data/app")
            .count(),
        1
    );
    until_true("the volume to go", || !pod.folder().exists());
    assert!(
        !std::fs::read_to_string("/proc/mounts")
            .unwrap()
            .contains(&pod.uid)
    );
}

#[test]
fn a_pod_logs_in_by_jwt_with_its_own_audience_at_another_allowed_address() {
    let team = team("vault-jwt");
    let volume = json!({"name": "login", "projected": {"sources": [{"serviceAccountToken": {"audience": "vault", "path": "token"}}]}});
    let annotations = [
        (
            "agent-inject-template-where",
            "[[ env `NAMESPACE` ]] [[ env `HOSTNAME` ]] [[ env `HOST_IP` ]] [[ env `POD_IP` ]] [[ env `PATH` ]][[ (secret `secret/app`).Data.data.password ]]",
        ),
        ("agent-template-left-delim-where", "[["),
        ("agent-template-right-delim-where", "]]"),
        ("auth-type", "jwt"),
        ("auth-path", "auth/jwt"),
        ("agent-service-account-token-volume-name", "login"),
        ("service", vault::PLAIN_ADDRESS),
    ];
    let pod = team.pod(
        "app",
        &Template::new([idle("app")])
            .vault(&annotations)
            .spec(json!({"volumes": [volume]})),
    );
    pod.reaches("app", "running");
    assert_eq!(
        pod.exec("app", "cat /vault/secrets/where"),
        format!(
            "vault-jwt app {} {} {PASSWORD}",
            node::ADDRESS,
            text(&pod.get()["status"]["podIP"])
        )
    );
}

#[test]
fn a_changed_secret_reaches_a_running_pod_and_planted_links_lead_nowhere() {
    let team = team("vault-change");
    let set = |value: &str| vault::write("secret/data/changing", &json!({"data": {"v": value}}));
    set("first");
    let template = r#"{{ with secret "secret/changing" }}{{ .Data.data.v }}{{ end }}"#;
    let annotations = [
        ("agent-inject-template-a", template),
        ("agent-inject-template-b", template),
        ("agent-inject-file-b", "sub/b"),
        ("template-static-secret-render-interval", "1s"),
    ];
    let pod = team.pod("app", &Template::new([idle("app")]).vault(&annotations));
    let once = team.pod(
        "once",
        &Template::new([idle("app")])
            .vault(&annotations)
            .vault(&[("agent-pre-populate-only", "true")]),
    );
    [&pod, &once]
        .iter()
        .for_each(|pod| _ = pod.reaches("app", "running"));
    pod.exec("app", "rm -r /vault/secrets/sub");
    until_true("a removed file to come back", || {
        file(&pod, "sub/b") == b"first"
    });
    std::fs::create_dir("/run/precious").unwrap();
    // Bookend may put a file back at any moment, so each link goes in by a rename, or is tried again.
    let plant = "cd /vault/secrets; ln -s /run/precious/a new; mv new a; \
        until [ -L sub ]; do rm -r sub; ln -sT /run/precious sub; done; true";
    pod.exec("app", plant);
    set("second");
    until_true("the new value", || {
        pod.exec("app", "cat /vault/secrets/a || true") == "second"
    });
    until_true("the report", || {
        text(&daemon::status_of(&pod)["lastProblem"])
            .contains("a link or a file stands where a folder should be")
    });
    assert_eq!(std::fs::read_dir("/run/precious").unwrap().count(), 0);
    assert_eq!(file(&once, "a"), b"first");
    assert!(
        pod.exec(
            "app",
            "dd if=/dev/zero of=/vault/secrets/big bs=1M count=64 2>&1 || true"
        )
        .contains("No space left")
    );
}

#[test]
fn a_certificate_matches_its_key_also_when_it_is_issued_again() {
    let team = team("vault-pki");
    let issue = |function: &str, body: &str| {
        format!(
            r#"{{{{ with {function} "pki/issue/any" "common_name=app.test" "ttl=8s" }}}}{body}{{{{ end }}}}"#
        )
    };
    let split =
        r#"{{ .Data.Cert }}{{ .Key | writeToFile "/vault/secrets/split.key" "" "" "0400" }}"#;
    let templates = [
        issue("secret", "{{ .Data.certificate }}"),
        issue("secret", "{{ .Data.private_key }}"),
        issue("pkiCert", split),
    ];
    let names = [
        "agent-inject-template-tls.crt",
        "agent-inject-template-tls.key",
        "agent-inject-template-split.crt",
    ];
    let annotations: Vec<_> = names
        .into_iter()
        .zip(templates.iter().map(String::as_str))
        .collect();
    let pod = team.pod("app", &Template::new([idle("app")]).vault(&annotations));
    pod.reaches("app", "running");
    let public = |line: &str, name: String| {
        run(&mut command(
            line,
            &[&pod.folder().join("vault/0").join(name)],
        ))
        .unwrap()
    };
    for pair in ["tls", "split"] {
        // The two files are replaced one after the other, so a look can fall between them.
        let matching = || {
            let certified = public("openssl x509 -noout -pubkey -in", format!("{pair}.crt"));
            (certified == public("openssl pkey -pubout -in", format!("{pair}.key")))
                .then_some(certified)
        };
        let first = until("a certificate with its key", matching);
        until_true("the next, with its own", || {
            matching().is_some_and(|next| next != first)
        });
    }
}

#[test]
fn a_lease_is_renewed_then_replaced_and_revoked_at_the_end_where_asked() {
    let team = team("vault-lease");
    let database = testkit::vault::database();
    let template = format!(r#"{{{{ with secret "{database}" }}}}{{{{ .LeaseID }}}}{{{{ end }}}}"#);
    let leased = Template::new([idle("app")]).vault(&[
        ("agent-inject-template-lease", &template),
        ("agent-inject-token", "true"),
    ]);
    let pod = team.pod(
        "revoked",
        &leased.clone().vault(&[
            vault::brief_role(),
            ("agent-revoke-on-shutdown", "true"),
            ("agent-revoke-grace", "0"),
        ]),
    );
    let unrevoked = team.pod("unrevoked", &leased);
    [&pod, &unrevoked]
        .iter()
        .for_each(|pod| _ = pod.reaches("app", "running"));
    let read = |pod: &Pod, name| String::from_utf8(file(pod, name)).unwrap();
    let lookup = |id: &str| vault::call("PUT", "sys/leases/lookup", &json!({"lease_id": id}));
    let first = read(&pod, "lease");
    let token = read(&pod, "token");
    let other_token = read(&unrevoked, "token");
    assert!(
        first != read(&unrevoked, "lease") && token != other_token,
        "pods share nothing"
    );
    // Any of the pod's leases will do. The first may have run its course while the other pod was starting.
    let (first, token) = until("a renewal", || {
        let lease = read(&pod, "lease");
        let is_renewed = !lookup(&lease).1["data"]["last_renewal"].is_null();
        is_renewed.then(|| (lease, read(&pod, "token")))
    });
    let second = until("a new lease, at the first one's maximum", || {
        Some(read(&pod, "lease")).filter(|lease| *lease != first)
    });
    assert!(
        read(&pod, "token") == token && vault::accepts_token(&token),
        "the token outlives its first lease"
    );

    team.delete("pods", Some(1));
    until_true("both pods' files to go", || {
        !pod.folder().exists() && !unrevoked.folder().exists()
    });
    assert_eq!(
        [
            vault::accepts_token(&token),
            vault::accepts_token(&other_token)
        ],
        [false, true]
    );
    let revocations = vault::requests_from(&team.0)
        .into_iter()
        .filter(|path| path == "auth/token/revoke-self");
    assert_eq!(revocations.count(), 1);
    until_true("the lease to go with its token", || {
        lookup(&second).0 != 200
    });
}

#[test]
fn a_token_that_is_revoked_or_at_its_end_is_replaced_and_so_are_its_leases() {
    let team = team("vault-login");
    let template = format!(r#"{{{{ (secret "{}-long").LeaseID }}}}"#, vault::database());
    vault::write(
        "auth/kubernetes/role/mortal",
        &vault::role(json!({"token_ttl": "6s", "token_max_ttl": "12s"})),
    );
    let leased = Template::new([idle("app")]).vault(&[
        ("agent-inject-template-lease", &template),
        ("agent-inject-token", "true"),
    ]);
    let pods = [
        team.pod("revoked", &leased),
        team.pod("mortal", &leased.clone().vault(&[("role", "mortal")])),
    ];
    let working = |pod: &Pod| {
        let [token, lease] =
            ["token", "lease"].map(|name| String::from_utf8(file(pod, name)).unwrap());
        let (status, _) = vault::call("POST", "sys/leases/lookup", &json!({"lease_id": lease}));
        (status == 200 && vault::accepts_token(&token)).then_some((token, lease))
    };
    let first = pods
        .each_ref()
        .map(|pod| until("a token and a lease", || working(pod)));
    vault::write("auth/token/revoke", &json!({"token": first[0].0}));
    for (pod, (token, lease)) in pods.iter().zip(first) {
        until_true("a new token and a new lease", || {
            working(pod).is_some_and(|new| new.0 != token && new.1 != lease)
        });
    }
}

#[test]
fn each_failure_names_its_cause_leaks_nothing_and_harms_no_other_pod() {
    let team = team("vault-errors");
    vault::write("secret/data/deleted", &json!({"data": {"v": "old"}}));
    vault::write("secret/delete/deleted", &json!({"versions": [1]}));
    let with_password =
        |body: &str| format!(r#"{{{{ $p := (secret "secret/app").Data.data.password }}}}{body}"#);
    let doubling = r#"{{ range 40 }}{{ $p = print $p $p }}{{ end }}"#;
    // Each row has the pod's name, an annotation, its value, and what the pod's events should say.
    let cases = [
        (
            "role",
            "role",
            "nobody".to_owned(),
            "with the role \"nobody\": Vault said 400: invalid role name",
        ),
        (
            "denied",
            "agent-inject-secret-x",
            "secret/denied".into(),
            "cannot get secret/denied: Vault said 403",
        ),
        (
            "missing",
            "agent-inject-secret-x",
            "secret/none".into(),
            "cannot get secret/none: Vault said 404: no secret exists",
        ),
        (
            "deleted",
            "agent-inject-secret-x",
            "secret/deleted".into(),
            "cannot get secret/deleted: Vault said 404",
        ),
        (
            "stray",
            "agent-inject-template-x",
            "a{{ end }}b".into(),
            "an end or else has no beginning",
        ),
        (
            "strict",
            "agent-inject-template-strict",
            r#"{{ (secret "secret/app").Data.data.pasword }}"#.into(),
            r#"has no key "pasword""#,
        ),
        (
            "syntax",
            "agent-inject-template-x",
            "{{ with secret }".into(),
            "agent-inject-template-x: it does not parse",
        ),
        (
            "function",
            "agent-inject-template-x",
            r#"{{ file "/etc/passwd" }}"#.into(),
            "cannot get /etc/passwd: it is in none of the agent's folders",
        ),
        (
            "leak",
            "agent-inject-template-x",
            with_password(r#"{{ secret (print "secret/" $p) }}"#),
            "cannot get secret/…: Vault said 404",
        ),
        (
            "escape",
            "agent-inject-template-x",
            with_password(r#"{{ writeToFile "/run/x" "" "" "0644" $p }}"#),
            "may write only inside /vault/secrets",
        ),
        (
            "time",
            "agent-inject-template-x",
            format!(
                "{{{{ range 9999999 }}}}{{{{ $_ := toUpper `{}` }}}}{{{{ end }}}}",
                "x".repeat(1000)
            ),
            // On a busy machine it reaches its time by the clock first.
            "s of processor time|rendering took over 10s",
        ),
        (
            "memory",
            "agent-inject-template-x",
            with_password(doubling),
            "64 MiB of memory",
        ),
        (
            "output",
            "agent-inject-template-x",
            format!("{{{{ range 9999 }}}}{}{{{{ end }}}}", "x".repeat(1000)),
            "4194304 bytes of output",
        ),
        (
            "requests",
            "agent-inject-template-x",
            r#"{{ range 200 }}{{ secrets (print "kv1/" .) }}{{ end }}"#.into(),
            "more than 128 requests",
        ),
        (
            "command",
            "agent-inject-command-password",
            "touch /run/x".into(),
            "agent-inject-command-password: it is no usual signal",
        ),
        (
            "address",
            "service",
            "http://192.0.2.2".into(),
            "not in vault.allowedAddresses",
        ),
    ];
    let template = Template::new([shell("main", "cat /vault/secrets/password")])
        .vault(&[PASSWORD_FILE, ("error-on-missing-key-strict", "true")]);
    let pods = cases.map(|(name, key, value, cause)| {
        (
            team.pod(name, &template.clone().vault(&[(key, &value)])),
            cause,
        )
    });
    assert_eq!(team.pod("sound", &template).output("main"), PASSWORD);
    let unawaited = template.clone().vault(&[("agent-pre-populate", "false")]);
    team.pod(
        "sound-unawaited",
        &Template::new([shell(
            "main",
            "until cat /vault/secrets/password; do sleep 0.2; done",
        )])
        .vault(&[PASSWORD_FILE, ("agent-pre-populate", "false")]),
    )
    .logs("main", PASSWORD);
    let unawaited = team.pod(
        "unawaited",
        &unawaited.vault(&[("agent-inject-template-x", "{{ plugin `x` }}")]),
    );
    for (pod, cause) in pods
        .into_iter()
        .chain([(unawaited, "the function plugin is not supported")])
    {
        until_true(&format!("{} to have the event {cause:?}", pod.name), || {
            let events = pod.events().concat();
            cause.split('|').any(|text| events.contains(text))
        });
        pod.reaches("main", "waiting");
        assert!(!pod.events().concat().contains(PASSWORD), "{}", pod.name);
    }
    assert!(
        !std::fs::read_to_string(daemon::LOG)
            .unwrap()
            .contains(PASSWORD)
            && !daemon::status().to_string().contains(PASSWORD)
    );
    assert!(!std::path::Path::new("/run/x").exists());
}
