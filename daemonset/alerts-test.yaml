# For `promtool test rules`: each alert fires when it should, and not before.
rule_files: [chart/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'bookend_refused_total{namespace="a",provider="aws",reason="failing"}', values: 1x20 2+4x20}
      - {series: 'bookend_bare_containers{namespace="a"}', values: _x25 1x15}
      - {series: 'bookend_stale_token_expiry_seconds{namespace="a",provider="aws"}', values: 2400-60x40}
      - {series: 'bookend_sidecars_stopped_total{namespace="a",reason="timeout"}', values: _x30 1x10}
      - {series: 'bookend_refused_total{namespace="a",provider="sidecars",reason="waiting"}', values: 0+4x40}
      - {series: 'bookend_start_waits_total{namespace="a",outcome="failed"}', values: _x30 1x10}
      - {series: bookend_gate_dead, values: 0x10 1x5 0x5 1x20}
      - {series: bookend_worker_failing, values: 0x10 1x3 0x26}
      - {series: bookend_worker_failures_total, values: 0x10 1x15 2+2x14}
      - {series: bookend_node_setup_failed, values: 0x10 1x5 0x5 1x20}
      - {series: bookend_registration_would_fail, values: 0x10 1x5 0x5 1x20}
      - {series: bookend_config_valid, values: 1x10 0x5 1x5 0x20}
      - {series: bookend_ready, values: 1x10 0x5 1x5 0x20}
      - {series: bookend_gate_off, values: 0x10 1x5 0x5 1x20}
      - {series: bookend_api_server_up, values: 1x10 0x3 1x7 0x20}
      - {series: 'bookend_failing_pods{namespace="a",provider="aws"}', values: _x10 1x5 stale _x4 1x20}
      - {series: 'bookend_hanging_seconds{namespace="a"}', values: 30x20 90+60x20}
    promql_expr_test:
      - {eval_time: 20m, expr: 'count(ALERTS{alertstate="firing"})', exp_samples: []}
      - eval_time: 40m
        expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        exp_samples: [{labels: "{}", value: 15}]
  # Two daemons go down after 5 minutes, and only one of their nodes has a gate. A third node is shut down.
  - interval: 30s
    input_series:
      - {series: 'up{instance="gated"}', values: 1x9 0x10}
      - {series: 'bookend_gate_enforcing{instance="gated"}', values: 1x9 stale}
      - {series: 'up{instance="open"}', values: 1x9 0x10}
      - {series: 'bookend_gate_enforcing{instance="open"}', values: 0x9 stale}
      - {series: 'up{instance="gone",node="gone"}', values: 1x9 0x10}
      - {series: 'bookend_gate_enforcing{instance="gone",node="gone"}', values: 1x9 stale}
      - {series: 'up{job="kubelet",node="gone"}', values: 1x9 0 stale}
    promql_expr_test:
      - {eval_time: 4m, expr: 'count(ALERTS)', exp_samples: []}
      - eval_time: 7m
        expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="BookendGateBlocking",instance="gated"}', value: 1}]
  # One node after another joins, and then one daemon never starts.
  - interval: 1m
    input_series:
      - {series: 'kube_pod_info{namespace="b",pod="one",created_by_kind="DaemonSet",created_by_name="bookend"}', values: 1x30}
      - {series: 'kube_pod_info{namespace="b",pod="two",created_by_kind="DaemonSet",created_by_name="bookend"}', values: 1x30}
      - {series: 'kube_pod_status_ready{namespace="b",pod="one",condition="true"}', values: 0x7 1x22}
      - {series: 'kube_pod_status_ready{namespace="b",pod="two",condition="true"}', values: _x6 0x24}
      - {series: 'kube_pod_status_ready{namespace="b",pod="other",condition="true"}', values: 0x30}
    promql_expr_test:
      - {eval_time: 14m, expr: 'count(ALERTS{alertstate="firing"})', exp_samples: []}
      - eval_time: 20m
        expr: count by (alertname, pod) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="BookendNotReady",pod="two"}', value: 1}]
