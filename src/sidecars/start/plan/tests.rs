use super::*;
use crate::model::pod::tests::from_yaml;

/// A Job's pod that asks for the wait. The arguments are more of its annotations, of `main` and of `side`.
fn pod(annotations: &str, main: &str, side: &str) -> Pod {
    from_yaml(&format!(
        "{{metadata: {{annotations: {{{WAIT}: 'true', bookend.dev/sidecars: side, {annotations}}}}},
          spec: {{restartPolicy: Never, containers: [{{name: main, {main}}}, {{name: side, {side}}}]}}}}"
    ))
}

fn planned(pod: &Pod) -> WaitPlan {
    plan(
        pod,
        &from_yaml("catalogue: [{name: known, ready: 'tcp:9'}]"),
    )
    .unwrap()
}

#[test]
fn the_pod_has_the_last_word_on_whether_to_wait() {
    for (is_on_for_all, annotation, want) in [
        (false, None, false),
        (false, Some(" "), false),
        (false, Some("True"), true),
        (false, Some("ture"), true),
        (true, None, true),
        (true, Some("false"), false),
    ] {
        let mut pod = pod("", "", "");
        pod.metadata.annotations.remove(WAIT);
        let value = annotation.map(|value| (WAIT.into(), value.into()));
        pod.metadata.annotations.extend(value);
        let config = from_yaml(&format!("waitForSidecars: {is_on_for_all}"));
        assert_eq!(plan(&pod, &config).is_some(), want, "{annotation:?}");
    }
    for config in ["enabled: false", "namespaces: {include: [other]}"] {
        let wait = plan(&pod("", "", ""), &from_yaml(config)).unwrap().wait;
        assert!(wait.unwrap_err().starts_with("sidecars."), "{config}");
    }
}

#[test]
fn only_mains_wait_and_only_for_sidecars() {
    let mut pod = pod("bookend.dev/ignore: other", "", "");
    pod.spec.containers.push(from_yaml("name: other"));
    pod.spec.init_containers.push(from_yaml("name: init"));
    let wait = planned(&pod).wait.unwrap();
    assert_eq!(wait.mains, ["main"]);
    assert_eq!(wait.sidecars.len(), 1);
    assert_eq!(wait.timeout, Duration::from_secs(300));

    pod.spec.containers.remove(1);
    assert_eq!(planned(&pod).wait.unwrap_err(), "the pod has no sidecar");
}

#[test]
fn the_first_criterion_that_a_sidecar_has_decides() {
    let post_start = "lifecycle: {postStart: {sleep: {seconds: 1}}}";
    let readiness = format!("{post_start}, readinessProbe: {{tcpSocket: {{port: 2}}}}");
    let startup = format!("{readiness}, startupProbe: {{grpc: {{port: 1}}}}");
    let check = "bookend.dev/ready.side: 'tcp:3'";
    for (annotation, side, want) in [
        ("", "", Criterion::Running),
        ("", post_start, Criterion::PostStart),
        ("", &readiness, Criterion::ReadinessProbe),
        ("", &startup, Criterion::StartupProbe),
        (check, &startup, Criterion::Annotation),
    ] {
        let mut pod = pod(annotation, "", side);
        pod.slim();
        assert_eq!(planned(&pod).wait.unwrap().sidecars[0].criterion, want);
    }
    for (side, want) in [
        (post_start, Criterion::Catalogue),
        (&readiness, Criterion::ReadinessProbe),
    ] {
        let mut pod = pod("", "", side);
        pod.spec.containers[1].name = "known".into();
        assert_eq!(planned(&pod).wait.unwrap().sidecars[0].criterion, want);
    }
}

#[test]
fn a_known_sidecar_has_a_check_and_only_daprs_comes_before_a_probe() {
    let probe = "readinessProbe: {httpGet: {port: 3501}}";
    for (sidecar, want) in [
        ("cloudsql-proxy".to_owned(), Criterion::Listening),
        (
            format!("cloudsql-proxy, {probe}"),
            Criterion::ReadinessProbe,
        ),
        ("side, image: envoyproxy/envoy".into(), Criterion::Listening),
        (
            "side, image: envoyproxy/envoy, command: [sleep]".into(),
            Criterion::Running,
        ),
        ("istio-proxy".into(), Criterion::Catalogue),
        (format!("daprd, {probe}"), Criterion::Catalogue),
    ] {
        let mut pod = pod("dapr.io/sidecar-injected: 'true'", "", "");
        pod.spec.containers[1] = from_yaml(&format!("{{name: {sidecar}}}"));
        pod.slim();
        assert_eq!(
            planned(&pod).wait.unwrap().sidecars[0].criterion,
            want,
            "{sidecar}"
        );
    }
}

