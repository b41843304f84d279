package health

import (
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/record"
)

func (w *pluginWatch) save() record.Plugin {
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

// restorePlugin starts every wait again, since it cannot know what happened in
// between. An alarm outlives even a reboot: only a registration ends it.
func (t *Tracker) restorePlugin(saved record.Plugin, isSameBoot bool) {
	w := &t.plugin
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
		began: model.Moment(g.Began), excuse: excuse(g.Excuse), waiting: t.now.Boot, drops: g.Drops, back: model.OptionalOf(g.Back),
		cause: g.Cause, detail: g.Detail,
	}
	if !isSameBoot {
		w.gap.began.Boot = t.now.Boot - max(t.now.Wall.Sub(g.Began.Wall), 0)
		w.gap.excuse, w.gap.back = firstStart, model.Optional[model.Uptime]{}
	}
}

func (o *offer) save() record.Offer {
	return record.Offer{Most: o.most, Mismatch: string(o.kind), Since: record.Moment(o.since), Raised: o.raised}
}

func restoreOffer(saved record.Offer) offer {
	return offer{most: saved.Most, kind: model.MismatchKind(saved.Mismatch), since: model.Moment(saved.Since), raised: saved.Raised}
}
