//! A real Vault, behind a proxy that fails in the ways that proxies do.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use node_tests::{stored, team};
use serde_json::json;
use testkit::api::{Pod, text};
use testkit::daemon::{self, Daemon};
use testkit::pod::*;
use testkit::server::Response;
use testkit::vault::{self, PASSWORD, PASSWORD_FILE};
use testkit::{pause, until, until_true};

const EACH_SECOND: (&str, &str) = ("template-static-secret-render-interval", "1s");

/// The proxy fails only once it is told to.
#[derive(Clone, Default)]
struct Proxy {
    is_faulty: Arc<AtomicBool>,
    /// The requests that met a fault.
    faults: Arc<Mutex<Vec<(String, Instant)>>>,
}

impl Proxy {
    /// Starts it, and a daemon that goes through it. `fault` gets the path after `/v1/`.
    fn start(
        port: u16,
        fault: impl Fn(&str) -> Option<Response> + Send + Sync + 'static,
    ) -> (Self, Daemon) {
        let proxy = Self::default();
        let shared = proxy.clone();
        let address = vault::behind_proxy(port, move |request| {
            let path = request
                .path
                .strip_prefix("/v1/")
                .filter(|_| shared.is_faulty.load(Ordering::SeqCst))?;
            fault(path).inspect(|_| {
                shared
                    .faults
                    .lock()
                    .unwrap()
                    .push((path.into(), Instant::now()))
            })
        });
        (proxy, Daemon::start(json!({"vault": {"address": address}})))
    }

    fn set_faulty(&self) {
        self.is_faulty.store(true, Ordering::SeqCst);
    }

    fn faults(&self, path: &str) -> Vec<Instant> {
        self.faults
            .lock()
            .unwrap()
            .iter()
            .filter(|(found, _)| found == path)
            .map(|(_, at)| *at)
            .collect()
    }
}

fn app(annotations: &[(&str, &str)]) -> Template {
    Template::new([idle("app")]).vault(annotations)
}

fn secret(pod: &Pod, name: &str) -> String {
    until("a secret's file", || {
        Some(stored(pod, &format!("vault/0/{name}"))).filter(|file| !file.is_empty())
    })
}

fn until_problem(pod: &Pod, cause: &str) {
    until_true(cause, || {
        text(&daemon::status_of(pod)["lastProblem"]).contains(cause)
    });
}

