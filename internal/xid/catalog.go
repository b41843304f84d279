package xid

import (
	"fmt"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// An effect is a verdict that many codes share.
type effect struct {
	reach  model.Reach
	state  model.State
	action model.Action
}

var (
	harmless    = effect{model.ReachesNobody, model.Healthy, model.NoAction}
	notable     = effect{model.ReachesNobody, model.Healthy, model.Watch}
	outdated    = effect{model.ReachesNobody, model.Healthy, model.UpdateSoftware}
	wearing     = effect{model.ReachesNobody, model.Degraded, model.Watch}
	suspect     = effect{model.ReachesNobody, model.Degraded, model.Inspect}
	repairDue   = effect{model.ReachesNobody, model.Draining, model.ResetWhenIdle}
	unstartable = effect{model.ReachesNobody, model.Failed, model.RebootNode}
	application = effect{model.ReachesCulprit, model.Healthy, model.RestartApplication}
	contained   = effect{model.ReachesProcess, model.Healthy, model.RestartApplication}
	needsReset  = effect{model.ReachesHolders, model.Failed, model.ResetGPU}
	needsReboot = effect{model.ReachesHolders, model.Failed, model.RebootNode}
	wornOut     = effect{model.ReachesHolders, model.Failed, model.ReplaceGPU}
)

type entry struct {
	effect
	name, meaning string
}

// Codes that other rules refer to.
const (
	EngineException      = 13
	ChannelRemoved       = 45
	DoubleBitECC         = 48
	RepairRecorded       = 63
	NVLinkError          = 74
	FellOffBus           = 79
	ContainedECC         = 94
	UncontainedECC       = 95
	ContextSwitchTimeout = 109
	FirmwareTimeout      = 119
	FirmwareCrash        = 120
	RecoveryChanged      = 154
	MemorySubsystemError = 175

	firstNVLink5, lastNVLink5 = 144, 150
)

// LastCode is the highest Xid in the catalog, which holds every code from 1.
const LastCode = 176

// catalog follows the actions of NVIDIA's Xid catalog of October 2025. Codes 173
// to 176 are known only from the source of driver 595.
var catalog = withEngines(map[int]entry{
	8:   {application, "GPU watchdog timeout", "An application's work on the GPU made no progress, and the driver stopped it."},
	11:  {application, "invalid command stream", "An application sent the GPU commands that it cannot run."},
	13:  {application, "graphics engine exception", "A GPU kernel ran an illegal instruction, or used a misaligned or out-of-range address."},
	14:  {harmless, "test error", "The driver raised an error on purpose, as a test."},
	25:  {application, "invalid command stream", "An application sent the GPU an illegal command."},
	31:  {application, "GPU memory page fault", "A GPU kernel used an illegal memory address, and its CUDA context is dead."},
	32:  {application, "corrupt command stream", "The GPU refused the commands that it fetched for an application."},
	37:  {notable, "unknown firmware method", "The context-switch firmware was asked for something that it does not have."},
	38:  {notable, "firmware watchdog timeout", "The context-switch firmware was late."},
	43:  {application, "GPU stopped processing", "An application hit a fault or a failed assertion, and its CUDA context is dead."},
	44:  {notable, "fault during context switch", "The graphics engine faulted while it changed from one application to another."},
	45:  {harmless, "channel removed", "The driver cleaned up after a process that was killed or hit by another fault."},
	46:  {needsReset, "GPU timeout", "The GPU as a whole stopped making progress."},
	48:  {needsReset, "double-bit ECC error", "GPU memory returned data that could not be corrected."},
	54:  {suspect, "auxiliary power missing", "The GPU's power cable is not connected."},
	60:  {application, "security engine fault", "The SEC2 engine faulted on an application's work."},
	62:  {needsReset, "microcontroller halt", "The GPU's power-management controller halted."},
	63:  {repairDue, "memory repair recorded", "Bad GPU memory was marked, and goes out of use at the next reset."},
	64:  {wornOut, "memory repair failed", "Bad GPU memory could not be taken out of use."},
	66:  {notable, "register access refused", "The context-switch firmware refused an access to a register."},
	67:  {notable, "firmware verification failed", "A check in the context-switch firmware did not pass."},
	69:  {application, "graphics class error", "The graphics engine refused an application's command or its data."},
	74:  {needsReset, "NVLink error", "An NVLink failed, at this GPU or at the other end."},
	78:  {outdated, "vGPU start error", "A virtual GPU could not start, because its type or driver does not match the host's."},
	79:  {needsReboot, "GPU has fallen off the bus", "The GPU no longer answers on PCIe, and all work on it is lost."},
	80:  {application, "command checksum mismatch", "An application's commands reached the GPU damaged."},
	92:  {wearing, "high single-bit ECC rate", "Memory errors are being corrected unusually often."},
	93:  {notable, "InfoROM wear limit", "The GPU's InfoROM was rewritten more often than it should be."},
	94:  {contained, "contained ECC error", "One application read memory that could not be corrected; others on the GPU are unharmed."},
	95:  {needsReset, "uncontained ECC error", "A memory error could not be confined to one application, so no result on the GPU can be trusted."},
	106: {harmless, "management test message", "The node's management controller sent a test message."},
	107: {harmless, "silent management test message", "The node's management controller sent a test message."},
	108: {notable, "NVLink remote translation error", "The GPU at the other end of an NVLink could not translate an address."},
	109: {needsReset, "context switch timeout", "The GPU could not change from one application to another in time."},
	110: {needsReset, "security fault", "The GPU latched a hardware security fault."},
	119: {needsReset, "GSP timeout", "The GPU's firmware stopped answering the driver."},
	120: {needsReset, "GSP error", "The GPU's firmware crashed."},
	121: {notable, "C2C link error", "The link between the CPU and the GPU had an error."},
	136: {needsReset, "NVLink training failed", "An NVLink could not be brought up."},
	137: {notable, "NVLink privilege error", "A peer GPU refused an access over NVLink, which is usually an application's bug."},
	140: {needsReset, "unrecovered ECC error", "A memory error could be neither corrected nor taken out of use."},
	141: {notable, "CUDA fast path error", "The CUDA fast path faulted."},
	142: {notable, "video encoder fault", "Video encoder 3 faulted."},
	143: {needsReset, "GPU initialisation error", "The GPU failed while it was starting."},
	144: nvlink5Entry("SAW"),
	145: nvlink5Entry("RLW"),
	146: nvlink5Entry("TLW"),
	147: nvlink5Entry("TREX"),
	148: nvlink5Entry("NVLPW_CTRL"),
	149: nvlink5Entry("NETIR"),
	150: nvlink5Entry("MSE"),
	151: {needsReboot, "key rotation error", "Confidential computing could not change its keys."},
	152: {notable, "DLA memory fault", "The deep-learning accelerator used an illegal address."},
	153: {notable, "DLA timeout", "The deep-learning accelerator did not finish in time."},
	154: {notable, "recovery action changed", "The driver changed its word on what the GPU needs."},
	155: {needsReset, "NVLink software event", "Software took an NVLink down."},
	156: {needsReset, "resource retired", "A faulty part of the GPU was taken out of use."},
	157: {wearing, "resource retirement failed", "A faulty part of the GPU could not be taken out of use."},
	158: {needsReset, "fatal GPU timeout", "The GPU timed out, and cannot recover by itself."},
	159: {wearing, "C2C protocol error", "The coherent link between the CPU and the GPU had an error that did not touch data."},
	160: {repairDue, "memory channel repair recorded", "A memory channel was marked, and is repaired at the next reset."},
	161: {wearing, "memory channel repair failed", "A memory channel could not be marked for repair."},
	162: {harmless, "power smoothing on", "Power smoothing came back on."},
	163: {notable, "power smoothing off", "Power smoothing turned itself off."},
	164: {notable, "power smoothing wearing out", "The power-smoothing circuit is near the end of its life."},
	165: {wearing, "power smoothing worn out", "The power-smoothing circuit has reached the end of its life."},
	166: {notable, "NVLink encryption error", "Confidential traffic met an NVLink that was not ready to encrypt it."},
	167: {suspect, "fatal PCIe timeout", "A PCIe transaction timed out for good."},
	168: {wearing, "reduced GPU memory", "Errors in a protected region cost the GPU some of its memory."},
	169: {suspect, "security engine halt", "The SEC2 controller halted."},
	170: {notable, "confidential NVLink interrupt", "An NVLink raised an interrupt in confidential mode."},
	171: {notable, "uncorrectable DRAM error", "The error that Xid 48 reports was in DRAM."},
	172: {notable, "uncorrectable SRAM error", "The error that Xid 48 reports was in SRAM."},
	173: {suspect, "C2C link failure", "By its name in the driver, the link between the CPU and the GPU failed."},
	174: {harmless, "silent channel reset", "By its name in the driver, a killed process's channel was reset."},
	175: {needsReset, "memory subsystem error", "The GPU's firmware stopped answering, because its memory subsystem faulted."},
	176: {notable, "correctable PCIe errors", "By its name in the driver, PCIe errors were corrected."},
})

func nvlink5Entry(unit string) entry {
	return entry{suspect, "NVLink " + unit + " error", "NVLink's " + unit + " unit reported an error."}
}

// withEngines adds the engines that have one code for each of their units, and
// marks what is left as unused.
func withEngines(entries map[int]entry) map[int]entry {
	for engine, codes := range map[string][]int{
		"copy engine":         {39, 40, 41, 70, 71, 72, 75, 76, 77, 85, 126, 127, 128, 129, 130, 131, 132, 133, 134, 135},
		"video decoder":       {68, 83, 84, 88, 89, 96, 97, 98},
		"JPEG decoder":        {82, 99, 100, 101, 102, 103, 104, 105},
		"optical-flow engine": {86, 139},
	} {
		for unit, code := range codes {
			entries[code] = entry{application, engine + " fault", fmt.Sprintf("An application's work faulted in %s %d.", engine, unit)}
		}
	}
	for code := 1; code <= LastCode; code++ {
		if _, ok := entries[code]; !ok {
			entries[code] = entry{notable, "legacy code", "GPUs since the A100 do not use this code, and NVIDIA gives no action for it."}
		}
	}
	return entries
}

var (
	unknownXid  = entry{notable, "unknown code", "This version of gpuwitness does not know the code."}
	lostGPU     = entry{needsReboot, "off the bus", catalog[FellOffBus].meaning}
	unavailable = entry{needsReset, "marked for reset", "The driver has stopped using the GPU until it is reset."}
	failedInit  = entry{unstartable, "RmInitAdapter failed", "The driver could not start the GPU."}
)
