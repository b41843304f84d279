package why

import (
	"encoding/json"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A testProblem is one of node n1's. Its methods report it through each source.
type testProblem struct {
	api.Episode
	fixture *fixture
}

func (s *fixture) nicProblem(code string, state model.State, since float64, touched ...*testPod) testProblem {
	episode := api.Episode{Problem: api.Problem{
		Code: code, Layer: string(model.LayerNetwork), Subject: api.Subject{Kind: "nic", ID: "mlx5_1"}, State: state.String(), Message: "Check the cable.", Since: at(since).Time,
	}}
	for _, p := range touched {
		who := api.Container{Namespace: p.Namespace, Pod: p.Name, UID: string(p.UID), Container: "main"}
		for _, owner := range p.OwnerReferences {
			who.Owner = owner.Kind + "/" + owner.Name
		}
		episode.Containers = append(episode.Containers, who)
	}
	return testProblem{episode, s}
}

func (s *fixture) portDown(since float64, touched ...*testPod) testProblem {
	return s.nicProblem("nic-port-down", model.Failed, since, touched...)
}

func (s *fixture) gpuProblem(code string, since float64, touched ...*testPod) testProblem {
	pr := s.nicProblem(code, model.Degraded, since, touched...)
	pr.Layer, pr.Subject, pr.GPUIndex, pr.Message = string(model.LayerHardware), api.Subject{Kind: "gpu", ID: uuid(3)}, new(3), "Reseat it."
	return pr
}

// driverHangs is told only by /gpus, as when /incidents does not answer.
func (s *fixture) driverHangs() {
	s.agentReports(func(told *api.GPUs) {
		told.Problems = append(told.Problems, api.Problem{
			Code: "driver-hung", Layer: string(model.LayerHardware), Subject: api.Subject{Kind: "node", ID: "n1"},
			State: model.Degraded.String(), Action: model.RebootNode.String(), Message: "A task hangs.", Since: at(3).Time,
		})
	})
}

func (pr testProblem) until(minute float64) testProblem {
	pr.Until = at(minute).Time
	return pr
}

func (pr testProblem) toAgent() {
	pr.fixture.agentSeesAll()
	pr.fixture.facts.Episodes["n1"] = append(pr.fixture.facts.Episodes["n1"], pr.Episode)
}

func (pr testProblem) onNode() { pr.on(corev1.ObjectReference{Kind: kindNode, Name: "n1"}) }

func (pr testProblem) on(object corev1.ObjectReference) {
	reason := api.ReasonNetworkDown
	if !pr.Until.IsZero() {
		reason = api.ReasonNetworkRecovered
	}
	text, _ := json.Marshal(pr.Episode)
	event := pr.fixture.eventOn(object, 5, reason, "Reworded.")
	event.Annotations, event.Source.Host = map[string]string{api.AnnotationProblem: string(text)}, "n1"
}

// agentSeesAll gives n1 an agent that watches one GPU and one NIC.
func (s *fixture) agentSeesAll() {
	if s.facts.Reports != nil {
		return
	}
	s.facts.Episodes = map[string][]api.Episode{"n1": nil}
	s.facts.Reports = map[string]api.GPUs{"n1": {
		Sources: api.Sources{model.RDMA: {State: string(model.SourceOK)}},
		GPUs:    []api.GPU{{UUID: uuid(0), State: model.Healthy.String()}}, NICs: []api.NIC{{Name: "mlx5_1"}},
	}}
}

const noAnswer = warn + "NET/IB: Got completion from peer 10.1.2.3<40112> with status=12 opcode=0 len=0 vendor err 129 (Recv)"

func TestAPodIsJoinedWithTheProblemsOfItsNICs(t *testing.T) {
	timedOut := func(s *fixture) { s.finished(134, 15).logged("Watchdog caught collective operation timeout") }
	runCases(t, chat, []testCase{
		{"by the agent", func(s *fixture) { timedOut(s); s.portDown(5, s.testPod).toAgent() }, "network nic-down", []string{"NIC mlx5_1 of node n1", "Watchdog", "cordon n1", "!nccl-timeout"}},
		{"by its own Event", func(s *fixture) {
			timedOut(s)
			s.portDown(5, s.testPod).on(corev1.ObjectReference{Kind: kindPod, Namespace: "ml", Name: "chat"})
		}, "network nic-down", nil},
		{"though the port came back", func(s *fixture) {
			timedOut(s)
			s.portDown(5, s.testPod).onNode()
			s.portDown(5, s.testPod).until(6).onNode()
		}, "network nic-down", []string{"was down for a time", "!cordon"}},
		{"by the condition alone", func(s *fixture) {
			timedOut(s)
			s.nodeHas(api.NodeNetworkProblem, "mlx5_1 is down.")
		}, "network nic-degraded", []string{"not known whether", "mlx5_1 is down"}},
		{"by the NIC that its log names", func(s *fixture) {
			s.finished(1, 5).logged(noAnswer + " hca mlx5_1")
			s.portDown(5.2, s.addPod("other")).toAgent()
		}, "network nic-down", []string{"!not known whether"}},
		{"not first for a NIC that others had", func(s *fixture) {
			s.finished(1, 5).logged(noAnswer + " hca mlx5_10")
			s.portDown(4, s.addPod("other")).toAgent()
		}, "network network-path-error", []string{"not known whether", "!other"}},
		{"not one from before the run", func(s *fixture) { timedOut(s); s.portDown(-9, s.testPod).until(0.5).toAgent() }, "application nccl-timeout", []string{"!nic-down", "no problem with that node's NICs"}},
		{"not one from after it", func(s *fixture) { timedOut(s); s.portDown(30, s.testPod).toAgent() }, "application nccl-timeout", []string{"!nic-down"}},
		{"not before its own bug", func(s *fixture) {
			s.finished(1, 15).logged("KeyError: 'lr'")
			s.portDown(5, s.testPod).toAgent()
		}, "application exit-error", []string{"nic-down"}},
		{"not before a GPU fault", func(s *fixture) {
			timedOut(s)
			s.hit(5, 79, 3, model.Victim).toAgent()
			s.portDown(5, s.testPod).toAgent()
		}, "hardware hardware-fault", []string{"nic-down"}},
		{"a slow link breaks nothing", func(s *fixture) { timedOut(s); s.nicProblem("nic-slow", model.Degraded, 5, s.testPod).toAgent() }, "application nccl-timeout", []string{"nic-degraded"}},
		{"a flapping one does", func(s *fixture) { timedOut(s); s.nicProblem("nic-flapping", model.Degraded, 5, s.testPod).toAgent() }, "network nic-degraded", nil},
		{"while it runs", func(s *fixture) { s.portDown(5, s.testPod).toAgent() }, "network nic-down", []string{"is down"}},
		{"after it has got over it", func(s *fixture) { s.portDown(5, s.testPod).until(6).toAgent() }, "network nic-down", []string{"is running and ready"}},
		{"not days later", func(s *fixture) { s.portDown(5, s.testPod).until(6).toAgent(); s.savedAt(5000) }, "healthy", nil},
		{"not its neighbour's", func(s *fixture) { s.portDown(5, s.addPod("other")).toAgent() }, "healthy", nil},
		{"not once it has completed", func(s *fixture) { s.finished(0, 9); s.portDown(5, s.testPod).toAgent() }, "healthy", nil},
	})
}

func TestAPodIsJoinedWithTheProblemsOfItsGPUsLinks(t *testing.T) {
	runCases(t, chat, []testCase{
		{"a fatal PCIe error", func(s *fixture) {
			s.finished(1, 5).logged("CUDA error: unspecified launch failure")
			s.gpuProblem("pcie-fatal-error", 4.9, s.testPod).toAgent()
		}, "hardware gpu-degraded", []string{"had GPU 3 of node n1", "launch failure"}},
		{"heat is no cause of a crash", func(s *fixture) {
			s.finished(1, 5).logged("CUDA error: an illegal memory access was encountered")
			s.gpuProblem("too-hot", 2, s.testPod).toAgent()
		}, "application cuda-kernel-error", []string{"gpu-degraded"}},
		{"the fabric bears out the log", func(s *fixture) {
			s.finished(1, 5).logged("Error 802: system not yet initialized")
			s.gpuProblem("fabric-not-ready", 0).toAgent()
		}, "hardware fabric-not-ready", []string{"Reseat it"}},
		{"a driver that hangs", func(s *fixture) { s.deleted(); s.savedAt(30); s.driverHangs() }, "hardware gpu-driver-problem", []string{"the GPU driver has a problem", "kubectl drain n1"}},
		{"is no news to a pod that runs well", (*fixture).driverHangs, "healthy", nil},
		{"nor the cause of a bug", func(s *fixture) { s.finished(1, 5).logged("KeyError: 'lr'"); s.driverHangs() }, "application exit-error", []string{"!driver"}},
		{"a GPU's state is given once", func(s *fixture) {
			s.holds(3, model.Degraded, "It is narrow.")
			s.gpuProblem("pcie-narrow", 2, s.testPod).toAgent()
		}, "hardware gpu-degraded", []string{"!Reseat it"}},
	})
}

func TestAWorkloadsNetworkErrorsLeadToTheEndAtFault(t *testing.T) {
	lostRank := func(s *fixture) *testPod {
		pods := s.ranks()
		for _, p := range pods[:2] {
			p.Spec.NodeName = "n2"
			p.finished(1, 5.5).logged(noAnswer)
		}
		pods[2].Status.PodIP = "10.1.2.3"
		return pods[2]
	}
	runCases(t, train, []testCase{
		{"the peer that all name", func(s *fixture) { lostRank(s) }, "network network-path-error", []string{"2 pods name the same peer", "is pod train-2, on node n1"}},
		{"its port", func(s *fixture) { s.portDown(5, lostRank(s)).toAgent() }, "network nic-down", []string{"Pod train-2", "2 other pods only followed"}},
		{"its port, when it is gone", func(s *fixture) {
			lost := lostRank(s)
			s.portDown(5, lost).toAgent()
			s.remove(lost)
		}, "network nic-down", []string{"The pod is gone"}},
		{"its adapter, though it exited last", func(s *fixture) {
			lostRank(s).finished(134, 15).logged(warn + "NET/IB : Got completion with error 4, opcode 0")
		}, "network network-local-error", []string{"2 other pods only followed"}},
		{"its death, over NVLink", func(s *fixture) {
			pods := s.ranks()
			pods[0].finished(1, 5).logged("CUDA_ERROR_CONTAINED")
			pods[1].finished(139, 5.1)
		}, "application segfault", []string{"only followed"}},
		{"its own death", func(s *fixture) { lostRank(s).finished(1, 5).logged("CUDA out of memory") }, "application cuda-out-of-memory", []string{"only followed"}},
		{"a fault before a slow link", func(s *fixture) {
			pods := s.ranks()
			s.nicProblem("nic-slow", model.Degraded, 2, pods[0]).toAgent()
			pods[2].hit(10, 79, 5, model.Victim).toAgent()
			s.remove(pods[2])
		}, "hardware hardware-fault", []string{"nic-degraded"}},
	})
}
