//go:build e2e

package e2e

// A pendingCase is a pod that the real scheduler cannot place, or misplaces. Each has
// its own nodes, which its pods select. In the YAML, NAME stands for the case's name.
type pendingCase struct {
	name string
	// nodes change fake nodes of four GPUs, named NAME-0, NAME-1 and so on.
	nodes []string
	// others are the specs of pods that are there first, labelled app=NAME.
	others []string
	// objects is whatever else the case needs.
	objects string
	// pod is the spec of the pod that waits, which is labelled app=NAME too.
	pod string

	layer, cause string
	// says is part of the summary, and clause one of the scheduler's.
	says, clause string
	// isCured says that the last line of the fix gets the pod a node.
	isCured bool
}

func asking(limits string) string {
	return "containers: [{name: main, image: pause:e2e, resources: {limits: {" + limits + "}}}]"
}

var (
	askingOneGPU   = asking("nvidia.com/gpu: 1")
	withHostPort   = "containers: [{name: main, image: pause:e2e, ports: [{containerPort: 80, hostPort: 8080}], resources: {limits: {nvidia.com/gpu: 1}}}]"
	mountingAClaim = askingOneGPU + ", volumes: [{name: data, persistentVolumeClaim: {claimName: NAME}}]"
	withADRAClaim  = asking("") + ", resourceClaims: [{name: gpu, resourceClaimName: NAME}]"
)

const (
	plainFakeNode = ""
	taintedForGPU = "spec: {taints: [{key: nvidia.com/gpu, value: present, effect: NoSchedule}]}"
	volumeClaim   = "{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: NAME}, spec: {storageClassName: NAME, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}"
	draClaim      = "{apiVersion: resource.k8s.io/v1, kind: ResourceClaim, metadata: {name: NAME}, spec: {devices: {requests: [{name: gpu, exactly: {deviceClassName: NAME}}]}}}"
)

