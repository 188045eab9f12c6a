//! A real Vault in dev mode, with Kubernetes and JWT auth against the node's API server.

mod durable;

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::sync::LazyLock;

use nix::unistd::Pid;
use serde_json::{Value, json};

pub use self::durable::Durable;
use crate::api::{self, Namespace};
use crate::node::{self, CA, FOLDER, SERVICE_ADDRESS};
use crate::server::{Request, Response, serve};
use crate::{command, must, until_true};

/// Bookend reaches it by a Service's name, over TLS.
pub const ADDRESS: &str = "https://vault.vault.svc:8243";
pub const PLAIN_ADDRESS: &str = "http://192.0.2.1:8200";
/// A listener that insists on a client certificate.
pub const MUTUAL_ADDRESS: &str = "https://192.0.2.1:8245";
/// A listener whose certificate is its own authority, as `openssl req -x509` makes them.
pub const SELF_SIGNED_ADDRESS: &str = "https://192.0.2.1:8246";
pub const SELF_SIGNED_CERTIFICATE: &str = "/run/node/self-signed.pem";

/// A listener with an authority of its own, whose certificate is only for `SERVER_NAME`.
pub const NAMED_ADDRESS: &str = "https://192.0.2.1:8247";
pub const NAMED_CERTIFICATE: &str = "/run/node/named.pem";
pub const SERVER_NAME: &str = "vault.internal";
/// Tests start a proxy here.
pub const PROXY: &str = "192.0.2.1:3129";
/// Names a program that takes Vault's place as the server.
pub const OTHER_SERVER: &str = "BOOKEND_VAULT_SERVER";

/// Writes a self-signed certificate to `path`, and gives the path of its key.
pub fn self_signed(path: &str, subject: &str) -> String {
    let key = format!("{path}.key");
    must(&format!(
        "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=vault \
         -addext subjectAltName={subject} -keyout {key} -out {path}"
    ));
    key
}

static SERVER: LazyLock<Pid> = LazyLock::new(|| {
    let tls = json!({"tls_cert_file": format!("{FOLDER}/server.pem"), "tls_key_file": format!("{FOLDER}/server.pem")});
    let listener = |more| json!({"tcp": crate::pod::with(tls.clone(), more)});
    let mutual = json!({"address": "192.0.2.1:8245", "tls_require_and_verify_client_cert": true, "tls_client_ca_file": CA});
    let own_authority = |port: u16, certificate: &str, subject: &str| {
        let key = self_signed(certificate, subject);
        listener(
            json!({"address": format!("192.0.2.1:{port}"), "tls_cert_file": certificate, "tls_key_file": key}),
        )
    };
    let listeners = [
        listener(json!({"address": format!("{SERVICE_ADDRESS}:8243")})),
        listener(mutual),
        own_authority(8246, SELF_SIGNED_CERTIFICATE, "IP:192.0.2.1"),
        own_authority(8247, NAMED_CERTIFICATE, &format!("DNS:{SERVER_NAME}")),
    ];
    // Only OpenBao knows the second key.
    let mut config = json!({"listener": listeners, "unsafe_allow_api_audit_creation": true});
    if let Some(folder) = durable::STORAGE.get() {
        config["storage"] = json!({"file": {"path": folder}});
    }
    fs::write(format!("{FOLDER}/vault.json"), config.to_string()).unwrap();
    let pid = spawn_server("-dev -dev-root-token-id=root -dev-listen-address=192.0.2.1:8200");
    until_true("Vault to start", || {
        raw("GET", "secret/config", None).0 == 200
    });

    let namespace = Namespace::new("vault");
    namespace.create(
        "services",
        &json!({"metadata": {"name": "vault"}, "spec": {"clusterIP": SERVICE_ADDRESS, "ports": [{"port": 8243}]}}),
    );
    let set = |path: &str, body: Value| assert!(raw("POST", path, Some(&body)).0 < 300, "{path}");
    set(
        "sys/audit/file",
        json!({"type": "file", "options": {"file_path": format!("{FOLDER}/vault-audit.log")}}),
    );
    let all = r#"path "secret/*" { capabilities = ["read", "list", "create", "update"] } path "kv1/*" { capabilities = ["read", "list"] }
        path "pki/issue/*" { capabilities = ["update"] } path "database/creds/*" { capabilities = ["read"] }
        path "secret/data/denied" { capabilities = ["deny"] }"#;
    set("sys/policy/app", json!({"policy": all}));
    set("sys/auth/kubernetes", json!({"type": "kubernetes"}));
    let host = format!("https://{}:6443", node::ADDRESS);
    let reviewer = must("kubectl -n vault create token default --duration 24h");
    let reviews = json!({"apiGroups": ["authentication.k8s.io"], "resources": ["tokenreviews"], "verbs": ["create"]});
    api::allow(
        "vault",
        ("User", "system:serviceaccount:vault:default"),
        &reviews,
    );
    let ca = fs::read_to_string(CA).unwrap();
    set(
        "auth/kubernetes/config",
        json!({"kubernetes_host": host, "kubernetes_ca_cert": ca, "token_reviewer_jwt": reviewer.trim()}),
    );
    set("auth/kubernetes/role/app", role(json!({})));
    set("sys/auth/jwt", json!({"type": "jwt"}));
    set(
        "auth/jwt/config",
        json!({"jwt_validation_pubkeys": [must(&format!("openssl rsa -pubout -in {FOLDER}/accounts.key"))]}),
    );
    set(
        "auth/jwt/role/app",
        json!({"role_type": "jwt", "user_claim": "sub", "bound_audiences": ["vault"], "token_policies": ["app"]}),
    );
    set("sys/mounts/kv1", json!({"type": "kv"}));
    set("sys/mounts/pki", json!({"type": "pki"}));
    set(
        "pki/root/generate/internal",
        json!({"common_name": "test", "ttl": "48h", "key_type": "ec"}),
    );
    set(
        "pki/roles/any",
        json!({"allow_any_name": true, "key_type": "ec", "ttl": "1h"}),
    );
    set("secret/data/app", json!({"data": {"password": PASSWORD}}));
    pid
});

