//go:build vm

package vm

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// problems returns those of the hardware and the network, as "code subject-kind", in order.
func (a agent) problems() (problems []string) {
	a.t.Helper()
	body, _ := a.get("/gpus")
	for _, problem := range decode[struct {
		Problems []struct {
			Code, Layer string
			Subject     struct{ Kind string }
		}
	}](a.t, body).Problems {
		if problem.Layer == "hardware" || problem.Layer == "network" {
			problems = append(problems, problem.Code+" "+problem.Subject.Kind)
		}
	}
	slices.Sort(problems)
	return problems
}

// waitForProblems waits until there are these, and no others.
func (a agent) waitForProblems(want ...string) {
	a.t.Helper()
	slices.Sort(want)
	waitFor(a.t, fmt.Sprintf("the problems to be %q", want), func() error {
		if got := a.problems(); !slices.Equal(got, want) {
			return fmt.Errorf("they are %q", got)
		}
		return nil
	})
}

// pastProblems returns the codes of the problems that /incidents has, oldest first.
func (a agent) pastProblems() (codes []string) {
	a.t.Helper()
	body, _ := a.get("/incidents")
	for _, problem := range slices.Backward(decode[struct{ Problems []struct{ Code string } }](a.t, body).Problems) {
		codes = append(codes, problem.Code)
	}
	return codes
}

// An eventLog tells the Events that a test causes from those that it found.
type eventLog struct {
	*node
	seen map[string]bool
}

func (n *node) newEvents() eventLog {
	n.t.Helper()
	log := eventLog{n, map[string]bool{}}
	for _, event := range log.list() {
		log.seen[event.Name] = true
	}
	return log
}

func (l eventLog) list() []corev1.Event {
	l.t.Helper()
	return decode[corev1.EventList](l.t, kubectl(l.t, "get", "events", "-n", podNamespace, "-o", "json")).Items
}

// waitFor waits for an Event that no earlier call has taken.
func (l eventLog) waitFor(on, reason, words string) {
	l.t.Helper()
	waitFor(l.t, fmt.Sprintf("%s on %s to say %q", reason, on, words), func() error {
		var others []string
		for _, event := range l.list() {
			if l.seen[event.Name] || event.InvolvedObject.Name != on {
				continue
			}
			if event.Reason == reason && strings.Contains(event.Message, words) {
				l.seen[event.Name] = true
				return nil
			}
			others = append(others, event.Reason+": "+event.Message)
		}
		return fmt.Errorf("it has %q", others)
	})
}

func (n *node) waitForCondition(name corev1.NodeConditionType, want corev1.ConditionStatus) {
	n.t.Helper()
	waitFor(n.t, fmt.Sprint(name, "=", want), func() error {
		conditions := decode[corev1.Node](n.t, kubectl(n.t, "get", "node", nodeName, "-o", "json")).Status.Conditions
		if !slices.ContainsFunc(conditions, func(c corev1.NodeCondition) bool { return c.Type == name && c.Status == want }) {
			return fmt.Errorf("the node has %+v", conditions)
		}
		return nil
	})
}

// clear stands in for the minutes or the hour after which errors stop counting, which internal/health tests.
func (n *node) clear(device string) {
	n.t.Helper()
	kubectl(n.t, "exec", "-n", agentNamespace, agentDaemonSet, "--", "gpuwitness", "clear", device)
}
