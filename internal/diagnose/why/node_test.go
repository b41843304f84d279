package why

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

func (s *fixture) agentReports(change func(*api.GPUs)) {
	s.agentSeesAll()
	told := s.facts.Reports["n1"]
	change(&told)
	s.facts.Reports["n1"] = told
}

func (s *fixture) gpuIs(gpu int, state model.State, action model.Action) {
	s.agentReports(func(told *api.GPUs) {
		told.GPUs = append(told.GPUs, api.GPU{
			Index: &gpu, UUID: uuid(gpu), State: state.String(), Action: action.String(), Reasons: []string{"Its reason."},
			Holders: []api.Holder{{Container: api.Container{Namespace: "ml", Pod: "chat"}}},
		})
	})
}

func TestANodeIsExplainedWorstFirst(t *testing.T) {
	offers := func(s *fixture, count string) {
		s.node.Status.Allocatable = corev1.ResourceList{"nvidia.com/gpu": resource.MustParse(count)}
	}
	runCases(t, Target{Kind: kindNode, Name: "n1"}, []testCase{
		{"well, by its agent", (*fixture).agentSeesAll, "healthy", []string{"Its GPUs:", "Its NICs:"}},
		{"with no word from an agent", func(*fixture) {}, "unknown", []string{"no agent has spoken", "!Its GPUs"}},
		{"with a blind one", func(s *fixture) {
			s.agentReports(func(told *api.GPUs) {
				told.GPUs[0].State = model.Unseen.String()
				told.Problems = []api.Problem{{Code: "blind", Layer: "monitoring", State: model.Unseen.String(), Message: "It cannot read the log."}}
			})
		}, "monitoring blind", []string{"!Its GPUs"}},
		{"everything at once", func(s *fixture) {
			s.gpuIs(1, model.Degraded, model.Inspect)
			s.gpuIs(2, model.Failed, model.ResetGPU)
			s.portDown(5, s.testPod).toAgent()
			s.node.Spec.Unschedulable = true
		}, "hardware gpu-failed", []string{"GPU 2", "It touches ml/chat", "--gpu-reset", "nic-down", "gpu-degraded", "node-cordoned", "!kubectl cordon", "!uncordon", "!delete pod"}},
		{"a port before a slow GPU", func(s *fixture) {
			s.gpuIs(1, model.Degraded, model.Inspect)
			s.portDown(5).toAgent()
		}, "network nic-down", nil},
		{"its driver", (*fixture).driverHangs, "hardware gpu-driver-problem", []string{"A task hangs", "!driver-hung"}},
		{"by its conditions", func(s *fixture) {
			s.nodeHas(api.NodeGPUDegraded, "GPU 3 "+uuid(3)+" is too hot.")
			s.nodeHas(api.NodeGPUProblem, "GPU 4 has failed.")
		}, "hardware gpu-failed", []string{"has GPU 4", "has GPU 3"}},
		{"a port, by its condition", func(s *fixture) {
			s.nodeHas(api.NodeNetworkProblem, "Reworded.")
			s.node.Status.Conditions[1].Reason = api.ReasonNetworkDown
		}, "network nic-down", nil},
		{"a GPU whose Event has expired", func(s *fixture) {
			s.nodeEvent(1, api.ReasonDegraded, "GPU 3 "+uuid(3)+" is hot.")
			s.nodeHas(api.NodeGPUDegraded, "GPU 3 is degraded. GPU 5 is degraded.")
		}, "hardware gpu-degraded", []string{"has GPU 3, which still works but is degraded. GPU 3", "has GPU 5", `!has GPU 3, which still works but is degraded."`}},
		{"by its Events", func(s *fixture) { s.portDown(5).onNode() }, "network nic-down", nil},
		{"not by Events that its condition has outdated", func(s *fixture) {
			s.portDown(5).onNode()
			for _, kind := range []corev1.NodeConditionType{api.NodeGPUProblem, api.NodeNetworkProblem} {
				s.node.Status.Conditions = append(s.node.Status.Conditions, corev1.NodeCondition{Type: kind, Status: corev1.ConditionFalse, LastTransitionTime: at(9)})
			}
		}, "network nic-down", []string{"has no problem in its conditions", "was down for a time"}},
		{"a fault that it has got over", func(s *fixture) {
			s.agentSeesAll()
			s.hit(5, 48, 0, model.Victim).toAgent()
		}, "hardware hardware-fault", []string{"no problem that its agent can see now", "Xid 48"}},
		{"but not a tenant's bug", func(s *fixture) { s.agentSeesAll(); s.hit(5, 31, 0, model.Culprit).toAgent() }, "healthy", nil},
		{"unreachable", func(s *fixture) { s.node.Status.Conditions[0].Status = corev1.ConditionUnknown; offers(s, "0") }, "kubelet node-unreachable", []string{"!no-gpus-offered"}},
		{"its plugin", func(s *fixture) { s.nodeHas(api.NodePluginProblem, "It died."); offers(s, "0") }, "device-plugin device-plugin-down", nil},
		{"GPUs withheld", func(s *fixture) { offers(s, "7") }, "device-plugin devices-unhealthy", nil},
		{"only cordoned", func(s *fixture) { s.agentSeesAll(); s.node.Spec.Unschedulable = true }, "scheduler node-cordoned", []string{"uncordon n1"}},
		{"by what its pods met", func(s *fixture) { s.finished(1, 5).logged("Error 802: system not yet initialized") }, "hardware fabric-not-ready", []string{"!why node/"}},
		{"but not by their bugs", func(s *fixture) { s.agentSeesAll(); s.finished(1, 5).logged("CUDA out of memory") }, "healthy", nil},
	})
}

