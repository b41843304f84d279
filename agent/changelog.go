package agent

import (
	"log/slog"
	"slices"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A changeLog writes a log line for each change that an operator would want to find.
type changeLog struct {
	log      *slog.Logger
	sources  map[model.SourceName]model.SourceStatus
	problems []model.Problem
	states   map[model.PCI]model.State
	plugin   model.PluginState
}

// record logs new incidents whole, since a log collector keeps them after the node has gone.
func (c *changeLog) record(snapshot *model.Snapshot, news []*model.Incident) {
	for _, incident := range news {
		c.log.Warn("incident", "incident", api.IncidentOf(incident, api.OnNode))
	}
	c.recordSources(snapshot.Sources)
	c.recordProblems(snapshot.Problems)
	if snapshot.Plugin.State == model.PluginRegistered && c.plugin != model.PluginRegistered {
		c.log.Info("device plugin is registered")
	}
	c.plugin = snapshot.Plugin.State
	for _, gpu := range snapshot.GPUs {
		if gpu.State != model.Unseen && gpu.State != c.states[gpu.PCI] {
			c.states[gpu.PCI] = gpu.State
			c.log.Warn("GPU changed state", "gpu", gpu.Name().String(), "state", gpu.State.String(),
				"action", gpu.Action.String(), "reasons", strings.Join(gpu.Reasons, " "))
		}
	}
}

func (c *changeLog) recordSources(sources map[model.SourceName]model.SourceStatus) {
	for name, status := range sources {
		switch {
		case status == c.sources[name], status.Starting:
		case status.State == model.SourceDown, status.State == model.SourceOK && status.Detail != "": // it works, with a caveat
			c.log.Warn("source is "+string(status.State), "source", name, "detail", status.Detail)
		default:
			c.log.Info("source is "+string(status.State), "source", name, "detail", status.Detail)
		}
	}
	c.sources = sources
}

func (c *changeLog) recordProblems(problems []model.Problem) {
	for _, p := range c.problems {
		if !hasProblem(problems, p) {
			c.log.Info("problem ended", "code", p.Code, string(p.Subject.Kind), p.Subject.ID)
		}
	}
	for _, p := range problems {
		if !hasProblem(c.problems, p) {
			c.log.Warn("problem began", "code", p.Code, string(p.Subject.Kind), p.Subject.ID, "reason", p.Reason, "detail", p.Explain())
		}
	}
	c.problems = problems
}

// hasProblem ignores the message, which may change with every reading.
func hasProblem(problems []model.Problem, wanted model.Problem) bool {
	return slices.ContainsFunc(problems, func(p model.Problem) bool {
		return p.Code == wanted.Code && p.Subject == wanted.Subject && p.Reason == wanted.Reason
	})
}