#[test]
fn a_probe_keeps_its_port_its_delay_and_its_timeout() {
    let side = "ports: [{name: db, containerPort: 5432}],
                startupProbe: {tcpSocket: {port: db}, initialDelaySeconds: 2}";
    let want = Test {
        action: Action::Call {
            host: String::new(),
            port: 5432,
            protocol: Protocol::Tcp,
        },
        initial_delay: Duration::from_secs(2),
        timeout: Duration::from_secs(1),
    };
    let wait = planned(&pod("", "", side)).wait.unwrap();
    assert_eq!(wait.sidecars[0].checked_by, CheckedBy::Bookend(want));
}

#[test]
fn a_probe_that_bookend_cannot_run_is_left_to_kubelet() {
    for (probe, want_mistake) in [
        (
            "httpGet: {host: example.com, port: 80}",
            "not the pod itself",
        ),
        (
            "tcpSocket: {host: 192.0.2.1, port: 80}",
            "not the pod itself",
        ),
        ("tcpSocket: {port: nameless}", "has no port"),
        ("tcpSocket: {port: 80}, successThreshold: 2", ""),
        ("exec: {command: [ping, '-p$(PORT)']}", ""),
    ] {
        let side = format!("env: [{{name: PORT}}], readinessProbe: {{{probe}}}");
        let WaitPlan { wait, mistakes } = planned(&pod("", "", &side));
        assert_eq!(
            wait.unwrap().sidecars[0].checked_by,
            CheckedBy::Kubelet,
            "{probe}"
        );
        assert_eq!(mistakes.is_empty(), want_mistake.is_empty(), "{probe}");
        assert!(mistakes.concat().contains(want_mistake), "{mistakes:?}");
    }
}

#[test]
fn a_bad_annotation_is_reported_and_only_a_bad_check_refuses() {
    for (annotation, want, is_refused) in [
        ("start-timeout: soon", "is not a duration", false),
        ("start-timeout: '0'", "over 0", false),
        ("start-timeout: 25h", "at most 24h", false),
        ("ready.main: 'tcp:80'", "names no sidecar", false),
        ("ready.side: yes please", "is not a check", true),
        (
            "ready.side: 'tcp://192.0.2.1:80'",
            "not the pod itself",
            true,
        ),
    ] {
        let WaitPlan { wait, mistakes } =
            planned(&pod(&format!("bookend.dev/{annotation}"), "", ""));
        let wait = wait.unwrap();
        assert!(mistakes.concat().contains(want), "{mistakes:?}");
        assert_eq!(wait.timeout, DEFAULT_TIMEOUT);
        assert_eq!(wait.bars_hook.is_some(), is_refused, "{annotation}");
    }
}

#[test]
fn the_hook_is_barred_where_kubelet_would_act_on_a_held_container() {
    let probe = "{tcpSocket: {port: 1}}";
    let server = "restartPolicy: Always";
    for (main, want) in [
        (String::new(), None),
        (format!("readinessProbe: {probe}"), None),
        (format!("livenessProbe: {probe}"), Some("liveness")),
        (format!("startupProbe: {probe}"), Some("startup")),
        ("lifecycle: {postStart: {}}".into(), Some("postStart")),
        (
            "securityContext: {seccompProfile: {type: RuntimeDefault}}".into(),
            None,
        ),
        (
            "securityContext: {seccompProfile: {type: Localhost}}".into(),
            Some("profile"),
        ),
        (server.into(), Some("counting as Ready")),
        (format!("{server}, readinessProbe: {probe}"), None),
    ] {
        let mut pod = pod("bookend.dev/ready.side: '80'", &main, "");
        pod.slim();
        let found = planned(&pod).wait.unwrap().bars_hook;
        assert_eq!(found.is_some(), want.is_some(), "{main}");
        assert!(found.unwrap_or_default().contains(want.unwrap_or_default()));
    }
}

#[test]
fn the_waits_annotations_do_not_keep_sidecars_from_being_stopped() {
    let pod = pod(
        "bookend.dev/start-timeout: soon, bookend.dev/ready.x: y",
        "",
        "",
    );
    assert_eq!(classify(&pod, &config::Sidecars::default()).hands_off, None);
}
