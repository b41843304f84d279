package blackbox

import (
	"slices"
	"strings"
	"testing"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

// Root ports often differ only in the function.
const gpuPort, diskPort, diskAddress = "0000:10:01.1", "0000:10:01.2", "0000:11:00.0"

// newNodeOnPorts has its first GPU below gpuPort, and a disk below diskPort.
func newNodeOnPorts(t *testing.T) *node {
	t.Helper()
	n := newNode(t, simnode.Options{GPUs: 2})
	n.must(n.Sysfs().AddPCI(simnode.AsGPU, gpuPort, n.GPUs[0].BusID()))
	n.must(n.Sysfs().AddPCI(simnode.AsNVMe, diskPort, diskAddress))
	return n
}

var logAndBus = []string{"kmsg", "nvml", "pcie"}

// logUnrecoveredError logs what pcie_do_recovery in Linux does for a driver that has no error handlers.
func (n *node) logUnrecoveredError(port, driver, device string) {
	n.t.Helper()
	n.must(n.Log(
		"pcieport "+port+": AER: Uncorrectable (Non-Fatal) error message received from "+device,
		driver+" "+device+": PCIe Bus Error: severity=Uncorrectable (Non-Fatal), type=Transaction Layer, (Requester ID)",
		driver+" "+device+": AER: can't recover (no error_detected callback)",
		"pcieport "+port+": AER: device recovery failed",
	))
}

func (n *node) hardwareProblems() (codes []string) {
	n.t.Helper()
	for _, problem := range n.gpus().Problems {
		if problem.Layer == "hardware" || problem.Layer == "network" {
			codes = append(codes, problem.Code)
		}
	}
	return codes
}

func (n *node) wantOnlyProblem(code string) {
	n.t.Helper()
	n.await("the problem "+code, func() bool { return slices.Contains(n.hardwareProblems(), code) })
	if got := n.hardwareProblems(); len(got) != 1 {
		n.t.Errorf("the problems are %q, want only %s", got, code)
	}
}

func TestAnXidAfterAnUnrecoveredPCIeErrorIsNotTheApplicationsBug(t *testing.T) {
	n := newNodeOnPorts(t)
	pid := n.addPod("trainer", n.GPUs[0].UUID)
	cluster := n.startAPIServer(nil, runningPod("trainer", nil))
	n.startReady(append(logAndBus, "kubernetes"), cluster.flags...)

	n.logUnrecoveredError(gpuPort, "nvidia", n.GPUs[0].BusID())
	n.wantOnlyProblem("pcie-nonfatal-error")
	n.want("ok", "ready", "trainer", oldRun, "fail-on=any")

	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 31, PID: pid}))
	wantContains(t, n.awaitFailure("trainer"), "role=victim", "PCIe error", "action=reboot-node")
	n.await("the Events", func() bool {
		return len(cluster.eventsOn("trainer", "GPUXidError")) == 1 && n.gpu(0).State == "draining"
	})
	wantContains(t, cluster.eventsOn("trainer", "GPUXidError")[0].Message, "[CRITICAL] Xid 31", "not a bug in the application")
	if incidents := n.incidents(""); len(incidents) != 1 || incidents[0].Cause != "Unrecovered PCIe error (AER)" {
		t.Errorf("/incidents says %+v", incidents)
	}
}

func TestAnotherDevicesErrorsAndForgedOnesGiveNothing(t *testing.T) {
	n := newNodeOnPorts(t)
	pid := n.addPod("trainer", n.GPUs[0].UUID)
	n.startReady(logAndBus)

	n.logUnrecoveredError(diskPort, "nvme", diskAddress)
	n.must(n.Log(
		"pcieport "+diskPort+": DPC: containment event, status:0x1f01 source:0x0000",
		"pcieport "+diskPort+": pciehp: Slot(3): Link Down",
		"DMAR: [DMA Read NO_PASID] Request device [11:00.0] fault addr 0x7000 [fault reason 0x06] PTE Read access is not set",
		"mlx5_core 0000:99:00.0: poll_health:801:(pid 0): Fatal error 1 detected",
		"INFO: task jbd2/sda1-8:412 blocked for more than 120 seconds.", " jbd2_journal_commit_transaction+0x256/0x1890 [jbd2]",
	))
	n.must(n.LogRaw("12,1000000,1,-;nvidia " + n.GPUs[0].BusID() + ": AER: can't recover (no error_detected callback)\n"))
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 31, PID: pid}))

	wantContains(t, n.awaitFailure("trainer"), "role=culprit")
	incidents := n.incidents("")
	if problems := n.hardwareProblems(); len(problems) > 0 || len(incidents) != 1 || len(incidents[0].Faults) != 1 || n.gpu(0).State != "healthy" {
		t.Errorf("got the problems %q and the incidents %+v", problems, incidents)
	}
}

