//go:build vm

package vm

import (
	"errors"
	"strings"
	"testing"
)

func TestLabelRestartsOneOfTwoRunningPodsThatShareAGPUOnce(t *testing.T) {
	const label = "gpuwitness.io/on-fault"
	n := newNode(t)
	culprit, neighbour := n.startPods(unprobed)
	kubectl(t, "label", "namespace", podNamespace, label+"=restart")
	t.Cleanup(func() { kubectl(t, "label", "namespace", podNamespace, label+"-") })

	culprit.log(pageFault)
	n.notifyNVML(31)

	culprit.waitForRun(1)
	// The application exits 143 only on SIGTERM.
	if last := culprit.status().LastTerminationState.Terminated; last == nil || last.ExitCode != 143 || !strings.Contains(last.Message, "Xid 31") {
		t.Errorf("the last run ended with %v, want SIGTERM and a message that names Xid 31", last)
	}
	n.flushLog(n.agent)
	culprit.wantVerdict("ok")
	var restarted string
	waitFor(t, "the Event", func() error {
		const selector = "--field-selector=reason=GPUContainerRestarted,involvedObject.kind=Pod"
		restarted = kubectl(t, "get", "events", "-n", podNamespace, selector, "-o", "jsonpath={..involvedObject.uid}")
		if restarted == "" {
			return errors.New("there is none")
		}
		return nil
	})
	if restarted != culprit.uid {
		t.Errorf("the agent says that it restarted %s, want only %s", restarted, culprit.uid)
	}
	culprit.waitForRun(1)
	neighbour.waitForRun(0)
}
