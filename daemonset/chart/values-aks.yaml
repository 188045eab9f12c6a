# Also set config.azure.tenantId. On Ubuntu 22.04 nodes, whose containerd has NRI off, set nodeSetup.enabled.
config:
  aws:
    enabled: false
kubelet:
  kubeconfig: /var/lib/kubelet/kubeconfig
  folders: [/var/lib/kubelet/pki, /etc/kubernetes/certs]
