package display

import (
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

// Incidents prints incidents as a table.
func Incidents(out io.Writer, incidents []api.Incident) error {
	if len(incidents) == 0 {
		Line(out, "No incidents.")
		return nil
	}
	t := newTable(out, "FIRST SEEN", "GPU", "CAUSE", "COUNT", "ACTION", "CONTAINERS", "EVIDENCE")
	for _, incident := range incidents {
		var containers []string
		for _, involved := range incident.Containers {
			containers = append(containers, fmt.Sprintf("%s (%s)", ContainerName(involved.Container), involved.Role))
		}
		if incident.Historic {
			containers = []string{"(before the agent started)"}
		}
		gpu := incident.GPU
		if incident.GPUIndex != nil {
			gpu = strconv.Itoa(*incident.GPUIndex)
		}
		t.row(incident.FirstSeen.Format(time.RFC3339), gpu, incident.Cause, strconv.Itoa(incident.Count),
			incident.Action, strings.Join(containers, ", "), evidence(incident))
	}
	return t.Flush()
}

// evidence says why containers were failed, or why none was.
func evidence(incident api.Incident) string {
	if len(incident.Evidence) == 0 && incident.Doubt != "" {
		return "none (" + incident.Doubt + ")"
	}
	return strings.Join(incident.Evidence, ",")
}
