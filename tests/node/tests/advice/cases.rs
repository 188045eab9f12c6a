//! Pods that work under Bookend, and pods that are broken in different ways.

use node_tests::holds::{self, tcp_side, waiting};
use node_tests::providers::{ACME_TOKEN, asking, every_identity, with_variables};
use node_tests::secrets::{FOLDER, add_reader, reading, with_files};
use serde_json::{Value, json};
use testkit::api::Namespace;
use testkit::pod::*;
use testkit::secrets::Store::{KeyVault, ParameterStore, SecretsManager};
use testkit::vault::{PASSWORD, PASSWORD_FILE};

/// What becomes of a pod under `enforce`. The test sees each on the node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    /// It finds what it has asked for, and goes on running.
    Runs,
    Completes,
    /// An event has this text.
    Refused(&'static str),
    /// It runs without what it has asked for.
    GoesWithout,
    /// Its main container ends, and the one called `side` does not.
    Hangs,
    Fails,
    Held,
    StuckInInit,
    Unscheduled,
}

impl Fate {
    pub fn is_sound(self) -> bool {
        matches!(self, Self::Runs | Self::Completes)
    }
}

pub struct Case {
    pub name: &'static str,
    pub fate: Fate,
    pub template: Template,
}

fn case(name: &'static str, fate: Fate, template: Template) -> Case {
    Case {
        name,
        fate,
        template,
    }
}

/// It logs `found` or `missing`, and goes on running.
fn looking_for(test: &str) -> Value {
    shell(
        "main",
        &format!("if {test}; then echo found; else echo missing; fi; exec /sidecar"),
    )
}

fn with_file(path: &str) -> Template {
    Template::new([looking_for(&format!("test -s {path}"))])
}

fn with_password(reference: &str) -> Value {
    let main = looking_for(&format!("test \"$VALUE\" = {PASSWORD}"));
    with_variables(main, &[("VALUE", reference)])
}

fn from_vault(annotations: &[(&str, &str)]) -> Template {
    with_file("/vault/secrets/password").vault(annotations)
}

fn job_with(name: &str) -> Template {
    Template::new([shell("main", "true"), sidecar(name, "--on exit:2")])
}

/// Also makes the ServiceAccounts and the secrets that they need.
pub fn all(team: &Namespace) -> Vec<Case> {
    team.account("every", &every_identity("every"));
    team.account("blank", &[]);
    team.account(
        "foreign",
        &[ROLE, ("eks.amazonaws.com/audience", "sts.example")],
    );
    let owner = add_reader(team);
    let groups = [
        identities(),
        vault_secrets(),
        cloud_secrets(&owner),
        sidecars(),
    ];
    groups.into_iter().flatten().collect()
}

