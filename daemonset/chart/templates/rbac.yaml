apiVersion: v1
kind: ServiceAccount
metadata:
  name: bookend
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "bookend.labels" . | nindent 4 }}
{{- $audiences := .Values.rbac.extraAudiences }}
{{- if .Values.config.azure.enabled }}
{{- $audiences = append $audiences (.Values.config.azure.audience | default "api://AzureADTokenExchange") }}
{{- if (.Values.config.azure.identityBinding).sniName }}
{{- $audiences = append $audiences (.Values.config.azure.identityBinding.audience | default "api://AKSIdentityBinding") }}
{{- end }}
{{- end }}
{{- if .Values.config.aws.enabled }}
{{- $audiences = append $audiences (.Values.config.aws.audience | default "sts.amazonaws.com") }}
{{- if .Values.rbac.podIdentity }}
{{- $audiences = append $audiences "pods.eks.amazonaws.com" }}
{{- end }}
{{- end }}
{{- if (.Values.config.gcp).enabled }}
{{- $audiences = append $audiences (.Values.config.gcp.audience | default "sts.googleapis.com") }}
{{- end }}
{{- range .Values.config.providers }}
{{- $audiences = append $audiences .token.audience }}
{{- end }}
{{- if and .Values.rbac.create $audiences }}
---
# From Kubernetes 1.33, a node gets a token for one of its pods only if the pod's spec or this rule names the audience.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bookend-audiences
  labels:
    {{- include "bookend.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    verbs: [request-serviceaccounts-token-audience]
    resources: {{ uniq $audiences | toJson }}
    {{- with .Values.rbac.serviceAccountNames }}
    resourceNames: {{ toJson . }}
    {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bookend-audiences
  labels:
    {{- include "bookend.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bookend-audiences}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
{{- end }}
{{- if and .Values.rbac.create (include "bookend.readsAccounts" .) }}
---
# Before Kubernetes 1.34, a node cannot read its pods' ServiceAccounts.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bookend-read-accounts
  labels:
    {{- include "bookend.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [serviceaccounts], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bookend-read-accounts
  labels:
    {{- include "bookend.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bookend-read-accounts}
subjects:
  - {kind: ServiceAccount, name: bookend, namespace: {{ .Release.Namespace }}}
{{- end }}
{{- if .Values.rbac.create }}
{{- range $kind, $namespaces := .Values.config.vault.ownReads }}
{{- range uniq $namespaces }}
---
# For the objects that Vault's annotations name, in pods that do not list them under `volumes`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: bookend-read-{{ lower $kind }}
  namespace: {{ . | quote }}
  labels:
    {{- include "bookend.labels" $ | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [{{ lower $kind }}], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: bookend-read-{{ lower $kind }}
  namespace: {{ . | quote }}
  labels:
    {{- include "bookend.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bookend-read-{{ lower $kind }}}
subjects:
  - {kind: ServiceAccount, name: bookend, namespace: {{ $.Release.Namespace }}}
{{- end }}
{{- end }}
{{- end }}
{{- if and .Values.rbac.create .Values.rbac.shareConfig }}
---
# So that `bookend why` can tell a developer what their pod gets. The configuration holds no secret.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: bookend-read-config
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "bookend.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [bookend], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: bookend-read-config
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "bookend.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bookend-read-config}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
{{- end }}
