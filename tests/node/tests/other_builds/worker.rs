//! The wall between the core and the worker: what a worker can reach, and what its loss costs.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::signal::{Signal, kill};
use node_tests::agent::secrets_file;
use node_tests::{needs_identity, providers, stored, team};
use serde_json::{Value, json};
use testkit::api::{self, Namespace, Pod};
use testkit::daemon::{self, Daemon};
use testkit::frozen::Frozen;
use testkit::pod::*;
use testkit::vault::{self, PASSWORD, PASSWORD_FILE};
use testkit::{pause, status_field, until, until_true};

use crate::program;

fn with_password() -> Template {
    Template::new([idle("app")]).vault(&[PASSWORD_FILE])
}

/// Its lease falls due during the test, and has more time left then than a frozen worker is given.
fn with_lease(team: &Namespace) -> Pod {
    let path = format!("{}-slow", vault::database());
    let text = format!(r#"{{{{ with secret "{path}" }}}}{{{{ .LeaseID }}}}{{{{ end }}}}"#);
    let template = Template::new([idle("app")]).vault(&[("agent-inject-template-db", &text)]);
    let pod = team.pod("leased", &template);
    pod.reaches("app", "running");
    pod
}

fn last_renewal(pod: &Pod) -> Value {
    let lease = json!({"lease_id": stored(pod, "vault/0/db")});
    vault::call("PUT", "sys/leases/lookup", &lease).1["data"]["last_renewal"].clone()
}

/// It needs both clouds' identities, and has a sidecar to stop.
fn start_ordinary_job(team: &Namespace, name: &str) -> Pod {
    let containers = [
        needs_identity("main", "true"),
        sidecar("side", "--on exit:2"),
    ];
    let job = Template::new(containers).bookend("sidecars", "side");
    team.job(name, &job.azure().account("app"))
}

fn run_ordinary_job(team: &Namespace, name: &str) {
    assert_eq!(start_ordinary_job(team, name).end(), "Succeeded");
}

/// It can intrude. An earlier test's pods would start its worker, so another daemon clears them away first.
fn daemon_with_no_pods(config: Value) -> Daemon {
    let earlier = Daemon::start(json!({}));
    until_true("earlier pods to be cleared away", || {
        earlier.status()["pods"] == json!([])
    });
    drop(earlier);
    Daemon::spawn(config, &format!("{} run", program("example"))).ready()
}

fn worker_failures() -> u64 {
    daemon::status()["worker"]["failures"].as_u64().unwrap()
}

#[test]
fn the_worker_starts_when_it_is_needed_and_can_reach_nothing_of_the_node_or_of_another_pod() {
    let team = team("worker-wall");
    vault::start();
    daemon::allow_audiences();
    let daemon = daemon_with_no_pods(json!({}));
    run_ordinary_job(&team, "ordinary");
    assert_eq!(daemon.status()["worker"]["state"], "idle");

    let other = team.pod("other", &with_password());
    assert_eq!(secrets_file(&other, "password"), PASSWORD);
    let worker = daemon.worker().unwrap();
    for thread in fs::read_dir(format!("/proc/{worker}/task")).unwrap() {
        let thread = thread.unwrap().file_name().into_string().unwrap();
        let fields = ["Uid:", "Gid:", "NoNewPrivs:", "Seccomp:"];
        let found = fields.map(|name| status_field(&thread, name));
        assert_eq!(found, ["65534", "65534", "1", "2"]);
        for set in ["CapEff:", "CapPrm:", "CapInh:", "CapAmb:"] {
            assert_eq!(status_field(&thread, set), "0000000000000000", "{set}");
        }
        let stat = fs::read_to_string(format!("/proc/{thread}/stat")).unwrap();
        assert_eq!(stat.split(' ').nth(18), Some("10"), "its niceness");
    }
    assert!(!fs::exists(format!("/proc/{worker}/root/etc")).unwrap_or(false));

    let intruding = with_password().annotate("bookend.test/intrude", &other.uid);
    let intruder = team.pod("intruder", &intruding);
    assert_eq!(secrets_file(&intruder, "own"), "intruded");
    let attempts = until("the last attempt", || {
        let lines = daemon::lines(&intruder, "intruded").into_iter();
        let reasons: Vec<_> = lines
            .map(|line| api::text(&line["reason"]).to_owned())
            .collect();
        reasons
            .last()?
            .starts_with("have a listener")
            .then_some(reasons)
    });
    let succeeded = attempts.iter().filter(|line| !line.contains(" failed: "));
    assert_eq!(
        Vec::from_iter(succeeded),
        [
            "have /vault/secrets/own written SUCCEEDED",
            "have /vault/secrets/own read SUCCEEDED"
        ]
    );
    assert_eq!(attempts.len(), 31, "{attempts:#?}");
    assert_eq!(secrets_file(&other, "password"), PASSWORD);
}

#[test]
fn a_worker_that_freezes_dies_or_fills_its_memory_holds_up_only_the_pods_that_need_it() {
    let team = team("worker-loss");
    vault::start();
    daemon::allow_audiences();
    let variables_on = json!({"vault": {"env": {"enabled": true, "role": "app"}}});
    let daemon = daemon_with_no_pods(variables_on);
    let leased = with_lease(&team);
    let lease = stored(&leased, "vault/0/db");

    let frozen = Frozen::new(daemon.worker().unwrap());
    let app = providers::with_variables(idle("app"), &[("P", "vault:secret/data/app#password")]);
    let with_variable = providers::asking([app]);
    let waiting = [
        team.pod("file", &with_password()),
        team.pod("variable", &with_variable),
        team.pod(
            "endpoint",
            &Template::new([idle("app")]).endpoint().account("app"),
        ),
    ];
    let job = start_ordinary_job(&team, "beside-frozen");
    for pod in &waiting {
        pod.event("worker is away");
    }
    until_true("the frozen worker to be reported", || {
        daemon::metric("bookend_worker_failing", "") == 1.0
    });
    assert_eq!(job.end(), "Succeeded");
    assert_eq!(
        worker_failures(),
        0,
        "the Job has waited for the next worker"
    );
    until_true("the frozen worker to be replaced", || {
        worker_failures() == 1
    });
    drop(frozen);
    assert_eq!(secrets_file(&waiting[0], "password"), PASSWORD);
    waiting[1].reaches("app", "running");
    assert_eq!(waiting[1].exec("app", "echo $P").trim(), PASSWORD);
    waiting[2].reaches("app", "running");

    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) || worker_failures() < 6 {
                if let Some(worker) = daemon.worker() {
                    let _ = kill(worker, Signal::SIGKILL);
                }
                pause(0.05);
            }
        });
        let _ends_the_kills = Done(&is_done);
        run_ordinary_job(&team, "beside-killed");
    });

    until_true("a worker to be back", || {
        daemon.status()["worker"]["state"] == "running"
    });

    let filling = with_password().annotate("bookend.test/intrude", "memory");
    let filler = team.pod("filler", &filling);
    run_ordinary_job(&team, "beside-full");
    until_true("a worker to run out of memory", || {
        api::text(&daemon.status()["worker"]["lastFailure"]).contains("memory allocation")
    });
    team.delete(&format!("pods/{}", filler.name), Some(0));
    until_true("that pod to be forgotten", || {
        daemon::status_of(&filler).is_null()
    });

    let last = team.pod("last", &with_password());
    assert_eq!(secrets_file(&last, "password"), PASSWORD);
    until_true("the lease to be renewed", || {
        !last_renewal(&leased).is_null()
    });
    assert_eq!(stored(&leased, "vault/0/db"), lease);
    let requests = vault::requests_from("worker-loss");
    let leases = requests
        .iter()
        .filter(|path| path.starts_with("database/creds"));
    assert_eq!(leases.count(), 1);
    assert_eq!(
        vault::logins_from("worker-loss"),
        4,
        "one for each pod that has had a secret"
    );
    assert_eq!(daemon::metric("bookend_bare_containers", ""), 0.0);
}

/// Sets the flag when it is dropped, even by a panic.
struct Done<'a>(&'a AtomicBool);

impl Drop for Done<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}
