kubelet:
  kubeconfig: /etc/kubernetes/kubelet.conf
  folders: [/var/lib/kubelet/pki]
