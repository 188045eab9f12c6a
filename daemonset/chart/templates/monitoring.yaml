{{- if and .Values.metrics.podMonitor .Values.metrics.port }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: bookend
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "bookend.labels" . | nindent 4 }}
    {{- with .Values.metrics.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: bookend
  podMetricsEndpoints:
    # A metric's namespace is the workload's, and must not be replaced by Bookend's own.
    - honorLabels: true
      relabelings:
        # The pod declares no port.
        - {sourceLabels: [__address__], regex: '(\[.*\]|[^:]*).*', replacement: "$1:{{ .Values.metrics.port }}", targetLabel: __address__}
        - {sourceLabels: [__meta_kubernetes_pod_container_name], regex: bookend, action: keep}
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
{{- if .Values.metrics.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: bookend
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "bookend.labels" . | nindent 4 }}
    {{- with .Values.metrics.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- $runbook := .Values.metrics.runbookUrl | default "docs/troubleshooting.md" }}
  {{- .Files.Get "files/alerts.yaml" | replace "docs/troubleshooting.md" $runbook | nindent 2 }}
{{- end }}
{{- if .Values.metrics.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: bookend-dashboard
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "bookend.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  bookend.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
