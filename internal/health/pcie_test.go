package health

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A busNode also plays the pcie source. Its GPUs share a root port in pairs.
type busNode struct {
	*fabricNode
	onBus []model.BusDevice
}

func withBus(t *testing.T) *busNode {
	t.Helper()
	n := &busNode{fabricNode: withNICs(t, 2)}
	for i := range n.devices {
		n.plug(model.PCIGPU, model.PCIFunction(pci(i).BusID()), model.PCIFunction(fmt.Sprintf("0000:00:01.%d", i/2)))
	}
	return n
}

func (n *busNode) plug(kind model.PCIKind, address, port model.PCIFunction) {
	link := func(address model.PCIFunction) model.BusLink {
		old := model.Some[uint64](5000) // from before the agent started
		return model.BusLink{Address: address, Errors: model.AERCounts{old, old, old}, Width: model.Some(16), MaxWidth: model.Some(16)}
	}
	n.onBus = append(n.onBus, model.BusDevice{
		PCIDevice: model.PCIDevice{Kind: kind, Address: address, Ports: []model.PCIFunction{port}}, Links: []model.BusLink{link(address), link(port)},
	})
}

func (n *busNode) pollBus() {
	n.wait(5 * time.Second)
	devices := slices.Clone(n.onBus)
	for i := range devices {
		devices[i].Links = slices.Clone(devices[i].Links)
	}
	n.observe(model.BusReading{At: n.now.Boot, Devices: devices})
	n.set(model.PCIe, model.SourceOK)
}

// settle polls until a lasting symptom has become a problem.
func (n *busNode) settle() {
	n.pollBus()
	n.wait(secondPoll)
}

func TestEachSeverityDegradesItsGPUForAWhileAndFailsNoProbe(t *testing.T) {
	for severity, count := range map[model.PCIeSeverity]uint64{model.PCIeCorrected: manyCorrected, model.PCIeNonFatal: 1, model.PCIeFatal: 1} {
		n := withBus(t)
		p := n.start("train", whole(1))
		n.pollBus()
		n.wantProblems()
		n.onBus[1].Links[0].Errors[severity].Value += count
		n.tracker.notePCIeError(n.onBus[1].Address, severity, int(count), n.now.Boot)
		n.pollBus()
		if old := n.tracker.Save().State.GPUs[1].Conditions; len(old) > 0 {
			t.Errorf("after a rollback, release 0.1.0 would never end %+v", old)
		}
		n.restartAgent(func() {})
		n.catchUp()
		n.pollBus()
		n.wantProblems(aerChecks[severity].Code + " gpu GPU-1")
		n.wantGPU(1, model.Degraded, model.Inspect)
		n.want(model.OK, n.query(p, model.Liveness))
		n.want(model.OK, n.query(p, model.Readiness))
		n.wait(aerChecks[severity].ClearAfter)
		n.wantProblems()
		if got := n.snapshot().Episodes; len(got) != 1 || !got[0].Touches(p.Namespace, "train") {
			t.Errorf("the log and the counter left %+v", got)
		}
	}
}

func TestAnErrorThatWasLoggedAndClearedDoesNotComeBackWithTheCounters(t *testing.T) {
	n := withBus(t)
	n.pollBus()
	fatal := &n.onBus[0].Links[0].Errors[model.PCIeFatal].Value
	*fatal++
	n.tracker.notePCIeError(n.onBus[0].Address, model.PCIeFatal, 1, n.now.Boot)
	n.observe(model.Clear{GPU: uuid(0)})
	n.pollBus()
	n.wantQuiet()
	*fatal++ // and this one is not logged
	n.pollBus()
	n.wantProblems("pcie-fatal-error gpu GPU-0")
}

func TestAFewCorrectedErrorsAndAResetCounterAreNoProblem(t *testing.T) {
	n := withBus(t)
	n.pollBus()
	for range 3 { // counted at both ends of the link, and logged
		n.onBus[0].Links[0].Errors[model.PCIeCorrected].Value += manyCorrected - 1
		n.onBus[0].Links[1].Errors[model.PCIeCorrected].Value += manyCorrected - 1
		n.tracker.notePCIeError(n.onBus[0].Address, model.PCIeCorrected, manyCorrected-1, n.now.Boot)
		n.pollBus()
		n.wantProblems()
		n.wait(correctedWindow)
	}
	n.onBus[0].Links[0].Errors[model.PCIeFatal].Value = 1
	n.pollBus()
	n.wantQuiet()
}

