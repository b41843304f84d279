package agent

import (
	"log/slog"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A changeLog writes a log line for each change that an operator would want to find.
type changeLog struct {
	log     *slog.Logger
	sources map[model.SourceName]model.SourceStatus
	states  map[model.PCI]model.State
	plugin  model.Plugin
}

func newChangeLog(log *slog.Logger) *changeLog {
	return &changeLog{log: log, states: map[model.PCI]model.State{}}
}

func (c *changeLog) record(snapshot *model.Snapshot) {
	for name, status := range snapshot.Sources {
		switch {
		case status == c.sources[name], status.Detail == starting:
		case status.State == model.SourceDown, name == model.Journal && status.Detail != "":
			c.log.Warn("source is "+string(status.State), "source", name, "detail", status.Detail)
		default:
			c.log.Info("source is "+string(status.State), "source", name, "detail", status.Detail)
		}
	}
	c.sources = snapshot.Sources
	c.recordPlugin(snapshot.Plugin)
	for _, gpu := range snapshot.GPUs {
		if gpu.State != model.Unseen && gpu.State != c.states[gpu.PCI] {
			c.states[gpu.PCI] = gpu.State
			c.log.Warn("GPU changed state", "gpu", gpu.Name().String(), "state", gpu.State.String(),
				"action", gpu.Action.String(), "reasons", strings.Join(gpu.Reasons, " "))
		}
	}
}

func (c *changeLog) recordPlugin(plugin model.Plugin) {
	switch {
	case plugin.State == c.plugin.State && plugin.Cause == c.plugin.Cause:
	case plugin.State == model.PluginDown:
		c.log.Warn("device plugin is down", "cause", plugin.Cause, "detail", plugin.Explain())
	case plugin.State == model.PluginRegistered:
		c.log.Info("device plugin is registered")
	}
	c.plugin = plugin
}

// recordNews writes the lines that outlive the node.
func (c *changeLog) recordNews(news []*model.Incident) {
	for _, incident := range news {
		c.log.Warn("incident", "incident", api.IncidentOf(incident, api.OnNode))
	}
}
