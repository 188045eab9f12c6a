# The containers that Bookend knows. The first entry that matches decides; `docs/sidecars.md` describes the keys.
# Order: 20 ships logs and telemetry, 50 is the default, 70 holds connections or credentials, 90 carries all traffic.

# Pinned mains: they look like sidecars, but their work starts when the app's ends.
- {name: argo, containers: [main, wait, supervisor, artifact-plugin-*], markers: [workflows.argoproj.io/workflow], role: main}
- {name: airflow-xcom-sidecar, role: main}
- {name: metrics-logger-and-collector, role: main}
- {name: metrics-collector, markers: [katib.kubeflow.org/trial], role: main}
- {name: tekton, containers: [step-*, sidecar-tekton-log-results], markers: [tekton.dev/taskRun], role: main}
- {name: gitlab-runner, containers: [build, helper, svc-*], markers: [job.runner.gitlab.com/id], role: main}
- {name: prow, containers: [sidecar], markers: [created-by-prow, prow.k8s.io/*], role: main}

# Its driver stops it once every other container has ended, so to wait for it would be a deadlock.
- {name: gke-gcsfuse-sidecar, role: ignored}

# Fluent Bit stops reading as soon as it is signalled, so it gets time to reach the end of its files first.
- {name: fluent-bit, containers: [fluent-bit, fluentbit], order: 20, delay: 5s, exitsZero: true}
- {name: otc-container, markers: [sidecar.opentelemetry.io/injected], order: 30}
- {name: opentelemetry-auto-instrumentation, markers: [instrumentation.opentelemetry.io/inject-go], order: 20}
- {name: jaeger-agent, images: [jaegertracing/jaeger-agent], programs: [agent-linux], order: 20, exitsZero: true}
- {name: xray-daemon, images: [aws-xray-daemon], programs: [xray], order: 20, exitsZero: true}
- {name: datadog-agent-injected, order: 20}

- {name: oauth2-proxy, images: [oauth2-proxy/oauth2-proxy], exitsZero: true, ready: listening}
# Its probe waits for the app's port. This path does not, and is the one that Dapr's own SDKs wait for.
- name: daprd
  markers: [dapr.io/sidecar-injected]
  exitsZero: true
  ready: http:3500/v1.0/healthz/outbound
  probeWaitsForApp: true
- {name: airflow-worker, containers: [worker-kerberos, gitsync-*, git-sync, sync-dags], markers: [airflow-worker, kubernetes_executor]}
- {name: linkerd-debug}
- {name: consul-sidecar, markers: [consul.hashicorp.com/connect-inject-status=injected]}
- {name: osm-healthcheck, markers: [osm-proxy-uuid]}
# Before 1.19 it exits with an error.
- {name: pgbouncer, order: 60, ready: listening}

# Version 0.15 exits 2, and the betas of 1.0 ignore the signal.
- {name: azwi-proxy, images: [workload-identity/proxy], order: 70, ready: listening}
- {name: vault-agent, order: 70, exitsZero: true}
# These exit 143 unless a flag says otherwise, and version 1 exits 2 while connections are open.
- name: cloud-sql-proxy
  containers: [cloud-sql-proxy, cloudsql-proxy]
  images: [cloudsql-docker/gce-proxy, cloud-sql-connectors/cloud-sql-proxy]
  order: 70
  ready: listening
- {name: cloud-sql-operator, containers: [csql-*], markers: [cloudsql.cloud.google.com/*], namedAfterMarker: true, order: 70, ready: listening}
- {name: alloydb-auth-proxy, images: [alloydb-connectors/alloydb-auth-proxy], order: 70, ready: listening}

- {name: istio-proxy, order: 90, exitsZero: true, ready: 'http:15021/healthz/ready'}
# It waits up to 120 s for connections to close.
- {name: linkerd-proxy, order: 90, timeout: 130s, exitsZero: true, ready: 'http:4191/ready'}
# Consul and Kuma drain for 30 s, as long as the default grace period.
- name: consul-dataplane
  containers: [consul-dataplane, consul-dataplane-*]
  markers: [consul.hashicorp.com/connect-inject-status=injected]
  order: 90
  timeout: 45s
  exitsZero: true
  ready: listening
- {name: consul-envoy, containers: [envoy-sidecar, envoy-sidecar-*], markers: [consul.hashicorp.com/connect-inject-status=injected], order: 90, ready: listening}
- {name: kuma-sidecar, markers: [kuma.io/sidecar-injected], order: 90, timeout: 45s, exitsZero: true, ready: listening}
# Its agent drains for 20 s, after a preStop hook of 20 s.
- name: app-mesh
  containers: [envoy]
  markers: [appmesh.k8s.aws/sidecarInjectorWebhook=enabled]
  images: [aws-appmesh-envoy]
  programs: [agent, envoy, envoy-wrapper]
  order: 90
  timeout: 30s
  exitsZero: true
  ready: listening
- {name: open-service-mesh, containers: [envoy], markers: [osm-proxy-uuid], order: 90, ready: listening}

# Each of these could be a Job's own work, so it needs a second sign.
- {name: fluentd, images: [fluentd, fluentd-kubernetes-daemonset], mayBeMain: true, order: 20, delay: 5s}
- {name: fluent-bit-image, images: [fluent-bit, aws-for-fluent-bit], mayBeMain: true, order: 20, delay: 5s}
- {name: vector, images: [timberio/vector], mayBeMain: true, order: 20, delay: 5s}
- {name: filebeat, images: [filebeat], mayBeMain: true, order: 20, delay: 5s}
- {name: promtail, images: [grafana/promtail], mayBeMain: true, order: 20, delay: 5s}
- {name: otel-collector, images: [opentelemetry-collector*, aws-otel-collector], mayBeMain: true, order: 30}
- {name: git-sync, images: [git-sync], mayBeMain: true}
- {name: pgbouncer-image, images: [pgbouncer], mayBeMain: true, order: 60, ready: listening}
- {name: envoy, images: [envoyproxy/envoy], mayBeMain: true, order: 90, ready: listening}
