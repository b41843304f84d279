//go:build vm

package vm

import (
	"slices"
	"testing"
)

func TestARebootKeepsIncidentsResetsCountsAndRecoversTheGPU(t *testing.T) {
	n := newNode(t)
	victim := n.createPod("victim", unprobed)
	victim.waitForRun(0)
	n.agent.waitForHolders(victim)
	n.flushLog(n.agent)

	n.log(offTheBus)
	n.notifyNVML(79)
	n.agent.waitForState("failed")
	victim.wantVerdict("fail")
	n.deletePods() // as a drain would
	n.agent.waitForState("failed")
	before := n.agent.incidents()
	if !slices.ContainsFunc(before, func(i incident) bool { return slices.Contains(i.Codes, 79) }) {
		t.Fatalf("no incident has Xid 79: %+v", before)
	}

	mustRun(t, "./guest.sh", "reboot")

	n.startAgent()
	n.agent.waitForState("healthy")
	if counts := n.agent.gpus().GPUs[0].Xids; len(counts) > 0 {
		t.Errorf("the counts since the boot are %v", counts)
	}
	after := n.agent.incidents()
	for _, old := range before {
		if !slices.ContainsFunc(after, func(i incident) bool { return i.ID == old.ID && slices.Equal(i.Codes, old.Codes) }) {
			t.Errorf("this incident is gone: %+v", old)
		}
	}

	// The new log numbers its records from zero, so this one is before the old boot's last.
	n.log(pageFault)
	n.agent.waitForCount(31, 1)
}
