# What the value `preset` stands for. Each entry replaces parts of `default`.
default:
  podResources: /var/lib/kubelet/pod-resources
  # The kubelet keeps this one here, whatever its --root-dir.
  devicePlugins: /var/lib/kubelet/device-plugins
  state: /var/lib/gpuwitness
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

gpu-operator:
  nvidiaRuntimeClass: nvidia
host-driver:
  driverRoot: /host
gke:
  driverRoot: /host
eks: {}
k3s:
  nvidiaRuntimeClass: nvidia
k0s:
  podResources: /var/lib/k0s/kubelet/pod-resources
microk8s:
  podResources: /var/snap/microk8s/common/var/lib/kubelet/pod-resources
talos:
  enforcesPodSecurity: true
  nvidiaRuntimeClass: nvidia
openshift:
  securityContextConstraints: privileged