func TestAPortsErrorIsAProblemOfEachDeviceInUseBelowIt(t *testing.T) {
	n := withBus(t)
	const port = "0000:00:01.1"
	n.reading.NICs[1].IsManagement = true
	n.plug(model.PCINIC, n.reading.NICs[0].PCI, port)
	n.plug(model.PCINIC, n.reading.NICs[1].PCI, port)
	n.plug(model.PCISwitch, "0000:05:00.0", port)
	n.poll()
	n.pollBus()
	n.restartAgent(func() {})
	n.tracker.notePCIeError("0000:00:01.7", model.PCIeFatal, 1, n.now.Boot)
	n.wantProblems()
	n.tracker.notePCIeError(port, model.PCIeFatal, 1, n.now.Boot)
	n.wantProblems("pcie-fatal-error node ", "pcie-fatal-error gpu GPU-2", "pcie-fatal-error gpu GPU-3", "pcie-fatal-error nic mlx5_0")
	if got := n.snapshot().Problems[3]; got.Layer != model.LayerNetwork || !strings.Contains(got.Message, port) {
		t.Errorf("the NIC has %+v", got)
	}
}

func TestALinkIsHeldToTheLanesThatItHadOrThatItsLikeHave(t *testing.T) {
	narrow := func(n *busNode, gpus ...int) {
		for _, gpu := range gpus {
			n.onBus[gpu].Links[0].Width.Value = 8
		}
		n.settle()
	}
	n := withBus(t)
	narrow(n, 0, 1) // as it was wired
	n.wantQuiet()
	n.reboot()
	n.read()
	narrow(n, 2)
	n.wantProblems("pcie-narrow gpu GPU-2")
	n.observe(model.Clear{GPU: uuid(2)})
	n.wantQuiet()

	n = withBus(t)
	n.onBus[0].Links[0].MaxWidth.Value = 8 // in a narrow slot
	narrow(n, 0)
	n.wantQuiet()

	n = withBus(t)
	narrow(n, 3)
	n.wantProblems("pcie-narrow gpu GPU-3")
	n.onBus[3].Links[0].Width = model.Optional[int]{} // asleep
	n.pollBus()
	n.wait(time.Hour)
	n.wantProblems("pcie-narrow gpu GPU-3")
	n.onBus[3].Links[0].Width = model.Some(16)
	n.pollBus()
	n.wait(pcieNarrow.ClearAfter)
	n.wantProblems()
}

func TestLostLanesThatNVMLShowsTooAreOneProblem(t *testing.T) {
	n := withBus(t)
	link := &n.devices[0].Readings.PCIe
	link.Width, link.Busy = model.Some(16), model.Some(true)
	n.read()
	n.pollBus()
	link.Width.Value, n.onBus[0].Links[0].Width.Value = 4, 4
	n.pollBus()
	n.watch(time.Minute)
	n.wantProblems("pcie-slow gpu GPU-0")
}

func TestAGPUThatLeavesTheBusIsMissedUnlessSysfsCannotBeRead(t *testing.T) {
	n := withBus(t)
	n.pollBus()
	n.restartAgent(func() {})
	n.wantQuiet()
	all := n.onBus
	n.onBus = all[1:]
	n.settle()
	n.wantProblems("pcie-device-gone gpu GPU-0")
	n.onBus = all
	n.pollBus()
	n.wantProblems()
}

func TestOnlyNVLinkErrorsThatKeepRisingAreAProblem(t *testing.T) {
	n := newNode(t)
	count := uint64(87_000_000)
	rise := func(by uint64, after time.Duration) {
		n.wait(after)
		count += by
		n.devices[0].Readings.NVLinks = []model.NVLink{{Index: 7, Up: true, Errors: model.Some(count)}}
		n.read()
	}
	rise(0, 0)
	rise(5000, time.Minute)
	for range 20 {
		rise(1, linkErrorWindow)
		rise(1, time.Minute)
		rise(1, time.Minute)
	}
	n.wantProblems()
	rise(manyLinkErrors, time.Minute)
	n.wantProblems("nvlink-errors gpu GPU-0")
	rise(0, linkErrorWindow)
	n.wantProblems()
}
