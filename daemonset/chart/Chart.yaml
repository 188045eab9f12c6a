apiVersion: v2
name: bookend
description: Cloud identity and Vault secrets for containers, and an end to sidecars that hang Jobs, with no webhook
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
