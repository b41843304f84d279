# Every value is optional. An unknown or wrong one fails the install.

# What is known of a platform: gpu-operator, gpu-operator-nri, host-driver, gke,
# eks, k3s, k0s, microk8s, talos or openshift. presets.yaml shows what each sets.
# A value that you give wins over the preset's.
preset: ""

image:
  repository: gpuwitness
  tag: "" # by default the chart's appVersion
  digest: "" # sha256:…, in place of the tag
  pullPolicy: IfNotPresent
imagePullSecrets: [] # [{name: registry}]

# Which faults fail a probe that does not say: fatal, any, hardware or none.
failOn: fatal

# The policy file, which overrides the verdict on some codes: either its content,
# such as {xids: {109: restart-application}}, or its text, from --set-file.
policy: {}

# One more Node condition, for a node repairer, as it reads while a GPU is
# failed. For example AcceleratedHardwareReady=False.
repairCondition: ""

# Each remedy brings its own RBAC rights, and a dry run only the right to read.
remedy:
  taint: false
  evict: false
  dryRun: false
  budget: 1 # the most nodes under remedy at once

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
  # More patient than a probe that you write, as the workload may be short of CPU.
  timeoutSeconds: 10
  failureThreshold: 3
  # Added to the pod, so they must exist in its namespace.
  imagePullSecrets: []
  # The init container asks for 1m less than a whole number of CPUs, lest the
  # kubelet pin it, and the workload after it, to a NUMA node far from the GPU.
  # Set false if a LimitRange's minimum is a container's whole 2 or more CPUs.
  avoidCPUPinning: true

# Admission policies that keep each agent's writes to its own node.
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

# From docs/architecture.md, with room for NVIDIA's own libraries. No CPU limit: a
# throttled agent answers probes late.
resources:
  requests:
    cpu: 25m
    memory: 96Mi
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
    # Not all at once: a plain httpGet probe fails while the agent is away.
    # Not one at a time: blind agents are unready, and use up this allowance.
    maxUnavailable: 10%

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
