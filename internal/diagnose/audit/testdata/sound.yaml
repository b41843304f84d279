# A cluster in which an audit finds nothing, though much looks suspect.
apiVersion: v1
kind: Node
metadata: {name: gpu-1, labels: {pool: gpu}}
spec:
  taints: [{key: nvidia.com/gpu, value: present, effect: NoSchedule}]
status:
  capacity: &all {nvidia.com/gpu: 4, cpu: 32, memory: 256Gi}
  allocatable: *all
  conditions: [{type: GPUProblem, status: 'False'}]
---
apiVersion: v1
kind: Node
metadata: {name: cpu-1}
---
apiVersion: v1
kind: Namespace
metadata: {name: ml, labels: {team: a}}
---
apiVersion: v1
kind: Pod
metadata:
  name: chat-5d9-a
  namespace: ml
  uid: chat-uid
  labels: {app: chat, pod-template-hash: 5d9}
  ownerReferences: [{kind: ReplicaSet, name: chat-5d9, controller: true}]
spec:
  nodeName: gpu-1
  tolerations: [{operator: Exists}]
  initContainers:
    - {name: warm-up, resources: {limits: {nvidia.com/gpu: 1}}}
  containers:
    - name: proxy
    - name: server
      env: [{name: GPUWITNESS_HOST, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}]
      resources: {limits: {nvidia.com/gpu: 1, memory: 8Gi}}
      livenessProbe: {exec: {command: [gpuwitness-probe, live]}, timeoutSeconds: 600}
status:
  phase: Running
  conditions: [{type: Ready, status: 'True'}] # chat
---
apiVersion: v1
kind: Pod
metadata:
  name: web-0
  namespace: ml
  ownerReferences: [{kind: StatefulSet, name: web, controller: true}]
spec:
  nodeName: cpu-1
  tolerations: [{key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute}]
  containers: [{name: web, resources: {requests: {cpu: 100m}}}]
status: {phase: Running}
---
apiVersion: v1
kind: Pod
metadata: {name: finished, namespace: ml}
spec: {nodeName: gpu-1, tolerations: [{operator: Exists}], containers: [{name: a, resources: {requests: {cpu: 32}}}]}
status: {phase: Succeeded}
---
apiVersion: v1
kind: Pod
metadata: {name: static, namespace: edge, annotations: {kubernetes.io/config.mirror: a}}
spec: {nodeName: gpu-1, tolerations: [{operator: Exists}], containers: [{name: a}]}
status: {phase: Running}
---
apiVersion: v1
kind: Pod
metadata:
  name: agent
  namespace: kube-system
  labels: {app.kubernetes.io/name: gpuwitness}
  ownerReferences: [{kind: DaemonSet, name: gpuwitness, controller: true}]
spec:
  nodeName: gpu-1
  hostNetwork: true
  tolerations: [{operator: Exists}]
  containers: [{name: agent, ports: [{name: http, containerPort: 9479}], env: [{name: GPUWITNESS_REMEDY, value: evict}]}]
status:
  phase: Running
  containerStatuses: [{name: agent, state: {running: {}}}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: plugin, namespace: kube-system}
spec:
  template:
    spec:
      nodeSelector: {pool: gpu}
      tolerations: [
        {key: nvidia.com/gpu, operator: Exists},
        {key: gpuwitness.io/gpu-failed, operator: Exists},
      ]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: cache-warmer, namespace: ml}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: kube-proxy-windows, namespace: kube-system}
spec: {template: {spec: {nodeSelector: {kubernetes.io/os: windows}}}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: chat, namespace: ml}
spec: {selector: {matchLabels: {app: chat, pod-template-hash: 5d9}}}
status: {expectedPods: 2, currentHealthy: 2, disruptionsAllowed: 1, desiredHealthy: 1}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: web, namespace: ml}
spec: {selector: {matchLabels: {app: web}}}
status: {expectedPods: 1, currentHealthy: 1, desiredHealthy: 1}
