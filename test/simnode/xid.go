package simnode

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
)

// Via says where an Xid shows.
type Via string

// The zero Via means ViaBoth. ViaNVML and ViaDCGM give that library the code once,
// whatever it is. The others go by what the driver does, so that NVML hears of an
// Xid several times or not at all.
const (
	ViaBoth Via = "both" // the log and NVML
	ViaLog  Via = "log"
	ViaNVML Via = "nvml"
	ViaDCGM Via = "dcgm"
	ViaAll  Via = "all"
)

// An Xid is a fault to raise.
type Xid struct {
	GPU  int // index
	Code int
	Via  Via

	PID    int       // 0 for a line that names no process
	Comm   string    // by default the simulated process's name, or python3
	Detail string    // by default what the driver says for this code
	MIG    *Instance // nil for the whole GPU

	// NoChannel says that the Xid ends no channel, so that NVML has no Xid event for
	// it. Some codes never end one.
	NoChannel bool
	// Channels is how many a 79 or a 120 ends, each with an event. By default it is 3.
	Channels int
}

// An Instance is a MIG device's numbers.
type Instance struct{ GPUInstance, ComputeInstance uint32 }

// Raise reports an Xid as the driver would. After a 79 the library says that
// the GPU is lost, wherever the Xid showed. A 120, a 175 and the third 119 since
// HealGPU make the GPU's recovery action a reset, and Xid 154 says so.
func (n *Node) Raise(xid Xid) error {
	gpu, err := n.gpu(xid.GPU)
	if err != nil {
		return err
	}
	via := cmp.Or(xid.Via, ViaBoth)
	if !slices.Contains([]Via{ViaBoth, ViaLog, ViaNVML, ViaDCGM, ViaAll}, via) {
		return fmt.Errorf("an Xid goes via log, nvml, both, dcgm or all, not %q", via)
	}
	if xid.Code < 1 || xid.PID < 0 {
		return fmt.Errorf("an Xid needs a code from 1 up and no negative pid, not code %d and pid %d", xid.Code, xid.PID)
	}
	switch via {
	case ViaNVML:
		err = n.queue(XidEvent, xid)
	case ViaDCGM:
		err = n.storeXid(xid, 1, time.Now())
	default:
		err = n.raiseAsDriver(gpu, xid, via)
	}
	if err == nil && xid.Code == fallenOffBus {
		return n.LoseGPU(gpu.Index)
	}
	return err
}

func (n *Node) raiseAsDriver(gpu GPU, xid Xid, via Via) error {
	// The line comes first, and then what the driver makes of it.
	if err := n.logXid(gpu, xid); err != nil {
		return err
	}
	// DCGM's samples of one Xid are close together, however long the files take to write.
	logged := time.Now()
	if err := n.engineReadsLog(xid, logged); err != nil {
		return err
	}
	var told aftermath
	errs := []error{n.changeGPU(gpu.Index, func(s state) { told = s.suffer(xid) })}
	if told.needsReset {
		errs = append(errs, n.logXid(gpu, Xid{Code: recoveryChanged}))
	}
	if via == ViaAll {
		errs = append(errs, n.storeXid(xid, told.xidEvents, logged.Add(time.Microsecond)))
	}
	if via != ViaLog {
		errs = append(errs, n.queueAftermath(xid, told))
	}
	return errors.Join(errs...)
}

func (n *Node) logXid(gpu GPU, xid Xid) error {
	return n.update(kernelState, func(kernel state) error {
		var messages []string
		if kernel.next("xids."+gpuState(gpu.Index)) == 1 {
			messages = append(messages, fmt.Sprintf("NVRM: GPU at PCI:%s: %s", gpu.PCI, gpu.UUID))
			if gpu.Serial != "" {
				messages = append(messages, "NVRM: GPU Board Serial Number: "+gpu.Serial)
			}
		}
		messages = append(messages, n.xidLine(gpu, xid))
		if xid.Code == fallenOffBus {
			messages = append(messages, fmt.Sprintf("NVRM: GPU %s: GPU has fallen off the bus.", gpu.BusID()))
		}
		return n.logLocked(kernel, messages)
	})
}

func (n *Node) xidLine(gpu GPU, xid Xid) string {
	var line strings.Builder
	fmt.Fprintf(&line, "NVRM: Xid (PCI:%s", gpu.PCI)
	if xid.MIG != nil {
		fmt.Fprintf(&line, " GPU-I:%02d GPU-CI:%02d", xid.MIG.GPUInstance, xid.MIG.ComputeInstance)
	}
	fmt.Fprintf(&line, "): %d, ", xid.Code)
	if xid.PID != 0 {
		fmt.Fprintf(&line, "pid=%d, name=%s, ", xid.PID, cmp.Or(xid.Comm, n.commOf(xid.PID)))
	}
	line.WriteString(cmp.Or(xid.Detail, details[xid.Code], "channel 0x00000008"))
	return line.String()
}

// details holds the driver's words, in the shapes that it prints them.
var details = map[int]string{
	13:  "Graphics SM Warp Exception on (GPC 2, TPC 1, SM 0): Out Of Range Address",
	31:  "channel 0x00000008, intr 00000000. MMU Fault: ENGINE GRAPHICS GPC3 GPCCLIENT_T1_4 faulted @ 0x7f2c_5e000000. Fault is of type FAULT_PDE ACCESS_TYPE_VIRT_READ",
	43:  "channel 0x00000008",
	45:  "channel 0x00000009",
	48:  "An uncorrectable double bit error (DBE) has been detected on GPU in the framebuffer at partition 4, subpartition 1.",
	63:  "Row Remapper: New row (0x00000004d2a1c400) marked for remapping, reset gpu to activate.",
	79:  "GPU has fallen off the bus.",
	94:  "Contained: SM (0x1). RST: No, D-RST: No",
	95:  "Uncontained: FBHUB. RST: Yes, D-RST: No",
	119: "Timeout after 6s of waiting for RPC response from GPU0 GSP! Expected function 76 (GSP_RM_CONTROL) (0x20801348 0x410).",
	120: "GSP task exception: load access fault (cause:0x5) @ pc:0x4c4e6d2, partition:4#0, task:3",
	154: "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)",
	175: "Timeout after 6s of waiting for RPC response from GPU0 GSP! Expected function 76 (GSP_RM_CONTROL) sequence 912 (0x20801348 0x410).",
}
