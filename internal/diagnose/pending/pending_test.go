package pending

import (
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

const (
	everyPod, somePods = true, false

	noGPU      = "1 Insufficient nvidia.com/gpu"
	anyTaint   = "1 node(s) had untolerated taint(s)"
	unselected = "1 node(s) didn't match Pod's node affinity/selector"
	gpuHasDied = `conditions: [{type: GPUProblem, status: "True", message: GPU 2 has failed.}]`
)

func TestInsufficientGPUIsToldApart(t *testing.T) {
	plugin := func(status string) string {
		return "{kind: Pod, metadata: {name: nvidia-device-plugin-x, namespace: kube-system}, spec: {nodeName: a}, status: {phase: Running, containerStatuses: [{name: main, " + status + "}]}}"
	}
	full := []string{node("full", "4"), running("big", "full", gpus(4))}
	waits := []wait{
		{name: "in use", objects: append(full, node("cpu", "")), want: "scheduler gpus-in-use|ml/big (4)|!cpu"},
		{name: "in use, by too many", spec: gpus(4), objects: []string{node("a", "4"), running("one", "a", gpus(1))}, want: "scheduler gpus-in-use|needs 4 GPUs on one node"},
		{
			name: "in use, by a pod in back-off", want: "scheduler gpus-in-use|(1, CrashLoopBackOff)|why -n ml loop",
			objects: []string{node("a", "1"), "{kind: Pod, metadata: {name: loop, namespace: ml}, spec: {nodeName: a, " + gpus(1) + "}, status: {containerStatuses: [{state: {waiting: {reason: CrashLoopBackOff}}}]}}"},
		},
		{
			name: "fragmented", spec: gpus(4), want: "scheduler gpus-fragmented|5 are free across 2 nodes|Free 1 more on b",
			objects: []string{node("a", "4"), node("b", "4"), running("two", "a", gpus(2)), running("one", "b", gpus(1))},
		},
		{name: "more than any node has", spec: gpus(8), objects: append(full, node("a", "2")), want: "scheduler request-too-large|the largest, full, has 4"},
		{name: "too many, whatever a dead plugin hides", spec: gpus(8), objects: []string{node("a", "4"), node("b", "0")}, want: "scheduler request-too-large"},
		{name: "plugin long dead", objects: []string{node("a", "0")}, want: "device-plugin device-plugin-down"},
		{name: "plugin dead, or every GPU unhealthy", objects: []string{node("a", "4/0")}, want: "device-plugin device-plugin-down|or has marked every GPU"},
		{
			name: "plugin crashing", want: "device-plugin device-plugin-down|is in CrashLoopBackOff|why -n kube-system nvidia-device-plugin-x",
			objects: []string{node("a", "4/0"), plugin("state: {waiting: {reason: CrashLoopBackOff}}")},
		},
		{name: "plugin dead beside a full node", objects: append(full, node("a", "0")), want: "device-plugin device-plugin-down|gpus-in-use"},
		{name: "plugin never registered", objects: []string{node("a", "", "labels: {nvidia.com/gpu.present: 'true'}")}, want: "device-plugin device-plugin-not-registered"},
		{name: "no sign of a GPU", objects: []string{node("a", "")}, want: "device-plugin no-gpus-offered"},
		{name: "one GPU unhealthy", spec: gpus(4), objects: []string{node("a", "4/3")}, want: "device-plugin devices-unhealthy|1 of 4"},
		{name: "the only GPU unhealthy", objects: []string{node("a", "1/0"), plugin("ready: true")}, want: "device-plugin devices-unhealthy|1 of 1"},
		{name: "unhealthy, and the rest in use", objects: []string{node("a", "4/3"), running("three", "a", gpus(3))}, want: "device-plugin devices-unhealthy"},
		{name: "a GPU has failed", spec: gpus(4), objects: []string{node("a", "4/3", gpuHasDied)}, want: "hardware gpu-failed|GPU 2 has failed"},
		{name: "one of four has failed, and none is offered", objects: []string{node("a", "4/0", gpuHasDied)}, want: "device-plugin device-plugin-down|gpu-failed"},
		{
			name: "though the plugin's pod looks well", want: "device-plugin device-plugin-down|gpu-failed",
			objects: []string{node("a", "4/0", gpuHasDied), plugin("ready: true")},
		},
		{
			name: "though the agent has yet to see the plugin die", want: "device-plugin device-plugin-down|gpu-failed",
			objects: []string{node("a", "4/0", strings.Replace(gpuHasDied, "]", ", {type: "+string(api.NodePluginProblem)+", status: Unknown}]", 1)), plugin("ready: true")},
		},
		{
			name: "one has failed, and the plugin is long dead", want: "device-plugin device-plugin-down|gpu-failed",
			objects: []string{node("a", "0", gpuHasDied, "labels: {nvidia.com/gpu.count: '4'}")},
		},
		{name: "the only GPU has failed", objects: []string{node("a", "1/0", gpuHasDied), plugin("ready: true")}, want: "hardware gpu-failed|!device-plugin-down"},
		{
			name: "the only GPU has failed, with its four replicas", want: "hardware gpu-failed|!device-plugin-down",
			objects: []string{node("a", "4/0", gpuHasDied, "labels: {nvidia.com/gpu.count: '1'}"), plugin("ready: true")},
		},
		{name: "a lost GPU has left the capacity", spec: gpus(4), objects: []string{node("a", "3", gpuHasDied)}, want: "hardware gpu-failed"},
		{name: "offered as MIG", objects: []string{node("a", "~mig-1g.10gb: 7")}, want: "scheduler wrong-resource-name|offered as nvidia.com/mig-1g.10gb"},
		{name: "misspelt", spec: asks("nvidia/gpu: 1"), said: "1 Insufficient nvidia/gpu", objects: full, want: "scheduler wrong-resource-name|Ask for nvidia.com/gpu in place of nvidia/gpu"},
		{
			name: "held by a pod that has finished", want: "scheduler fits-now",
			objects: []string{node("a", "1"), "{kind: Pod, metadata: {name: done}, spec: {nodeName: a, " + gpus(1) + "}, status: {phase: Succeeded}}"},
		},
		{name: "a dead plugin is no cause beside a free node", objects: []string{node("a", "0"), node("b", "1")}, want: "scheduler fits-now|!plugin"},
	}
	for i := range waits {
		if waits[i].said == "" {
			waits[i].said = noGPU
		}
	}
	wantEach(t, everyPod, waits)
}

func TestAGPUThatDRAStandsBehindNeedsNoDevicePlugin(t *testing.T) {
	const (
		noDevices = "1 cannot allocate all claims"
		byClass   = "deviceclass.resource.kubernetes.io/gpu.nvidia.com"
		peer      = "{kind: Pod, metadata: {name: peer}, spec: {nodeName: dra}, status: {extendedResourceClaimStatus: {requestMappings: [{resourceName: nvidia.com/gpu}]}}}"
		plugin    = "{kind: Pod, metadata: {name: nvidia-device-plugin-x, namespace: kube-system}, spec: {nodeName: dra}}"
	)
	classes := []resourcev1.DeviceClass{{ObjectMeta: metav1.ObjectMeta{Name: "gpu.nvidia.com"}, Spec: resourcev1.DeviceClassSpec{ExtendedResourceName: new("nvidia.com/gpu")}}}
	const present = "labels: {nvidia.com/gpu.present: 'true'}"
	dra, fenced := node("dra", "", present), node("dra", "", present, taint("pool"))
	wantEach(t, everyPod, []wait{
		{name: "behind a taint", classes: classes, said: anyTaint, objects: []string{fenced}, want: "scheduler untolerated-taint|!device-plugin"},
		{name: "with no class", said: anyTaint, objects: []string{fenced}, want: "scheduler untolerated-taint|device-plugin-not-registered"},
		{name: "as another pod shows", said: anyTaint, objects: []string{fenced, peer}, want: "scheduler untolerated-taint|!device-plugin"},
		{name: "by the class's name", spec: asks(byClass + ": 1"), said: anyTaint, objects: []string{fenced}, want: "scheduler untolerated-taint|!device-plugin|!wrong-resource"},
		{
			name: "beside a plugin's full node", classes: classes, said: noGPU + ", " + noDevices, objects: []string{dra, node("full", "1"), running("big", "full", gpus(1))},
			want: "scheduler dra-claim-unallocated|A DeviceClass stands behind nvidia.com/gpu|!device-plugin",
		},
		{name: "on a node that once had a plugin", classes: classes, said: noDevices, objects: []string{node("dra", "0")}, want: "scheduler dra-claim-unallocated|!device-plugin"},
		{name: "on one that still has its pod", classes: classes, said: noDevices, objects: []string{node("dra", "0"), plugin}, want: "device-plugin device-plugin-down"},
	})

	ruledOut := wait{classes: classes, said: noDevices, objects: []string{dra}}.explain(t, everyPod).RuledOut
	for _, check := range checks {
		if check.isForGPUs && slices.Contains(ruledOut, check.name) {
			t.Errorf("it rules out %q, though it counted no devices", check.name)
		}
	}
}

func TestStrandedGPUsAreToldFromAPlainShortage(t *testing.T) {
	const noCPU = "1 Insufficient cpu"
	a, needy := node("a", "4"), asks("nvidia.com/gpu: 1, cpu: 4, memory: 16Gi")
	wantEach(t, everyPod, []wait{
		{
			name: "CPU-only pods took the CPU", spec: needy, said: noCPU, want: "scheduler gpus-stranded|4 are free on a|ml/etl and ml/web|delete pod -n ml etl|!delete pod -n ml web",
			objects: []string{a, running("web", "a", asks("cpu: 1")), running("etl", "a", asks("cpu: 6"))},
		},
		{name: "or the memory", spec: needy, said: "1 Insufficient memory", objects: []string{a, running("cache", "a", asks("memory: 30Gi"))}, want: "scheduler gpus-stranded|took the memory"},
		{
			name: "stranded beside a full node", spec: needy, said: noCPU + ", " + noGPU, want: "scheduler gpus-stranded",
			objects: []string{a, running("etl", "a", asks("cpu: 6")), node("b", "4"), running("big", "b", gpus(4))},
		},
		{name: "a GPU pod took it", spec: needy, said: noCPU, objects: []string{a, running("greedy", "a", asks("nvidia.com/gpu: 1, cpu: 6"))}, want: "scheduler insufficient-cpu|ml/greedy (6)"},
		{
			name: "a DaemonSet took it", spec: needy, said: noCPU, want: "scheduler insufficient-cpu",
			objects: []string{a, "{kind: Pod, metadata: {name: logs, ownerReferences: [{kind: DaemonSet}]}, spec: {nodeName: a, " + asks("cpu: 6") + "}}"},
		},
		{name: "no node is large enough", spec: asks("memory: 1Ti"), said: "1 Insufficient memory", objects: []string{a}, want: "scheduler insufficient-memory|waiting will not help"},
		{
			name: "no slot for a pod", spec: asks(""), said: "1 Too many pods", want: "scheduler too-many-pods",
			objects: []string{a, running("p", "a", ""), running("q", "a", ""), running("r", "a", "")},
		},
	})
}

func TestTaintsAreNamedThoughTheSchedulerNamesNone(t *testing.T) {
	fenced := node("a", "4", "spec: {taints: [{key: pool, value: a100, effect: NoSchedule}]}")
	tolerating := func(toleration string) string { return gpus(1) + ", tolerations: [{" + toleration + "}]" }
	waits := []wait{
		{name: "no toleration", objects: []string{fenced, node("cpu", "")}, want: `scheduler untolerated-taint|pool=a100:NoSchedule on a|patch -n ml pod/train|"value":"a100"`},
		{name: "wrong effect", spec: tolerating("key: pool, operator: Exists, effect: NoExecute"), objects: []string{fenced}, want: "scheduler untolerated-taint|has the effect NoExecute"},
		{name: "wrong value", spec: tolerating("key: pool, value: A100"), objects: []string{fenced}, want: `scheduler untolerated-taint|has the value "A100"`},
		{
			name: "a Deployment's pod", objects: []string{fenced}, want: "scheduler untolerated-taint|patch -n ml deployment/chat",
			meta: "labels: {pod-template-hash: 5d}, ownerReferences: [{kind: ReplicaSet, name: chat-5d, controller: true}]",
		},
		{name: "a second obstacle behind the first", spec: gpus(4), objects: []string{fenced, running("one", "a", gpus(1))}, want: "scheduler untolerated-taint|gpus-in-use"},
		{name: "room behind a taint", objects: []string{fenced, node("b", "1"), running("one", "b", gpus(1))}, want: "scheduler gpus-in-use|There is room elsewhere"},
		{
			name: "a CPU pod that only a fenced node could hold", spec: asks("memory: 16Gi"), want: "scheduler insufficient-memory|room elsewhere|pool=a100|!patch",
			objects: []string{fenced, "{kind: Node, metadata: {name: small}, status: {allocatable: {memory: 4Gi}}}"},
		},
		{name: "cordoned", objects: []string{node("a", "4", "spec: {unschedulable: true}")}, want: "scheduler node-cordoned|uncordon a"},
		{name: "cordoned for a failed GPU", objects: []string{node("a", "4", "spec: {unschedulable: true}", gpuHasDied)}, want: "hardware gpu-failed|!uncordon"},
		{name: "the agent's taint", objects: []string{node("a", "4", taint("gpuwitness.io/gpu-failed"))}, want: "hardware gpu-failed|!patch"},
		{name: "unreachable", objects: []string{node("a", "4/0", taint(corev1.TaintNodeUnreachable))}, want: "kubelet node-not-ready|!patch|!plugin"},
		{name: "disk pressure", objects: []string{node("a", "4", taint(corev1.TaintNodeDiskPressure))}, want: "kubelet node-under-pressure|disk pressure"},
	}
	for i := range waits {
		waits[i].said = anyTaint
	}
	wantEach(t, everyPod, waits)
}

func TestThePodsOwnRulesAreSetAgainstTheNodes(t *testing.T) {
	const port = "containers: [{name: main, ports: [{hostPort: 29500}]}]"
	rule := func(kind, app string) string {
		return gpus(1) + ", affinity: {" + kind + ": {requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: " + app + "}}}]}}"
	}
	spread := gpus(1) + ", topologySpreadConstraints: [{maxSkew: 1, topologyKey: rack, whenUnsatisfiable: DoNotSchedule, labelSelector: {matchLabels: {app: train}}}]"
	a, shared := node("a", "4"), node("a", "4", "labels: {nvidia.com/gpu.product: NVIDIA-L4-SHARED, team: speech}")
	wantEach(t, everyPod, []wait{
		{name: "a label's value", spec: gpus(1) + ", nodeSelector: {team: vision}", said: unselected, objects: []string{shared}, want: "scheduler selector-mismatch|team=vision, but on a that is speech"},
		{
			name: "another team's trouble is left out", spec: gpus(1) + ", nodeSelector: {team: speech, disk: ssd}", said: unselected,
			objects: []string{shared, node("dead", "0")}, want: "scheduler selector-mismatch|disk=ssd|!plugin",
		},
		{name: "a missing label", spec: gpus(1) + ", nodeSelector: {team: vision}", said: unselected, objects: []string{a}, want: "scheduler selector-mismatch|label node a team=vision"},
		{
			name: "the GPU's model", said: unselected, objects: []string{shared}, want: "scheduler gpu-product-mismatch|NVIDIA-L4-SHARED",
			spec: gpus(1) + ", affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [{matchExpressions: [{key: nvidia.com/gpu.product, operator: In, values: [NVIDIA-L4]}]}]}}}",
		},
		{name: "affinity", spec: rule("podAffinity", "cache"), said: "1 node(s) didn't match pod affinity rules", objects: []string{a}, want: "scheduler pod-affinity|app=cache"},
		{name: "the first of its kind needs no peer", spec: rule("podAffinity", "train"), said: noGPU, objects: []string{a}, want: "scheduler fits-now"},
		{
			name: "anti-affinity", spec: rule("podAntiAffinity", "train"), said: "2 node(s) didn't match pod anti-affinity rules", want: "scheduler pod-anti-affinity|a ceiling of 2 replicas|b has ml/q.",
			objects: []string{a, node("b", "4"), running("p", "a", gpus(1)), running("q", "b", gpus(1))},
		},
		{
			name: "another pod's anti-affinity", said: "1 node(s) didn't satisfy existing pods anti-affinity rules", want: "scheduler pod-anti-affinity|anti-affinity of ml/loner",
			objects: []string{a, running("loner", "a", rule("podAntiAffinity", "train"))},
		},
		{
			name: "spread over a rack with no GPU", spec: spread, said: noGPU + ", 1 node(s) didn't match pod topology spread constraints", want: "scheduler topology-spread|1 in r1, 0 in r2",
			objects: []string{node("a", "4", "labels: {rack: r1}"), node("cpu", "", "labels: {rack: r2}"), running("p", "a", gpus(1))},
		},
		{name: "spread by a missing label", spec: spread, said: "1 node(s) didn't match pod topology spread constraints (missing required label)", objects: []string{a}, want: "scheduler topology-spread|missing on a"},
		{name: "a host port", spec: port, said: "1 node(s) didn't have free ports for the requested pod ports", objects: []string{a, running("p", "a", port)}, want: "scheduler host-port-in-use|ml/p holds port 29500"},
	})
}

func TestWhatAPodWaitsForBesidesNodesIsNamed(t *testing.T) {
	const unbound = "0/1 nodes are available: pod has unbound immediate PersistentVolumeClaims."
	a, mounts := node("a", "4"), gpus(1)+", volumes: [{name: v, persistentVolumeClaim: {claimName: data}}]"
	claim := func(spec, phase string) string {
		return "{kind: PersistentVolumeClaim, metadata: {name: data, namespace: ml}, spec: {" + spec + "}, status: {phase: " + phase + "}}"
	}
	lazyClass := "{kind: StorageClass, metadata: {name: lazy}, volumeBindingMode: WaitForFirstConsumer}"
	dra := asks("") + ", resourceClaims: [{name: gpu, resourceClaimName: mine}]"
	draClaim := "{kind: ResourceClaim, metadata: {name: mine, namespace: ml}, spec: {devices: {requests: [{exactly: {deviceClassName: big, count: 2}}]}}}"
	wantEach(t, everyPod, []wait{
		{name: "no such class", spec: mounts, said: unbound, objects: []string{a, lazyClass, claim("storageClassName: fast", "Pending")}, want: "scheduler volume-unbound|StorageClass fast does not exist"},
		{name: "no such claim", spec: mounts, said: `0/1 nodes are available: persistentvolumeclaim "data" not found.`, objects: []string{a}, want: "scheduler volume-unbound|data, which does not exist"},
		{name: "a claim that waits for its pod is no cause", spec: mounts, said: noGPU, objects: []string{node("a", "0"), lazyClass, claim("storageClassName: lazy", "Pending")}, want: "device-plugin device-plugin-down|!volume"},
		{
			name: "a volume in another zone", spec: mounts, said: "1 node(s) had volume node affinity conflict", want: "scheduler volume-conflict|zone=north",
			objects: []string{a, claim("volumeName: disk", "Bound"), "{kind: PersistentVolume, metadata: {name: disk}, spec: {nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: zone, operator: In, values: [north]}]}]}}}}"},
		},
		{name: "no devices for a DRA claim", spec: dra, said: "1 cannot allocate all claims", objects: []string{a, draClaim}, want: "scheduler dra-claim-unallocated|asks for 2 of big"},
		{name: "no such DRA claim", spec: dra, objects: []string{a}, want: "scheduler dra-claim-missing|ResourceClaim mine"},
		{name: "a gate", spec: gpus(9) + ", schedulingGates: [{name: example.com/budget}]", objects: []string{a}, want: "scheduler scheduling-gated|example.com/budget|!request-too-large"},
		{name: "Kueue's gate", spec: "schedulingGates: [{name: kueue.x-k8s.io/admission}]", want: "scheduler scheduling-gated|!patch"},
		{name: "a scheduler that is not there", spec: gpus(1) + ", schedulerName: batch", objects: []string{a}, want: "scheduler scheduler-silent|batch"},
		{
			name: "the pod that it preempted", said: noGPU, status: "nominatedNodeName: a", want: "scheduler node-nominated|ml/low",
			objects: []string{a, `{kind: Pod, metadata: {name: low, namespace: ml, deletionTimestamp: "2024-03-01T08:00:00Z"}, spec: {nodeName: a, ` + gpus(4) + "}}"},
		},
		{name: "the autoscaler", said: noGPU, objects: []string{node("cpu", ""), event("Pod", "train", "TriggeredScaleUp", "0 to 1")}, want: "scheduler scaling-up|no-gpu-nodes"},
		{
			name: "an autoscaler that failed", spec: gpus(1) + ", nodeSelector: {pool: gpu}", said: unselected, want: "scheduler scale-up-failed|out of stock",
			objects: []string{node("cpu", ""), event("Pod", "train", "FailedScaleUp", "out of stock"), event("Pod", "train", "NotTriggerScaleUp", "in back-off")},
		},
	})
}

func TestWithoutNodesTheMostTellingClauseComesFirst(t *testing.T) {
	const eightWithout = "8 Insufficient nvidia.com/gpu"
	wantEach(t, somePods, []wait{
		{name: "too few GPUs", said: eightWithout, want: "scheduler insufficient-gpu|Only the nodes can tell"},
		{name: "from the Event", objects: []string{event("Pod", "train", "FailedScheduling", "0/8 nodes are available: "+eightWithout+".")}, want: "scheduler insufficient-gpu"},
		{name: "cordons are routine", said: "1 node(s) were unschedulable, " + eightWithout, want: "scheduler insufficient-gpu|node-cordoned"},
		{name: "so is the control plane", said: "1 node(s) had untolerated taint {node-role.kubernetes.io/control-plane: }, " + eightWithout, want: "scheduler insufficient-gpu|!missing toleration"},
		{name: "a pool's own taint is not", said: "1 node(s) had taint {team: speech}, that the pod didn't tolerate, " + eightWithout, want: "scheduler untolerated-taint|team=speech on 1 node"},
		{name: "an unnamed taint may be either", said: "3 Insufficient cpu, " + anyTaint, want: "scheduler insufficient-cpu|off 1 other node: if it belongs there|untolerated-taint"},
		{name: "free GPUs with no memory", said: "9 Insufficient memory, " + eightWithout, want: "scheduler insufficient-memory|may have stranded them"},
		{name: "a late filter had the GPUs", said: "1 node(s) didn't match pod anti-affinity rules, " + eightWithout, want: "scheduler pod-anti-affinity"},
		{name: "a selector", spec: gpus(1) + ", nodeSelector: {pool: gpu}", said: unselected, want: "scheduler selector-mismatch|pool=gpu|no such node exists yet"},
		{name: "an extender's own words", said: "1 CardTypeMismatch, 5 not managed, 1 node(s) had untolerated taint {node.kubernetes.io/not-ready: }", want: "scheduler scheduler-refused|CardTypeMismatch (1 node) and not managed (5 nodes)|node-not-ready"},
		{name: "an empty cluster", said: "no nodes available to schedule pods", want: "scheduler no-nodes"},
		{name: "the agent's alarm", said: noGPU, objects: []string{event("Node", "a", "GPUDevicePluginDown", "It died.")}, want: "device-plugin device-plugin-down|may be why"},
		{
			name: "an alarm that has ended", said: noGPU, want: "scheduler insufficient-gpu|!It died",
			objects: []string{event("Node", "a", "GPUDevicePluginDown", "It died."), event("Node", "a", "GPUDevicePluginRecovered", "It is back.")},
		},
	})
}

func TestPodsThatCouldNotBeReadMayHoldWhatLooksFree(t *testing.T) {
	a, etl, needy := node("a", "4"), running("etl", "a", asks("cpu: 7")), asks("nvidia.com/gpu: 1, cpu: 4")
	wantEach(t, somePods, []wait{
		{name: "GPUs", said: noGPU, objects: []string{a}, want: "scheduler insufficient-gpu|pods that could not be read hold them"},
		{
			name: "which leaves them fragmented at best", spec: gpus(4), said: "2 Insufficient nvidia.com/gpu", want: "scheduler gpus-fragmented|may hold more",
			objects: []string{a, node("b", "4"), running("p", "a", gpus(1)), running("q", "b", gpus(1))},
		},
		{name: "they are not called stranded", spec: needy, said: "1 Insufficient cpu, " + noGPU, objects: []string{a, etl}, want: "scheduler insufficient-cpu|at most 1|!stranded"},
		{name: "unless the scheduler missed none", spec: needy, said: "1 Insufficient cpu", objects: []string{a, etl}, want: "scheduler gpus-stranded"},
	})
}

func TestOnlyWhatWasCheckedIsRuledOut(t *testing.T) {
	w := wait{said: anyTaint, objects: []string{node("a", "4", taint("pool"))}}
	for _, hasAllPods := range []bool{everyPod, somePods} {
		ruledOut := w.explain(t, hasAllPods).RuledOut
		if !slices.Contains(ruledOut, "node selectors") || slices.Contains(ruledOut, "taints") || slices.Contains(ruledOut, "GPUs in use") != hasAllPods {
			t.Errorf("with all pods read %v, it rules out %q", hasAllPods, ruledOut)
		}
	}
}

func TestAPodThatCannotBeCreatedIsExplainedByItsOwnersEvents(t *testing.T) {
	const forbidden = `Error creating: pods "train-x" is forbidden: `
	job := []corev1.ObjectReference{{Kind: "Job", Namespace: "ml", Name: "train"}}
	for message, want := range map[string]string{
		"exceeded quota: team, requested: requests.nvidia.com/gpu=2, used: requests.nvidia.com/gpu=3, limited: requests.nvidia.com/gpu=4": "scheduler quota-exceeded|quota team|ml/old (3)",

		"exceeded quota: team, requested: pods=1,requests.memory=1Ti, used: pods=9,requests.memory=0, limited: pods=9,requests.memory=900Gi": "scheduler quota-exceeded|one pod alone|!End other pods",

		"failed quota: team: must specify limits.memory for: main": "scheduler quota-needs-requests|limits.memory",
		`pod rejected: RuntimeClass "nvidia" not found`:            "scheduler pod-creation-refused|get runtimeclasses",
	} {
		refusal := event("Job", "train", "FailedCreate", forbidden+message)
		wantFirst(t, NotCreated(job, load(t, refusal, running("old", "a", gpus(3)))), want)
		if found := NotCreated(job, load(t, refusal, "{kind: Job, metadata: {name: train, namespace: ml}, status: {active: 1}}")); len(found) > 0 {
			t.Errorf("a Job that has its pod is told: %+v", found)
		}
	}
}
