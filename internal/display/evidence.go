package display

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

// Evidence returns a report that may leave the node: it names no process, and has at most
// limit bytes. The oldest incidents go first, and then the last lines of the newest.
func Evidence(report api.Report, limit int) string {
	const mostIncidents = 10
	report.Incidents = slices.Clone(report.Incidents[:min(len(report.Incidents), mostIncidents)])
	for i := range report.Incidents {
		report.Incidents[i].Lines = withoutProcesses(report.Incidents[i].Lines)
	}
	for {
		var page strings.Builder
		_ = Report(&page, report) // a Builder never fails
		switch incidents := report.Incidents; {
		case page.Len() <= limit:
			return page.String()
		case len(incidents) > 1:
			report.Incidents = incidents[:len(incidents)-1]
		case len(incidents) == 1 && len(incidents[0].Lines) > 1:
			incidents[0].Lines = incidents[0].Lines[:len(incidents[0].Lines)-1]
		default:
			return plain.Cut(page.String(), limit)
		}
	}
}

// withoutProcesses keeps only the lines whose shape says where a process's name can be, and takes that out.
func withoutProcesses(lines []string) (kept []string) {
	for _, line := range lines {
		fault, _ := new(xid.Parser).Parse([]byte(line)).(model.Fault)
		switch fault.Kind {
		case model.Xid:
			line = fmt.Sprintf("NVRM: Xid (PCI:%s): %d, %s", fault.PCI, fault.Code, fault.Detail)
		case model.SXid, model.OffBus, model.InitFailed:
		default:
			continue
		}
		line, _, _ = strings.Cut(line, "pid=") // some Xids name a second process among their details
		kept = append(kept, line)
	}
	return kept
}
