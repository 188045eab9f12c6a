apiVersion: v1
kind: ServiceAccount
metadata:
  name: reporter
  namespace: team
  annotations:
    azure.workload.identity/client-id: 00000000-0000-0000-0000-00000000c1d0
    eks.amazonaws.com/role-arn: arn:aws:iam::123456789012:role/reporter
---
apiVersion: batch/v1
kind: Job
metadata:
  name: report
  namespace: team
spec:
  template:
    metadata:
      labels:
        azure.workload.identity/use: "true"
      annotations:
        eks.amazonaws.com/skip-containers: istio-proxy
        vault.hashicorp.com/agent-inject: "true"
        vault.hashicorp.com/role: reporter
        vault.hashicorp.com/agent-inject-template-db: |
          {{ with secret "database/creds/reporter" }}{{ .Data.password }}{{ end }}
    spec:
      serviceAccountName: reporter
      restartPolicy: Never
      containers:
        - name: report
          image: report
        - name: istio-proxy
          image: proxy
