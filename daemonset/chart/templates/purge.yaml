{{- /* After the daemon has gone, a pod on every node undoes node-setup and removes Bookend's files. */}}
{{- if .Values.nodeSetup.purgeOnUninstall }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: bookend-purge
  namespace: {{ .Release.Namespace }}
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "0"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: bookend-purge-daemonset
  template:
    metadata:
      labels:
        app.kubernetes.io/name: bookend-purge-daemonset
        bookend.dev/daemon: "true"
      annotations:
        {{- include "bookend.toleration" . | nindent 8 }}
    spec:
      {{- include "bookend.placement" . | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      hostPID: true
      initContainers:
        - name: purge
          {{- include "bookend.image" . | nindent 10 }}
          args:
            - node-setup
            - --undo
            - --purge
            {{- include "bookend.setupFlags" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            appArmorProfile: {type: Unconfined}
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [SYS_ADMIN, SYS_CHROOT, SYS_PTRACE] # to work in the host's mount namespace
      containers:
        - name: wait
          {{- include "bookend.image" . | nindent 10 }}
          args: [sleep, 24h]
          securityContext:
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
{{- $times := list (.Values.nodeSetup.spread | default "2m") .Values.nodeSetup.uninstallWait }}
{{- include "bookend.waitForNodes" (dict "root" . "name" "bookend-purge" "hook" "post-delete" "times" $times) }}
{{- end }}
