//! At a pod's end its sidecars go last, as native ones do. A stop of the sidecar alone is not held up.

use node_tests::keep_alive::*;
use serde_json::{Value, json};
use testkit::api::{self, Namespace, Pod};
use testkit::node::{self, Service};
use testkit::pod::*;
use testkit::{daemon, image, must, until, until_true};

use crate::{Alone, team};

/// It never fails. That it could makes the daemon look for the cause of a signal.
fn liveness() -> Value {
    json!({"livenessProbe": {"tcpSocket": {"port": 5432}, "initialDelaySeconds": 3600}})
}

#[test]
fn at_a_deletion_where_a_plain_pod_loses_all() {
    let team = team("deletion");
    let template = draining(liveness()).spec(json!({"restartPolicy": "Always"}));
    let pods = beside_native(&team, &template);
    let plain = team.pod("plain", &template);
    until_running(&plain);
    let status = daemon::status_of(&pods[0]);
    assert_eq!(
        status["keepAlive"],
        "proxy is kept alive; shipper is kept alive"
    );
    team.delete("pods", None);
    pods.iter().for_each(assert_nothing_lost);
    assert_eq!(drained(&plain), (0, 0));
    let held = daemon::metric("bookend_sidecars_stopped_last_total", "\"deletion\"");
    assert_eq!(held, 2.0);
}

#[test]
fn at_a_drain() {
    let _alone = Alone::begin();
    let team = Namespace::new("drain");
    let pods = beside_native(&team, &draining(liveness()).label("drained", "true"));
    let name = node::NAME;
    must(&format!(
        "kubectl drain {name} --force --pod-selector=drained --timeout=100s"
    ));
    must(&format!("kubectl uncordon {name}"));
    pods.iter().for_each(assert_nothing_lost);
}

#[test]
fn at_the_pods_deadline() {
    let team = team("pod-deadline");
    let pods = beside_native(&team, &draining(liveness()));
    for pod in &pods {
        api::send(
            "PATCH",
            &pod.path(),
            &json!({"spec": {"activeDeadlineSeconds": 1}}),
        );
    }
    for pod in &pods {
        assert_nothing_lost(pod);
        assert_eq!(pod.get()["status"]["reason"], "DeadlineExceeded");
    }
}

#[test]
fn at_a_jobs_deadline() {
    let team = team("job-deadline");
    let template = draining(liveness());
    let jobs = [
        ("ours", template.clone().kept_alive()),
        ("native", template.with_native_sidecars()),
    ];
    let pods = jobs.map(|(name, template)| (name, team.job(name, &template)));
    for (name, pod) in &pods {
        until_running(pod);
        let deadline = json!({"spec": {"activeDeadlineSeconds": 1}});
        api::send("PATCH", &team.path(&format!("jobs/{name}")), &deadline);
    }
    for (name, pod) in &pods {
        assert_nothing_lost(pod);
        assert_eq!(team.outcome(name), "Failed");
    }
}

/// As at a node's shutdown, kubelet stops the containers before the API server hears of it.
#[test]
fn at_an_eviction_by_kubelet() {
    let _alone = Alone::begin();
    let team = Namespace::new("pressure");
    // Under pressure, a kubelet that starts kills a pod with no request at once.
    let request = json!({"resources": {"requests": {"cpu": "10m"}}});
    let pods = beside_native(&team, &draining(request));
    let kubelet = Service("kubelet");
    kubelet.stop();
    kubelet.start(
        "--eviction-soft=memory.available<99.999% --eviction-soft-grace-period=memory.available=1s \
         --eviction-max-pod-grace-period=600",
    );
    pods.iter().for_each(until_over);
    kubelet.restart();
    until_true("the pressure to end", || {
        let node = api::get(&format!("/api/v1/nodes/{}", node::NAME));
        node.is_some_and(|node| node["spec"]["taints"].is_null())
    });
    for pod in &pods {
        pod.event("The node was low on resource");
        assert_nothing_lost(pod);
    }
}