func TestARelayedErrorLeadsToItsSource(t *testing.T) {
	const allocate, prepare = "Pod was rejected: Allocate failed due to ", "Failed to prepare dynamic resources: "
	unprepared := func(message string) func(*fixture) {
		return func(s *fixture) {
			s.waits("ContainerCreating", "").event(1, "FailedPrepareDynamicResources", prepare+message)
		}
	}
	rejected := func(s *fixture) { s.refused("UnexpectedAdmissionError", allocate+"no healthy devices present") }
	runCases(t, chat, []testCase{
		{"NVML, by the plugin", func(s *fixture) {
			s.refused("UnexpectedAdmissionError", allocate+"rpc error: code = Unknown desc = error getting device handle for index '2': Unknown Error")
		}, "hardware gpu-not-answering", []string{"dmesg"}},
		{"NVML, by the hook", func(s *fixture) {
			s.waits("CreateContainerError", "nvidia-container-cli: initialization error: driver rpc error: timed out: unknown")
		}, "hardware gpu-not-answering", nil},
		{"CUDA, by an older hook", func(s *fixture) {
			s.waits("CreateContainerError", "nvidia-container-cli: detection error: cuda error: unknown error")
		}, "hardware gpu-not-answering", nil},
		{"the fabric, by the hook", func(s *fixture) {
			s.waits("CreateContainerError", "nvidia-container-cli: initialization error: cuda error: system not yet initialized")
		}, "hardware fabric-not-ready", nil},
		{"NVML, by the DRA driver", unprepared("error getting device handle from index 1: GPU is lost"), "hardware gpu-lost", nil},
		{"a GPU that the node's condition names", func(s *fixture) {
			rejected(s)
			s.nodeHas(api.NodeGPUProblem, "GPU 3 "+uuid(3)+" has failed.")
		}, "hardware gpu-failed", []string{"GPU 3 of node n1", "no-healthy-gpu", "!delete pod"}},
		{"or its agent", func(s *fixture) { rejected(s); s.gpuIs(2, model.Failed, model.ResetGPU) }, "hardware gpu-failed", []string{"--gpu-reset"}},
		{"not one that failed later", func(s *fixture) {
			rejected(s)
			s.nodeHas(api.NodeGPUProblem, "GPU 3 "+uuid(3)+" has failed.")
			s.node.Status.Conditions[1].LastTransitionTime = at(90)
		}, "device-plugin no-healthy-gpu", nil},
		{"no DRA driver", unprepared("DRA driver gpu.nvidia.com is not registered"), "device-plugin dra-driver-down", nil},
		{"in older words", unprepared("plugin name gpu.nvidia.com not found in the list of registered DRA plugins"), "device-plugin dra-driver-down", nil},
		{"a ComputeDomain that waits", unprepared("error asserting ComputeDomain Ready: ComputeDomain not Ready"), "device-plugin compute-domain-not-ready", []string{"IMEX"}},
		{"one that is gone", unprepared("error asserting ComputeDomain Ready: ComputeDomain not found: 6f1c"), "device-plugin compute-domain-missing", nil},
		{"one that stayed", unprepared("allocation failed: channel 0 already allocated by claim 6f1c"), "device-plugin compute-domain-taken", nil},
		{"anything else", unprepared("no such MIG profile"), "device-plugin claim-not-prepared", nil},
		{"an RDMA network", func(s *fixture) {
			s.waits("ContainerCreating", "").event(1, "FailedCreatePodSandBox", `failed to setup network for sandbox: plugin type="multus" failed (add): SRIOV-CNI failed to load netconf`)
		}, "network rdma-attach-failed", nil},
		{"a claim that is not released", func(s *fixture) {
			s.Spec.ResourceClaims = []corev1.PodResourceClaim{{Name: "gpu"}}
			s.deleted()
			s.savedAt(30)
		}, "kubelet stuck-terminating", []string{"DRA driver"}},
	})
}
