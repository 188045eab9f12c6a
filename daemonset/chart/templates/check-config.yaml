{{- /*
The schema cannot know all that Bookend refuses. So before anything else is changed, the release's own program reads the
configuration. Every release has `explain`, which names each mistake. The pod waits for neither the daemon nor the gate.
`helm upgrade --reuse-values` brings no new defaults, so only an explicit `false` turns this off.
*/}}
{{- if ne (toString .Values.checkConfig) "false" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: bookend-check-config
  namespace: {{ .Release.Namespace }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "0"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
data:
  config.yaml: |
    {{- include "bookend.config" . | nindent 4 }}
  pod.yaml: |
    apiVersion: v1
    kind: Pod
    metadata: {name: asks-for-nothing}
    spec: {containers: [{name: main, image: none}]}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: bookend-check-config
  namespace: {{ .Release.Namespace }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  # A mistake fails it at once. A pod that its node turns away is replaced.
  podFailurePolicy:
    rules:
      - action: FailJob
        onExitCodes: {operator: In, values: [1, 2]}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: bookend-check-config
        bookend.dev/daemon: "true"
      annotations:
        {{- include "bookend.toleration" . | nindent 8 }}
    spec:
      {{- include "bookend.jobPlacement" . | nindent 6 }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      restartPolicy: Never
      containers:
        - name: check-config
          {{- include "bookend.image" . | nindent 10 }}
          args: [explain, --config=/etc/bookend/config.yaml, -f, /etc/bookend/pod.yaml]
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/bookend, readOnly: true}
      volumes:
        - {name: config, configMap: {name: bookend-check-config}}
{{- end }}
