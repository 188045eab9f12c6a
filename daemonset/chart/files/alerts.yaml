groups:
  - name: bookend
    rules:
      - alert: BookendContainerRefused
        expr: sum by (namespace, provider, reason) (increase(bookend_refused_total{reason!~"order|waiting"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Containers in {{ $labels.namespace }} keep being refused. Their pods' events say why.
      - alert: BookendContainerBare
        expr: sum by (namespace) (bookend_bare_containers) > 0
        labels: {severity: critical}
        annotations:
          summary: A container in {{ $labels.namespace }} runs without its identity. `bookend status` names it.
      - alert: BookendTokenNearExpiry
        expr: min by (namespace, provider) (bookend_stale_token_expiry_seconds) < 600
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A token in {{ $labels.namespace }} cannot be refreshed and expires soon. `bookend status` says why.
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
      - alert: BookendMainNotStarted
        expr: >-
          sum by (namespace) (
            increase(bookend_start_waits_total{outcome="failed"}[15m]) > 0
            or bookend_start_waits_total{outcome="failed"} unless bookend_start_waits_total offset 15m
          )
        labels: {severity: warning}
        annotations:
          summary: A main container in {{ $labels.namespace }} was not started, because a sidecar did not get ready.
      - alert: BookendGateDead
        expr: bookend_gate_dead == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A node's gate has died and has not been replaced. `bookend doctor` says how to bring it back.
      - alert: BookendWorkerFailing
        # One that ends again and again is running for most of the time.
        expr: bookend_worker_failing == 1 or increase(bookend_worker_failures_total[5m]) > 2
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A node's worker keeps failing, so pods there wait for their secrets. `bookend status` says why.
      - alert: BookendRegistrationWouldFail
        expr: bookend_registration_would_fail == 1 or bookend_gate_standing_aside == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: A node's pods are too large for Bookend to register with containerd. `bookend doctor` names the pod.
      - alert: BookendConfigInvalid
        expr: bookend_config_valid == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Bookend's configuration has a mistake, and may not be in force. `bookend status` names it.
      - alert: BookendNodeSetupFailed
        expr: bookend_node_setup_failed == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A node could not be set up, and may have no gate. `bookend status` says why.
      - alert: BookendNotReady
        # The second half, from kube-state-metrics, sees a node where no daemon runs at all.
        expr: bookend_ready == 0 or kube_daemonset_status_number_unavailable{daemonset="bookend"} > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: A node has no ready Bookend, so its pods wait or start without identity.
