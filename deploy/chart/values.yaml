# Every value is optional. An unknown or wrong one fails the install.

# What is known of a platform: gpu-operator, gpu-operator-nri, host-driver, gke,
# eks, k3s, rke2, k0s, microk8s, talos or openshift. presets.yaml shows what each
# sets. A value that you give wins over the preset's.
preset: ""

image:
  repository: gpuwitness
  tag: "" # by default the chart's appVersion
  digest: "" # sha256:…, in place of the tag
  pullPolicy: IfNotPresent
imagePullSecrets: [] # [{name: registry}]

# What the agent does to a container that a fault has hit, unless the pod's
# annotation or its namespace's label gpuwitness.io/on-fault says: none, restart,
# evict or ignore. With none, only the container's own probe acts.
onFault: none

# Which faults count, unless the probe or gpuwitness.io/fail-on says: fatal, any,
# hardware or none.
failOn: fatal

# The container runtime's socket, through which on-fault=restart stops a container.
# Whoever has it is root on the node.
cri:
  # auto: with privileged, or if socket is set.
  enabled: auto
  # A path on the node. By default it is searched for, or without privileged it is
  # the preset's, or else /run/containerd/containerd.sock.
  socket: ""

# The policy file, which overrides the verdict on some codes: either its content,
# such as {xids: {109: restart-application}}, or its text, from --set-file.
policy: {}

# One more Node condition, for a node repairer, as it reads while a GPU is
# failed. For example AcceleratedHardwareReady=False.
repairCondition: ""

# Each remedy brings its own RBAC rights, and a dry run only the right to read.
remedy:
  taint: false # while a GPU is failed
  taintDegraded: false # while a GPU is degraded, or the GPUs' network has a problem
  evict: false
  # Use taint keys that the cluster autoscaler does not expect of a new node.
  statusTaint: false
  # Only report what the remedies, and on-fault=restart, would do.
  dryRun: false
  # The most nodes under remedy at once, or a share such as 5%. taintDegraded counts apart.
  budget: 1

# The controller takes a failed GPU back into service, within remedy.budget: it isolates
# the GPU, has the agent evict its pods as remedy.evict does, and runs your Jobs.
repair:
  enabled: false
  # Only report the steps. remedy.dryRun implies this.
  dryRun: false
  # Evict all of the node's GPU pods for every repair, and not only for a reboot.
  drainNode: false
  # Any of reset, reboot, replace and acceptance. Each is a whole Job: its content, or its
  # text, as from --set-file repair.jobs.reset=deploy/recipes/repair/reset-job.yaml.
  jobs: {}

# It keeps the GPUIncident objects within bounds, and repairs. A cluster needs only one.
controller:
  enabled: true
  replicas: 1 # one leads, and any others wait
  keepDays: 90 # after an incident has ended
  keepIncidents: 10000
  resources:
    requests:
      cpu: 10m
      memory: 64Mi
    limits:
      memory: 512Mi
  priorityClassName: ""
  nodeSelector: {}
  affinity: {}
  tolerations: []
  podLabels: {}
  podAnnotations: {}

# The definition of GPUIncident.
crds:
  # auto: unless the cluster has one that kubectl or another release installed.
  install: auto
  # false has `helm uninstall` delete it, and with it every incident.
  keep: true

# Adds the probe to new GPU pods that have the label gpuwitness.io/inject=true,
# or whose namespace has.
injection:
  # auto: where the cluster serves MutatingAdmissionPolicy. true: fail elsewhere.
  enabled: auto
  # The resources that make a GPU container, as regular expressions for the whole
  # name. A renamed GPU can be called anything, so it is the others that are
  # listed: HAMi's measures of one GPU, and network devices.
  resources:
    - 'nvidia\.com/.+'
    - 'volcano\.sh/vgpu-number'
    - 'deviceclass\.resource\.kubernetes\.io/(gpu|mig)\.nvidia\.com'
  exceptResources:
    - '(?i)nvidia\.com/(v?gpu[-_.]?(mem|core).*|priority|bf_.*|ib([-_0-9].*)?)'
    - '(?i)nvidia\.com/.*(host_?dev|rdma|roce|sriov|mlnx|mellanox|infiniband|nvswitch|imex).*'
  # A container with a DRA claim is one too: a pod does not say what a claim is for.
  claims: true
  # So is the one to which KAI gives a fraction of a GPU, by the pod's annotations.
  fractions: true
  # Also add the readiness probe, if the container has none.
  readiness: true
  periodSeconds: 5
  # The kubelet counts a stalled runtime as a failure. The probe itself takes 2 s at most.
  timeoutSeconds: 600
  failureThreshold: 3
  # Added to the pod. By default they are the agent's. If the agent has any, a pod
  # gets the probe only where its namespace has one of these.
  imagePullSecrets: []
  # Where a LimitRange's minimum is whole CPUs, which the kubelet may pin, ask for 1m more.
  avoidCPUPinning: true

