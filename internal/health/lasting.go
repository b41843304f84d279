package health

import (
	"slices"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// followIncidents notes when each incident's GPU is well again.
func (t *Tracker) followIncidents() {
	if t.inHistory {
		return // no GPU's state is whole yet
	}
	for _, i := range t.incidents.all {
		if i.Lasts || i.mayLast {
			g := t.gpuOrSuccessor(i.GPU)
			t.setLasting(i, g != nil && g.health >= i.State || t.mayTakeWholeGPU(i))
			i.mayLast = false
		}
	}
	for _, g := range t.gpus {
		if g.health == model.Failed && !t.hasLastingIncident(g) {
			t.confirmIncident(g)
		}
	}
}

func (t *Tracker) setLasting(i *incident, lasts bool) {
	if lasts == i.Lasts {
		return
	}
	i.Lasts, i.Until, i.published = lasts, time.Time{}, nil
	if !lasts {
		i.Until = t.now.Wall
	}
}

// confirmIncident finds the incident behind a failure that came later, as when the driver confirms a fault of the log's history.
func (t *Tracker) confirmIncident(g *gpu) {
	for _, i := range slices.Backward(t.incidents.all) {
		if i.State != model.Failed || t.gpuOrSuccessor(i.GPU) != g {
			continue
		}
		if i.Until.IsZero() && g.damage.has(i.Cause.Signal) {
			t.setLasting(i, true)
		}
		return
	}
}

// gpuOrSuccessor returns the GPU with a name, or else the one that has taken its slot, or nil.
func (t *Tracker) gpuOrSuccessor(name model.GPUName) *gpu {
	if g := t.findGPU(func(g *gpu) bool { return name.UUID != "" && g.UUID == name.UUID }); g != nil {
		return g
	}
	return t.findGPU(func(g *gpu) bool { return name.PCI != "" && g.PCI == name.PCI })
}

func (t *Tracker) hasLastingIncident(g *gpu) bool {
	return slices.ContainsFunc(t.incidents.all, func(i *incident) bool {
		return i.Lasts && i.State == model.Failed && t.gpuOrSuccessor(i.GPU) == g
	})
}

// keepsFailed reports whether an episode failed a GPU that is not well yet, though its problem may have ended.
func (t *Tracker) keepsFailed(episode model.Episode) bool {
	g := t.gpuOrSuccessor(episode.GPU)
	return episode.State == model.Failed && g != nil && g.health == model.Failed
}

// unexplainedFailures opens an episode for each failed GPU that nothing else speaks for.
// An NVSwitch may have failed it, or its incident may have been lost with the journal.
func (t *Tracker) unexplainedFailures(current []model.Episode) (opened []model.Episode) {
	for _, g := range t.gpus {
		explains := func(e model.Episode) bool {
			return e.Lasts() && e.State == model.Failed && t.gpuOrSuccessor(e.GPU) == g
		}
		if g.health != model.Failed || t.hasLastingIncident(g) || slices.ContainsFunc(t.episodes, explains) || slices.ContainsFunc(current, explains) {
			continue
		}
		episode := model.Episode{GPU: g.Name(), Board: g.board(), Problem: model.Problem{
			Check: gpuFailed, Subject: model.Subject{Kind: model.SubjectGPU, ID: g.Name().ID()}, Message: strings.Join(g.reasons, " "), Since: g.since,
		}}
		episode.Action = g.action
		opened = append(opened, episode)
	}
	return opened
}
