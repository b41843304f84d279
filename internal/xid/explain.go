package xid

import (
	"cmp"
	"maps"
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// Signals returns the Xids and then the SXids that the catalog or the policy
// knows, in order.
func (p Policy) Signals() []model.Signal {
	signals := slices.Collect(maps.Keys(p.overrides))
	for code := range catalog {
		signals = append(signals, model.Signal{Kind: model.Xid, Code: code})
	}
	for code := range switchCatalog {
		signals = append(signals, model.Signal{Kind: model.SXid, Code: code})
	}
	slices.SortFunc(signals, func(a, b model.Signal) int {
		return cmp.Or(cmp.Compare(b.Kind, a.Kind), cmp.Compare(a.Code, b.Code))
	})
	return slices.Compact(signals)
}

// Whom says who loses their work to a fault of this reach.
func Whom(reach model.Reach) string {
	return [...]string{
		model.ReachesNobody:  "nobody",
		model.ReachesCulprit: "the application that caused it",
		model.ReachesProcess: "the one process that it hit",
		model.ReachesHolders: "everything on the GPU",
		model.ReachesFabric:  "everything on every GPU of the node",
	}[reach]
}

// Notes say how a line's words, or the faults around it, change the catalog's
// verdict on a code.
func Notes(signal model.Signal) []string {
	if signal.Kind == model.SXid {
		return switchNotes(signal)
	}
	var notes []string
	if note, ok := xidNotes[signal.Code]; ok {
		notes = append(notes, note)
	}
	if isNVLink5(signal.Code) {
		notes = append(notes, nvlink5Note)
	}
	return notes
}

const (
	nvlink5Note = "That verdict is for the bare code. In a log line, the first two words in brackets decide, read in the layout of the driver (it changed in 575): " +
		"reset the GPU, restart the one application, or only watch. For words that NVIDIA does not list, the printed Fatal or Nonfatal decides."
	peerNote   = "Within a minute after another GPU fell off the bus, it joins that GPU's incident and fails nobody else."
	callerNote = "The pid in the line is whoever was calling the driver, often a monitoring tool, and is not the cause."
)

var xidNotes = map[int]string{
	13: "One fault prints many lines, most without a pid. Suspect the hardware if different applications fault on the same GPC and TPC.",
	31: "Suspect the hardware if applications that run well elsewhere keep faulting on one GPU.",
	43: "After an Xid 13 or 31, it is part of that fault.",
	45: `Ordinary kills print it too. If the line ends in "caused by previous Xid N", the process that owned the channel fails.`,
	48: "In the framebuffer, and with an Xid 63, an Xid 94 or \"Drain and Reset\" beside it, the error was contained: " +
		"only the process that read the memory fails, and the GPU is draining. An Xid 64 means that no reset will repair it.",
	74: "If the line's registers hold only bits that NVIDIA lists as harmless, it fails nobody. " +
		"Without its line it fails nobody either, unless the driver then asks for a reset. " + peerNote,
	79: "NVLink errors on other GPUs and on NVSwitches in the next minute are its effects, and join its incident.",
	94: `If the line says "D-RST: Yes", the GPU is draining: reset it when idle. If it says "RST: Yes", the GPU is failed: reset it now. ` +
		`If it reports a fatal GSP-RISCV error, or the driver asks for a reset at once, everything on the GPU fails.`,
	109: "Within 30 seconds after an Xid 13, it is part of that application's fault, and the GPU stays healthy.",
	119: "One timeout, after which the GPU answers and asks for no recovery, leaves it degraded and fails nobody. " +
		"A third, an Xid 154 or a GPU that stops answering brings this verdict. " + callerNote,
	120: callerNote,
	175: "The driver logs it in place of an Xid 119, and gives the GPU up at once. " + callerNote,
	149: peerNote,
	154: "The number after \"to\" decides: 0 nothing, 1 and 6 reset, 2 and 7 reboot, 3 and 4 reset when idle, 5 inspect the IMEX domain. " +
		"Healthy GPUs print it too, so it fails nobody: the GPU is draining, or failed if it has a fault of its own.",
}

func switchNotes(signal model.Signal) []string {
	const linkNote = "A fatal port error reaches only the GPU on the link that the line names. If that GPU cannot be told, it fails nobody: inspect the switch."
	switch known, listed := switchCatalog[signal.Code]; {
	case !listed, known == switchNonFatal:
		return []string{`If the line says "Fatal", it is a fatal port error.`, linkNote, peerNote}
	case known == switchPortFatal:
		return []string{`If the line says "Non-fatal", it fails nobody.`, linkNote, peerNote}
	case known == switchFatal:
		return []string{`If the line says "Non-fatal", it fails nobody.`, peerNote}
	default:
		return nil
	}
}
