//! One of the soak's Jobs: what it asks for, and its run in a namespace of its own.

use std::time::{Duration, Instant};

use fastrand::Rng;
use node_tests::holds::{PORT, probed};
use node_tests::providers::{self, with_variables};
use node_tests::secrets::FOLDER;
use serde_json::{Value, json};
use testkit::api::{self, Namespace, Pod};
use testkit::node::{self, METADATA_ADDRESS};
use testkit::pod::*;
use testkit::secrets::{self, Store};
use testkit::{cloud, daemon, pause, until_true, vault};

use super::faults::{Fault, History};
use super::outcome::{BEFORE_SIDECAR, NO_IDENTITY, Outcome, SIGNALLED};

pub(super) const MAIN: &str = "main";
pub(super) const SIDECARS: [&str; 2] = ["side", "istio-proxy"];
const HUNG_AFTER: Duration = Duration::from_secs(400);
/// The Job controller adds up the restarts of all containers. One fault can fail each of three twice, which is its usual limit.
const MOST_RESTARTS: u32 = 30;
const BEHAVIOURS: [&str; 7] = [
    "exit:0",
    "exit:2",
    "exit:143 --linger 500",
    "raise",
    "nothing",
    "carry-on",
    "exit:1 --threads 8",
];

/// What a Job asks for, besides the identities of its ServiceAccount and the stop of its sidecars.
struct Features {
    secret_file: bool,
    secret_variable: bool,
    cloud_file: Option<Store>,
    cloud_variable: Option<Store>,
    endpoint: bool,
    wait: bool,
}