/// Seconds since 1970. A finalizer would not keep the log, so this reads it while the pod is there.
fn signalled_at(pod: &Pod, container: &str) -> f64 {
    let nanoseconds = until("the signal", || {
        let log = pod.log(container);
        log.split_once("SIGTERM at ")?.1.trim().parse::<f64>().ok()
    });
    nanoseconds / 1e9
}

#[test]
fn in_the_catalogues_order_and_with_its_delays() {
    let team = team("order");
    let containers = [
        sidecar("istio-proxy", "--linger 5000"),
        sidecar("fluent-bit", "--linger 1000"),
        sidecar("main", "--linger 2000"),
    ];
    let spec = json!({"restartPolicy": "Always", "terminationGracePeriodSeconds": LONG_GRACE});
    let pod = team.pod("pod", &Template::new(containers).spec(spec).kept_alive());
    let names = ["main", "fluent-bit", "istio-proxy"];
    names.iter().for_each(|name| pod.logs(name, "ready"));
    team.delete("pods", None);
    let [main, shipper, proxy] = names.map(|name| signalled_at(&pod, name));
    // A shipper has a delay of 5 s.
    assert!(shipper - main >= 2.0 + 4.99, "{}", shipper - main);
    assert!(proxy - shipper >= 1.0, "{}", proxy - shipper);
    until_over(&pod);
}

#[test]
fn shortly_before_the_end_if_the_main_uses_the_whole_grace_period() {
    let team = team("last-call");
    let containers = [sidecar("main", "--on carry-on"), sidecar("side", "")];
    let template = with_output(containers).kept_alive();
    let pod = team.pod("pod", &template);
    pod.logs("main", "ready");
    pod.logs("side", "ready");
    // The deletion's own period counts, and not the pod's.
    team.delete("pods/pod", Some(10));
    let waited = -signalled_at(&pod, "main") + signalled_at(&pod, "side");
    assert!((7.0..9.5).contains(&waited), "{waited}");
}

#[test]
fn a_stop_of_the_sidecar_alone_is_not_held_up() {
    let team = team("alone");
    let failing = json!({"tcpSocket": {"port": 1}, "initialDelaySeconds": 2, "periodSeconds": 1, "failureThreshold": 1});
    let resizable = json!({
        "resources": {"requests": {"cpu": "10m"}},
        "resizePolicy": [{"resourceName": "cpu", "restartPolicy": "RestartContainer"}],
    });
    let cases = [
        ("liveness", json!({"livenessProbe": failing})),
        ("startup", json!({"startupProbe": failing})),
        ("resize", resizable),
        ("image", json!({})),
    ];
    let pods = cases.map(|(name, more)| {
        let template = with_output([sidecar("main", ""), with(sidecar("side", ""), more)]);
        team.pod(
            name,
            &template
                .spec(json!({"restartPolicy": "Always"}))
                .kept_alive(),
        )
    });
    pods[2..].iter().for_each(|pod| pod.logs("side", "ready"));
    let larger = json!({"name": "side", "resources": {"requests": {"cpu": "20m"}}});
    let patch = json!({"spec": {"containers": [larger]}});
    must(&format!(
        "kubectl -n alone patch pod resize --subresource resize --patch {patch}"
    ));
    let other = "bookend.test/sidecar:other";
    must(&format!(
        "ctr -n k8s.io images tag --force {} {other}",
        image::SIDECAR
    ));
    must(&format!(
        "kubectl -n alone set image pod/image side={other}"
    ));
    for (pod, cause) in pods.iter().zip(["liveness", "startup", "resized", "image"]) {
        until_true("a restart", || {
            pod.status("side")["restartCount"].as_u64() > Some(0)
        });
        let reason = daemon::logged(pod, "passing the stop signal on");
        assert!(reason.contains(cause), "{reason}");
        assert_eq!(
            daemon::lines(pod, "holding the stop signal"),
            [Value::Null; 0]
        );
        pod.assert_undisturbed("main");
    }
}
