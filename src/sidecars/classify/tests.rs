use super::*;
use crate::model::pod::tests::from_yaml;

fn roles(metadata: &str, containers: &str, config: &str) -> Roles {
    let containers: Vec<_> = containers
        .split(" + ")
        .map(|container| format!("{{name: {container}}}"))
        .collect();
    let spec = format!(
        "initContainers: [{{name: init}}], containers: [{}]",
        containers.join(",")
    );
    let config = config::parse(format!("sidecars: {{{config}}}").as_bytes()).unwrap();
    classify(
        &from_yaml(&format!("{{metadata: {{{metadata}}}, spec: {{{spec}}}}}")),
        &config.sidecars,
    )
}

/// A letter for each role, or `off`.
fn letters(roles: &Roles) -> String {
    let letters = roles
        .members
        .iter()
        .map(|member| format!("{:?}", member.kind).remove(0));
    if roles.hands_off.is_some() {
        "off".into()
    } else {
        letters.collect()
    }
}

fn own(annotation: &str) -> String {
    format!("annotations: {{bookend.dev/{annotation}}}")
}

#[test]
fn roles_follow_the_rules_in_their_order() {
    let argo = "labels: {workflows.argoproj.io/workflow: w}";
    for (metadata, containers, config, want) in [
        (
            "",
            "app + azwi-proxy + istio-proxy + vault-agent + other",
            "",
            "MSSSM",
        ),
        ("", "app + envoy", "", "MM"),
        ("labels: {osm-proxy-uuid: x}", "app + envoy", "", "MS"),
        (
            "annotations: {appmesh.k8s.aws/sidecarInjectorWebhook: disabled}",
            "app + envoy",
            "",
            "MM",
        ),
        (
            "annotations: {cloudsql.cloud.google.com/db: '1'}",
            "app + csql-ns-db",
            "",
            "MS",
        ),
        ("", "vault-agent", "", "off"),
        (&own("sidecars: ' b ; c, '"), "a + b + c", "", "MSS"),
        (&own("sidecars: 'a,b'"), "a + b", "", "off"),
        (
            &own("main: a"),
            "a + b + airflow-xcom-sidecar + gke-gcsfuse-sidecar + metrics-logger-and-collector",
            "",
            "MSMIM",
        ),
        (&own("main: istio-proxy"), "a + istio-proxy", "", "SM"),
        (&own("main: ''"), "a + b", "", "MM"),
        (
            &own("main: a, bookend.dev/sidecars: 'a, b'"),
            "a + b",
            "",
            "MS",
        ),
        (&own("ignore: istio-proxy"), "a + istio-proxy", "", "MI"),
        (&own("stop-sidecars: 'False'"), "a + istio-proxy", "", "off"),
        (&own("stop-sidecars: 'True'"), "a + istio-proxy", "", "MS"),
        (
            "annotations: {lemonade.com/sidecars: b, nrmitchi.com/sidecars: c, riskified.com/sidecars: d}",
            "a + b + c + d",
            "",
            "MSSS",
        ),
        (
            "annotations: {riskified.com/main_sidecars: b}",
            "a + b",
            "",
            "SM",
        ),
        (
            "",
            "a + b, env: [{name: KRUISE_TERMINATE_SIDECAR_WHEN_JOB_EXIT, value: 'True'}]",
            "",
            "MS",
        ),
        (
            "",
            "a + b, env: [{name: KRUISE_TERMINATE_SIDECAR_WHEN_JOB_EXIT, value: 'false'}]",
            "",
            "MM",
        ),
        (argo, "wait + migrate", "", "MM"),
        (argo, "supervisor + worker", "", "MM"),
        (
            "labels: {workflows.argoproj.io/workflow: w, workflows.argoproj.io/component: artifact-gc}",
            "main + injected",
            "",
            "MS",
        ),
        (
            "labels: {workflows.argoproj.io/workflow: w, workflows.argoproj.io/component: artifact-gc}",
            "wait + worker",
            "",
            "MM",
        ),
        (
            "annotations: {cloudsql.cloud.google.com/db: '1'}",
            "app + csql-migrate",
            "",
            "MM",
        ),
        ("", "app + fluent-bit, args: [-p, exit_on_eof=on]", "", "MM"),
        (
            "",
            "app + fluent-bit, args: [-p, exit_on_eof=off]",
            "",
            "MS",
        ),
        (
            "",
            "app + vault-agent, command: [vault, agent, -exit-after-auth]",
            "",
            "MM",
        ),
        (
            &own("main: app"),
            "app + logs, args: [-p, exit_on_eof=on]",
            "",
            "MM",
        ),
        (
            &own("sidecars: fluent-bit"),
            "app + fluent-bit, args: [-p, exit_on_eof=on]",
            "",
            "MS",
        ),
        (
            argo,
            "wait + main + own, env: [{name: ARGO_CONTAINER_NAME}] + artifact-plugin-x + injected",
            "",
            "MMMMS",
        ),
        (
            &format!("{argo}, {}", own("main: main")),
            "wait + main + x",
            "",
            "MMS",
        ),
        (argo, "driver + helper", "", "MM"),
        (
            &format!("labels: {{tekton.dev/taskRun: t}}, {}", own("main: step-a")),
            "step-a + step-b + x",
            "",
            "MMS",
        ),
        ("", "a + mine", "catalogue: [{name: mine}]", "MS"),
        (
            "",
            "a + istio-proxy",
            "catalogue: [{name: istio-proxy, disabled: true}]",
            "MM",
        ),
        (
            "",
            "a + istio-proxy",
            "catalogue: [{name: x, containers: [istio-*], role: ignored}]",
            "MI",
        ),
        ("", "a + istio-proxy", "enabled: false", "off"),
        (
            "namespace: n",
            "a + istio-proxy",
            "namespaces: {include: [other]}",
            "off",
        ),
    ] {
        let roles = roles(metadata, containers, config);
        assert_eq!(
            (letters(&roles).as_str(), &roles.mistakes),
            (want, &vec![]),
            "{metadata} | {containers} | {config}"
        );
    }
}

