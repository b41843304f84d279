package health

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// GPUs 0 and 1 are below sharedPort, and GPU 2 below ownPort.
const sharedPort, ownPort = "0000:00:01.1", "0000:00:01.2"

func newNodeWithPorts(t tb) *node {
	n := newNode(t)
	reading := model.BusReading{At: n.now.Boot}
	for gpu, port := range []model.PCIFunction{sharedPort, sharedPort, ownPort} {
		device := model.PCIDevice{Kind: model.PCIGPU, Address: model.PCIFunction(pci(gpu).BusID()), Ports: []model.PCIFunction{port}}
		reading.Devices = append(reading.Devices, model.BusDevice{PCIDevice: device})
	}
	n.observe(reading)
	return n
}

func cannotRecover(gpu int) string {
	return fmt.Sprintf("nvidia %s.0: AER: can't recover (no error_detected callback)", pci(gpu))
}

func (n *node) wantProblemCodes(want ...string) {
	n.t.Helper()
	var got []string
	for _, problem := range n.snapshot().Problems {
		got = append(got, problem.Code)
	}
	if !slices.Equal(got, want) {
		n.t.Fatalf("the problems are %q, want %q", got, want)
	}
}

func TestNoLineWithoutAnXidFailsAProbeByItself(t *testing.T) {
	for _, line := range []string{
		cannotRecover(2),
		"nvidia 0000:12:00.0: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Inaccessible, (Unregistered Agent ID)",
		"pcieport " + ownPort + ": DPC: containment event, status:0x1f01 source:0x0000",
		"pcieport " + ownPort + ": pciehp: Slot(7): Link Down",
		"NVRM: Attempting to remove device 0000:12:00.0 with non-zero usage count!",
		"DMAR: [DMA Write] Request device [12:00.0] fault addr fe139000 [fault reason 05] PTE Write access is not set",
		"NVRM: nvGpuOpsReportFatalError: uvm encountered global fatal error 0x60, requiring os reboot to recover.",
		"NVRM: nvCheckOkFailedNoLog: Check failed: GPU lost from the bus [NV_ERR_GPU_IS_LOST] (0x0000000F)",
	} {
		n := newNodeWithPorts(t)
		p := n.start("trainer", whole(2))
		n.log(line)
		for _, check := range []model.ProbeKind{model.Liveness, model.Readiness} {
			query := n.query(p, check)
			query.FailOn = model.FailOnAny
			n.want(model.OK, query)
		}
		if len(n.snapshot().Incidents) != 1 {
			t.Errorf("%q is not listed", line)
		}
	}
}

func TestAPortsErrorReachesOnlyTheGPUsBelowIt(t *testing.T) {
	n := newNodeWithPorts(t)
	n.log("pcieport 0000:00:01.3: DPC: containment event, status:0x1f01 source:0x0000")
	n.log("pcieport " + sharedPort + ": AER: Uncorrected (Fatal) error received: 0000:20:00.0")
	n.wantIncidents()
	n.log("pcieport " + sharedPort + ": DPC: containment event, status:0x1f01 source:0x0000")
	n.wantIncidents("Contained PCIe error x1", "Contained PCIe error x1")
	n.wantGPU(1, model.Degraded, model.Inspect)
	n.wantGPU(2, model.Healthy, model.NoAction)
}

func TestAnXidAfterAnUnrecoveredErrorMakesAVictim(t *testing.T) {
	n := newNodeWithPorts(t)
	hit, sharer, other := n.start("hit", whole(2, 0)), n.start("sharer", whole(2, 1)), n.start("other", whole(1))
	n.log(cannotRecover(2))
	n.restartAgent(func() {})
	n.catchUp()
	n.xid(2, 31, &hit.process)
	n.xid(2, 45, &hit.process, "channel 0x00000009 caused by previous Xid 31")
	n.xid(1, 31, &other.process)

	n.wantFailed(hit, other)
	n.wantIncidents("Unrecovered PCIe error x3 hit:victim sharer:bystander", "Xid 31 x1 other:culprit")
	n.wantGPU(2, model.Draining, model.RebootNode) // it may still work, so nobody is evicted
	n.want(model.OK, n.query(sharer, model.Readiness))
}

func TestAnXidAfterAFatalPCIeErrorFailsTheGPU(t *testing.T) {
	n := newNodeWithPorts(t)
	hit := n.start("hit", whole(2))
	n.log("pcieport " + ownPort + ": DPC: containment event, status:0x1f01 source:0x0000")
	n.log(cannotRecover(2))
	n.xid(2, 31, &hit.process)
	n.wantGPU(2, model.Failed, model.RebootNode)
}

func TestAnXidAfterAResetOnPurposeIsTheApplications(t *testing.T) {
	n := newNodeWithPorts(t)
	p := n.start("buggy", whole(2))
	n.log("pcieport " + ownPort + ": pciehp: Slot(7): Link Down")
	n.watch(4 * time.Second)
	n.log("NVRM: Attempting to remove device 0000:12:00.0 with non-zero usage count!")
	n.wantFailed()
	n.xid(2, 31, &p.process)
	n.wantIncidents("Xid 31 x3 buggy:culprit")
	n.wantGPU(2, model.Healthy, model.NoAction)
}

