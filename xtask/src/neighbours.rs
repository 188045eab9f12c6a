//! Ten pods that each press on another of Bookend's limits. They outlast the soak's faults.

use std::io::Write;
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};
use node_tests::agent;
use serde_json::{Value, json};
use testkit::api::{self, Namespace, Pod};
use testkit::node::METADATA_ADDRESS;
use testkit::pod::{Template, idle, shell, with};
use testkit::server::Client;
use testkit::{pause, vault};

const NEIGHBOURS: usize = 10;
/// The share of one core that each caller gets.
const CALLERS_SHARE: f64 = 0.04;
/// By then the pods have used up their bursts.
const WARM_UP_SECONDS: f64 = 10.0;
const LISTENER: &str = "127.0.0.1:8200";

/// Repeats `call` until `is_over`, within the callers' share of processor time.
fn repeat(is_over: &AtomicBool, mut call: impl FnMut()) {
    let used = || Duration::from(clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap());
    let began = Instant::now();
    let used_before = used();
    while !is_over.load(Ordering::Relaxed) {
        call();
        let earned_at = (used() - used_before).div_f64(CALLERS_SHARE);
        std::thread::sleep(earned_at.saturating_sub(began.elapsed()));
    }
}

/// Sends requests with no pause, whatever the answers are.
fn flood(pod: &Pod, address: &str, path: &str, is_over: &AtomicBool) {
    pod.in_network("app", || {
        let mut client = None;
        repeat(is_over, || {
            let known = client.take().or_else(|| Client::connect(address).ok());
            client = known.and_then(|mut known| known.get(path, "").is_ok().then_some(known));
        });
    });
}

/// Holds all the connections that the pod may have, each with a request that never ends.
fn stall(pod: &Pod, address: &str, beginning: &str, is_over: &AtomicBool) {
    let open = |_| {
        let mut stream = TcpStream::connect(address).ok()?;
        stream
            .set_write_timeout(Some(Duration::from_secs(1)))
            .ok()?;
        stream.write_all(beginning.as_bytes()).ok()?;
        Some(stream)
    };
    pod.in_network("app", || {
        repeat(is_over, || {
            let _streams: Vec<_> = (0..64).filter_map(open).collect();
            pause(4.0);
        });
    });
}

fn listening() -> Template {
    Template::new([idle("app")]).vault(&[("agent-cache-enable", "true")])
}

fn with_endpoint() -> Template {
    Template::new([idle("app")]).endpoint().account("app")
}

