package simnode

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"
)

// Via says where an Xid shows.
type Via string

// The zero Via means ViaBoth.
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
}

// An Instance is a MIG device's numbers.
type Instance struct{ GPUInstance, ComputeInstance uint32 }

const fallenOffBus = 79

// Raise reports an Xid as the driver would. After a 79 the library says that
// the GPU is lost, wherever the Xid showed.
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
	if via == ViaDCGM || via == ViaAll {
		if err := n.StoreSample(Sample{GPU: xid.GPU, MIG: xid.MIG, Value: int64(xid.Code), Stamp: time.Now()}); err != nil {
			return err
		}
	}
	if via != ViaNVML && via != ViaDCGM {
		if err := n.logXid(gpu, xid); err != nil {
			return err
		}
	}
	if via != ViaLog && via != ViaDCGM {
		if err := n.queueXid(xid); err != nil {
			return err
		}
	}
	if xid.Code == fallenOffBus {
		return n.LoseGPU(gpu.Index)
	}
	return nil
}

func (n *Node) queueXid(xid Xid) error {
	instance := cmp.Or(xid.MIG, &Instance{NoInstance, NoInstance})
	event := fmt.Sprintln(xid.GPU, xidEvent, xid.Code, instance.GPUInstance, instance.ComputeInstance)
	if err := appendFile(n.path("sim", eventQueue), event); err != nil {
		return err
	}
	return n.ringBell()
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
}
