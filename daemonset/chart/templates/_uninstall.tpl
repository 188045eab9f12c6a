{{/*
Helm does not wait for a DaemonSet that is a hook. So this Job does, and fails with the names of the nodes that are not
done. It takes the chart as `root`, the DaemonSet's `name`, the `hook`, and the `times` whose sum is its limit.
*/}}
{{- define "bookend.waitForNodes" -}}
{{- $root := .root }}
{{- $metadata := dict "name" .name "namespace" $root.Release.Namespace "annotations" (dict
  "helm.sh/hook" .hook
  "helm.sh/hook-weight" "-1"
  "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded") }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- toYaml $metadata | nindent 2 }}
{{- if $root.Values.rbac.create }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ .name }}], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .name }}}
subjects:
  - {kind: ServiceAccount, name: {{ .name }}, namespace: {{ $root.Release.Namespace }}}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .name }}
  namespace: {{ $root.Release.Namespace }}
  annotations:
    helm.sh/hook: {{ .hook }}
    helm.sh/hook-weight: "1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed,hook-succeeded
spec:
  podFailurePolicy:
    rules:
      - action: FailJob
        onExitCodes: {operator: In, values: [1]}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: {{ .name }}-job
        bookend.dev/daemon: "true"
      annotations:
        {{- include "bookend.toleration" $root | nindent 8 }}
    spec:
      {{- include "bookend.jobPlacement" $root | nindent 6 }}
      serviceAccountName: {{ .name }}
      terminationGracePeriodSeconds: 1
      restartPolicy: Never
      containers:
        - name: wait
          {{- include "bookend.image" $root | nindent 10 }}
          args: {{ prepend .times "sleep" | toJson }}
          env:
            - {name: BOOKEND_UNTIL_READY, value: {{ .name }}}
          securityContext:
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
{{- end }}
