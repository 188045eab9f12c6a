groups:
  - name: bookend
    rules:
      - alert: BookendContainerRefused
        expr: sum by (namespace, provider, reason) (increase(bookend_refused_total{reason!~"order|waiting"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Containers in {{ $labels.namespace }} keep being refused. Their pods' events say why.
          runbook_url: docs/troubleshooting.md#bookendcontainerrefused
      - alert: BookendContainerBare
        expr: sum by (namespace) (bookend_bare_containers) > 0
        labels: {severity: critical}
        annotations:
          summary: A container in {{ $labels.namespace }} runs without its identity. `bookend status` names it.
          runbook_url: docs/troubleshooting.md#bookendcontainerbare
      - alert: BookendTokenNearExpiry
        expr: min by (namespace, provider) (bookend_stale_token_expiry_seconds) < 600
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A token in {{ $labels.namespace }} cannot be refreshed and expires soon. `bookend status` says why.
          runbook_url: docs/troubleshooting.md#bookendtokennearexpiry
      - alert: BookendSidecarTimedOut
        # A series first appears with the value 1, which increase() does not count, so this also looks for a new one.
        expr: >-
          sum by (namespace) (
            increase(bookend_sidecars_stopped_total{reason="timeout"}[15m]) > 0
            or bookend_sidecars_stopped_total{reason="timeout"} unless bookend_sidecars_stopped_total offset 15m
          )
        labels: {severity: warning}
        annotations:
          summary: A sidecar in {{ $labels.namespace }} was ended at its timeout, and may have lost data.
          runbook_url: docs/troubleshooting.md#bookendsidecartimedout
      - alert: BookendMainNotStarted
        expr: >-
          sum by (namespace) (
            increase(bookend_start_waits_total{outcome="failed"}[15m]) > 0
            or bookend_start_waits_total{outcome="failed"} unless bookend_start_waits_total offset 15m
          )
        labels: {severity: warning}
        annotations:
          summary: A main container in {{ $labels.namespace }} was not started, because a sidecar did not get ready.
          runbook_url: docs/troubleshooting.md#bookendmainnotstarted
      - alert: BookendGateDead
        expr: bookend_gate_dead == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A node's gate has died and has not been replaced. `bookend doctor` says how to bring it back.
          runbook_url: docs/troubleshooting.md#bookendgatedead
      - alert: BookendWorkerFailing
        # One that ends again and again is running for most of the time.
        expr: bookend_worker_failing == 1 or increase(bookend_worker_failures_total[5m]) > 2
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A node's worker keeps failing, so pods there wait for their secrets. `bookend status` says why.
          runbook_url: docs/troubleshooting.md#bookendworkerfailing
      - alert: BookendRegistrationWouldFail
        expr: bookend_registration_would_fail == 1 or bookend_gate_standing_aside == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: A node's pods are too large for Bookend to register with containerd. `bookend doctor` names the pod.
          runbook_url: docs/troubleshooting.md#bookendregistrationwouldfail
      - alert: BookendConfigInvalid
        expr: bookend_config_valid == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Bookend's configuration has a mistake, and may not be in force. `bookend status` names it.
          runbook_url: docs/troubleshooting.md#bookendconfiginvalid
      - alert: BookendNodeSetupFailed
        expr: bookend_node_setup_failed == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A node could not be set up, and may have no gate. `bookend status` says why.
          runbook_url: docs/troubleshooting.md#bookendnodesetupfailed
      - alert: BookendNotReady
        # The second half, from kube-state-metrics, sees a node where no daemon runs at all. It goes by each pod, since a
        # cluster that keeps growing always has one that is not ready.
        expr: >-
          bookend_ready == 0
          or kube_pod_status_ready{condition="true"} == 0
          and on (namespace, pod) kube_pod_info{created_by_kind="DaemonSet", created_by_name="bookend"}
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: A node has no ready Bookend, so its pods wait or start without identity.
          runbook_url: docs/troubleshooting.md#bookendnotready
      - alert: BookendGateBlocking
        # A daemon that is down has no metrics, so this goes by what it last said of its gate. A node that is shut down
        # blocks nothing, and its daemon's pod outlasts it.
        expr: >-
          (up == 0 or bookend_ready == 0)
          and on (instance) last_over_time(bookend_gate_enforcing[6h]) == 1
          unless on (node) last_over_time(up{job="kubelet"}[10m]) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A node's daemon is away, so its gate keeps new pods from starting.
          runbook_url: docs/troubleshooting.md#bookendgateblocking
      - alert: BookendGateOff
        expr: bookend_gate_off == 1 or bookend_gate_absent == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A node's gate is switched off or not installed, so pods start without identity while its daemon is down.
          runbook_url: docs/troubleshooting.md#bookendgateoff
      - alert: BookendRefreshFailing
        expr: sum by (namespace, provider) (bookend_failing_pods) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Tokens or secrets in {{ $labels.namespace }} cannot be prepared or refreshed. `bookend status` says why.
          runbook_url: docs/troubleshooting.md#bookendrefreshfailing
      - alert: BookendJobHanging
        expr: max by (namespace) (bookend_hanging_seconds) > 900
        labels: {severity: warning}
        annotations:
          summary: A pod in {{ $labels.namespace }} has done its work, and a sidecar keeps it from ending.
          runbook_url: docs/troubleshooting.md#bookendjobhanging
      - alert: BookendApiServerLost
        expr: bookend_api_server_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A daemon cannot watch its node's pods, so new pods wait and tokens are not refreshed.
          runbook_url: docs/troubleshooting.md#bookendapiserverlost
