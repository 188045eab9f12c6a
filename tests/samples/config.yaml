mode: enforce
azure:
  tenantId: 11111111-2222-3333-4444-555555555555
  cloud: AzureChinaCloud
aws:
  region: eu-west-1
  regionalSts: true
  tokenExpiration: 3600
vault:
  address: https://vault.vault.svc:8200
sidecars:
  namespaces:
    include: [team, "ci-*"]
  catalogue:
    - name: shipper
      delay: 5s
