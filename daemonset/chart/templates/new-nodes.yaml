{{- /*
Keeps pods off a new node until its daemon is ready, with kubernetes-sigs/node-readiness-controller. That project's
reporter copies the daemon's /readyz to a condition of the node, and its controller then removes the taint.

The controller also adds the taint to any node that the rule selects and that lacks the condition. So the rule selects
only nodes that ask for it, and a reporter that cannot start does not close the whole cluster.
*/}}
{{- if (.Values.newNodes).readinessRule }}
{{- $image := required "newNodes.readinessRule needs newNodes.reporterImage" .Values.newNodes.reporterImage }}
{{- if not .Values.metrics.port }}
{{- fail "newNodes.readinessRule needs metrics.port, where the daemon serves /readyz" }}
{{- end }}
{{- $nodes := dict "bookend.dev/wait-for-daemon" "true" }}
{{- $host := has .Values.metrics.host (list "0.0.0.0" "[::]") | ternary "127.0.0.1" .Values.metrics.host }}
apiVersion: readiness.node.x-k8s.io/v1alpha1
kind: NodeReadinessRule
metadata:
  name: bookend
  labels:
    {{- include "bookend.labels" . | nindent 4 }}
spec:
  enforcementMode: bootstrap-only
  nodeSelector:
    matchLabels:
      {{- toYaml $nodes | nindent 6 }}
  conditions:
    - {type: bookend.dev/Ready, requiredStatus: "True"}
  taint: {key: readiness.k8s.io/bookend, value: pending, effect: NoSchedule}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: bookend-reporter
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "bookend.labels" . | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: bookend-reporter
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "bookend.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: bookend-reporter
  template:
    metadata:
      labels:
        app.kubernetes.io/name: bookend-reporter
        bookend.dev/daemon: "true"
      annotations:
        {{- include "bookend.toleration" . | nindent 8 }}
    spec:
      {{- $values := merge (dict "nodeSelector" (merge (deepCopy $nodes) .Values.nodeSelector)) (omit .Values "nodeSelector") }}
      {{- include "bookend.placement" (dict "Values" $values) | nindent 6 }}
      serviceAccountName: bookend-reporter
      enableServiceLinks: false
      containers:
        - name: reporter
          image: {{ $image | quote }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: CONDITION_TYPE, value: bookend.dev/Ready}
            - {name: CHECK_ENDPOINT, value: "http://{{ $host }}:{{ .Values.metrics.port }}/readyz"}
            - {name: CHECK_INTERVAL, value: {{ .Values.newNodes.checkInterval | default "10s" | quote }}}
          resources:
            requests: {cpu: 5m, memory: 16Mi}
          securityContext:
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
{{- if .Values.rbac.create }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bookend-reporter
  labels:
    {{- include "bookend.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bookend-reporter
  labels:
    {{- include "bookend.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bookend-reporter}
subjects:
  - {kind: ServiceAccount, name: bookend-reporter, namespace: {{ .Release.Namespace }}}
{{- end }}
---
# RBAC cannot keep a reporter to its own node. An update of the status could also change a node's labels.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: bookend-reporter
  labels:
    {{- include "bookend.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes/status]}
  matchConditions:
    - name: is-a-reporter
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:bookend-reporter'
  validations:
    - expression: request.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      message: a reporter may report only on its own node
    - expression: object.metadata.?labels == oldObject.metadata.?labels
      message: a reporter may not change a node's labels
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: bookend-reporter
  labels:
    {{- include "bookend.labels" . | nindent 4 }}
spec:
  policyName: bookend-reporter
  validationActions: [Deny]
{{- end }}
