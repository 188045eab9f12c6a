{{- /*
A gate that outlived its daemon would refuse pods for ever. So before anything is removed, a pod on every node switches
it off. That needs neither the daemon, its configuration nor any credentials. This runs whatever nodeSetup.gate says,
since a gate may have come from user data.
*/ -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: bookend-gate-off
  namespace: {{ .Release.Namespace }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-weight: "0"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: bookend-gate-off-daemonset
  template:
    metadata:
      labels:
        app.kubernetes.io/name: bookend-gate-off-daemonset
        bookend.dev/daemon: "true"
      annotations:
        {{- include "bookend.toleration" . | nindent 8 }}
    spec:
      {{- include "bookend.placement" . | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      containers:
        - name: gate-off
          {{- include "bookend.image" . | nindent 10 }}
          args: [node-setup, --retire-gate=24h]
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: gate, mountPath: /var/lib/bookend}
      volumes:
        - {name: gate, hostPath: {path: /var/lib/bookend, type: DirectoryOrCreate}}
{{- $times := list .Values.nodeSetup.uninstallWait }}
{{- include "bookend.waitForNodes" (dict "root" . "name" "bookend-gate-off" "hook" "pre-delete" "times" $times) }}
