package agent

import (
	"fmt"
	"log/slog"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A changeLog writes a log line for each change that an operator would want to find.
type changeLog struct {
	log       *slog.Logger
	sources   map[model.SourceName]model.SourceStatus
	states    map[model.PCI]model.State
	incidents map[string]loggedIncident
}

type loggedIncident struct {
	version *model.Incident
	verdict string
}

func newChangeLog(log *slog.Logger) *changeLog {
	return &changeLog{log: log, states: map[model.PCI]model.State{}, incidents: map[string]loggedIncident{}}
}

func (c *changeLog) record(snapshot *model.Snapshot) {
	for name, status := range snapshot.Sources {
		switch {
		case status == c.sources[name], status.Detail == starting:
		case status.State == model.SourceDown:
			c.log.Warn("source is down", "source", name, "detail", status.Detail)
		default:
			c.log.Info("source is "+string(status.State), "source", name, "detail", status.Detail)
		}
	}
	c.sources = snapshot.Sources

	for _, incident := range snapshot.Incidents {
		c.recordIncident(incident)
	}
	if len(c.incidents) > 2*len(snapshot.Incidents) {
		kept := make(map[string]loggedIncident, len(snapshot.Incidents))
		for _, incident := range snapshot.Incidents {
			kept[incident.ID] = c.incidents[incident.ID]
		}
		c.incidents = kept
	}

	for _, gpu := range snapshot.GPUs {
		if gpu.State != model.Unseen && gpu.State != c.states[gpu.PCI] {
			c.states[gpu.PCI] = gpu.State
			c.log.Warn("GPU changed state", "gpu", gpu.Name().String(), "state", gpu.State.String(),
				"action", gpu.Action.String(), "reasons", strings.Join(gpu.Reasons, " "))
		}
	}
}

// recordIncident logs an incident when it opens and when its verdict changes,
// but not as its count grows.
func (c *changeLog) recordIncident(incident *model.Incident) {
	logged := c.incidents[incident.ID]
	if logged.version == incident {
		return
	}
	var containers []string
	for _, involved := range incident.Containers {
		containers = append(containers, fmt.Sprintf("%s:%s", involved.ContainerRef, involved.Role))
	}
	verdict := fmt.Sprint(incident.Cause.Signal, incident.Action, containers)
	c.incidents[incident.ID] = loggedIncident{incident, verdict}
	if verdict != logged.verdict {
		c.log.Warn("incident", "id", incident.ID, "gpu", incident.GPU.String(), "cause", incident.Cause.Title(),
			"action", incident.Action.String(), "containers", strings.Join(containers, " "), "historic", incident.Historic)
	}
}
