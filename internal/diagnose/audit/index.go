package audit

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/protection"
)

const fenceLabel, fenceExempt = "gpuwitness.io/fence", "exempt"

// systemNamespaces are those that deploy/fence.yaml exempts.
var systemNamespaces = []string{"kube-system", "gpuwitness", "gpu-operator", "nvidia-gpu-operator"}

// A clusterIndex holds the objects, indexed once for all the checks.
type clusterIndex struct {
	*cluster.Objects
	Options
	// pods are those in scope that have not finished, and are not being deleted.
	pods               []*corev1.Pod
	gpuNodes, cpuNodes []*capacity.Node
	gpuNode            map[string]*capacity.Node
	agents             map[string]cluster.Agent
	exempt             map[string]bool // namespaces whose pods may be on GPU nodes

	survey      *protection.Survey
	knowsAgents bool
	covers      map[*corev1.Pod]protection.Cover // of each of pods
	busyNodes   []string                         // those that run GPU pods which are in scope, sorted

	// Only a live cluster tells these.
	toldAll             map[string]bool // by node: its agent answered, with pod names
	mayPatchPods        map[string]bool // by an agent's user
	hasAutoscalerStatus bool
	operatorPolicy      *cluster.OperatorPolicy
}

func newClusterIndex(objects *cluster.Objects, options Options, agents map[string]cluster.Agent, knowsAgents bool) *clusterIndex {
	index := &clusterIndex{
		Objects: objects, Options: options, gpuNode: map[string]*capacity.Node{}, agents: agents, exempt: map[string]bool{},
		survey: protection.NewSurvey(objects, agents, knowsAgents), knowsAgents: knowsAgents,
		toldAll: map[string]bool{}, mayPatchPods: map[string]bool{},
	}
	for i := range objects.Pods {
		if pod := &objects.Pods[i]; index.inScope(pod) && !capacity.IsFinished(pod) && pod.DeletionTimestamp == nil {
			index.pods = append(index.pods, pod)
			if pod.Status.Phase == corev1.PodRunning && capacity.AsksForGPU(pod) {
				index.busyNodes = append(index.busyNodes, pod.Spec.NodeName)
			}
		}
	}
	slices.Sort(index.busyNodes)
	index.busyNodes = slices.Compact(index.busyNodes)
	for _, node := range capacity.Index(objects.Nodes, objects.Pods) {
		if capacity.IsGPUNode(node.Node) {
			index.gpuNodes, index.gpuNode[node.Name] = append(index.gpuNodes, node), node
		} else {
			index.cpuNodes = append(index.cpuNodes, node)
		}
	}
	for _, name := range systemNamespaces {
		index.exempt[name] = true
	}
	for i := range objects.Namespaces {
		if namespace := &objects.Namespaces[i]; namespace.Labels[fenceLabel] == fenceExempt {
			index.exempt[namespace.Name] = true
		}
	}
	index.findCovers()
	return index
}

// findCovers goes by what the agents have said so far.
func (index *clusterIndex) findCovers() {
	index.covers = make(map[*corev1.Pod]protection.Cover, len(index.pods))
	for _, pod := range index.pods {
		index.covers[pod] = index.survey.Cover(pod)
	}
}

func (index *clusterIndex) inScope(object metav1.Object) bool {
	return index.Namespace == "" || object.GetNamespace() == index.Namespace
}

// hasOnlyGPUWorkers says that CPU-only pods have nowhere else to go.
func (index *clusterIndex) hasOnlyGPUWorkers() bool {
	return !slices.ContainsFunc(index.cpuNodes, func(node *capacity.Node) bool { return !slices.ContainsFunc(node.Spec.Taints, isRoleTaint) })
}

// stateTaints begin the keys that say what state a node is in, and not what it is for.
var stateTaints = []string{
	"node.kubernetes.io/", "node.cloudprovider.kubernetes.io/", "node.cilium.io/", "gpuwitness.io/",
	"ToBeDeletedByClusterAutoscaler", "DeletionCandidateOfClusterAutoscaler", "karpenter.sh/",
	"startup-taint.cluster-autoscaler.kubernetes.io/", "status-taint.cluster-autoscaler.kubernetes.io/",
	"ignore-taint.cluster-autoscaler.kubernetes.io/",
	"cloud.google.com/impending-node-termination", "aws-node-termination-handler/",
}

func isRoleTaint(taint corev1.Taint) bool {
	role, isRole := strings.CutPrefix(taint.Key, "node-role.kubernetes.io/")
	return isRole && slices.Contains([]string{"control-plane", "master", "etcd"}, role)
}

// poolTaints lists the taints that set a node aside for some pods.
func poolTaints(node *capacity.Node) []corev1.Taint {
	return slices.DeleteFunc(slices.Clone(node.Spec.Taints), func(taint corev1.Taint) bool {
		isState := strings.HasSuffix(taint.Key, "/agent-not-ready") ||
			slices.ContainsFunc(stateTaints, func(prefix string) bool { return strings.HasPrefix(taint.Key, prefix) })
		return isState || isRoleTaint(taint) || taint.Effect == corev1.TaintEffectPreferNoSchedule
	})
}

// usualTaint is the one that ExtendedResourceToleration tolerates for a node's pods.
func usualTaint(node *capacity.Node) corev1.Taint {
	key := capacity.GPU
	if offered := node.Capacity.GPUNames(); len(offered) == 1 {
		key = offered[0]
	}
	return corev1.Taint{Key: string(key), Value: "present", Effect: corev1.TaintEffectNoSchedule}
}

func hasTaint(node *capacity.Node, keys ...string) bool {
	return slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool { return slices.Contains(keys, taint.Key) })
}

func hasFailed(node *capacity.Node) bool {
	return hasTaint(node, api.FailedTaints...) || node.Is(api.NodeGPUProblem)
}
