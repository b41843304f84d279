package deviceplugin

import (
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/record"
)

// Save returns what Restore needs.
func (w *Watch) Save() record.Plugin {
	saved := record.Plugin{
		KubeletStarted: w.kubeletStarted, SocketCreated: w.socketCreated, Registered: w.registered,
		WasPaused: w.wasPaused, UsesDRA: w.usesDRA, Drops: slices.Clone(w.drops),
		Ended: record.Each(w.ended, func(g model.PluginGap) record.EndedGap { return record.EndedGap(g) }),
	}
	if g := w.gap; g != nil {
		saved.Gap = &record.OpenGap{
			Began: record.Moment(g.began), Excuse: string(g.excuse), Drops: g.drops, Back: g.back.Pointer(), Cause: g.cause, Detail: g.detail,
		}
	}
	return saved
}

// Restore starts every wait again, since it cannot know what happened in
// between. An alarm outlives even a reboot: only a registration ends it.
func (w *Watch) Restore(saved record.Plugin, now model.Moment, isSameBoot bool) {
	w.ended = record.Each(saved.Ended, func(g record.EndedGap) model.PluginGap { return model.PluginGap(g) })
	if isSameBoot {
		w.kubeletStarted, w.socketCreated, w.registered = saved.KubeletStarted, saved.SocketCreated, saved.Registered
		w.wasPaused, w.usesDRA, w.drops = saved.WasPaused, saved.UsesDRA, saved.Drops
	}
	g := saved.Gap
	if g == nil || !isSameBoot && g.Cause == "" {
		return
	}
	w.gap = &gap{
		began: model.Moment(g.Began), excuse: excuse(g.Excuse), waiting: now.Boot, drops: g.Drops, back: model.OptionalOf(g.Back),
		cause: g.Cause, detail: g.Detail,
	}
	if !isSameBoot {
		w.gap.began.Boot = now.Boot - max(now.Wall.Sub(g.Began.Wall), 0)
		w.gap.excuse, w.gap.back = firstStart, model.Optional[model.Uptime]{}
	}
}
