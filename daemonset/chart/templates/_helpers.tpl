{{/* Names are fixed: a node has room for one Bookend, so a cluster has one release. */}}
{{- define "bookend.labels" -}}
app.kubernetes.io/name: bookend
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* Whatever nodeSetup.requireGate says, since a node's user data may have made the gate a required plugin. */}}
{{- define "bookend.toleration" -}}
bookend.dev/tolerate-missing-gate: "true"
{{- end }}

{{- define "bookend.image" -}}
{{- $name := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) -}}
image: {{ list $name .Values.image.digest | compact | join "@" | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* `--set 'config.enforceNamespaces={}'` gives a list with one empty name. */}}
{{- define "bookend.config" -}}
{{- $config := deepCopy .Values.config }}
{{- with $config.enforceNamespaces }}
{{- $_ := set $config "enforceNamespaces" (compact .) }}
{{- end }}
{{- toYaml $config }}
{{- end }}

{{/* `helm upgrade --reuse-values` brings no new defaults, so the spread has one here too. */}}
{{- define "bookend.setupFlags" -}}
- --spread={{ .Values.nodeSetup.spread | default "2m" }}
- --cri-socket={{ .Values.containerd.criSocket }}
- --nri-socket={{ .Values.containerd.nriSocket }}
{{- with .Values.containerd.program }}
- {{ printf "--containerd=%s" . | quote }}
{{- end }}
{{- with .Values.containerd.configFile }}
- {{ printf "--containerd-config=%s" . | quote }}
{{- end }}
- {{ printf "--restart-command=%s" .Values.nodeSetup.restartCommand | replace "$" "$$" | quote }}
{{- end }}

{{/* Not empty if the secrets of a cloud are on. */}}
{{- define "bookend.hasCloudSecrets" -}}
{{- if or (.Values.config.azure.secrets).enabled (.Values.config.aws.secrets).enabled }}yes{{ end }}
{{- end }}

{{/* Not empty if a provider is on that reads ServiceAccounts, and gives pods files of their own. */}}
{{- define "bookend.givesTokens" -}}
{{- $config := .Values.config }}
{{- if or $config.azure.enabled $config.aws.enabled ($config.gcp).enabled $config.providers (include "bookend.hasCloudSecrets" .) }}yes{{ end }}
{{- end }}

{{/* Not empty where a node may not read ServiceAccounts, so that Bookend's own account has to. */}}
{{- define "bookend.readsAccounts" -}}
{{- if and (semverCompare "<1.34.0-0" .Capabilities.KubeVersion.Version) (include "bookend.givesTokens" .) }}yes{{ end }}
{{- end }}

{{/* What the daemon's pods and the uninstall's have in common. */}}
{{- define "bookend.placement" -}}
# So that it needs no CNI, which may itself be waiting for Bookend.
hostNetwork: true
dnsPolicy: Default
priorityClassName: system-node-critical
nodeSelector:
  {{- toYaml (merge (dict "kubernetes.io/os" "linux") .Values.nodeSelector) | nindent 2 }}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
            - {key: type, operator: NotIn, values: [virtual-kubelet]}
            - {key: kubernetes.io/arch, operator: In, values: [amd64, arm64]}
            {{- range $label, $values := .Values.excludeNodes }}
            {{- if $values }}
            - {key: {{ $label | quote }}, operator: NotIn, values: {{ toJson $values }}}
            {{- end }}
            {{- end }}
tolerations:
  {{- toYaml .Values.tolerations | nindent 2 }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
securityContext:
  runAsUser: 0
  seccompProfile: {type: RuntimeDefault}
  {{- with .Values.seLinuxOptions }}
  seLinuxOptions:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{/*
The daemon's tolerations would let a Job's pod be placed on a node that is down, which has a NoExecute taint. The API
server adds the same for 5 minutes to a pod with no toleration for that taint's key. So it has two that match nothing.
*/}}
{{- define "bookend.jobPlacement" -}}
{{- $tolerations := list (dict "operator" "Exists" "effect" "NoSchedule") }}
{{- range list "node.kubernetes.io/not-ready" "node.kubernetes.io/unreachable" }}
{{- $tolerations = append $tolerations (dict "key" . "value" "never" "effect" "NoExecute") }}
{{- end }}
{{- range .Values.tolerations }}
{{- if .key }}
{{- $tolerations = append $tolerations . }}
{{- end }}
{{- end }}
{{- $values := merge (dict "tolerations" $tolerations) (omit .Values "tolerations") }}
{{- include "bookend.placement" (dict "Values" $values) }}
{{- end }}

{{/* Each capability that the enabled features need, with its reasons. */}}
{{- define "bookend.capabilities" -}}
{{- $config := .Values.config }}
{{- $tokens := include "bookend.givesTokens" . }}
{{- $endpoint := and $config.azure.enabled .Values.metadataEndpoint }}
{{- $host := "SYS_ADMIN SYS_CHROOT SYS_PTRACE" }}
{{- $needs := list
  (list $tokens "CHOWN" "give token files to the pod's user")
  (list $config.sidecars.enabled "SYS_PTRACE DAC_OVERRIDE" "trace a sidecar while it stops")
  (list $config.sidecars.enabled "KILL" "signal a sidecar's processes")
  (list $config.sidecars.enabled $host "write termination messages, run hooks and probes, and ask runc for its version")
  (list $endpoint $host "listen inside pods")
  (list $endpoint "NET_ADMIN" "redirect pods' metadata calls")
  (list $config.vault.address $host "mount each pod's secrets volume, read its emptyDirs, and listen inside it")
  (list $config.vault.address "CHOWN DAC_OVERRIDE FOWNER" "replace secret files that the pod owns")
  (list $config.vault.address "KILL" "signal an app whose secret has changed")
  (list (or $endpoint $config.vault.address (include "bookend.hasCloudSecrets" .)) "SETUID SETGID KILL SYS_CHROOT" "run the worker as nobody and with no files, and end it")
  (list (not .Values.kubelet.kubeconfig) $host "read the kubelet's credentials on the host")
  (list .Values.kubelet.execPlugin $host "run the kubelet's exec plugin on the host") }}
{{- $reasons := dict }}
{{- range $need := $needs }}
  {{- if index $need 0 }}
    {{- range splitList " " (index $need 1) }}
      {{- $_ := set $reasons . (append (get $reasons . | default list) (index $need 2)) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range $name, $why := $reasons }}
- {{ $name }} # to {{ join "; " $why }}
{{- end }}
{{- end }}
