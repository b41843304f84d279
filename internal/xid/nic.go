package xid

import (
	"regexp"
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

func isNICDriver(name string) bool {
	return slices.Contains([]string{"mlx5_core", "mlx4_core", "efa", "bnxt_en", "bnxt_re"}, name)
}

// nicLines come from mlx5's health.c, cmd.c, main.c and events.c, mlx4's catas.c, efa_com.c
// and Broadcom's drivers. A slot's "insufficient power" is left out, since sound nodes log it
// at every boot. So is a link that goes down, which an unused port's does too.
//
// Each pattern starts with plain text, since regexp skips to that, and a NIC's driver can flood the log.
var nicLines = []struct {
	kind     model.FaultKind
	reason   model.Reason
	patterns []*regexp.Regexp
}{
	{model.NICFailed, firmwareStopped, compile(`device's health compromised`, `Firmware over \d+ MS in \S+ state, aborting`, `FW STALL Detected`)},
	{model.NICFailed, commandTimeout, compile(
		`timeout\. Will cause a leak of a command resource`, `Admin queue is closed`, `^The device (?:didn't send any|sent a) completion`)},
	{model.NICFailed, fatalError, compile(
		`Fatal error \d+ detected`, `unrecoverable hardware error`, `^Internal error detected`, `^Detected firmware fatal condition`, `^Firmware fatal reset event`)},
	{model.NICFailed, recoveryFailed, compile(`health recovery (?:failed|flow aborted)`, `Driver is in error state`, `PCI slot is unavailable`)},
	{model.NICWarning, overheated, compile(`High [Tt]emperature`)},
	{model.NICWarning, sendTimeout, compile(`^TX timeout detected`)},
}

func compile(patterns ...string) (compiled []*regexp.Regexp) {
	for _, pattern := range patterns {
		compiled = append(compiled, regexp.MustCompile(pattern))
	}
	return compiled
}

func parseNIC(line DeviceLine) (model.Fault, bool) {
	if !isNICDriver(line.Driver) {
		return model.Fault{}, false
	}
	matches := func(pattern *regexp.Regexp) bool { return pattern.MatchString(line.Text) }
	for _, known := range nicLines {
		if slices.ContainsFunc(known.patterns, matches) {
			return line.fault(known.kind, known.reason), true
		}
	}
	return model.Fault{}, false
}

var nicClauses = map[model.Reason]string{
	firmwareStopped: "its firmware has stopped answering",
	commandTimeout:  "a command to its firmware timed out",
	fatalError:      "it had a fatal internal error",
	recoveryFailed:  "its driver could not bring it back",
	overheated:      "it or its transceiver is too hot",
	sendTimeout:     "it stopped sending for a while",
}

// NICTrouble says in a clause what a fault tells of a NIC, and whether that stops it.
// It is empty for the errors of the PCIe link.
func NICTrouble(fault model.Fault) (clause string, isFatal bool) {
	switch fault.Kind {
	case model.ProbeFailed:
		return "its driver could not start it", true
	case model.IOMMUFault:
		return "the IOMMU refused its access to memory", false
	default:
		return nicClauses[fault.Reason], fault.Kind == model.NICFailed
	}
}
