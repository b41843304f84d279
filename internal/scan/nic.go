package scan

import (
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// judgeNIC adds a fault to its NIC's incident in this stretch. The tracker has none for
// a NIC, because on a running node the NIC's ports and counters make problems of its trouble.
func (h *host) judgeNIC(address model.PCIFunction, held heldFault) {
	const mostLines, longestLine = 20, 512
	at := time.Time{}.Add(held.at.clock)
	n := slices.IndexFunc(h.ofNICs, func(known incident) bool { return known.nic == address })
	if n < 0 {
		n = len(h.ofNICs)
		h.ofNICs = append(h.ofNICs, incident{Incident: &model.Incident{First: at}, host: h.name, first: held.at, nic: address})
	}
	i := h.ofNICs[n]
	cause := h.policy.Diagnose(held.Fault, h.version)
	if cause.Weight > i.Cause.Weight {
		i.Cause = cause
	}
	i.State, i.Action, i.Last = max(i.State, cause.State), max(i.Action, cause.Action), at
	i.AddTally(held.Signal, 1+held.Repeats, at)
	if len(i.Lines) < mostLines {
		i.Lines = append(i.Lines, plain.Cut(plain.Line(held.Line), longestLine))
	}
}