#[test]
fn a_mistake_is_named_and_stops_nothing_that_it_should_not() {
    for (annotation, want, cause) in [
        (
            "sidecars: 'bb'",
            "MMS",
            "bookend.dev/sidecars names \"bb\", which is no container",
        ),
        ("sidecars: 'init, b'", "MSS", "the init container init"),
        ("main: 'a, bb'", "off", "bookend.dev/main names \"bb\""),
        ("main: init", "off", "the init container init"),
        ("ignore: istio-prxy", "off", "bookend.dev/ignore names"),
        (
            "ignroe: istio-proxy",
            "off",
            "bookend.dev/ignroe is not an annotation that Bookend knows",
        ),
        (
            "stop-delay: soon",
            "off",
            "bookend.dev/stop-delay: \"soon\" is not a duration",
        ),
        ("stop-timeout.istio-proxy: 25h", "off", "over the limit"),
        (
            "stop-delay.bb: 5s",
            "off",
            "bookend.dev/stop-delay.bb names no container",
        ),
        ("stop-sidecars: never", "off", "neither true nor false"),
        (
            &format!("stop-delay: '{}'", "1s".repeat(2000)),
            "off",
            "longer than 2048 bytes",
        ),
        ("exit-code: zero", "off", "neither keep nor neutral"),
    ] {
        let roles = roles(&own(annotation), "a + b + istio-proxy", "");
        assert_eq!(letters(&roles), want, "{annotation}");
        assert!(
            roles.mistakes.len() == 1 && roles.mistakes[0].contains(cause),
            "{annotation}: {:?}",
            roles.mistakes
        );
    }
}

#[test]
fn the_containers_own_value_beats_the_pods_which_beats_the_catalogues() {
    let metadata = own(
        "sidecars: b, bookend.dev/stop-delay.b: 1s, bookend.dev/stop-timeout: '9', bookend.dev/exit-code.b: Keep",
    );
    let manners: Vec<_> = roles(&metadata, "a + b + fluent-bit + linkerd-proxy", "")
        .members
        .iter()
        .filter_map(|m| m.manner)
        .collect();
    let got: Vec<_> = manners
        .iter()
        .map(|m| {
            (
                m.order,
                m.delay.as_secs(),
                m.timeout.map(|t| t.as_secs()),
                m.exit_code,
            )
        })
        .collect();
    assert_eq!(
        got,
        [
            (50, 1, Some(9), ExitCode::Keep),
            (20, 5, Some(9), ExitCode::Neutral),
            (90, 0, Some(9), ExitCode::Neutral)
        ]
    );
}

