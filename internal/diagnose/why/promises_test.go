package why

import (
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// checkPromises holds every fixture to the two promises below, whatever it is asked about.
func (s *fixture) checkPromises() {
	s.t.Helper()
	facts := s.gather()
	targets := []Target{{}, {Kind: kindNode, Name: "n1"}}
	for _, p := range s.pods {
		targets = append(targets, targetOf(p.Pod))
		for _, owner := range p.OwnerReferences {
			targets = append(targets, Target{owner.Kind, p.Namespace, owner.Name})
		}
	}
	for _, target := range distinct(targets) {
		if answer, err := Explain(target, facts); err == nil {
			s.checkNoFixRepeatsTheQuestion(target, answer)
			s.checkRuledOut(target, answer)
		}
	}
}

var asksWhy = regexp.MustCompile(`^kubectl gpuwitness why (?:-n (\S+) )?(\S+)$`)

func (s *fixture) checkNoFixRepeatsTheQuestion(target Target, answer Answer) {
	s.t.Helper()
	for _, found := range answer.Findings {
		if len(found.Fix) == 0 || strings.HasSuffix(found.Fix[len(found.Fix)-1], ":") {
			s.t.Errorf("%v: the fix of %s leads nowhere: %q", target, found.Cause, found.Fix)
		}
		for _, step := range found.Fix {
			match := asksWhy.FindStringSubmatch(step)
			if match == nil {
				continue
			}
			q, _ := ParseQuestion(match[2:], nil)
			if next, err := findTarget(q.typeName, match[1], q.name, s.gather()); err == nil && next == target {
				s.t.Errorf("%v: the fix of %s is the question itself: %s", target, found.Cause, step)
			}
		}
	}
}

// rulings has, for each thing that can be ruled out, the findings that would contradict that, and the facts that it takes.
var rulings = []struct {
	text           *regexp.Regexp
	contradictedBy patternSet // of "LAYER CAUSE"
	wasChecked     func(*Facts) bool
}{
	{regexp.MustCompile(`^Scheduling:`), anyOf(`^scheduler `), func(f *Facts) bool { return len(f.Pods) > 0 }},
	{regexp.MustCompile(`^The node:`), anyOf(`^(hardware|network|device-plugin) `, ` node-(restarted|unreachable|not-ready|shutdown)`, `pressure`, `^kubelet (driver|runtime)`), func(f *Facts) bool { return len(f.Nodes) > 0 }},
	{regexp.MustCompile(`^A GPU fault: the agent on`), anyOf(`^hardware `, `fault`), func(f *Facts) bool { return f.Agents["n1"] != nil }},
	{regexp.MustCompile(`^A GPU fault in the last hour`), anyOf(`^hardware `, `fault`), func(f *Facts) bool {
		return len(f.Events) > 0 && len(f.Nodes) > 0 && len(f.Nodes[0].Status.Conditions) > 1
	}},
	{regexp.MustCompile(`was a drill|hit an earlier run|no known harm|^Other faults`), anyOf(`hardware-fault`, `own-gpu-fault`, `fails-on-any`), func(*Facts) bool { return true }},
	{regexp.MustCompile(`^Host memory:`), anyOf(`host-out-of-memory`, `memory-kill`, `killed`, `shm-too-small`), func(*Facts) bool { return true }},
	{regexp.MustCompile(`^A probe: container`), anyOf(`probe-kill`), func(f *Facts) bool { return len(f.Pods[0].Spec.Containers) > 0 }},
	{regexp.MustCompile(`^A probe: no Event`), anyOf(`probe-kill`, `unreachable-kill`), func(f *Facts) bool { return len(f.Events) > 0 }},
	{regexp.MustCompile(`^A known CUDA`), anyOf(`cuda`, `nccl`, `fabric`, ` network-`, `driver`, `gpu-not-visible`, `runtime-class`), func(f *Facts) bool { return len(f.Logs) > 0 || f.GivenLog != "" }},
	{regexp.MustCompile(`^Its GPUs:`), anyOf(`^hardware `), func(f *Facts) bool { return len(f.Reports["n1"].GPUs) > 0 }},
	{regexp.MustCompile(`^Its NICs:`), anyOf(`^network `), func(f *Facts) bool { return len(f.Reports["n1"].NICs) > 0 }},
	{regexp.MustCompile(`^The last restart|^[a-z]|^GPUs in use|^CPU and`), nil, func(*Facts) bool { return true }}, // the package pending tests its own
}

func (s *fixture) checkRuledOut(target Target, answer Answer) {
	s.t.Helper()
next:
	for _, text := range answer.RuledOut {
		for _, ruling := range rulings {
			if !ruling.text.MatchString(text) {
				continue
			}
			if !ruling.wasChecked(s.gather()) {
				s.t.Errorf("%v: it rules out what it could not check: %s", target, text)
			}
			for _, found := range answer.Findings {
				if ruling.contradictedBy.isIn(string(found.Layer) + " " + found.Cause) {
					s.t.Errorf("%v: it finds %s, and rules out: %s", target, found.Cause, text)
				}
			}
			continue next
		}
		s.t.Errorf("%v: add to the table of rulings what checks and what contradicts this: %s", target, text)
	}
}

func TestNothingIsRuledOutUnlessItWasChecked(t *testing.T) {
	watched := func(s *fixture) {
		s.node.Status.Conditions = append(s.node.Status.Conditions, corev1.NodeCondition{Type: api.NodeGPUProblem, Status: corev1.ConditionFalse})
	}
	crash := func(s *fixture) {
		s.crashed(1, 1, 5)
		s.event(1, "Started", "Started container main")
	}
	runCases(t, chat, []testCase{
		{"Events on a watched node", func(s *fixture) { crash(s); watched(s) }, "application exit-error", []string{"A GPU fault in the last hour", "A probe: no Event"}},
		{"Events where no agent writes any", crash, "application exit-error", []string{"!A GPU fault", "not ruled out"}},
		{"Events that would have expired", func(s *fixture) { crash(s); watched(s); s.savedAt(300) }, "application exit-error", []string{"!A GPU fault", "!A probe"}},
		{"a pod saved without its spec", func(s *fixture) { crash(s); s.Spec.Containers = nil }, "application exit-error", []string{"!A probe"}},
		{"a log with a warning", func(s *fixture) {
			crash(s)
			s.logged("UserWarning: CUDA unknown error\nKeyError: 'lr'")
		}, "application exit-error", []string{"cuda-error", "!A known CUDA"}},
		{"a node with a problem elsewhere", func(s *fixture) {
			crash(s)
			s.nodeHas(api.NodeNetworkProblem, "mlx5_1 is down.")
		}, "application exit-error", []string{"!The node:"}},
	})
	runCases(t, train, []testCase{
		{"one pod's node stands for no other", func(s *fixture) {
			s.ranks()[0].holds(0, model.Healthy, "")
			s.pods[2].Spec.NodeName = "n2"
		}, "healthy", []string{"!The node:", "!A GPU fault:", "!Scheduling"}},
	})
}

func TestAWorkloadsAnswerHasANextStep(t *testing.T) {
	const timeout = "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)"
	hang := func(s *fixture) {
		pods := s.ranks()
		pods[0].finished(134, 20).logged(timeout)
		pods[1].finished(134, 20).logged(timeout)
		pods[2].Spec.NodeName = "n2"
	}
	runCases(t, train, []testCase{
		{"the rank that did not give up", hang, "application nccl-timeout", []string{"train-2 on node n2", "logs train-2", "why node/n2", "!job/train"}},
		{"one that came afterwards", func(s *fixture) {
			hang(s)
			s.pods[3].runsSince(22).CreationTimestamp = at(21)
		}, "application nccl-timeout", []string{"!train-2 on node n2"}},
		{"all gave up", func(s *fixture) { hang(s); s.pods[3].finished(134, 20).logged(timeout) }, "application nccl-timeout", []string{"!job/train", "NCCL_DEBUG"}},
	})
	runCases(t, Target{}, []testCase{{"with no name", hang, "application nccl-timeout", []string{"!job/train"}}})
	runCases(t, Target{kindPod, "ml", "train-0"}, []testCase{{"of one pod", hang, "application nccl-timeout", []string{"why -n ml job/train"}}})
	runCases(t, chat, []testCase{{"of a pod that waits", func(s *fixture) {
		s.Spec.NodeName, s.node = "", nil
		s.Status = corev1.PodStatus{Phase: corev1.PodPending}
		s.event(1, "FailedScheduling", "0/2 nodes are available: 2 Insufficient nvidia.com/gpu.")
	}, "scheduler insufficient-gpu", []string{"!gpuwitness why"}}})
}
