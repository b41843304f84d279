package xid

import (
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// Why a GPU could not be taken or started.
const (
	noFirmware          model.Reason = "no-firmware"
	wrongFirmware       model.Reason = "wrong-firmware"
	firmwareLeftRunning model.Reason = "firmware-left-running"
	needsOpen           model.Reason = "needs-open-module"
	needsProprietary    model.Reason = "needs-proprietary-module"
	unsupported         model.Reason = "unsupported"
	tooOld              model.Reason = "too-old"
	otherDriver         model.Reason = "other-driver"
	noAddressSpace      model.Reason = "no-address-space"
	noInterrupt         model.Reason = "no-interrupt"
	noPower             model.Reason = "no-power"
	confidentialMode    model.Reason = "confidential-mode"
)

// How a link was lost.
const (
	noAnswer model.Reason = "no-answer"
	// CameBack is for whoever has read on, and seen the link come up again.
	CameBack model.Reason = "came-back"
)

// What is wrong with a NIC.
const (
	firmwareStopped model.Reason = "firmware-stopped"
	commandTimeout  model.Reason = "command-timeout"
	fatalError      model.Reason = "fatal-error"
	recoveryFailed  model.Reason = "recovery-failed"
	overheated      model.Reason = "overheated"
	sendTimeout     model.Reason = "send-timeout"
)

var (
	misinstalled  = effect{model.ReachesNobody, model.Failed, model.UpdateSoftware}
	misconfigured = effect{model.ReachesNobody, model.Failed, model.Inspect}
	cutOff        = effect{model.ReachesNobody, model.Failed, model.RebootNode}
	rebootDue     = effect{model.ReachesNobody, model.Draining, model.RebootNode}
	resetDue      = effect{model.ReachesNobody, model.Draining, model.ResetGPU}
)

const noRebootHelps = " A reboot alone will not help."

var startFailures = map[model.Reason]entry{
	noFirmware: {
		misinstalled, "GSP firmware missing",
		"The driver found no firmware of its own version under /lib/firmware/nvidia: install the one that matches the kernel module." + noRebootHelps,
	},
	wrongFirmware: {
		misinstalled, "GSP firmware mismatch",
		"The GPU's firmware file is of another version than the kernel module: install both from one driver release." + noRebootHelps,
	},
	needsOpen: {
		misinstalled, "needs the open kernel module",
		"This GPU works only with NVIDIA's open kernel modules, and the proprietary one is loaded: install the open kind." + noRebootHelps,
	},
	needsProprietary: {
		misinstalled, "needs the proprietary kernel module",
		"NVIDIA's open kernel modules do not support this GPU: install the proprietary kind." + noRebootHelps,
	},
	unsupported: {
		misinstalled, "unsupported GPU",
		"This version of the driver does not support the GPU: install one that does, or for a vGPU the guest driver." + noRebootHelps,
	},
	tooOld: {
		misinstalled, "unsupported GPU",
		"The GPU is too old for this version of the driver: install the legacy branch that supports it." + noRebootHelps,
	},
	otherDriver: {
		misinstalled, "another driver has the GPU",
		"Another kernel module, such as nouveau, took the GPU first: keep that module from loading." + noRebootHelps,
	},
	noAddressSpace: {
		misconfigured, "no PCI address space",
		"The firmware or hypervisor gave the GPU's memory (a BAR) no usable address. It needs \"Above 4G decoding\", a larger MMIO window or pci=realloc.",
	},
	noInterrupt: {misconfigured, "no interrupt", "The firmware or hypervisor gave the GPU no interrupt that the driver can use."},
	noPower:     {misconfigured, "power cable missing", "The GPU's power cables are not all connected."},
	confidentialMode: {
		misconfigured, "confidential mode",
		"The GPU is set to confidential computing, and this machine is not a confidential one: turn that mode off." + noRebootHelps,
	},
	firmwareLeftRunning: {
		unstartable, "firmware left running",
		"The driver could not start the GPU, whose GSP firmware was left running by a crash or by its last user. If a reboot does not clear that, cut the power.",
	},
}

// indirectFaults says "DEVICE" where a GPU, an NVSwitch or a NIC may be meant.
//
// NVIDIA's driver gives the kernel no way to recover from a PCIe error (it has no
// pci_error_handlers), so "can't recover" follows even one that did the GPU no harm.
// A fatal error or DPC also resets the link, which the GPU's state does not outlive.
var indirectFaults = map[model.FaultKind]entry{
	model.AERCorrected:   {notable, "AER", "The DEVICE's PCIe link had an error and corrected it. Many of them mean a poor link."},
	model.AERNonFatal:    {suspect, "AER", "A transaction on the DEVICE's PCIe link was lost. The link stayed up."},
	model.AERUnrecovered: {suspect, "AER", "A transaction on the DEVICE's PCIe link was lost, and the kernel could not have the driver recover. The DEVICE may still work."},
	model.AERFatal:       {cutOff, "AER", "The DEVICE's PCIe link had a fatal error, after which the kernel resets the link."},
	model.DPC:            {cutOff, "DPC", "A port above the DEVICE cut its PCIe link to contain an error."},
	model.LinkDown:       {cutOff, "hot-unplug", "The DEVICE's PCIe link went down, and the kernel took that for a surprise removal."},
	model.IOMMUFault:     {suspect, "DMA refused", "The IOMMU refused the DEVICE's access to memory or to a peer. Transfers then hang or lose data."},
	model.ProbeFailed:    {misconfigured, "not taken by the driver", "The driver could not take the DEVICE, so the node cannot use it."},
	model.RemovedInUse:   {notable, "unbind waits", "The GPU was to be taken from its driver while it was open. That waits until every process has closed it."},

	model.LossReported:  {cutOff, "lost from the bus", "The driver refuses calls because a GPU no longer answers on PCIe. If it is not named, nvidia-smi shows which."},
	model.ResetRequired: {resetDue, "calls refused", "The driver refuses calls until a GPU is reset. If it is not named, nvidia-smi -q shows which."},
	model.UVMFatal: {
		rebootDue, "unified memory",
		"The driver's unified memory module (UVM) had a global fatal error. No process can start CUDA on any GPU until a reboot, though nvidia-smi may look well.",
	},
	model.NVLinkDiscovery: {
		effect{model.ReachesNobody, model.Degraded, model.RebootNode},
		"links unknown",
		"The driver could not find out which NVLinks are up, so jobs that span GPUs may hang or fail to start.",
	},
	model.DriverHung: {
		effect{model.ReachesNobody, model.Degraded, model.RebootNode},
		"task blocked",
		"A task is stuck inside the NVIDIA driver. It cannot be killed, and other callers may hang behind it.",
	},
	model.DriverCrashed: {rebootDue, "kernel oops", "The kernel crashed inside the NVIDIA driver, whose locks may now be held for good."},
	model.VersionMismatch: {
		effect{model.ReachesNobody, model.Healthy, model.UpdateSoftware},
		"driver and libraries",
		"The driver refused a program, such as Fabric Manager, whose version is not its kernel module's. " +
			"If nvidia-smi fails on the node too, the driver was upgraded while it was loaded.",
	},
}

var linkLosses = map[model.Reason]entry{
	noAnswer: {cutOff, "no answer", "The DEVICE did not answer on PCIe when the kernel woke or reset it."},
	CameBack: {notable, "link came back", "The DEVICE's PCIe link went down and came up again, as it also does in a reset."},
}

func decodeInit(fault model.Fault) entry {
	if known, ok := startFailures[fault.Reason]; ok {
		return known
	}
	return failedInit
}

func decodeIndirect(fault model.Fault) entry {
	known := indirectFaults[fault.Kind]
	for _, byReason := range [...]map[model.Reason]entry{startFailures, linkLosses} {
		if special, ok := byReason[fault.Reason]; ok {
			known = special
		}
	}
	device := "GPU"
	switch fault.Part {
	case model.PCISwitch:
		if device = "NVSwitch"; known.state != model.Healthy {
			known.effect = switchOnly
		}
	case model.PCINIC:
		device, known = "NIC", onNIC(known, fault)
	}
	known.meaning = strings.ReplaceAll(known.meaning, "DEVICE", device)
	return known
}

func onNIC(known entry, fault model.Fault) entry {
	clause, _ := NICTrouble(fault)
	switch fault.Kind {
	case model.NICFailed:
		return entry{cutOff, "driver's report", "The NIC cannot carry a job's data: " + clause + "."}
	case model.NICWarning:
		return entry{suspect, "driver's report", "The NIC may slow or stall a job: " + clause + "."}
	case model.AERFatal, model.DPC:
		known.effect = suspect // a NIC's driver starts it again after the reset
	}
	return known
}

// weighIndirect ranks faults that leave a device in the same state: the one that says most comes first.
func weighIndirect(kind model.FaultKind) int {
	switch kind {
	case model.AERUnrecovered, model.UVMFatal, model.DPC:
		return 1
	case model.LinkDown, model.DriverHung:
		return -1 // other trouble brings these
	default:
		return 0
	}
}

// SeverityOf returns how bad an error of the PCIe link is, if the kind is one.
func SeverityOf(kind model.FaultKind) (model.PCIeSeverity, bool) {
	switch kind {
	case model.AERCorrected:
		return model.PCIeCorrected, true
	case model.AERNonFatal:
		return model.PCIeNonFatal, true
	case model.AERFatal, model.DPC:
		return model.PCIeFatal, true
	default:
		return 0, false
	}
}

// CutsLink reports whether a fault of this kind leaves a device without its PCIe link, if only for a moment.
func CutsLink(kind model.FaultKind) bool {
	return kind == model.AERFatal || kind == model.DPC || kind == model.LinkDown
}

// Unconfirmed is the loss of a link, of which the driver has yet to say that it lost the GPU.
func Unconfirmed(loss model.Diagnosis) model.Diagnosis {
	unsure := suspect
	if loss.Kind == model.LinkDown {
		unsure = notable // a reset on purpose looks the same
	}
	d := entry{unsure, loss.Name, loss.Meaning}.replace(loss)
	d.Weight = loss.Weight
	return d
}

// PoorLink is a corrected error that has come too often.
func PoorLink(corrected model.Diagnosis) model.Diagnosis {
	return entry{suspect, corrected.Name, "The GPU's PCIe link keeps having errors. It corrects them, which slows transfers."}.replace(corrected)
}

// upsets are the faults on the way to a GPU that can bring Xids, each as a phrase, the gravest last.
var upsets = []struct {
	kind   model.FaultKind
	phrase string
}{
	{model.IOMMUFault, "an IOMMU fault"},
	{model.AERNonFatal, "an uncorrected PCIe error (AER)"},
	{model.AERUnrecovered, "a PCIe error (AER) that the kernel could not recover from"},
	{model.LinkDown, "the loss of its PCIe link (hot-unplug)"},
	{model.AERFatal, "a fatal PCIe error (AER)"},
	{model.DPC, "a PCIe error that made the port cut the link (DPC)"},
}

// UpsetRank orders the kinds of fault that can bring Xids. It is zero for any other.
func UpsetRank(kind model.FaultKind) int {
	for i, upset := range upsets {
		if upset.kind == kind {
			return i + 1
		}
	}
	return 0
}

func upsetPhrase(kind model.FaultKind) string { return upsets[max(UpsetRank(kind), 1)-1].phrase }

// AfterUpset is a fault of the hardware that followed trouble on the way to the GPU.
func AfterUpset(fault model.Diagnosis, upset model.FaultKind) model.Diagnosis {
	fault.Meaning += " It followed " + upsetPhrase(upset) + "."
	if upset == model.AERFatal || upset == model.DPC {
		fault.Action = max(fault.Action, model.RebootNode) // the driver cannot reach the GPU to reset it
	}
	return fault
}

// NotTheApplication is what would be an application's bug, had it not followed such
// trouble. It also returns that trouble as the root cause of both. isWatched says that
// the driver will be heard if the GPU is really lost.
func NotTheApplication(bug model.Diagnosis, upset model.FaultKind, isWatched bool) (symptom, root model.Diagnosis) {
	broken := effect{model.ReachesProcess, model.Failed, model.RebootNode}
	if upset == model.AERUnrecovered && isWatched {
		broken.state = model.Draining // the link stayed up, and others' work may go on
	}
	ofSymptom, ofRoot := broken, broken
	if upset == model.IOMMUFault || upset == model.AERNonFatal {
		// The GPU has a problem for these, which ends by itself.
		ofSymptom, ofRoot = contained, effect{model.ReachesProcess, model.Degraded, model.Inspect}
	}
	phrase := upsetPhrase(upset)
	name := bug.Name + " after a PCIe error"
	if upset == model.IOMMUFault {
		name = bug.Name + " after an IOMMU fault"
	}
	symptom = entry{ofSymptom, name, "A process lost its work on the GPU after " + phrase + ". That is the cause, and not a bug in the application."}.replace(bug)
	root = entry{
		ofRoot, indirectFaults[upset].name,
		"The GPU had " + phrase + ", and a process then lost its work on it. The Xids are the effect, and not a bug in the application.",
	}.diagnosis(model.Signal{Kind: upset})
	root.Weight = symptom.Weight + 2
	return symptom, root
}
