# A GPU node. The harness adds 50 feature labels and 50 images.
apiVersion: v1
kind: Node
metadata:
  name: template
  labels:
    kubernetes.io/arch: amd64
    kubernetes.io/hostname: template
    kubernetes.io/os: linux
    node.kubernetes.io/instance-type: gpu-8x
    topology.kubernetes.io/region: region-1
    topology.kubernetes.io/zone: region-1a
    nvidia.com/cuda.driver-version.full: 570.158.01
    nvidia.com/gpu.count: "8"
    nvidia.com/gpu.deploy.container-toolkit: "true"
    nvidia.com/gpu.deploy.dcgm-exporter: "true"
    nvidia.com/gpu.deploy.device-plugin: "true"
    nvidia.com/gpu.deploy.driver: "true"
    nvidia.com/gpu.family: hopper
    nvidia.com/gpu.memory: "81559"
    nvidia.com/gpu.present: "true"
    nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3
    nvidia.com/mig.strategy: single
  annotations:
    node.alpha.kubernetes.io/ttl: "0"
    volumes.kubernetes.io/controller-managed-attach-detach: "true"
spec:
  podCIDR: 10.244.1.0/24
status:
  addresses:
    - {type: InternalIP, address: 192.0.2.10}
  capacity: {cpu: "192", memory: 2000Gi, ephemeral-storage: 3500Gi, pods: "110", nvidia.com/gpu: "8"}
  allocatable: {cpu: "190", memory: 1950Gi, ephemeral-storage: 3200Gi, pods: "110", nvidia.com/gpu: "8"}
  conditions:
    - {type: MemoryPressure, status: "False", reason: KubeletHasSufficientMemory, message: kubelet has sufficient memory available}
    - {type: DiskPressure, status: "False", reason: KubeletHasNoDiskPressure, message: kubelet has no disk pressure}
    - {type: PIDPressure, status: "False", reason: KubeletHasSufficientPID, message: kubelet has sufficient PID available}
    - {type: Ready, status: "True", reason: KubeletReady, message: kubelet is posting ready status}
  nodeInfo:
    architecture: amd64
    containerRuntimeVersion: containerd://2.1.4
    kernelVersion: 6.8.0-79-generic
    kubeletVersion: v1.34.1
    operatingSystem: linux
    osImage: Ubuntu 24.04.3 LTS
