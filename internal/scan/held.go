package scan

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

// An indirect fault's line seldom says that it is about a GPU, and the lines after it often
// do. So such a fault is held back, and all that follow it too, until its stretch ends.

const (
	mostHeld = 1024
	// together is how close two lines must be for one to tell what the other is about.
	together = 5 * time.Second
)

type heldFault struct {
	model.Fault
	at mark
}

// noteLinkUp tells a link that was reset from one that stayed down.
func (h *host) noteLinkUp(port model.PCIFunction) {
	for i, held := range h.held {
		if held.Kind == model.LinkDown && held.Address == port {
			h.held[i].Reason = xid.CameBack
		}
	}
}

// release judges the held faults by all that is now known.
func (h *host) release() {
	explained := h.hasFailedGPU || slices.ContainsFunc(h.held, h.failsItsGPU)
	for i, held := range h.held {
		switch {
		case held.Address != "":
			h.connectToLoss(held, h.held[i+1:])
			h.place(held)
		case held.Kind != model.LossReported && held.Kind != model.ResetRequired:
			h.judge(held.Fault, held.at)
		case !explained:
			held.PCI = h.onlyGPUToRecover(held.at)
			h.judge(held.Fault, held.at)
		}
	}
	h.held = h.held[:0]
}

func (h *host) failsItsGPU(held heldFault) bool {
	return held.PCI != "" && h.policy.Diagnose(held.Fault, h.version).Reach >= model.ReachesHolders
}

// onlyGPUToRecover returns the GPU for which the driver asked for a recovery at about a time, if it asked for just one.
func (h *host) onlyGPUToRecover(at mark) (only model.PCI) {
	for _, held := range h.held {
		if held.Code != xid.RecoveryChanged || held.Kind != model.Xid || (held.at.clock-at.clock).Abs() > together {
			continue
		}
		if only != "" && only != held.PCI {
			return ""
		}
		only = held.PCI
	}
	return only
}

// connectToLoss takes an unknown port that lost its link to be above the GPU that was lost next.
func (h *host) connectToLoss(cut heldFault, later []heldFault) {
	if !xid.CutsLink(cut.Kind) || !h.bus.ports[cut.Address] || h.bus.knows(cut.Address) {
		return
	}
	for _, next := range later {
		isLoss := next.Kind == model.OffBus || next.Kind == model.RemovedInUse || next.Kind == model.Xid && next.Code == xid.FellOffBus
		if isLoss && next.at.clock-cut.at.clock <= together {
			h.bus.connect(cut.Address, model.PCIFunction(next.PCI.BusID()))
			return
		}
	}
}

func (h *host) place(held heldFault) {
	devices := xid.Concerned(held.Fault, h.bus.behind)
	if len(devices) == 0 {
		h.unrelated, h.firstUnrelated = h.unrelated+1, cmp.Or(h.firstUnrelated, held.at.line)
	}
	for _, device := range devices {
		if held.Part = device.Kind; device.Kind == model.PCINIC {
			h.judgeNIC(device.Address, held)
		} else {
			held.PCI = device.Address.Device()
			h.judge(held.Fault, held.at)
		}
	}
}
