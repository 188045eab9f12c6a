# Rendered from the chart by `cargo xtask manifests`. Set the image before you apply it.
apiVersion: v1
kind: Namespace
metadata:
  name: bookend
---
# Source: bookend/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: bookend
  namespace: bookend
  labels:
    app.kubernetes.io/name: bookend
    app.kubernetes.io/version: "0.2.0"
---
# Source: bookend/templates/configmap.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: bookend
  namespace: bookend
  labels:
    app.kubernetes.io/name: bookend
    app.kubernetes.io/version: "0.2.0"
data:
  config.yaml: |
    aws:
      enabled: true
      regionalSts: true
    azure:
      enabled: false
    mode: observe
    sidecars:
      enabled: true
    vault:
      address: ""

---
# Source: bookend/templates/rbac.yaml
# From Kubernetes 1.33, a node gets a token for one of its pods only if the pod's spec or this rule names the audience.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bookend-audiences
  labels:
    app.kubernetes.io/name: bookend
    app.kubernetes.io/version: "0.2.0"
rules:
  - apiGroups: [""]
    verbs: [request-serviceaccounts-token-audience]
    resources: ["sts.amazonaws.com","pods.eks.amazonaws.com"]
---
# Source: bookend/templates/rbac.yaml
# Before Kubernetes 1.34, a node cannot read its pods' ServiceAccounts.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bookend-read-accounts
  labels:
    app.kubernetes.io/name: bookend
    app.kubernetes.io/version: "0.2.0"
rules:
  - {apiGroups: [""], resources: [serviceaccounts], verbs: [get]}
---
# Source: bookend/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bookend-audiences
  labels:
    app.kubernetes.io/name: bookend
    app.kubernetes.io/version: "0.2.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bookend-audiences}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
---
# Source: bookend/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bookend-read-accounts
  labels:
    app.kubernetes.io/name: bookend
    app.kubernetes.io/version: "0.2.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bookend-read-accounts}
subjects:
  - {kind: ServiceAccount, name: bookend, namespace: bookend}
---
# Source: bookend/templates/rbac.yaml
# So that `bookend why` can tell a developer what their pod gets. The configuration holds no secret.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: bookend-read-config
  namespace: bookend
  labels:
    app.kubernetes.io/name: bookend
    app.kubernetes.io/version: "0.2.0"
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [bookend], verbs: [get]}
---
# Source: bookend/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: bookend-read-config
  namespace: bookend
  labels:
    app.kubernetes.io/name: bookend
    app.kubernetes.io/version: "0.2.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bookend-read-config}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}

---
# Source: bookend/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: bookend
  namespace: bookend
  labels:
    app.kubernetes.io/name: bookend
    app.kubernetes.io/version: "0.2.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: bookend
  updateStrategy:
    # The new daemon is connected before the old one hands over. It declares no port, or it could not be scheduled.
    rollingUpdate:
      maxSurge: 10%
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: bookend
        app.kubernetes.io/version: "0.2.0"
        bookend.dev/daemon: "true"
      annotations:
        bookend.dev/tolerate-missing-gate: "true"
    spec:
      # So that it needs no CNI, which may itself be waiting for Bookend.
      hostNetwork: true
      dnsPolicy: Default
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
                  - {key: type, operator: NotIn, values: [virtual-kubelet]}
                  - {key: kubernetes.io/arch, operator: In, values: [amd64, arm64]}
                  - {key: "eks.amazonaws.com/compute-type", operator: NotIn, values: ["auto"]}
                  - {key: "kubernetes.azure.com/os-sku", operator: NotIn, values: ["AzureContainerLinux"]}
      tolerations:
        - operator: Exists
      securityContext:
        runAsUser: 0
        seccompProfile: {type: RuntimeDefault}
      # To reach containers' processes and the host's mount namespace.
      hostPID: true
      serviceAccountName: bookend
      automountServiceAccountToken: true
      enableServiceLinks: false
      terminationGracePeriodSeconds: 180
      containers:
        - name: bookend
          image: "bookend:0.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - run
            - --probe-socket=/probe/bookend.sock
            - --log-format=text
            - --log-level=info
            - --metrics-address=0.0.0.0:9479
          # As variables, so that `bookend doctor` and `bookend status` in this container need no flags.
          env:
            - {name: BOOKEND_CONFIG, value: /etc/bookend/config.yaml}
            - {name: BOOKEND_HOST_KUBECONFIG, value: "/var/lib/kubelet/kubeconfig,/etc/kubernetes/kubelet.conf,/etc/kubernetes/kubelet/kubeconfig"}
            - {name: BOOKEND_CRI_SOCKET, value: "/run/containerd/containerd.sock"}
            - {name: BOOKEND_NRI_SOCKET, value: "/var/run/nri/nri.sock"}
            - name: BOOKEND_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # The exec plugin runs among the host's files, and looks for its own settings here.
            - {name: HOME, value: /root}
          readinessProbe:
            exec: {command: [/bookend, status, --probe=readyz, --socket=/probe/bookend.sock]}
            periodSeconds: 10
            timeoutSeconds: 10
          livenessProbe:
            exec: {command: [/bookend, status, --probe=healthz, --socket=/probe/bookend.sock]}
            initialDelaySeconds: 30
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests:
              cpu: 100m
              memory: 32Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            # The runtime's default profile forbids mounts, and tracing under another profile.
            appArmorProfile: {type: Unconfined}
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add:
                - CHOWN # to give token files to the pod's user
                - DAC_OVERRIDE # to trace a sidecar while it stops
                - KILL # to signal a sidecar's processes
                - SYS_ADMIN # to write termination messages, run hooks and probes, and ask runc for its version; read the kubelet's credentials on the host; run the kubelet's exec plugin on the host
                - SYS_CHROOT # to write termination messages, run hooks and probes, and ask runc for its version; read the kubelet's credentials on the host; run the kubelet's exec plugin on the host
                - SYS_PTRACE # to trace a sidecar while it stops; write termination messages, run hooks and probes, and ask runc for its version; read the kubelet's credentials on the host; run the kubelet's exec plugin on the host
          volumeMounts:
            - {name: config, mountPath: /etc/bookend, readOnly: true}
            - {name: probe, mountPath: /probe}
            - {name: state, mountPath: /run/bookend, mountPropagation: HostToContainer}
            - {name: gate, mountPath: /var/lib/bookend}
            - {name: nri, mountPath: /var/run/nri, readOnly: true}
            # Containers' root file systems are mounted below this, and have to be able to go.
            - {name: cri, mountPath: /run/containerd, readOnly: true, mountPropagation: HostToContainer}
      volumes:
        - {name: config, configMap: {name: bookend}}
        - {name: probe, emptyDir: {}}
        # Tokens and secrets, which containerd mounts from the host, and state that outlives this pod.
        - {name: state, hostPath: {path: /run/bookend, type: DirectoryOrCreate}}
        # The gate's policy, the lock that shows it running, and the start hook's program.
        - {name: gate, hostPath: {path: /var/lib/bookend, type: DirectoryOrCreate}}
        # The sockets' folders, because containerd makes new sockets each time it starts.
        - {name: nri, hostPath: {path: /var/run/nri, type: DirectoryOrCreate}}
        - {name: cri, hostPath: {path: /run/containerd, type: Directory}}