# Admission policies that keep each agent's writes to its own node. Without them
# it may not fail a Job's pod, so a Job that exits 0 on SIGTERM can end Complete.
confinement:
  # auto: from Kubernetes 1.30. true: fail before that.
  enabled: auto
  # Types of Node condition to allow, besides the agent's and repairCondition.
  extraConditions: []

# On the node's own addresses.
port: 9479
# Default, the node's own DNS, cannot resolve a Service in dcgm.address.
dnsPolicy: ClusterFirstWithHostNet

# false drops all capabilities, the host's /dev and /, and with them the kernel
# log. Xids then come from NVML, through NVIDIA's container runtime, or from DCGM.
privileged: true
runtimeClassName: ""

# Paths are as the agent sees them: with privileged, the node's / is /host.
kmsg:
  enabled: true # needs privileged, unless path is a file or a FIFO
  path: ""
nvml:
  enabled: true
  library: "" # by default searched for
  driverRoot: "" # the only directory to search under
dcgm:
  # HOST:PORT of this node's host engine: localhost:5555, or the GPU Operator's
  # nvidia-dcgm.gpu-operator.svc:5555.
  address: ""
  library: ""

# Directories on the node.
hostPaths:
  podResources: "" # by default /var/lib/kubelet/pod-resources
  devicePlugins: "" # by default /var/lib/kubelet/device-plugins
  pods: "" # the kubelet's, by default beside podResources
  state: "" # by default /var/lib/gpuwitness

metrics:
  podLabels: true # false leaves the names of pods out of /metrics
  # Off the node, only a scrape with the bearer token gets those names. This names
  # a Secret of your own, in the agent's namespace, with the key `token`. By default
  # it is FULLNAME-metrics, which the chart makes if podMonitor is enabled. Set it
  # with `helm template` or Argo CD, where each rendering would make a new token.
  tokenSecret: ""

# These two need the Prometheus Operator.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
  runbookURL: "" # where you serve docs/alerts.md
# A ConfigMap for Grafana's sidecar.
dashboard:
  enabled: false
  labels: {}

# The agent idles at about 40 MiB, and NVIDIA's libraries add to that. It requests
# nothing, since an upgrade runs two agents for a moment, and on a full node the
# scheduler would preempt a workload to fit the second. No CPU limit: a throttled
# agent answers probes late.
resources:
  requests:
    cpu: 0
    memory: 0
  limits:
    memory: 512Mi

# The agent runs on nodes with a label that marks NVIDIA GPUs. nodeSelector
# narrows that, and an affinity that requires node labels replaces it.
nodeSelector: {}
affinity: {}
# A tainted or cordoned GPU node is the one that most needs watching.
tolerations:
  - operator: Exists
# A full node must still make room for the agent, and never evict it.
priorityClassName: system-node-critical

updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    # Each new agent is pulled and started beside the old one, and then takes over.
    maxSurge: 10%
    # Above 0, this is used instead: the old agent stops first, and a plain httpGet
    # probe fails for as long as the pull takes.
    maxUnavailable: 0

rbac:
  create: true
serviceAccount:
  create: true
  name: "" # by default the DaemonSet's
  annotations: {}

fullnameOverride: ""
# Where the agent runs, if not in the release's namespace.
namespaceOverride: ""
# Make that namespace, with its Pod Security labels. `helm install` needs its own
# namespace beforehand, so there this goes with namespaceOverride.
createNamespace: false

commonLabels: {} # on every object
annotations: {} # on the DaemonSet
podLabels: {}
podAnnotations: {}
podSecurityContext: {}

# For the flags that have no value here, such as --kube and --proc-root.
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
