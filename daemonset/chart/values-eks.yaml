# Also set config.aws.region.
config:
  azure:
    enabled: false
  aws:
    regionalSts: true
kubelet:
  kubeconfig: /var/lib/kubelet/kubeconfig
  folders: [/etc/kubernetes/pki]
  execPlugin: true
