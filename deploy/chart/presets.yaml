# What the value `preset` stands for. Each entry replaces parts of `default`.
default:
  podResources: /var/lib/kubelet/pod-resources
  # The kubelet keeps this one here, whatever its --root-dir.
  devicePlugins: /var/lib/kubelet/device-plugins
  state: /var/lib/gpuwitness
  # Used only without `privileged`: with it, the agent searches. This is the
  # kubelet's default, and that of GKE, EKS, Bottlerocket, AKS and Talos.
  criSocket: /run/containerd/containerd.sock
  # Any one of these marks a GPU node.
  nodeLabels:
    - {key: gpuwitness.io/enabled, operator: In, values: ["true"]}
    # GPU Operator
    - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
    # Node Feature Discovery: by vendor, 3D controller, VGA controller
    - {key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}
    - {key: feature.node.kubernetes.io/pci-0302_10de.present, operator: In, values: ["true"]}
    - {key: feature.node.kubernetes.io/pci-0300_10de.present, operator: In, values: ["true"]}
    # GKE, Karpenter on AWS, EKS Auto Mode, AKS
    - {key: cloud.google.com/gke-accelerator, operator: Exists}
    - {key: karpenter.k8s.aws/instance-gpu-manufacturer, operator: In, values: [nvidia]}
    - {key: eks.amazonaws.com/instance-gpu-manufacturer, operator: In, values: [nvidia]}
    - {key: kubernetes.azure.com/accelerator, operator: In, values: [nvidia]}

# A runtime class is used only without `privileged`, and only for NVML.
gpu-operator:
  nvidiaRuntimeClass: nvidia
  # There the GPUs belong to virtual machines, and the agent would be blind.
  exceptNodes: &virtualMachineNodes
    - {key: nvidia.com/gpu.workload.config, operator: NotIn, values: [vm-passthrough, vm-vgpu]}

# With cdi.nriPluginEnabled the Operator makes no runtime class. Its own pods ask
# for the driver by this annotation (controllers/object_controls.go).
gpu-operator-nri:
  nvidiaAnnotations:
    nvidia.cdi.k8s.io/container.agent: management.nvidia.com/gpu=all
  exceptNodes: *virtualMachineNodes

# Look only at the node's own files, and not at what a driver container has left.
host-driver:
  driverRoot: /host

# The defaults have its node label, its driver's directory and its quota.
gke: {}

eks:
  # A node group need not have any label that marks its GPUs.
  instanceTypes:
    g4dn: [xlarge, 2xlarge, 4xlarge, 8xlarge, 12xlarge, 16xlarge, metal]
    g5: [xlarge, 2xlarge, 4xlarge, 8xlarge, 12xlarge, 16xlarge, 24xlarge, 48xlarge]
    g5g: [xlarge, 2xlarge, 4xlarge, 8xlarge, 16xlarge, metal]
    g6: [xlarge, 2xlarge, 4xlarge, 8xlarge, 12xlarge, 16xlarge, 24xlarge, 48xlarge]
    g6e: [xlarge, 2xlarge, 4xlarge, 8xlarge, 12xlarge, 16xlarge, 24xlarge, 48xlarge]
    g6f: [large, xlarge, 2xlarge, 4xlarge]
    gr6: [4xlarge, 8xlarge]
    gr6f: [4xlarge]
    p3: [2xlarge, 8xlarge, 16xlarge]
    p3dn: [24xlarge]
    p4d: [24xlarge]
    p4de: [24xlarge]
    p5: [4xlarge, 48xlarge]
    p5e: [48xlarge]
    p5en: [48xlarge]
    p6-b200: [48xlarge]
    p6-b300: [48xlarge]
    p6e-gb200: [36xlarge]
    p6e-gb300: [36xlarge]

k3s: &k3s
  nvidiaRuntimeClass: nvidia
  criSocket: /run/k3s/containerd/containerd.sock

rke2: *k3s

k0s:
  criSocket: /run/k0s/containerd.sock
  podResources: /var/lib/k0s/kubelet/pod-resources

microk8s:
  criSocket: /var/snap/microk8s/common/run/containerd.sock
  podResources: /var/snap/microk8s/common/var/lib/kubelet/pod-resources

talos:
  nvidiaRuntimeClass: nvidia
  # A namespace with no label has the level baseline.
  enforcesPodSecurity: true
  # The kubelet cannot see the state directory, so the runtime must create it.
  kubeletIsContained: true

openshift:
  criSocket: /run/crio/crio.sock
  securityContextConstraints: privileged
  # SELinux keeps an ordinary container from the kubelet's socket.
  seLinuxType: spc_t
