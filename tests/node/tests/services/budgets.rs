//! What a pod can make the daemon spend, beside an ordinary pod.

use std::collections::BTreeSet;
use std::fs;
use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::{Duration, Instant};

use node_tests::agent::{self, secret, secrets_file};
use node_tests::{needs_identity, team};
use serde_json::json;
use testkit::api::{self, Namespace, Pod};
use testkit::daemon::{self, Daemon};
use testkit::node::METADATA_ADDRESS;
use testkit::pod::{Template, idle, shell, with};
use testkit::server::Client;
use testkit::vault::{self, PASSWORD, PASSWORD_FILE};
use testkit::{WAIT_LIMIT, in_parallel, pause, until_true};

const LISTENER: &str = "127.0.0.1:8200";

fn listening() -> Template {
    Template::new([idle("app")]).vault(&[("agent-cache-enable", "true")])
}

/// It needs tokens, and a blocking thread for its endpoint.
fn ordinary_job(team: &Namespace) -> Pod {
    let job = Template::new([needs_identity("main", "true")]);
    team.pod("ordinary", &job.endpoint().account("app"))
}

fn processor_seconds(daemon: &Daemon) -> f64 {
    let ticks_of = |pid| {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
        let user_and_system = stat.split(' ').skip(13).take(2);
        user_and_system
            .map(|n| n.parse::<f64>().unwrap())
            .sum::<f64>()
    };
    daemon.processes().into_iter().map(ticks_of).sum::<f64>() / 100.0
}

fn flood(time: Duration) {
    let began = Instant::now();
    let paths = ["/agent/v1/cache-clear", "/v1/secret/data/budget-large"];
    in_parallel(16, paths.repeat(8), |path| {
        let mut client = Client::connect(LISTENER).unwrap();
        while began.elapsed() < time {
            let status = client.get(path, "").unwrap().status;
            assert!([200, 429].contains(&status), "{path}: {status}");
        }
    });
}

#[test]
fn a_flood_at_a_pods_listener_gets_a_share_of_one_core() {
    let team = team("budget-flood");
    vault::start();
    let daemon = Daemon::start(json!({}));
    let large = json!({"data": {"v": "x".repeat(300_000)}});
    vault::write("secret/data/budget-large", &large);
    let reads = ("agent-inject-secret-large", "secret/budget-large");
    let pod = team.pod("flood", &listening().vault(&[reads]));
    let written_at = || {
        let record = fs::metadata(pod.folder().join("vault-session.json")).unwrap();
        (record.mtime(), record.mtime_nsec())
    };
    pod.reaches("app", "running");

    let written_before = written_at();
    let used_before = processor_seconds(&daemon);
    let began = Instant::now();
    let ordinary = ordinary_job(&team);
    pod.in_network("app", || flood(Duration::from_secs(4)));
    let cores = (processor_seconds(&daemon) - used_before) / began.elapsed().as_secs_f64();
    println!("{cores} cores");
    let is_rewritten = written_at() != written_before;
    // The pod's share is 0.25. The rest is for TLS and for the ordinary Job.
    assert!(
        cores < 0.5 && !is_rewritten,
        "{cores} cores; rewritten: {is_rewritten}"
    );
    assert_eq!(ordinary.end(), "Succeeded");
}

/// Opens all the connections that a pod may have. Each sends a body that lacks its last byte.
fn stall(pod: &Pod, address: &str, path: &str) -> Vec<TcpStream> {
    const LENGTH: usize = 1 << 20;
    let head = format!("PUT {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {LENGTH}\r\n\r\n");
    let request = head + &"x".repeat(LENGTH - 1);
    let open = |_| {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(WAIT_LIMIT)).unwrap();
        // A request that is refused is not read to its end.
        let _ = stream.write_all(request.as_bytes());
        stream
    };
    pod.in_network("app", || (0..64).map(open).collect())
}

