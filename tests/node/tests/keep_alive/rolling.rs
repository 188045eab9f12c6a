//! A rolling update under steady calls, with the real HAProxy and the real rsyslog.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::sync::Mutex;

use node_tests::keep_alive::{output, with_output};
use serde_json::{Value, json};
use testkit::api::{self, Namespace, Pod};
use testkit::node::ADDRESS;
use testkit::pod::*;
use testkit::server::{self, Response};
use testkit::{must, until_true};

use crate::Alone;

const DATABASE_PORT: u16 = 15432;
const COLLECTOR_PORT: u16 = 10514;
/// It calls the database through the proxy and logs a line, again and again. After its signal it has six calls left.
const APP: &str = r#"
    left=-1
    trap left=6 TERM
    for call in $(seq 10000); do
        if wget -qO /dev/null "127.0.0.1:5432/$UID/$call"; then echo ok; else echo FAILED; fi >>/out/calls
        echo "/$UID/$call" >>/out/log
        left=$((left - 1))
        test $left != 0 || exit 0
        sleep 0.5
    done"#;

static CALLS: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
static LINES: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

fn start_database_and_collector() {
    server::serve(&format!("{ADDRESS}:{DATABASE_PORT}"), false, |request| {
        CALLS.lock().unwrap().insert(request.path.clone());
        Response::new(200, "{}")
    });
    let collector = TcpListener::bind((ADDRESS, COLLECTOR_PORT)).unwrap();
    std::thread::spawn(move || {
        for stream in collector.incoming().flatten() {
            let lines = BufReader::new(stream).lines().map_while(Result::ok);
            std::thread::spawn(|| lines.for_each(|line| _ = LINES.lock().unwrap().insert(line)));
        }
    });
}

/// Both programs are Debian's, and use the machine's libraries.
fn app() -> Template {
    let folder = std::env::var("BOOKEND_PROXY_AND_SHIPPER").unwrap();
    let libraries = format!("{folder}/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let packaged = |name, config: String, command: &str, check: Value| {
        let script = format!(
            "echo '{config}' >/tmp/config; LD_LIBRARY_PATH={libraries} exec {folder}/usr/sbin/{command}"
        );
        let probe = with(
            check,
            json!({"periodSeconds": 1, "failureThreshold": 100, "timeoutSeconds": 30}),
        );
        with(shell(name, &script), json!({"startupProbe": probe}))
    };
    let proxy = packaged(
        "proxy",
        format!(
            "global\n maxconn 20\n nbthread 1\ndefaults\n timeout connect 30s\n timeout client 30s\n timeout server 30s\nlisten db\n bind :5432\n server db {ADDRESS}:{DATABASE_PORT}"
        ),
        // As in its own image. Without a master, it has no handler for its signal.
        "haproxy -W -db -f /tmp/config",
        json!({"tcpSocket": {"port": 5432}}),
    );
    let shipper = packaged(
        "shipper",
        format!(
            r#"global(workDirectory="/tmp") module(load="imfile")
               input(type="imfile" file="/out/log" tag="app")
               template(name="line" type="string" string="%msg%")
               action(type="omfwd" target="{ADDRESS}" port="{COLLECTOR_PORT}" protocol="tcp" template="line")"#
        ),
        &format!("rsyslogd -n -i /tmp/pid -f /tmp/config -M {libraries}/rsyslog"),
        json!({"exec": {"command": ["test", "-e", "/tmp/pid"]}}),
    );
    let mut template = with_output([proxy, shipper, shell("main", APP)]);
    let spec = &mut template.0["spec"];
    let paths = [&folder, "/lib", "/lib64"].into_iter();
    for (index, path) in paths
        .filter(|path| std::fs::exists(path).unwrap())
        .enumerate()
    {
        let name = format!("host-{index}");
        let volume = json!({"name": name, "hostPath": {"path": path}});
        spec["volumes"].as_array_mut().unwrap().push(volume);
        for sidecar in 0..2 {
            let mounts = spec["containers"][sidecar]["volumeMounts"].as_array_mut();
            mounts
                .unwrap()
                .push(json!({"name": name, "mountPath": path, "readOnly": true}));
        }
    }
    template
        .spec(json!({"restartPolicy": "Always"}))
        .bookend("wait-for-sidecars", "true")
}

/// Gives the calls that the replaced pods made, those that the database did not get, and the lines that were lost.
fn update(name: &str, replicas: usize, template: Template) -> [usize; 3] {
    let team = Namespace::new(name);
    let selector = json!({"matchLabels": {"app": "web"}});
    let spec = json!({"replicas": replicas, "selector": selector, "template": template.label("app", "web").0});
    team.create(
        "deployments",
        &json!({"metadata": {"name": "web"}, "spec": spec}),
    );
    let roll_out = || {
        must(&format!(
            "kubectl -n {name} rollout status deployment/web --timeout=300s"
        ))
    };
    roll_out();
    let old = Vec::from_iter(api::items(&team.path("pods")).iter().map(Pod::of));
    assert_eq!(old.len(), replicas);
    for pod in &old {
        let first = format!("/{}/1", pod.uid);
        until_true("a first line", || LINES.lock().unwrap().contains(&first));
    }
    must(&format!("kubectl -n {name} rollout restart deployment/web"));
    roll_out();
    until_true("the old pods to go", || {
        old.iter().all(|pod| pod.get().is_null())
    });

    let logs: String = old.iter().map(|pod| output(pod, "log").unwrap()).collect();
    let missing_in = |arrived: &Mutex<BTreeSet<String>>| {
        let arrived = arrived.lock().unwrap();
        logs.lines().filter(|call| !arrived.contains(*call)).count()
    };
    let failed = old
        .iter()
        .map(|pod| output(pod, "calls").unwrap().matches("FAILED").count());
    let counts = [
        logs.lines().count(),
        missing_in(&CALLS).max(failed.sum()),
        missing_in(&LINES),
    ];
    println!("{name}: {counts:?}");
    counts
}

#[test]
fn ten_replicas_lose_no_call_and_no_line() {
    let _alone = Alone::begin();
    start_database_and_collector();
    let [calls, lost_calls, lost_lines] = update("rolling-ours", 10, app().kept_alive());
    assert!(calls > 60);
    assert_eq!([lost_calls, lost_lines], [0, 0]);

    let [_, lost_calls, lost_lines] = update("rolling-native", 10, app().with_native_sidecars());
    assert_eq!([lost_calls, lost_lines], [0, 0]);

    let [_, lost_calls, lost_lines] = update("rolling-plain", 2, app());
    assert!(lost_calls > 0 && lost_lines > 0);
}