/// What `secret/app` holds.
pub const PASSWORD: &str = "correct-horse-battery";
/// An annotation that renders it to `/vault/secrets/password`.
pub const PASSWORD_FILE: (&str, &str) = (
    "agent-inject-template-password",
    r#"{{ with secret "secret/app" }}{{ .Data.data.password }}{{ end }}"#,
);

/// A role of the Kubernetes auth method that any pod may use.
pub fn role(more: Value) -> Value {
    crate::pod::with(
        json!({"bound_service_account_names": "*", "bound_service_account_namespaces": "*", "token_policies": ["app"]}),
        more,
    )
}

/// Makes the role `brief`, whose tokens last `LEASE_SECONDS`, and gives the annotation that names it.
pub fn brief_role() -> (&'static str, &'static str) {
    let brief = role(json!({"token_ttl": format!("{LEASE_SECONDS}s")}));
    write("auth/kubernetes/role/brief", &brief);
    ("role", "brief")
}

fn raw(method: &str, path: &str, body: Option<&Value>) -> (u16, String) {
    api::http(
        method,
        &format!("{PLAIN_ADDRESS}/v1/{path}"),
        ("x-vault-token", "root"),
        body,
    )
}

/// Starts the server on first use, and gives its pid.
pub fn start() -> Pid {
    *SERVER
}

/// Calls Vault as root, and gives the status and the answer.
pub fn call(method: &str, path: &str, body: &Value) -> (u16, Value) {
    start();
    let (status, answer) = raw(method, path, Some(body).filter(|body| !body.is_null()));
    (status, serde_json::from_str(&answer).unwrap_or_default())
}

#[track_caller]
pub fn write(path: &str, body: &Value) -> Value {
    let (status, answer) = call("POST", path, body);
    assert!((200..300).contains(&status), "{path}: {status} {answer}");
    answer
}

/// Starts a proxy before Vault on a port of loopback, and gives its address. It answers for Vault where `fault` does.
pub fn behind_proxy(
    port: u16,
    fault: impl Fn(&Request) -> Option<Response> + Send + Sync + 'static,
) -> String {
    start();
    serve(&format!("127.0.0.1:{port}"), false, move |request| {
        fault(request).unwrap_or_else(|| {
            let url = format!("{PLAIN_ADDRESS}{}", request.path);
            let token = ("x-vault-token", request.header("x-vault-token"));
            let body = serde_json::from_slice(&request.body).ok();
            let (status, answer) = api::http(&request.method, &url, token, body.as_ref());
            Response::new(status, answer)
        })
    });
    format!("http://127.0.0.1:{port}")
}

