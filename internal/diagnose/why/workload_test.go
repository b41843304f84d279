package why

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

var train = Target{"Job", "ml", "train"}

// ranks adds the Job train, with three running pods.
func (s *fixture) ranks() (pods []*testPod) {
	s.facts.Jobs = []batchv1.Job{{ObjectMeta: metav1.ObjectMeta{Namespace: "ml", Name: "train"}}}
	for i := range 3 {
		pods = append(pods, s.addPod(fmt.Sprint("train-", i)).ownedBy("Job", "train"))
	}
	return pods
}

func (s *fixture) jobIs(kind batchv1.JobConditionType, reason string) {
	s.facts.Jobs[0].Status.Conditions = []batchv1.JobCondition{{Type: kind, Status: corev1.ConditionTrue, Reason: reason}}
}

func TestAWorkloadNamesThePodThatFailedFirst(t *testing.T) {
	const peerLost, followed = "ncclRemoteError", "2 other pods only followed"
	runCases(t, train, []testCase{
		{"none", func(s *fixture) { s.ranks() }, "healthy", []string{"3 pods"}},
		{"the one with the fault, though it exited last", func(s *fixture) {
			pods := s.ranks()
			pods[0].finished(1, 10.1).logged(peerLost)
			pods[1].finished(143, 10.5)
			pods[2].finished(1, 12).hit(10, 79, 5, model.Victim).onPod()
			s.jobIs(batchv1.JobFailed, "BackoffLimitExceeded")
		}, "hardware hardware-fault", []string{"pod train-2 lost", "GPU 5 of node n1", followed, "cordon n1", "!delete pod"}},
		{"the earlier of two faults", func(s *fixture) {
			pods := s.ranks()
			pods[0].finished(1, 11).hit(10.5, 31, 1, model.Culprit).onPod()
			pods[2].finished(1, 12).hit(10, 79, 5, model.Victim).onPod()
		}, "hardware hardware-fault", []string{"It failed first.", "own-gpu-fault"}},
		{"one that ran out of memory", func(s *fixture) {
			pods := s.ranks()
			pods[0].finished(1, 10).logged(peerLost)
			pods[1].finished(1, 10.1).logged("CUDA out of memory")
			pods[2].finished(134, 40).logged("Watchdog caught collective operation timeout")
		}, "application cuda-out-of-memory", []string{"pod train-1 ran", followed}},
		{"one with a plain bug", func(s *fixture) {
			pods := s.ranks()
			pods[0].finished(1, 10).logged(peerLost)
			pods[1].finished(1, 10).logged(peerLost)
			pods[2].finished(1, 10).logged("KeyError: 'lr'")
		}, "application exit-error", []string{"KeyError", followed}},
		{"one that never started", func(s *fixture) {
			pods := s.ranks()
			pods[0].finished(1, 31).logged("RendezvousTimeoutError")
			pods[1].waits("ErrImagePull", "not found: manifest unknown")
		}, "kubelet image-not-found", nil},
		{"one that is gone, by the workload's Event", func(s *fixture) {
			pods := s.ranks()
			pods[1].hit(10, 79, 5, model.Victim).annotatedOn(corev1.ObjectReference{Kind: "Job", Namespace: "ml", Name: "train"})
			s.remove(pods...)
		}, "hardware hardware-fault", []string{"pod train-1 lost", "gone", "!delete pod"}},
		{"one that is gone, by the agent", func(s *fixture) {
			pods := s.ranks()
			pods[1].hit(10, 48, 5, model.Victim).toAgent()
			pods[0].finished(1, 11).logged(peerLost)
			pods[2].finished(1, 11)
			s.remove(pods[1])
		}, "hardware hardware-fault", []string{followed}},
		{"one that is gone, before a peer's hot GPU", func(s *fixture) {
			pods := s.ranks()
			pods[0].holds(6, model.Degraded, "It is too hot.")
			pods[2].hit(10, 79, 5, model.Victim).toAgent()
			s.remove(pods[2])
		}, "hardware hardware-fault", []string{"Xid 79", "gpu-degraded"}},
		{"but not if that was yesterday", func(s *fixture) {
			pods := s.ranks()
			pods[0].holds(6, model.Degraded, "It is too hot.")
			pods[2].hit(10, 79, 5, model.Victim).toAgent()
			s.remove(pods[2])
			s.savedAt(24 * 60)
		}, "hardware gpu-degraded", nil},
		{"not last week's", func(s *fixture) {
			pods := s.ranks()
			pods[1].hit(10, 48, 5, model.Victim).toAgent()
			s.remove(pods[1])
			pods[0].crashed(139, 9000, 9001)
		}, "application segfault", nil},
		{"not that of an earlier Job of the name", func(s *fixture) {
			pods := s.ranks()
			pods[1].hit(-60, 48, 5, model.Victim).toAgent()
			s.facts.Jobs[0].CreationTimestamp = at(0)
			s.remove(pods[1])
		}, "healthy", nil},
		{"a Job that completed after a fault", func(s *fixture) {
			for _, pod := range s.ranks() {
				pod.finished(0, 11)
			}
			s.pods[2].hit(10, 48, 5, model.Victim).onPod()
			s.jobIs(batchv1.JobComplete, "")
		}, "hardware completed-after-fault", nil},
		{"also if its pod is gone", func(s *fixture) {
			pods := s.ranks()
			pods[1].hit(10, 48, 5, model.Victim).toAgent()
			s.remove(pods...)
			s.jobIs(batchv1.JobComplete, "")
			s.facts.Jobs[0].Status.CompletionTime = new(at(10.5))
		}, "hardware completed-after-fault", []string{"Job train"}},
		{"but not if it tried again", func(s *fixture) {
			pods := s.ranks()
			pods[0].finished(1, 11).hit(10, 48, 5, model.Victim).onPod()
			pods[1].finished(0, 30)
			pods[2].finished(0, 30)
			s.jobIs(batchv1.JobComplete, "")
		}, "hardware hardware-fault", []string{"Job train completed", "!completed-after-fault"}},
		{"a Job that timed out", func(s *fixture) {
			s.remove(s.ranks()...)
			s.jobIs(batchv1.JobFailed, batchv1.JobReasonDeadlineExceeded)
		}, "application job-deadline-exceeded", nil},
	})
}