/// The text of a template whose result changes with `agent::set_version`.
fn version(team: &Namespace) -> String {
    format!(r#"{{{{ (secret "secret/{}").Data.data.v }}}}"#, team.0)
}

fn each_second(template: Template) -> Template {
    template.vault(&[("template-static-secret-render-interval", "1s")])
}

fn renders(team: &Namespace) -> Template {
    let work =
        r#"{{ range loop 300 }}{{ range loop 300 }}{{ $_ := sha256Hex "a" }}{{ end }}{{ end }}"#;
    let text = version(team) + work;
    each_second(Template::new([idle("app")])).vault(&[("agent-inject-template-a", &text)])
}

fn signals(team: &Namespace) -> Template {
    let words: Vec<_> = (0..40).map(|number| format!("w{number}x")).collect();
    let script = format!("while :; do sleep 600; done # {}", words.join(" "));
    let user = json!({"securityContext": {"runAsUser": 1000}});
    let mut template = agent::reloading(team, "", vec![with(shell("app", &script), user)]);
    for word in &words {
        template = template.vault(&[
            (&format!("agent-inject-template-{word}"), &version(team)),
            (
                &format!("agent-inject-command-{word}"),
                &format!("pkill -CONT -f {word}"),
            ),
        ]);
    }
    template
}

fn reads_large_secret() -> Template {
    let large = json!({"data": {"v": "x".repeat(900_000)}});
    vault::write("secret/data/neighbours-large", &large);
    let file = ("agent-inject-secret-large", "secret/neighbours-large");
    each_second(Template::new([idle("app")])).vault(&[file])
}

fn reads_objects(team: &Namespace) -> Template {
    let names: Vec<_> = (0..40).map(|number| format!("object-{number}")).collect();
    let mount = |name| json!({"name": name, "mountPath": format!("/{name}")});
    let mounts: Vec<_> = names.iter().map(mount).collect();
    let volume = |name: &String| {
        let secret = json!({"metadata": {"name": name}, "stringData": {"k": "v"}});
        api::call("POST", &team.path("secrets"), Some(&secret));
        json!({"name": name, "secret": {"secretName": name}})
    };
    let volumes: Vec<_> = names.iter().map(volume).collect();
    let read = |name| format!(r#"{{{{ file "/{name}/k" }}}}"#);
    let text: String = names.iter().map(read).collect();
    each_second(Template::new([with(
        idle("app"),
        json!({"volumeMounts": mounts}),
    )]))
    .vault(&[
        ("agent-copy-volume-mounts", "app"),
        ("agent-pre-populate", "false"),
        ("agent-inject-template-a", &text),
    ])
    .spec(json!({"volumes": volumes}))
}

/// Its sidecars are probed for as long as it lives. Kubelet's own probes of them are rare.
fn never_ready() -> Template {
    let probe = json!({"readinessProbe": {"tcpSocket": {"port": 1}, "periodSeconds": 3600}});
    let names = ["app", "b", "c", "d", "e", "f", "g", "h"];
    let sidecars = names.map(|name| with(idle(name), probe.clone()));
    Template::new(sidecars.into_iter().chain([idle("main")]))
        .bookend("sidecars", &names.join(","))
        .bookend("wait-for-sidecars", "true")
        .bookend("start-timeout", "1h")
}

/// Gives the pod a new version, with annotations close to the API server's limit.
fn relabel(pod: &Pod, round: u32) {
    let annotation = |number| {
        (
            format!("example.com/k{number}"),
            Value::from(format!("{round:0100}")),
        )
    };
    let annotations = serde_json::Map::from_iter((0..1500).map(annotation));
    let patch = json!({"metadata": {"annotations": annotations}});
    api::call("PATCH", &pod.path(), Some(&patch));
}

pub(crate) fn start_all(team: &Namespace, templates: [Template; NEIGHBOURS]) -> [Pod; NEIGHBOURS] {
    let mut number = 0;
    let pods = templates.map(|template| {
        number += 1;
        team.pod(&format!("n{number}"), &template)
    });
    for pod in &pods {
        pod.reaches("app", "running");
    }
    pods
}

pub(crate) fn beside_pressing<T>(team: &Namespace, measure: impl FnOnce() -> T) -> T {
    agent::set_version(team, "0");
    let [at_listener, at_endpoint, headers, bodies, relabelled, ..] = start_all(
        team,
        [
            listening(),
            with_endpoint(),
            with_endpoint(),
            listening(),
            Template::new([idle("app")]).azure().account("app"),
            renders(team),
            signals(team),
            reads_large_secret(),
            reads_objects(team),
            never_ready(),
        ],
    );
    let token = "/metadata/identity/oauth2/token?resource=r";
    let put = "PUT /v1/secret/data/a HTTP/1.1\r\nHost: a\r\nContent-Length: 1048576\r\n\r\nx";
    let is_over = &AtomicBool::new(false);
    std::thread::scope(|scope| {
        let large = "/v1/secret/data/neighbours-large";
        scope.spawn(|| flood(&at_listener, LISTENER, large, is_over));
        scope.spawn(|| flood(&at_endpoint, METADATA_ADDRESS, token, is_over));
        scope.spawn(|| stall(&headers, METADATA_ADDRESS, "GET / HTTP/1.1\r\nA: ", is_over));
        scope.spawn(|| stall(&bodies, LISTENER, put, is_over));
        scope.spawn(|| {
            let mut round = 0;
            repeat(is_over, || {
                round += 1;
                let next = json!({"data": {"v": round.to_string()}});
                vault::call("POST", &format!("secret/data/{}", team.0), &next);
                relabel(&relabelled, round);
                pause(1.0);
            });
        });
        pause(WARM_UP_SECONDS);
        let measured = measure();
        is_over.store(true, Ordering::Relaxed);
        measured
    })
}