/// The requests in the audit log that were made as a pod of this namespace.
pub fn requests_from(namespace: &str) -> Vec<String> {
    let log = fs::read_to_string(format!("{FOLDER}/vault-audit.log")).unwrap();
    let entries = log
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let theirs = entries.filter(|entry| {
        entry["type"] == "request"
            && entry["auth"]["metadata"]["service_account_namespace"] == namespace
    });
    theirs
        .map(|entry| api::text(&entry["request"]["path"]).to_owned())
        .collect()
}

/// The life of a lease or a token that a test expects to be renewed. That is due with a quarter of it left, which has to
/// be longer than a busy machine keeps the daemon or Vault waiting.
pub const LEASE_SECONDS: f64 = 20.0;

/// Starts a real PostgreSQL, and gives the path of credentials for it that last `LEASE_SECONDS` and can be renewed up to 36 s.
/// With `-long` after that path, they can be renewed for an hour.
pub fn database() -> &'static str {
    static STARTED: std::sync::Once = std::sync::Once::new();
    STARTED.call_once(|| {
        // It will not run as root, so it runs in a user namespace where root has another number.
        let as_other = "unshare --map-user=65534 --map-group=65534";
        must(&format!("{as_other} initdb -D /run/postgres -U vault --no-sync"));
        // Only Vault's own user gets in without a password.
        let access = "host all vault 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\nlocal all all trust\n";
        fs::write("/run/postgres/pg_hba.conf", access).unwrap();
        must(&format!("{as_other} pg_ctl start -w -D /run/postgres -l /run/postgres/log -o -k/run/postgres"));
        write("sys/mounts/database", &json!({"type": "database"}));
        let url = "postgresql://vault@127.0.0.1:5432/postgres?sslmode=disable";
        write(
            "database/config/pg",
            &json!({"plugin_name": "postgresql-database-plugin", "connection_url": url, "allowed_roles": "*"}),
        );
        let usual = format!("{LEASE_SECONDS}s");
        for (role, ttl, most) in [("app", &*usual, "36s"), ("app-long", &usual, "1h"), ("app-slow", "2m", "1h")] {
            let create = r#"CREATE ROLE "{{name}}" LOGIN PASSWORD '{{password}}' VALID UNTIL '{{expiration}}'"#;
            write(
                &format!("database/roles/{role}"),
                &json!({"db_name": "pg", "creation_statements": create, "default_ttl": ttl, "max_ttl": most}),
            );
        }
    });
    "database/creds/app"
}

/// Whether this is a live token. Asked to look up an empty one, Vault would answer for the caller's own.
pub fn accepts_token(token: &str) -> bool {
    !token.is_empty() && call("POST", "auth/token/lookup", &json!({"token": token})).0 == 200
}

fn spawn_server(flags: &str) -> Pid {
    let server = std::env::var(OTHER_SERVER).unwrap_or("vault".into());
    let log = File::options()
        .create(true)
        .append(true)
        .open(format!("{FOLDER}/vault.log"))
        .unwrap();
    let line = format!("{server} server -config={FOLDER}/vault.json {flags}");
    let pid = command(&line, &[])
        .process_group(0)
        .stdout(log.try_clone().unwrap())
        .stderr(log)
        .spawn()
        .unwrap()
        .id();
    Pid::from_raw(pid.try_into().unwrap())
}

/// How often Vault has logged in a pod of this namespace.
pub fn logins_from(namespace: &str) -> usize {
    let log = fs::read_to_string(format!("{FOLDER}/vault-audit.log")).unwrap();
    let is_login = |entry: &Value| {
        api::text(&entry["request"]["path"]).ends_with("/login")
            && entry["response"]["auth"]["metadata"]["service_account_namespace"] == namespace
    };
    let entries = log
        .lines()
        .filter_map(|line| serde_json::from_str(line).ok());
    entries.filter(is_login).count()
}