fn identities() -> Vec<Case> {
    use Fate::*;
    let azure = || with_file(AZURE_TOKEN).account("app");
    let client_id = Template::new([looking_for(r#"test -n "$AZURE_CLIENT_ID""#)]);
    let google = Template::new([looking_for(r#"test -s "$GOOGLE_APPLICATION_CREDENTIALS""#)]);
    let role = json!({"env": [{"name": "ROLE", "value": "$(AWS_ROLE_ARN)"}]});
    let expands = with(looking_for(r#"test "$ROLE" = "$AWS_ROLE_ARN""#), role);
    let expiry = "azure.workload.identity/service-account-token-expiration";
    vec![
        case("plain", Runs, Template::new([looking_for("true")])),
        case("azure", Runs, azure().azure()),
        case("endpoint", Runs, azure().endpoint()),
        case("irsa", Runs, with_file(AWS_TOKEN).account("app")),
        case("google", Runs, google.account("every")),
        case("defined", Runs, with_file(ACME_TOKEN).account("every")),
        case(
            "audience",
            Refused("sts.example"),
            with_file(AWS_TOKEN).account("foreign"),
        ),
        case(
            "expiry",
            Refused(expiry),
            azure().azure().annotate(expiry, "soon"),
        ),
        case(
            "no-client-id",
            GoesWithout,
            client_id.azure().account("blank"),
        ),
        case(
            "misspelt-label",
            GoesWithout,
            azure().label("azure.workload.identity/used", "true"),
        ),
        case(
            "expands-early",
            GoesWithout,
            Template::new([expands]).account("app"),
        ),
        case(
            "windows",
            Unscheduled,
            azure()
                .azure()
                .spec(json!({"nodeSelector": {"kubernetes.io/os": "windows"}})),
        ),
    ]
}

fn vault_secrets() -> Vec<Case> {
    use Fate::*;
    let password_with = |key, value| from_vault(&[PASSWORD_FILE, (key, value)]);
    let template = |text| {
        from_vault(&[
            (PASSWORD_FILE.0, text),
            ("error-on-missing-key-password", "true"),
        ])
    };
    let certificate =
        r#"{{ with secret "pki/issue/any" "common_name=a" }}{{ .Data.certificate }}{{ end }}"#;
    let reference = "vault:secret/data/app#password";
    vec![
        case("file", Runs, from_vault(&[PASSWORD_FILE])),
        case(
            "once",
            Runs,
            password_with("agent-pre-populate-only", "true"),
        ),
        case("certificate", Runs, template(certificate)),
        case("variable", Runs, asking([with_password(reference)])),
        case(
            "no-such-role",
            Refused("invalid role name"),
            password_with("role", "nobody"),
        ),
        case(
            "denied",
            Refused("403"),
            from_vault(&[("agent-inject-secret-password", "secret/denied")]),
        ),
        case(
            "no-such-secret",
            Refused("404"),
            from_vault(&[("agent-inject-secret-password", "secret/none")]),
        ),
        case(
            "no-such-key",
            Refused("pasword"),
            template(r#"{{ (secret "secret/app").Data.data.pasword }}"#),
        ),
        case(
            "syntax",
            Refused("does not parse"),
            template("{{ with secret }"),
        ),
        case(
            "address",
            Refused("allowedAddresses"),
            password_with("service", "http://192.0.2.2"),
        ),
        case(
            "login",
            Refused("auth-type"),
            password_with("auth-type", "aws"),
        ),
        case(
            "misspelt-secret",
            GoesWithout,
            from_vault(&[("agent-inject-secrets-password", "secret/app")]),
        ),
        case(
            "variable-unasked",
            GoesWithout,
            Template::new([with_password(reference)]),
        ),
        case(
            "variable-key",
            Refused("has no key"),
            asking([with_password("vault:secret/data/app#other")]),
        ),
    ]
}

fn cloud_secrets(owner: &str) -> Vec<Case> {
    use Fate::*;
    let [managed, parameter, in_vault] =
        [SecretsManager, ParameterStore, KeyVault].map(|store| store.put(owner, "db", PASSWORD));
    let file = |reference: &str| {
        with_files(
            looking_for(&format!("test -s {FOLDER}/db")),
            &[("db", reference)],
        )
    };
    let foreign = SecretsManager.put(&format!("{owner}-other"), "db", PASSWORD);
    vec![
        case("secrets-manager", Runs, reading([with_password(&managed)])),
        case(
            "parameter-store",
            Runs,
            reading([with_password(&parameter)]),
        ),
        case("key-vault", Runs, reading([with_password(&in_vault)])),
        case("cloud-file", Runs, file(&in_vault)),
        case(
            "cloud-foreign",
            Refused("VALUE"),
            reading([with_password(&foreign)]),
        ),
        case(
            "cloud-absent",
            Refused("absent"),
            file(&KeyVault.reference(owner, "absent")),
        ),
        case(
            "cloud-unasked",
            GoesWithout,
            Template::new([with_password(&in_vault)]),
        ),
    ]
}

fn sidecars() -> Vec<Case> {
    use Fate::*;
    let marked = || job_with("side").bookend("sidecars", "side");
    let listens = holds::probed(
        sidecar("side", "--listen 8080"),
        json!({"tcpSocket": {"port": 8080}}),
    );
    let with_init = |script| json!({"initContainers": [shell("first", script)]});
    let needs_side = "until nc -z 127.0.0.1 8080; do sleep 5; done";
    vec![
        case("alone", Completes, Template::new([shell("main", "true")])),
        case("known", Completes, job_with("istio-proxy")),
        case("marked", Completes, marked()),
        case(
            "main-marked",
            Completes,
            job_with("side").bookend("main", "main"),
        ),
        case("delayed", Completes, marked().bookend("stop-delay", "1s")),
        case("native", Completes, job_with("side").with_native_sidecars()),
        case(
            "two-mains",
            Completes,
            Template::new([shell("main", "true"), shell("other", "true")]),
        ),
        case("with-init", Completes, marked().spec(with_init("true"))),
        case("waits", Completes, waiting([holds::main(), listens])),
        case(
            "idle-delay",
            Completes,
            Template::new([shell("main", "true")]).bookend("stop-delay", "1s"),
        ),
        case("unmarked", Hangs, job_with("side")),
        case("misspelt-key", Hangs, marked().bookend("stop-dealy", "1s")),
        case(
            "misspelt-name",
            Hangs,
            job_with("side").bookend("sidecars", "sied"),
        ),
        case(
            "times-out",
            Fails,
            waiting([holds::main(), tcp_side()]).bookend("start-timeout", "2s"),
        ),
        case("held", Held, waiting([holds::main(), tcp_side()])),
        case(
            "init-needs-side",
            StuckInInit,
            marked().spec(with_init(needs_side)),
        ),
    ]
}
