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

// Episodes prints the problems of the hardware and the network as a table, if there are any.
func Episodes(out io.Writer, episodes []api.Episode) error {
	if len(episodes) == 0 {
		return nil
	}
	fmt.Fprintln(out)
	t := newTable(out, "SINCE", "UNTIL", "SUBJECT", "PROBLEM", "CONTAINERS")
	for _, episode := range episodes {
		subject, until := episode.Subject.ID, "now"
		if episode.GPUIndex != nil {
			subject = "GPU " + strconv.Itoa(*episode.GPUIndex)
		}
		if !episode.Until.IsZero() {
			until = episode.Until.Format(time.RFC3339)
		}
		var containers []string
		for _, container := range episode.Containers {
			containers = append(containers, ContainerName(container))
		}
		t.row(episode.Since.Format(time.RFC3339), until, subject, episode.Code, strings.Join(containers, ", "))
	}
	return t.Flush()
}