func TestEachDegradedGPUOfAWorkloadGivesItsOwnReason(t *testing.T) {
	s := newFixture(t)
	reasons := []string{"Its PCIe link is narrow.", "It is too hot.", "Two NVLinks are down."}
	for i, pod := range s.ranks() {
		pod.holds(i, model.Degraded, reasons[i])
	}
	answer, err := Explain(train, s.gather())
	if err != nil || len(answer.Findings) != len(reasons) {
		t.Fatalf("got %+v, %v; want a finding for each GPU", answer, err)
	}
	for i, found := range answer.Findings {
		if !strings.HasSuffix(found.Summary, reasons[i]) {
			t.Errorf("%q lacks its reason, %q", found.Summary, reasons[i])
		}
	}
}

func TestAnyOwnerIsFoundThroughReferences(t *testing.T) {
	s := newFixture(t)
	pods := s.ranks()
	s.facts.Jobs[0].OwnerReferences = []metav1.OwnerReference{{Kind: "JobSet", Name: "llm"}}
	s.facts.Others = []metav1.PartialObjectMetadata{{
		TypeMeta:   metav1.TypeMeta{Kind: "JobSet"},
		ObjectMeta: metav1.ObjectMeta{Namespace: "ml", Name: "llm", OwnerReferences: []metav1.OwnerReference{{Kind: "TrainJob", Name: "big"}}},
	}}
	pods[1].finished(139, 5)
	s.ownedBy("ReplicaSet", "web-5d9f").Labels = map[string]string{"pod-template-hash": "5d9f"}
	s.crashed(127, 1, 2)
	for asked, want := range map[string]string{
		"jobsets.jobset.x-k8s.io/llm": "application segfault", "trainjob/big": "application segfault", "jobs/train": "application segfault",
		"deploy/web": "application command-not-found", "po/train-0": "healthy",
	} {
		typeName, name, _ := strings.Cut(asked, "/")
		target, err := findTarget(typeName, "", name, s.gather())
		if err != nil {
			t.Fatalf("%s: %v", asked, err)
		}
		s.want(target, want)
	}
	if _, err := findTarget("job", "other", "train", s.gather()); !errors.Is(err, ErrNotFound) {
		t.Errorf("a Job of another namespace gives %v", err)
	}
}

func TestWithNoNameThePodsInTroubleAreExplained(t *testing.T) {
	runCases(t, Target{}, []testCase{
		{"not the neighbours", func(s *fixture) {
			s.addPod("a-holder").spec().LivenessProbe = nil
			s.crashed(139, 1, 2)
		}, "application segfault", []string{"!a-holder"}},
		{"the log is that of the pod in trouble", func(s *fixture) {
			s.addPod("a-holder")
			s.crashed(1, 1, 2)
			s.facts.GivenLog = "CUDA out of memory"
		}, "application cuda-out-of-memory", []string{"!a-holder"}},
		{"each of several", func(s *fixture) {
			s.crashed(139, 1, 2)
			s.addPod("embed").crashed(127, 1, 2)
		}, "application segfault", []string{"command-not-found"}},
		{"those of one workload, as that", func(s *fixture) {
			pods := s.ranks()
			pods[0].finished(1, 11).logged("ncclRemoteError")
			pods[1].finished(139, 10)
		}, "application segfault", []string{"only followed"}},
		{"none", func(s *fixture) { s.addPod("embed") }, "healthy", []string{"2 pods"}},
	})
}
