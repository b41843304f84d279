package health

import (
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// These bound what is kept: the episodes that have ended, the containers of all of them, and those of any one.
const (
	mostEpisodes   = 128
	mostRemembered = 1024
	mostTouched    = 128
)

// followProblems opens, extends and ends the episodes. Snapshots share the list, so it is copied to be changed.
func (t *Tracker) followProblems() {
	current := t.currentEpisodes()
	current = append(current, t.unexplainedFailures(current)...)
	if len(current) == 0 && !slices.ContainsFunc(t.episodes, model.Episode.Lasts) {
		return
	}
	episodes := slices.Clone(t.episodes)
	for i, before := range episodes {
		if !before.Lasts() {
			continue
		}
		now := before
		if n := slices.IndexFunc(current, before.IsContinuedBy); n >= 0 {
			now = current[n]
			current = slices.Delete(current, n, n+1)
		} else if now.Containers = nil; !t.keepsFailed(before) {
			now.Until = t.now.Wall
		}
		now.Containers = t.addTouched(before.Containers, now.Containers)
		episodes[i] = now
		t.changed = t.changed || !now.Lasts() || !slices.Equal(now.Containers, before.Containers)
	}
	for _, opened := range current {
		opened.Containers = t.addTouched(nil, opened.Containers)
		episodes, t.changed = append(episodes, opened), true
	}
	t.episodes = trimEpisodes(episodes)
}

// currentEpisodes returns the problems of the hardware and the network, each with those that it touches now.
func (t *Tracker) currentEpisodes() (current []model.Episode) {
	add := func(problems []model.Problem, whose model.Episode, holders func() []model.ContainerRef) {
		for _, problem := range problems {
			if problem.Layer != model.LayerHardware && problem.Layer != model.LayerNetwork {
				continue
			}
			episode := whose
			episode.Problem = problem
			for _, ref := range holders() {
				episode.Containers = append(episode.Containers, model.Touched{ContainerRef: ref, Owner: t.ownerOf(ref)})
			}
			current = append(current, episode)
		}
	}
	add(t.nodeProblems(), model.Episode{}, func() []model.ContainerRef { return nil })
	for _, g := range t.gpus {
		add(g.describeProblems(), model.Episode{GPU: g.Name(), Board: g.board()}, g.holderRefs)
	}
	for _, n := range t.nics {
		add(n.describeProblems(), model.Episode{NIC: n.PCI}, func() []model.ContainerRef { return t.holdersOf(n) })
	}
	return current
}

func (g *gpu) holderRefs() (refs []model.ContainerRef) {
	for _, held := range g.holders {
		refs = append(refs, held.ref)
	}
	return refs
}

// addTouched keeps the earlier containers too, since a job that a problem ended is the one to ask about.
func (t *Tracker) addTouched(earlier, now []model.Touched) []model.Touched {
	all := slices.Clone(earlier)
	for i, touched := range all {
		known := t.pods[touched.UID]
		all[i].IsGone = known == nil && t.works(model.Kubernetes) || known != nil && known.Finished
	}
	for _, touched := range now {
		i := slices.IndexFunc(all, func(other model.Touched) bool { return sameContainer(other.ContainerRef, touched.ContainerRef) })
		if i < 0 && len(all) >= mostTouched {
			i = slices.IndexFunc(all, func(other model.Touched) bool { return other.IsGone })
		}
		switch {
		case i >= 0 && (touched.UID != "" || all[i].UID == ""):
			all[i] = touched
		case i < 0 && len(all) < mostTouched:
			all = append(all, touched)
		}
	}
	return all
}

// trimEpisodes drops the oldest of the problem that has come most often, so that one that comes and goes erases no other.
func trimEpisodes(episodes []model.Episode) []model.Episode {
	for {
		counts, ended, containers := map[problemKey]int{}, 0, 0
		var commonest problemKey
		for _, episode := range episodes {
			if episode.Lasts() {
				continue
			}
			key := problemKey{episode.Code, episode.Subject}
			ended, containers = ended+1, containers+len(episode.Containers)
			if counts[key]++; counts[key] > counts[commonest] {
				commonest = key
			}
		}
		if ended <= mostEpisodes && containers <= mostRemembered {
			return episodes
		}
		oldest := slices.IndexFunc(episodes, func(e model.Episode) bool { return !e.Lasts() && commonest == problemKey{e.Code, e.Subject} })
		episodes = slices.Delete(episodes, oldest, oldest+1)
	}
}