#[test]
fn bodies_that_never_end_hold_little_and_not_for_long() {
    let team = team("budget-bodies");
    vault::start();
    let daemon = Daemon::start(json!({}));
    let with_endpoint = Template::new([idle("app")]).endpoint().account("app");
    let at_listener = team.pod("listener", &listening());
    let at_endpoint = team.pod("endpoint", &with_endpoint);
    let ordinary = team.pod("ordinary", &listening());
    for pod in [&at_listener, &at_endpoint, &ordinary] {
        pod.reaches("app", "running");
    }

    let before = daemon.private_memory();
    let mut streams = stall(&at_listener, LISTENER, "/v1/secret/data/a");
    streams.extend(stall(&at_endpoint, METADATA_ADDRESS, "/metadata/instance"));
    let answer = ordinary.in_network("app", || {
        Client::connect(LISTENER)?.get("/v1/secret/data/app", "")
    });
    assert_eq!(answer.unwrap().json()["data"]["data"]["password"], PASSWORD);
    let growth = daemon.private_memory() - before;
    assert!(growth < 40.0, "{growth} MB");

    let status_of = |mut stream: TcpStream| {
        let mut start = [0; 12];
        stream.read_exact(&mut start).ok()?;
        Some(String::from_utf8_lossy(&start[9..]).into_owned())
    };
    let statuses: BTreeSet<_> = streams.into_iter().filter_map(status_of).collect();
    assert_eq!(Vec::from_iter(statuses), ["408", "429"]);
}

