//go:build vm

package vm

import (
	"slices"
	"strings"
	"testing"
	"time"
)

func TestXid31RestartsOneOfTwoPodsThatShareAGPUOnce(t *testing.T) {
	n := newNode(t)
	if kind := n.exec("stat", "--file-system", "--format=%T", "/sys/fs/cgroup"); kind != "cgroup2fs" {
		t.Fatalf("/sys/fs/cgroup is %s, want cgroup v2 alone", kind)
	}
	culprit, neighbour := n.startPods(probed)
	before, pid := n.agent.count(31), culprit.pid()

	culprit.log(pageFault)
	n.notifyNVML(31)

	culprit.waitForRun(1)
	if last := culprit.status().LastTerminationState.Terminated; last == nil || !strings.Contains(last.Message, "Xid 31") {
		t.Errorf("the last run ended with %v, want a message that names Xid 31", last)
	}
	n.waitForPassedProbes(culprit, neighbour)
	culprit.waitForRun(1)
	neighbour.waitForRun(0)
	if failed := neighbour.countProbes("failed"); failed > 0 {
		t.Errorf("the neighbour failed %d probes", failed)
	}
	neighbour.wantNeverBlamed(n.agent)

	n.agent.waitForCount(31, before+1)
	n.agent.waitForState("healthy")
	line := strings.Replace(pageFault, "{pid}", pid, 1)
	if incidents := n.agent.incidents(); !slices.ContainsFunc(incidents, func(i incident) bool { return slices.Contains(i.Lines, line) }) {
		t.Errorf("no incident has the line %q: %+v", line, incidents)
	}
}

func TestFaultsWhileTheAgentIsAwayCountOnceAndFailNobodyInnocent(t *testing.T) {
	n := newNode(t)
	culprit, neighbour := n.startPods(unprobed)
	before := n.agent.count(31)

	t.Log("stopping the agent, after one fault of a host process and before another and the culprit's")
	n.log(pageFault)
	n.agent.waitForCount(31, before+1)
	n.stopAgent()
	n.log(pageFault)
	culprit.log(pageFault)
	n.startAgent()
	n.agent.waitForCount(31, before+3)
	culprit.wantVerdict("fail")

	t.Log("killing the agent, with a fault unread and its culprit replaced")
	signal := n.freezeAgent()
	culprit.log(pageFault)
	culprit.crash()
	culprit.waitForRun(1)
	signal("KILL")
	n.startAgent()
	n.agent.waitForCount(31, before+4)

	n.flushLog(n.agent)
	culprit.wantVerdict("ok")
	neighbour.wantVerdict("ok")
	neighbour.wantNeverBlamed(n.agent)
	n.agent.waitForCount(31, before+4)
}

// The clock never goes behind the true time, before which the guest's certificates are not valid.
func TestVerdictsHoldWhenTheClockSteps(t *testing.T) {
	n := newNode(t)
	t.Cleanup(func() { n.setClock(0) })
	n.setClock(time.Hour)
	culprit, neighbour := n.startPods(unprobed)
	culprit.log(pageFault)
	culprit.wantVerdict("fail")

	t.Log("stepping back, so that the run seems to start after its fault")
	n.setClock(0)
	n.flushLog(n.agent)
	culprit.wantVerdict("fail")

	n.setClock(time.Hour)
	culprit.crash()
	culprit.waitForRun(1)
	culprit.wantVerdict("ok")

	t.Log("stepping forward, so that the next run seems older than that fault")
	n.setClock(3 * time.Hour)
	n.flushLog(n.agent)
	culprit.wantVerdict("ok")
	neighbour.wantVerdict("ok")

	t.Log("stepping back past both starts, and raising a new fault")
	n.setClock(0)
	neighbour.log(pageFault)
	neighbour.wantVerdict("fail")
	culprit.wantVerdict("ok")
}