#[test]
fn an_image_shows_a_sidecar_only_where_it_cannot_be_the_work() {
    let proxy = "db, image: 'host:5000/cloudsql-docker/gce-proxy:1.33@sha256:0'";
    let consul = "annotations: {consul.hashicorp.com/connect-inject-status: injected}";
    for (metadata, containers, want) in [
        ("", format!("app + {proxy}"), "MS"),
        ("", format!("{proxy} + istio-proxy"), "MS"),
        (
            "",
            format!("app + {proxy}, command: [/bin/sh, -c, work]"),
            "MM",
        ),
        (
            "",
            format!("app + {proxy}, command: [/scripts/dump.sh]"),
            "MM",
        ),
        ("", format!("app + {proxy}, args: [/scripts/dump.sh]"), "MM"),
        (
            "",
            format!("app + {proxy}, command: [/cloud_sql_proxy, -verbose]"),
            "MS",
        ),
        ("", format!("app + {proxy}, args: ['p:r:db']"), "MS"),
        (
            "",
            "app + traces, image: aws-xray-daemon, command: [/xray]".into(),
            "MS",
        ),
        (
            "",
            "app + db, image: my-cloudsql-docker/gce-proxy".into(),
            "MM",
        ),
        (
            "",
            "app + envoy, image: x/appmesh/aws-appmesh-envoy".into(),
            "MS",
        ),
        ("", "app + fluentd, image: fluent/fluentd".into(), "MM"),
        ("", "app + log-sidecar, image: fluent/fluentd".into(), "MS"),
        ("", "app + linkerd-proxy + linkerd-debug".into(), "MSS"),
        (consul, "app + envoy-sidecar + consul-sidecar".into(), "MSS"),
        ("", "app + envoy-sidecar + consul-sidecar".into(), "MMM"),
        (
            "labels: {airflow-worker: '7'}",
            "base + worker-kerberos + gitsync-1 + sync-dags".into(),
            "MSSS",
        ),
        (
            "",
            "base + worker-kerberos + gitsync-1 + sync-dags".into(),
            "MMMM",
        ),
    ] {
        assert_eq!(
            letters(&roles(metadata, &containers, "")),
            want,
            "{containers}"
        );
    }
}

#[test]
fn a_shipper_that_an_annotation_makes_a_sidecar_keeps_its_order_and_its_delay() {
    for (annotation, shipper) in [
        ("sidecars: fluentd", "fluentd, image: logs/fluentd"),
        ("sidecars: logs", "logs, image: timberio/vector"),
        (
            "main: app",
            "logs, image: filebeat, command: [sh, -c, filebeat]",
        ),
    ] {
        let roles = roles(&own(annotation), &format!("app + {shipper}"), "");
        let manner = roles.members[1].manner.unwrap();
        assert_eq!((manner.order, manner.delay.as_secs()), (20, 5), "{shipper}");
    }
}

#[test]
fn a_sidecar_does_not_keep_a_code_that_could_restart_the_pod() {
    let rule = "{action: RestartAllContainers, exitCodes: {operator: NotIn, values: [0]}}";
    let containers = format!("app + istio-proxy, restartPolicyRules: [{rule}]");
    for (metadata, config) in [(&*own("exit-code: keep"), ""), ("", "exitCode: keep")] {
        let roles = roles(metadata, &containers, config);
        assert_eq!(letters(&roles), "MS");
        assert_eq!(
            roles.members[1].manner.unwrap().exit_code,
            ExitCode::Neutral
        );
        assert!(roles.mistakes[0].contains("restartPolicyRules"));
    }
}

#[test]
fn the_catalogue_looks_at_a_bounded_part_of_a_pod() {
    for (keys_before, want) in [(limits::MARKER_KEYS - 1, "MS"), (limits::MARKER_KEYS, "MM")] {
        let keys: String = (0..keys_before)
            .map(|index| format!("cloudsql.cloud.google.com/a{index}: '1', "))
            .collect();
        let metadata = format!("annotations: {{{keys}cloudsql.cloud.google.com/db: '1'}}");
        assert_eq!(letters(&roles(&metadata, "app + csql-ns-db", "")), want);
    }
    let config = "catalogue: [{name: own, images: ['team/*']}]";
    for (parts_after, want) in [(limits::IMAGE_PARTS - 1, "MS"), (limits::IMAGE_PARTS, "MM")] {
        let containers = format!("app + b, image: host/team{}", "/a".repeat(parts_after));
        assert_eq!(letters(&roles("", &containers, config)), want);
    }
}
