image:
  # Where you have pushed the image.
  repository: bookend
  # The chart's appVersion, unless set.
  tag: ""
  # Such as sha256:…. If set, it decides which image runs.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Bookend's configuration file; docs/configuration.md has every key. Daemons reload it without a restart.
config:
  # `observe` changes nothing, except in the namespaces of enforceNamespaces.
  mode: observe
  # enforceNamespaces: [team-a]
  # `rehearse: true` has `observe` log in as each pod and try its secrets. It delivers nothing; see docs/moving.md.
  azure:
    enabled: true
    # Key Vault; see docs/cloud-secrets.md.
    # secrets: {enabled: true}
    # identityBinding: {sniName: ""}
  aws:
    enabled: true
    # Secrets Manager and Parameter Store; see docs/cloud-secrets.md.
    # secrets: {enabled: true}
  vault:
    address: ""
    # Lets every node read these namespaces' Secrets or ConfigMaps, for pods that cannot list theirs under `volumes`.
    # Read "Reading the agent's objects" in docs/security.md first.
    # ownReads: {secrets: [], configMaps: []}
    # Secrets as variables; see docs/variables.md.
    # env: {enabled: true}
  # gcp: {enabled: true}
  # Identities of your own; see docs/providers.md.
  # providers: []
  sidecars:
    enabled: true
    # `waitForSidecars: true` holds every pod's main containers until its sidecars are ready. Without it, a pod can ask.
    # `keepAlive: true` has sidecars go last at a pod's end, and restarts those that crash. It needs containerd 2.2.
  # Refuses containers that are large enough to keep plugins from registering; see docs/registering.md.
  # nri: {maxContainerSize: 440Ki}

# Before an install or an upgrade, a Job has Bookend check `config`. Turn it off to install into a cluster with no nodes.
checkConfig: true

# Grants the capabilities for Azure's metadata endpoint. Without them, pods that ask for it are refused.
metadataEndpoint: true

# PEM certificates, which appear as /etc/bookend/ca.crt, for any caFile in config.
# With a private authority for Vault, also set config.vault.trustOnlyCaFile.
caBundle: ""
# A Secret of type kubernetes.io/tls, which appears in /etc/bookend-tls, for config.vault.clientCertFile and clientKeyFile.
clientCertSecret: ""

# The kubelet's credentials. The presets set these.
kubelet:
  # This file is mounted, so every node has to have it. If it is "", Bookend looks through searchPaths.
  kubeconfig: /var/lib/kubelet/kubeconfig
  # For nodes of different kinds. On each node Bookend reads the first of these that exists, and nothing is mounted.
  searchPaths:
    - /var/lib/kubelet/kubeconfig
    - /etc/kubernetes/kubelet.conf
    - /etc/kubernetes/kubelet/kubeconfig
  # Folders with the files that the kubeconfig names. They are mounted read-only, at the same paths.
  folders: [/var/lib/kubelet/pki]
  # Whether the kubeconfig runs a program, as on EKS.
  execPlugin: false

containerd:
  criSocket: /run/containerd/containerd.sock
  nriSocket: /var/run/nri/nri.sock
  # For nodeSetup, if the program is not on the usual PATH, or its file is not /etc/containerd/config.toml.
  program: ""
  configFile: ""

# An init container that runs `bookend node-setup`. It restarts containerd if it has to change something.
# If it fails, the daemon starts all the same, and reports that.
nodeSetup:
  enabled: false
  # Also install the gate, so that pods wait for their identity while the daemon is down.
  gate: false
  # On containerd 2.2 and later, also refuse every container in the moment in which a gate that has died is replaced.
  # Read "Requiring the gate" in docs/install.md first.
  requireGate: false
  restartCommand: systemctl restart containerd
  # Each node waits a random time of up to this before it restarts containerd. A new node does not wait.
  spread: 2m
  # How long `helm uninstall` waits for every node to switch its gate off, before it fails and names those that have not.
  uninstallWait: 2m
  # `helm uninstall` also undoes node-setup, which restarts containerd, and removes Bookend's files from every node.
  purgeOnUninstall: false

# Keeps pods off a new node until its daemon is ready; see docs/new-nodes.md. Install node-readiness-controller first.
newNodes:
  readinessRule: false
  # That project's node-readiness-reporter.
  reporterImage: ""
  # Each check reads the node from the API server.
  checkInterval: 10s

rbac:
  create: true
  # With config.aws.enabled, nodes may also ask for EKS Pod Identity's tokens. Without the right, a pod that opts in waits.
  podIdentity: true
  # Lets every user of the cluster read `config`, which `bookend why` needs.
  shareConfig: true
  # Audiences besides the configured ones, such as those in ServiceAccounts' eks.amazonaws.com/audience.
  extraAudiences: []
  # Limits the audience rule to ServiceAccounts of these names, in any namespace.
  serviceAccountNames: []

metrics:
  # A port of the host's. 0 turns metrics off.
  port: 9479
  # "[::]" for an IPv6 cluster.
  host: 0.0.0.0
  # These two need the Prometheus operator.
  podMonitor: false
  prometheusRule: false
  # For those two, such as `release: kube-prometheus-stack`, by which that chart selects them.
  labels: {}
  # Where your team reads docs/troubleshooting.md. Each alert links to its section there.
  runbookUrl: ""
  # A ConfigMap with the label grafana_dashboard, which Grafana's sidecar loads.
  dashboard: false

log:
  format: text
  level: info
  # Also log to /var/log/bookend/bookend.log on the node, rotated.
  file: false

# The processor request is Bookend's weight on a busy node, where it and the kubelet's exec plugin have deadlines to
# meet. There are no limits: a throttled daemon would miss containerd's deadline. The memory request covers about 50 pods
# with secrets; see "Size" in docs/performance.md.
resources:
  requests:
    cpu: 100m
    memory: 32Mi

# Such as HTTPS_PROXY, for the clouds. It holds for the API server too, unless NO_PROXY names that.
# The kubelet's exec plugin gets HOME, AWS_* and the proxy variables from here.
env: []
nodeSelector: {}
# Nodes with one of these values of a label get no Bookend. Set a list to [] to try Bookend on those nodes.
excludeNodes:
  # EKS Auto Mode.
  eks.amazonaws.com/compute-type: [auto]
  # It enforces SELinux, with a policy that Bookend has not been tried under.
  kubernetes.azure.com/os-sku: [AzureContainerLinux]
tolerations:
  - operator: Exists
podAnnotations: {}
seLinuxOptions: {}
# The time that stops in flight get when Bookend's own pod is replaced.
terminationGracePeriodSeconds: 180
maxSurge: 10%
