package why

import (
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

func TestAnyOneSourceTellsOwnBugFromNeighbourFromHardware(t *testing.T) {
	sources := map[string]func(testFault){
		"the agent":               testFault.toAgent,
		"the annotation":          testFault.annotated,
		"the pod's Event":         func(b testFault) { b.onPod() },
		"the node's Event":        testFault.onNode,
		"the probe's Event":       func(b testFault) { b.pod.event(b.minute, "Unhealthy", "Liveness probe failed: "+b.probeReason()) },
		"the termination message": func(b testFault) { b.pod.status().LastTerminationState.Terminated.Message = b.probeReason() },
		"the condition": func(b testFault) {
			b.pod.Status.Conditions = []corev1.PodCondition{{
				Type: api.PodGPUFault, Status: corev1.ConditionTrue, LastTransitionTime: at(b.minute),
				Message: b.probeReason(),
			}}
		},
	}
	for _, fault := range []struct {
		code int
		role model.Role
		want string
	}{
		{31, model.Culprit, "application own-gpu-fault"},
		{31, model.Victim, "application neighbour-gpu-fault"},
		{79, model.Victim, "hardware hardware-fault"},
		{94, model.Victim, "hardware hardware-fault"},
	} {
		for name, source := range sources {
			if name == "the condition" && fault.role == model.Culprit {
				continue // a culprit never has it
			}
			t.Run(fmt.Sprint(fault.code, " ", fault.role, " by ", name), func(t *testing.T) {
				s := newFixture(t)
				s.crashed(1, 1, 5)
				s.logged("CUDA error: an illegal memory access was encountered")
				source(s.hit(4.9, fault.code, 2, fault.role))
				s.want(chat, fault.want, fmt.Sprint("Xid ", fault.code), "GPU 2 of node n1", "!cuda-kernel-error")
			})
		}
	}
}

func TestAMessageWithoutFieldsIsStillThatXid(t *testing.T) {
	ended := func(s *fixture, code int, role model.Role) testFault {
		hit := s.hit(4.9, code, 2, role)
		s.crashed(143, 1, 5).Message = hit.reasonWithoutFields()
		return hit
	}
	runCases(t, chat, []testCase{
		{"a lost GPU", func(s *fixture) { ended(s, 79, model.Victim) }, "hardware hardware-fault", []string{"Xid 79", "GPU 2 of", "drain n1"}},
		{"a bug", func(s *fixture) { ended(s, 31, model.Culprit) }, "application own-gpu-fault", []string{"Xid 31", "gives no role"}},
		{"whose role the agent knows", func(s *fixture) { ended(s, 31, model.Bystander).toAgent() }, "kubelet probe-fails-on-any", nil},
		{"in the pod's condition", func(s *fixture) {
			s.crashed(143, 1, 5)
			s.Status.Conditions = []corev1.PodCondition{{
				Type: api.PodGPUFault, Status: corev1.ConditionTrue, LastTransitionTime: at(4.9),
				Message: "Xid 79 (GPU has fallen off the bus) on GPU 2 " + uuid(2) + " hit container main.",
			}}
		}, "hardware hardware-fault", []string{"Xid 79", "GPU 2 of"}},
	})
}

func TestTheAgentsFieldsOutrankTheCatalog(t *testing.T) {
	runCases(t, chat, []testCase{
		{"in a probe's message", func(s *fixture) {
			hit := s.hit(4.9, 31, 2, model.Victim)
			hit.cause.Action = model.ResetGPU
			s.crashed(143, 1, 5).Message = hit.probeReason()
		}, "hardware hardware-fault", []string{"--gpu-reset"}},
		{"in a GPU's Event, which may have no index", func(s *fixture) {
			s.event(2, api.ReasonFailed, "Reworded.").Annotations = map[string]string{
				api.AnnotationGPU: `{"gpu": "` + uuid(3) + `", "state": "failed", "action": "replace-gpu"}`,
			}
		}, "hardware gpu-failed", []string{"has " + uuid(3) + " of node n1", "replaced", "!GPU GPU-"}},
	})
}

func TestOnlyAFaultThatHitThisRunIsBlamed(t *testing.T) {
	const crash = "application exit-error"
	runCases(t, chat, []testCase{
		{"not an earlier run's", func(s *fixture) {
			s.hit(3, 31, 2, model.Culprit).onPod()
			s.crashed(1, 4, 9)
		}, crash, []string{"it hit an earlier run"}},
		{"not the last Xids of a dying run", func(s *fixture) {
			s.hit(3.9, 31, 2, model.Culprit).onPod().LastTimestamp = at(4.02)
			s.crashed(1, 4, 9)
		}, crash, nil},
		{"but one that every run repeats", func(s *fixture) {
			s.hit(3, 31, 2, model.Culprit).onPod().LastTimestamp = at(8.9)
			s.crashed(1, 8, 9)
		}, "application own-gpu-fault", nil},
		{"not a namesake's", func(s *fixture) {
			s.hit(3, 79, 2, model.Victim).onPod().InvolvedObject.UID = "predecessor"
			s.crashed(1, 1, 5)
		}, crash, []string{"!hardware"}},
		{"but that of an Event with no UID", func(s *fixture) {
			s.hit(3, 79, 2, model.Victim).onPod().InvolvedObject.UID = ""
			s.crashed(1, 1, 5)
		}, "hardware hardware-fault", nil},
		{"not a neighbour's", func(s *fixture) {
			s.addPod("chat-2").hit(4.9, 79, 3, model.Victim).onNode()
			s.crashed(1, 1, 5)
		}, crash, []string{"not known to have hit this pod"}},
		{"not another container's, by the pod's condition", func(s *fixture) {
			s.crashed(1, 1, 5)
			s.Status.Conditions = []corev1.PodCondition{{
				Type: api.PodGPUFault, Status: corev1.ConditionTrue, LastTransitionTime: at(4.9),
				Message: s.hit(4.9, 31, 3, model.Victim).probeReason() + " container=other",
			}}
		}, crash, nil},
		{"not one that names nobody", func(s *fixture) {
			s.nodeEvent(4.9, api.ReasonXid, "[gpu-health] [CRITICAL] Xid 79 on GPU 3. xid=79 severity=critical gpu_index=3")
			s.crashed(1, 1, 5)
		}, crash, nil},
		{"unless the pod has every GPU", func(s *fixture) {
			s.spec().Resources.Limits["nvidia.com/gpu"] = resource.MustParse("8")
			s.nodeEvent(4.9, api.ReasonXid, "[gpu-health] [CRITICAL] Xid 79 on GPU 3. xid=79 severity=critical gpu_index=3")
			s.crashed(1, 1, 5)
		}, "hardware hardware-fault", nil},
		{"not one that it only stood by", func(s *fixture) {
			s.hit(4.9, 31, 2, model.Bystander).toAgent()
			s.crashed(1, 1, 5)
		}, crash, []string{"no known harm"}},
		{"not a harmless one", func(s *fixture) {
			s.event(4.9, api.ReasonXid, "[gpu-health] [CRITICAL] Xid 63 (remap) on GPU 3. xid=63 severity=critical")
			s.crashed(1, 1, 5)
		}, crash, nil},
		{"not first, if the kernel killed the run hours later", func(s *fixture) {
			s.hit(3, 31, 2, model.Culprit).toAgent()
			s.crashed(137, 1, 300).Reason = "OOMKilled"
		}, "kubelet host-out-of-memory", []string{"own-gpu-fault"}},
		{"not a drill", func(s *fixture) {
			s.crashed(143, 1, 5).Message = "Drill on GPU 2: a pretend fault. An operator ran it."
		}, "kubelet drill", []string{"!hardware"}},
		{"not a drill that only the agent remembers", func(s *fixture) {
			s.hit(4.9, 79, 2, model.Victim).toAgent()
			s.facts.Incidents[0].Drill = true
			s.crashed(143, 1, 5)
		}, "kubelet drill", []string{"!hardware"}},
		{"not a bystander's, though its probe killed it", func(s *fixture) {
			s.crashed(143, 1, 5).Message = s.hit(4.9, 63, 2, model.Bystander).probeReason()
		}, "kubelet probe-fails-on-any", nil},
		{"not on the run that it caused", func(s *fixture) {
			s.hit(5, 31, 2, model.Culprit).onPod()
			s.crashed(143, 1, 5)
			s.runsSince(5)
		}, "application own-gpu-fault", []string{"has been restarted", "!still running"}},
		{"and the next is not called running until it is ready", func(s *fixture) {
			s.hit(5, 79, 2, model.Victim).onPod()
			s.crashed(143, 1, 5)
			s.runsSince(5).status().Ready = false
		}, "hardware hardware-fault", []string{"restarted, but is not ready", "!is running"}},
		{"on a run that lives on", func(s *fixture) { s.hit(5, 48, 2, model.Victim).onPod() }, "hardware hardware-fault", []string{"still running"}},
		{"on a run that then exited 0", func(s *fixture) {
			s.hit(5, 48, 2, model.Victim).onPod()
			s.finished(0, 6)
		}, "hardware completed-after-fault", nil},
		{"with no drain once the GPU has recovered", func(s *fixture) {
			s.hit(5, 79, 2, model.Victim).onPod()
			s.finished(1, 6)
			s.nodeEvent(30, api.ReasonRecovered, "GPU 2 "+uuid(2)+" on node n1 was failed, and is healthy again.")
		}, "hardware hardware-fault", []string{"!drain", "!cordon"}},
	})
}

func TestOneWorkloadOnManyGPUsIsToldFromManyWorkloadsOnOne(t *testing.T) {
	// faulted makes each pod fault on a GPU, and then go.
	faulted := func(s *fixture, gpus map[string]int) {
		s.crashed(1, 1, 60)
		s.hit(59.9, 31, 2, model.Culprit).onPod()
		for name, gpu := range gpus {
			pod := s.addPod(name)
			pod.hit(20, 13, gpu, model.Culprit).onNode()
			s.remove(pod)
		}
	}
	runCases(t, chat, []testCase{
		{"one on many", func(s *fixture) { faulted(s, map[string]int{"chat-x7k2p": 3, "chat-b9dqz": 4}) }, "application workload-faults-on-many-gpus", []string{"3 GPUs"}},
		{"many on one", func(s *fixture) { faulted(s, map[string]int{"embed": 2, "rank": 2}) }, "hardware gpu-faults-many-workloads", []string{"3 workloads"}},
		{"two are too few", func(s *fixture) { faulted(s, map[string]int{"embed": 2}) }, "application own-gpu-fault", nil},
		{"replicas are one workload", func(s *fixture) { faulted(s, map[string]int{"embed-0": 2, "embed-1": 2}) }, "application own-gpu-fault", nil},
		{"a workload that faults elsewhere too does not count", func(s *fixture) {
			faulted(s, map[string]int{"embed-0": 2, "embed-1": 5, "rank": 2})
		}, "application own-gpu-fault", nil},
	})
}