impl Features {
    fn main_script(&self, name: &str, work_seconds: u8) -> String {
        let tokens = [
            "AZURE_FEDERATED_TOKEN_FILE",
            "AWS_WEB_IDENTITY_TOKEN_FILE",
            "GOOGLE_APPLICATION_CREDENTIALS",
            "ACME_TOKEN_FILE",
        ];
        let mut steps = vec![format!("trap 'exit {SIGNALLED}' TERM")];
        if self.wait {
            steps.push(format!(
                "wget -qO /dev/null http://127.0.0.1:{PORT} || exit {BEFORE_SIDECAR}"
            ));
        }
        let mut require = |test: String| steps.push(format!("test {test} || exit {NO_IDENTITY}"));
        for token in tokens {
            require(format!(r#"-s "${token}""#));
        }
        if self.secret_file {
            require("-s /vault/secrets/password".into());
        }
        if self.secret_variable {
            require(format!(r#""$PASSWORD" = {}"#, vault::PASSWORD));
        }
        if self.cloud_file.is_some() {
            require(format!(r#""$(cat {FOLDER}/key)" = {name}"#));
        }
        if self.cloud_variable.is_some() {
            require(format!(r#""$KEY" = {name}"#));
        }
        if self.endpoint {
            let url =
                format!("http://{METADATA_ADDRESS}/metadata/identity/oauth2/token?resource=r");
            steps.push(format!(
                "until wget -qO /dev/null '{url}'; do sleep 1; done"
            ));
        }
        steps.push(format!("sleep {work_seconds} & wait $!"));
        steps.join("; ")
    }
}

/// It is the name of the Job's namespace, of its identities, and of its secrets' owner, and the value of those.
fn name(number: usize) -> String {
    format!("soak-{number}")
}

/// Half of the time, it is none.
fn some_store(rng: &mut Rng) -> Option<Store> {
    Store::ALL.get(rng.usize(..6)).copied()
}

pub(super) fn template(number: usize, rng: &mut Rng) -> Template {
    let name = name(number);
    let features = Features {
        secret_file: rng.bool(),
        secret_variable: rng.u8(..3) == 0,
        cloud_file: some_store(rng),
        cloud_variable: some_store(rng),
        endpoint: rng.u8(..4) == 0,
        wait: rng.bool(),
    };
    let mut variables = Vec::new();
    if features.secret_variable {
        variables.push(("PASSWORD", "vault:secret/data/app#password"));
    }
    let reference = features
        .cloud_variable
        .map(|store| store.put(&name, "variable", &name));
    if let Some(reference) = &reference {
        variables.push(("KEY", reference));
    }
    let main = with_variables(
        shell(MAIN, &features.main_script(&name, rng.u8(..3))),
        &variables,
    );
    let behaviour = BEHAVIOURS[rng.usize(..BEHAVIOURS.len())];
    let mut side = sidecar("side", &format!("--on {behaviour}"));
    if features.wait {
        let flags = format!("--on {behaviour} --listen {PORT} --after 1500");
        side = probed(
            sidecar("side", &flags),
            json!({"tcpSocket": {"port": PORT}}),
        );
    }
    let mut containers = vec![main, side];
    if !features.wait && rng.u8(..4) == 0 {
        containers.push(sidecar("istio-proxy", ""));
    }
    rng.shuffle(&mut containers);

    let policy = if rng.bool() { "Never" } else { "OnFailure" };
    let mut template = Template::new(containers)
        .spec(json!({"restartPolicy": policy, "shareProcessNamespace": rng.bool()}))
        .azure()
        .account("app")
        .bookend("sidecars", "side")
        .bookend("stop-timeout", "3s")
        .bookend("vault-env", &features.secret_variable.to_string())
        .bookend("secret-env", &reference.is_some().to_string())
        .bookend("wait-for-sidecars", &features.wait.to_string());
    // Under an older containerd, this has to change nothing.
    if rng.bool() {
        template = template.kept_alive();
    }
    if features.secret_file {
        template = template.vault(&[vault::PASSWORD_FILE]);
    }
    if let Some(store) = features.cloud_file {
        template = template.bookend("secret-file.key", &store.put(&name, "file", &name));
    }
    if features.endpoint {
        template = template.endpoint();
    }
    template
}

/// The API server may be down, or may have taken an earlier try.
fn create(path: &str, object: &Value) {
    until_true("the API server", || {
        [201, 409].contains(&api::call("POST", path, Some(object)).0)
    });
}

fn has_unfinished_stop(pod: &Value) -> bool {
    let count = |message| daemon::lines(&Pod::of(pod), message).len();
    count("stopping") > count("stopped") + count("not stopped") + count("cannot stop it yet")
}

/// A sidecar's stop then depends on the daemon's life. One that kubelet restarts while no daemon runs gets no init.
fn may_be_traced(pod: &Value) -> bool {
    let is_kept_alive = pod["metadata"]["annotations"]["bookend.dev/keep-sidecars-alive"] == "true";
    let was_restarted = |name| api::container_status(pod, name)["restartCount"].as_u64() > Some(0);
    !is_kept_alive
        || !node::containerd_changes_commands()
        || SIDECARS.into_iter().any(was_restarted)
}

fn judge(pod: &Value, struck: &[Fault]) -> Outcome {
    let outcome = match Outcome::of(pod) {
        Outcome::FailedBecauseOfSidecar if has_unfinished_stop(pod) && may_be_traced(pod) => {
            Outcome::StopWasInFlightAtKill
        }
        other => other,
    };
    outcome.given(struck)
}

pub(super) fn run(number: usize, template: &Template, history: &History) -> Outcome {
    let name = name(number);
    let began = Instant::now();
    let role = secrets::role(&name);
    for identity in [&name, &role] {
        cloud::federate(identity, &name, "app");
    }
    create("/api/v1/namespaces", &json!({"metadata": {"name": name}}));
    let mut annotations: Value = providers::every_identity(&name).into_iter().collect();
    annotations[ROLE.0] = role.into();
    let team = Namespace(name.clone());
    create(
        &team.path("serviceaccounts"),
        &json!({"metadata": {"name": "app", "annotations": annotations}}),
    );
    let mut object = Namespace::job_object("job", template);
    if template.0["spec"]["restartPolicy"] == "OnFailure" {
        object["spec"]["backoffLimit"] = MOST_RESTARTS.into();
    }
    create(&team.path("jobs"), &object);

    let job = team.path("jobs/job");
    let has_ended = || api::get(&job).is_some_and(|job| api::job_outcome(&job).is_some());
    let pods = || api::items(&team.path("pods"));
    let (outcome, judged) = loop {
        pause(1.0);
        let ended = if has_ended() { pods() } else { Vec::new() };
        let struck = history.since(began);
        if let Some(worst) = ended.iter().map(|pod| judge(pod, &struck)).max() {
            break (worst, ended);
        }
        if began.elapsed() > HUNG_AFTER {
            break (Outcome::Hung, pods());
        }
    };
    if !outcome.is_sound() {
        println!("{outcome:?}: {name}, under {:?}", history.since(began));
        for pod in judged {
            let statuses = &pod["status"]["containerStatuses"];
            println!("{}: {statuses}", pod["metadata"]["name"]);
        }
    }
    let with_its_pods = json!({"propagationPolicy": "Background"});
    until_true("the API server", || {
        [200, 404].contains(&api::call("DELETE", &job, Some(&with_its_pods)).0)
    });
    // Nothing is left for it to delete.
    std::mem::forget(team);
    outcome
}
