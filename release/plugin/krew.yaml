apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: gpuwitness
spec:
  version: v@VERSION@
  shortDescription: Say which layer broke a GPU pod, and what to do
  description: |
    Explains why an NVIDIA GPU pod is Pending or crashing: the scheduler, the
    device plugin, the kubelet, the application or the hardware. It also shows
    the state and fault history of the cluster's GPUs, audits GPU workloads,
    and adds the gpuwitness probe to manifests.
  caveats: |
    GPU faults are known only where the gpuwitness agent runs.
    For shell completion, put kubectl_complete-gpuwitness on your PATH. It is
    beside the plugin, in krew's directory store/gpuwitness.
  platforms:
