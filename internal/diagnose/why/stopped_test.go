package why

import (
	"testing"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

func TestAContainerThatTheAgentStoppedIsBlamedOnItsFault(t *testing.T) {
	for _, code := range []int32{0, 137, 143} {
		// The run lasts just as long as its own probe allows, which is otherwise taken for a probe's kill.
		stop := func(s *fixture) (*corev1.ContainerStateTerminated, testFault) {
			s.spec().StartupProbe = &corev1.Probe{FailureThreshold: 24, PeriodSeconds: 10}
			ended := s.crashed(code, 1, 5)
			s.runsSince(5.1)
			return ended, s.hit(4.9, 31, 3, model.Culprit)
		}
		notOthers := []string{"!the probe allows", "!probe-kill", "!exited-zero", "!completed", "!still running"}
		runCases(t, chat, []testCase{
			{"by its termination message", func(s *fixture) {
				ended, fault := stop(s)
				ended.Message = agentsMark + fault.probeReason()
			}, "application own-gpu-fault", append(notOthers, "gpuwitness stopped it")},
			{"by the Event", func(s *fixture) {
				_, fault := stop(s)
				s.event(5, api.ReasonRestarted, fault.probeReason())
			}, "application own-gpu-fault", notOthers},
			{"though no record of the fault is left", func(s *fixture) {
				ended, _ := stop(s)
				ended.Message = agentsMark + "Reworded."
			}, "kubelet stopped-for-gpu-fault", notOthers},
			{"for a drill", func(s *fixture) {
				ended, _ := stop(s)
				ended.Message = agentsMark + model.HitFields{Signal: model.Signal{Kind: model.Pretend}, Role: model.Victim}.String()
			}, "kubelet drill", notOthers},
			{"long after the fault, when the label came", func(s *fixture) {
				s.hit(2, 79, 3, model.Victim).toAgent()
				s.crashed(code, 1, 300).Message = agentsMark + "Reworded."
				s.logged("CUDA out of memory")
			}, "hardware hardware-fault", notOthers},
		})
	}
	runCases(t, chat, []testCase{
		{"but not a later run", func(s *fixture) {
			s.event(5, api.ReasonRestarted, s.hit(4.9, 31, 3, model.Culprit).probeReason())
			s.crashed(139, 6, 9)
		}, "application segfault", nil},
		{"nor another container", func(s *fixture) {
			s.event(5, api.ReasonRestarted, s.hit(4.9, 31, 3, model.Culprit).probeReason()+" container=other")
			s.crashed(139, 1, 5)
		}, "application segfault", nil},
	})
}

func TestAJobsPodThatTheAgentFailedHadNoDeadline(t *testing.T) {
	failed := func(s *fixture, code int32) *testPod {
		p := s.ranks()[0].finished(code, 10.2)
		p.Spec.ActiveDeadlineSeconds = new(int64(1))
		p.Status.Phase, p.Status.Reason = corev1.PodFailed, "DeadlineExceeded"
		return p
	}
	notOthers := []string{"!deadline-exceeded", "!completed", "!SIGTERM", "activeDeadlineSeconds to 1"}
	cases := []testCase{
		{"it exited 0", func(s *fixture) { failed(s, 0).hit(10, 79, 3, model.Victim).toAgent() }, "hardware hardware-fault", notOthers},
		{"it was killed", func(s *fixture) { failed(s, 137).hit(10, 31, 3, model.Culprit).annotated() }, "application own-gpu-fault", notOthers},
		{"by the Event of the patch", func(s *fixture) {
			p := failed(s, 0)
			p.event(10, api.ReasonJobPodFailed, p.hit(10, 79, 3, model.Victim).probeReason())
		}, "hardware hardware-fault", notOthers},
		{"with no record left", func(s *fixture) { failed(s, 143) }, "kubelet stopped-for-gpu-fault", notOthers},
		{"unless the Job asks for that deadline itself", func(s *fixture) {
			failed(s, 143)
			s.facts.Jobs[0].Spec = batchv1.JobSpec{Template: corev1.PodTemplateSpec{Spec: corev1.PodSpec{ActiveDeadlineSeconds: new(int64(1))}}}
		}, "kubelet deadline-exceeded", nil},
		{"or for another", func(s *fixture) { failed(s, 143).Spec.ActiveDeadlineSeconds = new(int64(540)) }, "kubelet deadline-exceeded", nil},
	}
	runCases(t, Target{kindPod, "ml", "train-0"}, cases)
	runCases(t, train, cases)
}

func TestTheLabelIsAdvisedBeforeTheProbe(t *testing.T) {
	labelled := func(value string) func(*fixture) {
		return func(s *fixture) {
			s.spec().LivenessProbe = nil
			s.facts.Namespaces = []corev1.Namespace{{ObjectMeta: metav1.ObjectMeta{Name: "ml", Labels: map[string]string{api.KeyOnFault: value}}}}
		}
	}
	annotated := func(value string) func(*fixture) {
		return func(s *fixture) { labelled("restart")(s); s.Annotations = map[string]string{api.KeyOnFault: value} }
	}
	runCases(t, chat, []testCase{
		{"with neither", labelled(""), "application no-probe", []string{"namespace ml gpuwitness.io/on-fault=restart\",\n    \"# Or add the probe"}},
		{"with the label", labelled("restart"), "healthy", nil},
		{"with a mistyped one", labelled("restrat"), "application setting-invalid", []string{"restrat"}},
		{"exempt", annotated("ignore"), "healthy", nil},
		{"with an annotation that outranks it", annotated("none"), "application no-probe", []string{"annotate --overwrite pod chat", "!label --overwrite"}},
		{"where the agent could not act", func(s *fixture) {
			labelled("restart")(s)
			s.hit(5, 31, 3, model.Culprit).toAgent()
			s.event(5, api.ReasonRestartFailed, "The socket is not mounted.")
		}, "application own-gpu-fault", []string{"still running", "socket is not mounted"}},
	})
}
