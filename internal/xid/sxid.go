package xid

import (
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

var (
	switchOnly  = effect{model.ReachesNobody, model.Healthy, model.InspectSwitch}
	fabricFatal = effect{model.ReachesFabric, model.Failed, model.RebootNode}

	switchNonFatal  = entry{notable, "non-fatal NVSwitch error", "An NVSwitch had an error that it recovers from."}
	switchPortFatal = entry{needsReset, "fatal NVSwitch port error", "An NVSwitch port failed, which cuts off the GPU on that link."}
	switchFatal     = entry{fabricFatal, "fatal NVSwitch error", "An NVSwitch failed as a whole, which stops NVLink traffic for every GPU."}
	switchUnknown   = entry{notable, "NVSwitch error", "An NVSwitch reported an error without saying how severe it is."}
)

// switchCatalog follows the classes in NVIDIA's Fabric Manager guide. The driver
// has many more codes, which go by the severity that their line prints.
var switchCatalog = func() map[int]entry {
	entries := map[int]entry{
		10004: {switchOnly, "NVSwitch too hot", "An NVSwitch is overheating, and may slow its links."},
		10005: {harmless, "NVSwitch cooled down", "An NVSwitch is no longer overheating."},
	}
	for class, codes := range map[entry][]int{
		switchNonFatal: {
			11004, 11012, 11021, 11022, 11023, 12021, 12023, 12028, 15008, 15011, 19049, 19055, 19057,
			19059, 19062, 19065, 19068, 19071, 19084, 20001, 20009, 20012, 22013, 24001, 24002, 24003,
		},
		switchPortFatal: {
			11001, 11009, 11013, 11018, 11019, 11020, 12001, 12002, 12022, 12024, 12025, 12026, 12027,
			12030, 12031, 12032, 14017, 15001, 15006, 15009, 15010, 15012, 15013, 19047, 19048, 19054,
			19056, 19058, 19060, 19061, 19063, 19064, 19066, 19067, 19069, 19070, 20034, 22012, 24004,
			24005, 24006, 24007,
		},
		switchFatal: {
			12020, 22003, 22010, 22011, 23001, 23002, 23003, 23004, 23005, 23006, 23007, 23008, 23009, 23010,
			23011, 23012, 23013, 23014, 23015, 23016, 23017,
		},
	} {
		for _, code := range codes {
			entries[code] = class
		}
	}
	return entries
}()

func decodeSXid(fault model.Fault) entry {
	known, listed := switchCatalog[fault.Code]
	severity, _, _ := strings.Cut(fault.Detail, ",")
	recovers := severity == "Non-fatal" || severity == "Correctable" || strings.HasPrefix(severity, "Severity 0 ")
	isFatal := severity == "Fatal" || strings.HasPrefix(severity, "Severity 1 ")
	// Many codes come in both severities, by whether the switch locked the port.
	switch {
	case recovers && (!listed || known.reach != model.ReachesNobody):
		return switchNonFatal
	case isFatal && (!listed || known == switchNonFatal):
		return switchPortFatal
	case listed:
		return known
	default:
		return switchUnknown
	}
}

// Continues reports whether a fault is one of the lines of registers that follow
// an SXid. They repeat its code and add nothing to its verdict.
func Continues(fault model.Fault) bool {
	return fault.Kind == model.SXid &&
		(strings.HasPrefix(fault.Detail, "Severity ") || strings.HasPrefix(fault.Detail, "Data {"))
}

// SwitchPort returns the link that an SXid is about.
func SwitchPort(fault model.Fault) model.Optional[int] { return numberAfter(fault.Detail, ", Link ") }