func TestAGPUThatIsPulledFailsItsHoldersOnce(t *testing.T) {
	n := newNodeWithPorts(t)
	p, _ := n.start("trainer", whole(2)), n.start("other", whole(1))
	n.log("pcieport " + ownPort + ": pciehp: Slot(7): Card not present")
	n.log("NVRM: Attempting to remove device 0000:12:00.0 with non-zero usage count!")
	n.wantFailed(p)
	n.wait(3 * time.Second)
	n.restart(p)
	n.wait(3 * time.Second)
	n.xid(2, 79, nil, "GPU has fallen off the bus.")
	n.wantFailed()
	n.wantGPU(2, model.Failed, model.RebootNode)
}

func TestIOMMUFaultsDegradeAGPUUntilTheyStop(t *testing.T) {
	n := newNodeWithPorts(t)
	p := n.start("trainer", whole(0))
	n.log("nvidia 0000:10:00.0: AMD-Vi: Event logged [IO_PAGE_FAULT domain=0x0012 address=0xb0139000 flags=0x0020]")
	n.xid(0, 32, &p.process)
	n.wantIncidents("IOMMU fault x2 trainer:victim")
	n.wantGPU(0, model.Degraded, model.Inspect)
	n.watch(iommuFaults.ClearAfter)
	n.wantGPU(0, model.Healthy, model.NoAction)
}

func TestAFatalUVMErrorLastsUntilTheDriverLoadsAgain(t *testing.T) {
	n := newNode(t)
	n.log("NVRM: nvGpuOpsReportFatalError: uvm encountered global fatal error 0x60, requiring os reboot to recover.")
	n.restartAgent(func() { n.wait(48 * time.Hour) })
	n.catchUp()
	n.wantProblemCodes("uvm-fatal")
	n.observe(model.DriverLoaded{Version: "580.95", At: n.now.Boot})
	n.wantProblemCodes()
}

func TestRefusedCallsAreAProblemOnlyWhileNoGPUExplainsThem(t *testing.T) {
	const refused = "NVRM: nvAssertOkFailedNoLog: Assertion failed: Reset required [NV_ERR_RESET_REQUIRED] (0x00000062) returned from status @ a.c:1"
	n := newNode(t)
	n.log(refused)
	n.wantProblemCodes("reset-required")
	n.xid(1, 120, nil, "GSP task exception")
	n.wait(2 * time.Minute)
	n.log(refused)
	n.wantProblemCodes()
	n.wantIncidents("Reset required x1", "Xid 120 x1")
}

func TestAGPUThatTheDriverDidNotTakeIsFailedUntilItAnswers(t *testing.T) {
	n := newNode(t)
	n.log("NVRM: BAR0 is 0M @ 0x0 (PCI:0000:11:00.0)")
	n.wantGPU(1, model.Failed, model.Inspect)
	n.watch(2 * time.Second)
	n.wantGPU(1, model.Healthy, model.NoAction)
}

func TestAFailedStartInTheHistoryKeepsItsExplanation(t *testing.T) {
	n := newNode(t)
	old := n.fault("NVRM: BAR0 is 0M @ 0x0 (PCI:0000:13:00.0)", nil)
	old.Historic = true
	n.observe(old)
	n.observe(model.DriverLoaded{Version: "580.95", At: n.now.Boot}) // the banner follows the probes
	if reasons := n.gpu(3).Reasons; len(reasons) != 1 || !strings.Contains(reasons[0], "MMIO") {
		t.Errorf("the reasons are %q", reasons)
	}
}

// The lines are those of rm_is_supported_device and nvidia_init_module in the driver.
func TestADisplayCardThatTheDriverRefusesFailsNoNode(t *testing.T) {
	const nothingTaken = "NVRM: None of the NVIDIA devices were initialized."
	for _, words := range []string{`open\x0aNVRM: nvidia.ko because it`, `the\x0aNVRM: NVIDIA 590.48.01 driver release.`} {
		refusal := func(bus string) []string {
			return []string{
				"NVRM: The NVIDIA GPU 0000:" + bus + `:00.0 (PCI ID: 10de:1cb3)\x0aNVRM: installed in this system is not supported by ` + words,
				"nvidia 0000:" + bus + ":00.0: probe with driver nvidia failed with error -1",
				"NVRM: The NVIDIA probe routine failed for 1 device(s).",
			}
		}
		const loaded = "NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  590.48.01  Release Build"
		for name, c := range map[string]struct {
			lines    []string
			isFailed bool
		}{
			"beside working GPUs":  {append(refusal("a1"), loaded), false},
			"at each of two loads": {slices.Concat(refusal("a1"), []string{loaded}, refusal("a1"), []string{loaded}), false},
			"the only GPU":         {append(refusal("a1"), nothingTaken), true},
			"all GPUs of an HGX":   {slices.Concat(refusal("a1"), refusal("a2"), []string{loaded}), true},
		} {
			n := newNode(t)
			for _, line := range c.lines {
				switch seen := n.parser.Parse([]byte(line)).(type) {
				case model.Fault:
					seen.Window = model.Window{After: n.now.Boot, By: n.now.Boot}
					n.observe(seen)
				case model.DriverLoaded:
					seen.At = n.now.Boot
					n.observe(seen)
				}
			}
			n.watch(time.Minute)
			snapshot := n.snapshot()
			if isFailed := len(snapshot.FailedGPUs()) > 0; isFailed != c.isFailed || !isFailed && len(snapshot.Problems) > 0 {
				t.Errorf("%s: the failed GPUs are %+v, and the problems %+v", name, snapshot.FailedGPUs(), snapshot.Problems)
			}
		}
	}
}