var pendingCases = []pendingCase{
	{
		name: "in-use", nodes: []string{plainFakeNode}, others: []string{"nodeName: NAME-0, " + asking("nvidia.com/gpu: 4")}, pod: askingOneGPU,
		layer: "scheduler", cause: "gpus-in-use", says: "in-use-other-0 (4)", clause: "insufficient",
	},
	{
		name: "fragmented", nodes: []string{plainFakeNode, plainFakeNode}, pod: asking("nvidia.com/gpu: 4"),
		others: []string{"nodeName: NAME-0, " + askingOneGPU, "nodeName: NAME-1, " + askingOneGPU},
		layer:  "scheduler", cause: "gpus-fragmented", says: "6 are free across 2 nodes", clause: "insufficient",
	},
	{
		name: "too-large", nodes: []string{plainFakeNode, plainFakeNode}, pod: asking("nvidia.com/gpu: 8"),
		layer: "scheduler", cause: "request-too-large", says: "has 4", clause: "insufficient",
	},
	{
		name: "plugin-down", nodes: []string{"status: {capacity: {nvidia.com/gpu: 0}, allocatable: {nvidia.com/gpu: 0}}"}, pod: askingOneGPU,
		layer: "device-plugin", cause: "device-plugin-down", says: "plugin-down-0", clause: "insufficient",
	},
	{
		name: "unregistered", pod: askingOneGPU,
		nodes: []string{"metadata: {labels: {nvidia.com/gpu.product: L4}}, status: {capacity: {nvidia.com/gpu: null}, allocatable: {nvidia.com/gpu: null}}"},
		layer: "device-plugin", cause: "device-plugin-not-registered", says: "unregistered-0", clause: "insufficient",
	},
	{
		name: "unhealthy", nodes: []string{"status: {allocatable: {nvidia.com/gpu: 3}}"}, pod: asking("nvidia.com/gpu: 4"),
		layer: "device-plugin", cause: "devices-unhealthy", says: "1 of 4", clause: "insufficient",
	},
	{
		name: "failed", nodes: []string{"spec: {taints: [{key: gpuwitness.io/gpu-failed, effect: NoSchedule}]}"}, pod: askingOneGPU,
		layer: "hardware", cause: "gpu-failed", says: "failed-0", clause: "taint",
	},
	{
		name: "renamed", pod: askingOneGPU,
		nodes: []string{"status: {capacity: {nvidia.com/gpu: 0, nvidia.com/gpu.shared: 16}, allocatable: {nvidia.com/gpu: 0, nvidia.com/gpu.shared: 16}}"},
		layer: "scheduler", cause: "wrong-resource-name", says: "nvidia.com/gpu.shared", clause: "insufficient",
	},
	{
		name: "stranded", nodes: []string{plainFakeNode}, others: []string{"nodeName: NAME-0, " + asking("cpu: 7")}, pod: asking("nvidia.com/gpu: 1, cpu: 2"),
		layer: "scheduler", cause: "gpus-stranded", says: "stranded-other-0", clause: "insufficient",
	},
	{
		name: "cpu", nodes: []string{plainFakeNode}, others: []string{"nodeName: NAME-0, " + asking("nvidia.com/gpu: 1, cpu: 7")}, pod: asking("nvidia.com/gpu: 1, cpu: 2"),
		layer: "scheduler", cause: "insufficient-cpu", says: "leave 1 on cpu-0", clause: "insufficient",
	},
	{
		name: "memory", nodes: []string{plainFakeNode}, pod: asking("memory: 64Gi"),
		layer: "scheduler", cause: "insufficient-memory", says: "32Gi", clause: "insufficient",
	},
	{
		name: "slots", nodes: []string{"status: {allocatable: {pods: 1}}"}, others: []string{"nodeName: NAME-0, " + askingOneGPU}, pod: askingOneGPU,
		layer: "scheduler", cause: "too-many-pods", says: "slots-0", clause: "insufficient",
	},
	{
		name: "taint", nodes: []string{taintedForGPU}, pod: askingOneGPU,
		layer: "scheduler", cause: "untolerated-taint", says: "nvidia.com/gpu=present:NoSchedule", clause: "taint", isCured: true,
	},
	{
		name: "effect", nodes: []string{taintedForGPU}, pod: askingOneGPU + ", tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoExecute}]",
		layer: "scheduler", cause: "untolerated-taint", says: "has the effect NoExecute", clause: "taint", isCured: true,
	},
	{
		name: "selector", nodes: []string{plainFakeNode}, pod: askingOneGPU + ", nodeSelector: {team: vision}",
		layer: "scheduler", cause: "selector-mismatch", says: "team=vision", clause: "selector", isCured: true,
	},
	{
		name: "product", nodes: []string{"metadata: {labels: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}}"},
		pod:   askingOneGPU + ", nodeSelector: {nvidia.com/gpu.product: H100}",
		layer: "scheduler", cause: "gpu-product-mismatch", says: "NVIDIA-H100-80GB-HBM3", clause: "selector",
	},
	{
		name: "affinity", nodes: []string{plainFakeNode},
		pod: askingOneGPU + `, affinity: {podAffinity: {requiredDuringSchedulingIgnoredDuringExecution: [
			{topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: cache}}}]}}`,
		layer: "scheduler", cause: "pod-affinity", says: "app=cache", clause: "affinity",
	},
	{
		name: "ceiling", nodes: []string{plainFakeNode, plainFakeNode}, others: []string{"nodeName: NAME-0, " + askingOneGPU, "nodeName: NAME-1, " + askingOneGPU},
		pod: askingOneGPU + `, affinity: {podAntiAffinity: {requiredDuringSchedulingIgnoredDuringExecution: [
			{topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: NAME}}}]}}`,
		layer: "scheduler", cause: "pod-anti-affinity", says: "a ceiling of 2 replicas", clause: "anti-affinity",
	},
	{
		name: "spread", others: []string{"nodeName: NAME-0, " + askingOneGPU},
		nodes: []string{"metadata: {labels: {zone: east}}", "metadata: {labels: {zone: west}}, status: {capacity: {nvidia.com/gpu: null}, allocatable: {nvidia.com/gpu: null}}"},
		pod:   askingOneGPU + ", topologySpreadConstraints: [{maxSkew: 1, topologyKey: zone, whenUnsatisfiable: DoNotSchedule, labelSelector: {matchLabels: {app: NAME}}}]",
		layer: "scheduler", cause: "topology-spread", says: "west", clause: "spread",
	},
	{
		name: "port", nodes: []string{plainFakeNode}, others: []string{"nodeName: NAME-0, " + withHostPort}, pod: withHostPort,
		layer: "scheduler", cause: "host-port-in-use", says: "8080", clause: "ports",
	},
	{
		name: "cordon", nodes: []string{"spec: {unschedulable: true}"}, pod: askingOneGPU,
		layer: "scheduler", cause: "node-cordoned", says: "cordon-0", isCured: true,
	},
	{
		name: "unready", nodes: []string{`status: {conditions: [{type: Ready, status: "False", reason: KubeletNotReady}]}`}, pod: askingOneGPU,
		layer: "kubelet", cause: "node-not-ready", says: "unready-0", clause: "taint",
	},
	{
		name: "unbound", nodes: []string{plainFakeNode}, objects: volumeClaim, pod: mountingAClaim,
		layer: "scheduler", cause: "volume-unbound", says: "StorageClass unbound", clause: "volume",
	},
	{
		name: "no-claim", pod: mountingAClaim,
		layer: "scheduler", cause: "volume-unbound", says: "no-claim, which does not exist", clause: "volume",
	},
	{
		name: "far-volume", nodes: []string{plainFakeNode}, pod: mountingAClaim,
		objects: `{apiVersion: v1, kind: PersistentVolume, metadata: {name: NAME}, spec: {storageClassName: NAME, accessModes: [ReadWriteOnce], capacity: {storage: 1Gi},
			local: {path: /data}, nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: zone, operator: In, values: [north]}]}]}}}}` + "\n---\n" + volumeClaim,
		layer: "scheduler", cause: "volume-conflict", says: "zone=north", clause: "volume",
	},
	{
		name: "dra-class", nodes: []string{plainFakeNode}, objects: draClaim, pod: withADRAClaim,
		layer: "scheduler", cause: "dra-claim-unallocated", says: "device class dra-class", clause: "dra",
	},
	{
		name: "dra-devices", nodes: []string{plainFakeNode}, pod: withADRAClaim,
		objects: "{apiVersion: resource.k8s.io/v1, kind: DeviceClass, metadata: {name: NAME}, spec: {}}\n---\n" + draClaim,
		layer:   "scheduler", cause: "dra-claim-unallocated", says: "No node has free devices", clause: "dra",
	},
	{
		name: "dra-missing", nodes: []string{plainFakeNode}, pod: withADRAClaim,
		layer: "scheduler", cause: "dra-claim-missing", says: "ResourceClaim dra-missing",
	},
	{
		name: "gate", nodes: []string{plainFakeNode}, pod: askingOneGPU + ", schedulingGates: [{name: example.com/budget}]",
		layer: "scheduler", cause: "scheduling-gated", says: "example.com/budget", isCured: true,
	},
	{
		name: "nobody", nodes: []string{plainFakeNode}, pod: askingOneGPU + ", schedulerName: volcano",
		layer: "scheduler", cause: "scheduler-silent", says: "volcano",
	},
	{
		name: "misplaced", nodes: []string{"status: {capacity: {nvidia.com/gpu: null}, allocatable: {nvidia.com/gpu: null}}", taintedForGPU + ", status: {allocatable: {pods: 0}}"},
		pod:   asking("") + ", tolerations: [{key: nvidia.com/gpu, operator: Exists}]",
		layer: "scheduler", cause: "misplaced", says: "node misplaced-0, which has none",
	},
	{
		name: "preempts", nodes: []string{plainFakeNode}, others: []string{"nodeName: NAME-0, " + asking("nvidia.com/gpu: 4")},
		objects: "{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: NAME}, value: 1000}", pod: askingOneGPU + ", priorityClassName: NAME",
		layer: "scheduler", cause: "node-nominated", says: "preempts-other-0", clause: "insufficient",
	},
}