#[test]
fn many_files_of_one_secret_cost_one_read_in_each_interval() {
    let team = team("budget-reads");
    vault::start();
    let _daemon = Daemon::start(json!({}));
    let keys = || (0..40).map(|n| format!("k{n}"));
    let values = |value: &str| {
        json!(serde_json::Map::from_iter(
            keys().map(|key| (key, value.into()))
        ))
    };
    let volume = secret(&team, "many", values("old"));
    let mut template = Template::new([idle("app")])
        .vault(&[
            ("agent-extra-secret", "many"),
            ("template-static-secret-render-interval", "5s"),
        ])
        .spec(json!({"volumes": [volume]}));
    for key in keys() {
        let text = format!(r#"{{{{ file "/vault/custom/{key}" }}}}"#);
        template = template.vault(&[(&format!("agent-inject-template-{key}"), &text)]);
    }
    let began = Instant::now();
    let pod = team.pod("app", &template);
    let ordinary = ordinary_job(&team);
    assert_eq!(secrets_file(&pod, "k39"), "old");
    let change = json!({"stringData": values("new")});
    api::send("PATCH", &team.path("secrets/many"), &change);
    until_true("every file to change", || {
        secrets_file(&pod, "*") == "new".repeat(40)
    });

    let calls = api::calls_by_bookend().into_iter();
    let reads = calls
        .filter(|call| call["objectRef"]["name"] == "many" && call["responseStatus"]["code"] == 200)
        .count();
    let intervals = began.elapsed().as_secs_f64() / 4.0;
    assert!(
        (2.0..=intervals + 2.0).contains(&(reads as f64)),
        "{reads} reads"
    );
    assert_eq!(ordinary.end(), "Succeeded");
}

#[test]
fn the_nodes_volumes_have_a_limit_that_keeps_no_ordinary_pod_from_its_file() {
    let team = team("budget-files");
    agent::set_version(&team, "1");
    let _daemon = Daemon::start(json!({}));
    let changing = agent::reloading(&team, "", vec![idle("app")])
        .vault(&[("agent-run-as-same-user", "false")]);
    let hoarders: Vec<_> = (0..9)
        .map(|n| team.pod(&format!("hoarder-{n}"), &changing))
        .collect();
    for pod in &hoarders {
        pod.reaches("app", "running");
        fs::write(pod.folder().join("vault/0/old"), vec![1; 15 << 20]).unwrap();
    }
    agent::set_version(&team, "2");
    let is_refused = |pod: &Pod| {
        api::text(&daemon::status_of(pod)["lastProblem"]).contains("134217728 bytes of files")
    };
    until_true("the last hoarder to be refused", || {
        hoarders.iter().any(is_refused)
    });

    let ordinary = team.pod(
        "ordinary",
        &Template::new([idle("app")]).vault(&[PASSWORD_FILE]),
    );
    assert_eq!(secrets_file(&ordinary, "password"), PASSWORD);
    for pod in &hoarders {
        fs::remove_file(pod.folder().join("vault/0/old")).unwrap();
    }
}

#[test]
fn a_pods_signals_wait_their_turn_and_another_pods_do_not() {
    let team = team("budget-signals");
    agent::set_version(&team, "1");
    let _daemon = Daemon::start(json!({}));
    let words: Vec<_> = (0..80).map(|n| format!("w{n}x")).collect();
    let script = format!(
        "echo ready; while :; do sleep 1; done # {}",
        words.join(" ")
    );
    let app = with(
        shell("app", &script),
        json!({"securityContext": {"runAsUser": 1000}}),
    );
    let mut greedy = agent::reloading(&team, "", vec![app]);
    let text = format!(r#"{{{{ (secret "secret/{}").Data.data.v }}}}"#, team.0);
    for word in &words {
        let command = format!("pkill -CONT -f {word}");
        greedy = greedy.vault(&[
            (&format!("agent-inject-template-{word}"), &text),
            (&format!("agent-inject-command-{word}"), &command),
        ]);
    }
    let greedy = team.pod("greedy", &greedy);
    let app = agent::reloader("app", 1000);
    let ordinary = team.pod(
        "ordinary",
        &agent::reloading(&team, "pkill -HUP reloader", vec![app]),
    );
    greedy.logs("app", "ready");
    ordinary.logs("app", "ready");

    let began = Instant::now();
    let sent = || daemon::lines(&greedy, "ran the file's command").len();
    agent::set_version(&team, "2");
    until_true("the burst of signals", || sent() > 30);
    agent::set_version(&team, "3");
    ordinary.logs("app", "reloaded 3");
    pause(2.0);
    let sent = sent() as f64;
    assert!(
        sent <= 31.0 + began.elapsed().as_secs_f64(),
        "{sent} signals"
    );
    assert!(daemon::metric("bookend_budget_reached_total", "signals") > 0.0);
}

#[test]
fn a_name_server_that_never_answers_holds_up_only_the_pods_that_need_it() {
    const ADDRESS: &str = "http://vault.silent.test:8200";
    let team = team("budget-names");
    vault::start();
    daemon::allow_audiences();
    let name_server = UdpSocket::bind("127.0.0.53:53").unwrap();
    let settings = "nameserver 127.0.0.53\noptions timeout:30 attempts:5\n";
    fs::write("/run/silent.conf", settings).unwrap();
    let script = "#!/bin/sh\nmount --bind /run/silent.conf /etc/resolv.conf && exec \"$@\"\n";
    fs::write("/run/silenced", script).unwrap();
    fs::set_permissions("/run/silenced", fs::Permissions::from_mode(0o755)).unwrap();
    let _daemon = Daemon::spawn(
        json!({"vault": {"allowedAddresses": [ADDRESS]}}),
        "unshare -m --propagation slave /run/silenced bookend run",
    )
    .ready();
    let annotations = [
        ("service", ADDRESS),
        ("agent-pre-populate", "false"),
        ("agent-cache-use-auto-auth-token", "false"),
    ];
    let pod = team.pod("silent", &listening().vault(&annotations));
    let ask = |_| {
        let mut stream = TcpStream::connect(LISTENER).unwrap();
        let request = b"GET /v1/sys/health HTTP/1.1\r\nHost: a\r\n\r\n";
        stream.write_all(request).unwrap();
        stream
    };
    let _waiting: Vec<_> = pod.in_network("app", || (0..32).map(ask).collect());
    pause(1.0);

    name_server.set_nonblocking(true).unwrap();
    let queries = std::iter::from_fn(|| name_server.recv_from(&mut [0; 512]).ok());
    let look_ups: BTreeSet<_> = queries.map(|(_, sender)| sender).collect();
    // One that takes long enough asks again.
    assert!((1..=5).contains(&look_ups.len()), "{look_ups:?}");
    let by_service = Template::new([idle("app")]).vault(&[PASSWORD_FILE]);
    let by_service = team.pod("by-service", &by_service);
    assert_eq!(ordinary_job(&team).end(), "Succeeded");
    assert_eq!(secrets_file(&by_service, "password"), PASSWORD);
}
