# Has medik8s reboot a node whose GPU needs that. It needs no Job, and has not run beside a real NodeHealthCheck.
#
#   kubectl apply -f deploy/recipes/repair/nodehealthcheck.yaml
#
# Name your own template: `kubectl get selfnoderemediationtemplates -A` lists them. Self Node Remediation's
# DaemonSet must tolerate gpuwitness.io/gpu-failed:NoSchedule. Add GPUReplacementRequired to a second
# NodeHealthCheck if you have a remediator that replaces machines.
apiVersion: remediation.medik8s.io/v1alpha1
kind: NodeHealthCheck
metadata:
  name: gpu-reboot
spec:
  selector:
    matchLabels:
      nvidia.com/gpu.present: "true"
  minHealthy: 51%
  unhealthyConditions:
    # The controller sets this once the node's GPU pods are gone, and takes it back after the reboot.
    - {type: GPURebootRequired, status: "True", duration: 30s}
  remediationTemplate:
    apiVersion: self-node-remediation.medik8s.io/v1alpha1
    kind: SelfNodeRemediationTemplate
    namespace: openshift-workload-availability
    name: self-node-remediation-automatic-strategy-template