fn lease_template() -> String {
    format!(r#"{{{{ (secret "{}-long").LeaseID }}}}"#, vault::database())
}

fn with_header(status: u16, header: &str) -> Response {
    Response {
        status,
        head: format!("{header}\r\n"),
        body: "{}".into(),
    }
}

#[test]
fn empty_and_overdue_answers_leave_the_files_alone_and_retry_after_is_obeyed() {
    let team = team("faulty-reads");
    let (proxy, _daemon) = Proxy::start(8291, |path| match path {
        "secret/data/empty" => Some(Response::new(200, "")),
        "secret/data/overdue" => Some(Response::new(
            200,
            json!({"data": {"rotation_period": 60, "ttl": 0}}),
        )),
        "secret/data/busy" => Some(with_header(429, "retry-after: 3")),
        _ => None,
    });
    // Each row has the secret's name, and what the pod's events should say.
    let cases = [
        ("empty", "Vault's answer is empty"),
        ("overdue", "has not rotated"),
        ("busy", "Vault said 429"),
    ];
    let pods = cases.map(|(name, cause)| {
        vault::write(
            &format!("secret/data/{name}"),
            &json!({"data": {"v": "good"}}),
        );
        let template = format!(r#"{{{{ (secret "secret/{name}").Data.data.v }}}}"#);
        (
            team.pod(
                name,
                &app(&[("agent-inject-template-v", &template), EACH_SECOND]),
            ),
            cause,
        )
    });
    let count = |start: &str| {
        vault::requests_from(&team.0)
            .iter()
            .filter(|path| path.starts_with(start))
            .count()
    };
    until_true("each secret to be read again", || {
        pods.iter().all(|(pod, _)| secret(pod, "v") == "good") && count("secret/") >= 9
    });
    assert_eq!(
        count("sys/internal/ui/mounts/"),
        3,
        "a mount is looked up once"
    );

    proxy.set_faulty();
    for (pod, cause) in &pods {
        until_problem(pod, cause);
        assert_eq!(secret(pod, "v"), "good");
    }
    let tries = until("a second try", || {
        Some(proxy.faults("secret/data/busy")).filter(|tries| tries.len() > 1)
    });
    assert!((tries[1] - tries[0]).as_secs() >= 3);
}

#[test]
fn renewals_that_fail_are_tried_again_and_then_replaced_in_time() {
    let team = team("faulty-renewals");
    let (proxy, _daemon) = Proxy::start(8292, |path| match path {
        "auth/token/renew-self" => Some(Response::new(204, "")),
        "sys/leases/renew" => Some(Response::new(502, "")),
        _ => None,
    });
    let leased = team.pod(
        "leased",
        &app(&[("agent-inject-template-lease", &lease_template())]),
    );
    let brief = team.pod(
        "brief",
        &app(&[vault::brief_role(), ("agent-inject-token", "true")]),
    );
    let first_lease = secret(&leased, "lease");
    let first_token = secret(&brief, "token");
    proxy.set_faulty();
    until_true("a new lease", || secret(&leased, "lease") != first_lease);
    assert!(proxy.faults("sys/leases/renew").len() > 1);
    until_true("a new token", || secret(&brief, "token") != first_token);
    assert!(
        proxy.faults("auth/token/renew-self").len() > 1,
        "an empty answer is no sign that the token has ended"
    );
}

#[test]
fn a_failing_login_and_a_slow_read_hold_up_no_renewal() {
    let team = team("independent");
    let (proxy, _daemon) = Proxy::start(8293, |path| match path {
        "auth/kubernetes/login" => Some(Response::new(503, "")),
        "secret/data/app" => {
            pause(600.0);
            None
        }
        _ => None,
    });
    // A batch token is never renewed, so its replacement is due at 70% of its life.
    vault::write(
        "auth/kubernetes/role/batch",
        &vault::role(json!({"token_ttl": "45s", "token_type": "batch"})),
    );
    vault::write("secret/data/independent", &json!({"data": {"v": "first"}}));
    let template = r#"{{ (secret "secret/independent").Data.data.v }}"#;
    let unrenewed = team.pod(
        "unrenewed",
        &app(&[
            ("role", "batch"),
            ("agent-inject-template-v", template),
            EACH_SECOND,
        ]),
    );
    let reading = team.pod(
        "reading",
        &app(&[
            vault::brief_role(),
            ("agent-inject-token", "true"),
            PASSWORD_FILE,
            EACH_SECOND,
        ]),
    );
    let token = secret(&reading, "token");
    secret(&unrenewed, "v");
    proxy.set_faulty();

    until_true("a login to fail", || {
        !proxy.faults("auth/kubernetes/login").is_empty()
    });
    vault::write("secret/data/independent", &json!({"data": {"v": "second"}}));
    until_true("the old token to fetch the change", || {
        secret(&unrenewed, "v") == "second"
    });
    assert_eq!(
        vault::call("POST", "auth/token/lookup", &json!({"token": token})).0,
        200,
        "it has outlived its first lease"
    );
}

#[test]
fn a_new_login_reads_a_kv1_secret_again_and_a_redirect_is_followed_only_where_allowed() {
    let team = team("redirected");
    let (proxy, _daemon) = Proxy::start(8294, |path| {
        let server = if path == "kv1/elsewhere" {
            "http://127.0.0.1:1"
        } else {
            vault::PLAIN_ADDRESS
        };
        let path = if path == "kv1/renamed" {
            "kv1/month"
        } else {
            path
        };
        Some(with_header(307, &format!("location: {server}/v1/{path}")))
    });
    proxy.set_faulty();
    vault::write(
        "auth/kubernetes/role/short-lived",
        &vault::role(json!({"token_ttl": "5s", "token_max_ttl": "5s"})),
    );
    vault::write("kv1/month", &json!({"v": "first"}));
    let pod = team.pod(
        "app",
        &app(&[
            ("role", "short-lived"),
            (
                "agent-inject-template-v",
                r#"{{ (secret "kv1/month").Data.v }}"#,
            ),
        ]),
    );
    let elsewhere = team.pod(
        "elsewhere",
        &app(&[("agent-inject-secret-v", "kv1/elsewhere")]),
    );
    let renamed = team.pod("renamed", &app(&[("agent-inject-secret-v", "kv1/renamed")]));
    assert_eq!(secret(&pod, "v"), "first");
    vault::write("kv1/month", &json!({"v": "second"}));
    until_true("the change", || secret(&pod, "v") == "second");
    until_problem(&elsewhere, "only to vault.allowedAddresses");
    assert_eq!(stored(&renamed, "vault/0/v"), "");
    until_problem(&renamed, "for the same path");
}

#[test]
fn a_self_signed_certificate_in_the_ca_file_is_trusted_and_no_other() {
    let team = team("self-signed");
    vault::start();
    let _daemon = Daemon::start(json!({"vault": {
        "address": vault::SELF_SIGNED_ADDRESS,
        "allowedAddresses": [vault::ADDRESS],
        "caFile": vault::SELF_SIGNED_CERTIFICATE,
        "trustOnlyCaFile": true,
    }}));
    let trusting = team.pod(
        "trusting",
        &app(&[PASSWORD_FILE, ("ca-cert", "/vault/tls/ca.crt")]),
    );
    let other = team.pod("other", &app(&[PASSWORD_FILE, ("service", vault::ADDRESS)]));
    assert_eq!(secret(&trusting, "password"), PASSWORD);
    until_problem(&other, "invalid peer certificate");
}