func TestAPCIeErrorInBothTheLogAndTheCountersIsOneProblem(t *testing.T) {
	n := newNodeOnPorts(t)
	n.must(n.Sysfs().AddPCI(simnode.AsGPU, "0000:20:01.0", n.GPUs[1].BusID()))
	cluster := n.startAPIServer(nil)
	n.startReady(append(logAndBus, "kubernetes"), cluster.flags...)

	n.logUnrecoveredError(gpuPort, "nvidia", n.GPUs[0].BusID())
	n.wantOnlyProblem("pcie-nonfatal-error")
	for _, gpu := range n.GPUs { // the second shows when the counters have been read
		n.must(n.Sysfs().Set(simnode.PCIDir(gpu.BusID()), simnode.AER(0, 1, 0)))
	}
	n.await("an Event for each GPU", func() bool { return len(cluster.eventsOn(simnode.Name, "GPUDegraded")) >= 2 })
	if events := cluster.eventsOn(simnode.Name, "GPUDegraded"); len(events) != 2 || len(n.hardwareProblems()) != 2 || len(n.gpu(0).Reasons) != 1 {
		t.Errorf("got the problems %q, the reasons %q and the Events %+v", n.hardwareProblems(), n.gpu(0).Reasons, events)
	}
}

func TestALinkThatGoesDownFailsAProbeOnlyWhenTheGPUIsGone(t *testing.T) {
	n := newNodeOnPorts(t)
	n.addPod("trainer", n.GPUs[0].UUID)
	n.addPod("neighbour", n.GPUs[1].UUID)
	n.startReady(logAndBus)
	const linkDown = "pcieport " + gpuPort + ": pciehp: Slot(2): Link Down"

	n.must(n.Log(linkDown, "pcieport "+gpuPort+": pciehp: Slot(2): Link Up"))
	n.await("the incident", func() bool { return len(n.incidents("")) == 1 })
	n.want("ok", "ready", "trainer", oldRun, "fail-on=any")

	n.must(n.Log(linkDown, "NVRM: Attempting to remove device "+n.GPUs[0].BusID()+" with non-zero usage count!"))
	wantContains(t, n.awaitFailure("trainer"), "role=victim", "fault=off-bus")
	wantContains(t, n.gpu(0).Reasons[0], "hot-unplug")
	n.want("ok", "live", "trainer", newRun)
	n.want("ok", "live", "neighbour", oldRun)
}

func TestAHungDriverIsToldOfAndFailsNobody(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 1})
	n.addPod("trainer", n.GPUs[0].UUID)
	cluster := n.startAPIServer(nil, runningPod("trainer", nil))
	n.startReady(allSources, cluster.flags...)

	n.must(n.Log("INFO: task secret-job:991 blocked for more than 120 seconds.", "Call Trace:", " down+0x47/0x60", " nvidia_close+0x98/0x270 [nvidia]"))
	n.wantOnlyProblem("driver-hung")
	n.await("the Event and the condition", func() bool {
		return len(cluster.eventsOn(simnode.Name, "GPUDriverProblem")) == 1 && cluster.conditions.get(simnode.Name, "GPUDegraded").Status == "True"
	})
	message := cluster.eventsOn(simnode.Name, "GPUDriverProblem")[0].Message
	if wantContains(t, message, "stuck inside the NVIDIA driver", "reboot"); strings.Contains(message, "secret-job") {
		t.Errorf("the Event names a tenant's process: %s", message)
	}
	n.want("ok", "ready", "trainer", oldRun, "fail-on=any")

	n.must(n.Log("NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  580.82.07  Release Build"))
	n.await("the problem to end", func() bool { return len(n.hardwareProblems()) == 0 })
}

func TestMissingFirmwareIsNotCuredByAReboot(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 1})
	n.startReady([]string{"kmsg"}, "--nvml-library=off")
	gpu := n.GPUs[0].BusID()

	n.must(n.Log(
		"nvidia "+gpu+": Direct firmware load for nvidia/580.82.07/gsp_ga10x.bin failed with error -2",
		"NVRM: GPU "+gpu+": RmInitAdapter failed! (0x61:0x56:1914)",
	))
	n.await("the GPU to fail", func() bool { return n.gpu(0).State == "failed" })
	got := n.gpu(0)
	wantContains(t, got.Action+" "+got.Reasons[0], "update-software", "/lib/firmware/nvidia")
}

func TestANICsFatalLineIsANetworkProblem(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 1})
	n.must(n.Sysfs().AddNIC(simnode.NIC{Name: "mlx5_0", Path: []string{"0000:80:01.0", "0000:81:00.0"}}))
	n.must(n.OpenNIC(n.addPod("trainer", n.GPUs[0].UUID), "mlx5_0"))
	n.startReady(append(logAndBus, "rdma"))

	n.must(n.Log("mlx5_core 0000:81:00.0: poll_health:739:(pid 0): device's health compromised - reached miss count"))
	n.wantOnlyProblem("nic-fatal-error")
	if !slices.ContainsFunc(n.gpus().NICs, func(nic api.NIC) bool { return nic.State == "failed" }) || n.gpu(0).State != "healthy" {
		t.Errorf("/gpus says %+v", n.gpus())
	}
	n.want("ok", "ready", "trainer", oldRun, "fail-on=any")
}
