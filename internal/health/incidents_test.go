package health

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

func TestRootCauseIsNeitherFirstNorLoudest(t *testing.T) {
	for want, codes := range map[int][]int{
		48:  {45, 45, 45, 63, 95, 48, 171, 64, 154},
		120: {119, 119, 120, 154},
		79:  {119, 31, 79, 45},
		13:  {43, 13},
		63:  {45, 154, 63},
	} {
		n := newNode(t)
		for _, code := range codes {
			n.xid(0, code, nil)
		}
		n.wantIncidents(fmt.Sprintf("Xid %d x%d", want, len(codes)))
	}
}

func TestVictimOfTheHardwareIsNotBlamedForItsSymptoms(t *testing.T) {
	n := newNode(t)
	trainer := n.start("trainer", whole(0))
	n.xid(0, 95, nil)
	n.xid(0, 43, &trainer.process)
	n.wantIncidents("Xid 95 x2 trainer:victim")
}

func TestIncidentClosesAfterQuietOrAnHour(t *testing.T) {
	n := newNode(t)
	for range 61 {
		n.xid(0, 45, nil)
		n.wait(time.Minute)
	}
	n.xid(0, 45, nil)
	n.wait(time.Minute + time.Second)
	n.xid(0, 45, nil)
	n.wantIncidents("Xid 45 x61", "Xid 45 x1", "Xid 45 x1")
}

func TestFloodLeavesRoomForTheLineThatMatters(t *testing.T) {
	n := newNode(t)
	for range 100 {
		n.xid(0, 45, nil)
	}
	n.xid(0, 79, nil)
	for code := range 100 {
		n.xid(0, 200+code, nil)
	}
	lines := n.snapshot().Incidents[0].Lines
	if len(lines) != 20 || !slices.ContainsFunc(lines, func(line string) bool { return strings.Contains(line, "): 79,") }) {
		t.Errorf("kept %q", lines)
	}
}

func TestApplicationNoiseIsDroppedFirst(t *testing.T) {
	n := newNodeWith(t, Config{MaxIncidents: 3}, true)
	for _, code := range []int{95, 31, 13, 43} {
		n.xid(0, code, nil)
		n.wait(time.Hour)
	}
	n.wantIncidents("Xid 95 x1", "Xid 13 x1", "Xid 43 x1")
}

func TestDeadSourcesCountHidesNoNewFault(t *testing.T) {
	n := newNode(t)
	chat := n.start("chat", whole(0))
	n.xid(0, 31, &chat.process) // NVML missed this one
	n.wait(5 * time.Second)
	n.restart(chat)
	n.set(model.KernelLog, model.SourceDown)
	n.watch(20 * time.Second)
	n.observe(n.event(0, 31))
	n.watch(2 * time.Second)
	n.wantFailed(chat)
}

func TestLateEchoDoesNotHitTheNextRun(t *testing.T) {
	n := newNode(t)
	chat := n.start("chat", whole(0))
	n.xid(0, 95, nil)
	n.wait(5 * time.Second)
	n.restart(chat)
	n.wait(20 * time.Second)
	n.observe(n.event(0, 95))
	n.wantFailed()
}

func TestBareCodeWaitsForTheLineThatExplainsIt(t *testing.T) {
	n := newNode(t)
	trainer := n.start("trainer", whole(0))
	n.observe(n.event(0, 74))
	n.xid(0, 74, nil, "NVLink: non-fatal error detected on link 2(0x1, 0x0, 0x0, 0x0, 0x0, 0x0, 0x0)")
	n.wait(2 * time.Minute)
	n.wantFailed()

	n.observe(n.event(0, 74)) // and no line comes
	n.watch(time.Minute)
	n.wantFailed()
	n.wantGPU(0, model.Degraded, model.Inspect)

	n.observe(n.event(0, 74))
	n.devices[0].Readings.Recovery = model.Some(model.RecoveryReset)
	n.watch(4 * time.Second)
	n.wantFailed(trainer)
	n.wantGPU(0, model.Failed, model.ResetGPU)
}

