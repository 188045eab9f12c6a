apiVersion: v1
kind: ConfigMap
metadata:
  name: bookend
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "bookend.labels" . | nindent 4 }}
data:
  config.yaml: |
    {{- include "bookend.config" . | nindent 4 }}
  {{- with .Values.caBundle }}
  ca.crt: |
    {{- . | nindent 4 }}
  {{- end }}