func TestRebootRequiredOnlyDrainsHealthyGPUs(t *testing.T) {
	n := newNode(t)
	own, other := n.start("own", whole(0)), n.start("other", whole(1))
	n.xid(0, 94, &own.process)
	for gpu := range 2 {
		n.xid(gpu, 154, nil, "GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)")
	}
	n.xid(0, 154, nil, "GPU recovery action changed from 0x2 (Node Reboot Required) to 0x4 (Drain and Reset)")
	n.wantFailed(own)
	n.want(model.OK, n.query(other, model.Readiness))
	n.wantGPU(0, model.Failed, model.RebootNode)
	n.wantGPU(1, model.Draining, model.RebootNode)
}

// newFabric returns a node whose GPU i is on port 10+i of one switch, and held by pods[i].
func newFabric(t *testing.T) (n *node, pods []*testPod) {
	t.Helper()
	n = newNode(t)
	for i := range n.devices {
		n.devices[i].Readings.NVLinks = []model.NVLink{{Up: true, RemotePCI: "0000:05:00", RemotePort: model.Some(10 + i)}}
		pods = append(pods, n.start(fmt.Sprint("rank", i), whole(i)))
	}
	n.read()
	return n, pods
}

func (n *node) sxid(code int, detail string) {
	for _, words := range []string{detail, "Severity 1 Engine instance 11 Sub-engine instance 00", "Data {0x00000400, 0x00000000}"} {
		n.log(fmt.Sprintf("nvidia-nvswitch0: SXid (PCI:0000:05:00.0): %05d, %s", code, words))
	}
}

func TestSwitchFaultReachesOnlyTheGPUsThatItHarms(t *testing.T) {
	n, pods := newFabric(t)
	n.sxid(12028, "Non-fatal, Link 10 egress non-posted PRIV error (First)")
	n.sxid(22012, "Non-fatal, Link 10 minion link interrupt")
	n.sxid(20034, "Fatal, Link 55 LTSSM Fault Up") // leads to no GPU
	n.wantFailed()

	n.sxid(20034, "Fatal, Link 12 LTSSM Fault Up")
	n.wantFailed(pods[2])
	n.wantGPU(2, model.Failed, model.ResetGPU)
	n.wantGPU(1, model.Healthy, model.NoAction)
	n.wantIncidents("SXid 12028 x6 rank0:bystander", "SXid 20034 x3", "SXid 20034 x3 rank2:victim")

	n.sxid(23001, "Fatal, Link 00 ingress buffer overflow")
	n.wantFailed(pods...)
}

func TestOneLostGPUThatUpsetsItsPeersIsOneFailedGPU(t *testing.T) {
	n, pods := newFabric(t)
	n.xid(0, 79, nil, "GPU has fallen off the bus.")
	n.wait(12 * time.Second)
	n.observe(n.event(1, 74))
	n.sxid(20034, "Fatal, Link 11 LTSSM Fault Up")
	n.xid(1, 74, nil, "NVLink: fatal error detected on link 0(0x10000, 0x0, 0x0, 0x0, 0x0, 0x0, 0x0)")
	n.xid(2, 149, nil, "NETIR_LINK_EVT Fatal XC0 i0 Link 03 (0x000001c6 0x00000000)")
	n.wait(time.Minute)

	n.wantFailed(pods[0])
	n.wantGPU(1, model.Healthy, model.NoAction)
	n.wantIncidents("Xid 79 x6 rank0:victim rank1:bystander rank2:bystander")
	if count := n.gpu(1).Xids[74]; count != 1 {
		t.Errorf("the peer counts %d of Xid 74", count)
	}
}

func TestHardwareFaultAfterAnApplicationsHasItsOwnIncident(t *testing.T) {
	n := newNode(t)
	chat := n.start("chat", whole(0))
	n.xid(0, 31, &chat.process)
	n.wait(21 * time.Second)
	n.xid(0, 79, nil, "GPU has fallen off the bus.")
	n.wantIncidents("Xid 31 x1 chat:culprit", "Xid 79 x1 chat:victim")
}
