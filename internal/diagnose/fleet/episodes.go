package fleet

import (
	"cmp"
	"encoding/json"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// An Episode is a problem of a GPU or a NIC, with where it was read: from "agent", "objects" or "events".
type Episode struct {
	Node string `json:"node"`
	api.Episode
	Kept
	From string `json:"from"`
}

func (e *Episode) isOnGPU() bool { return e.Subject.Kind == string(model.SubjectGPU) }

// ended is zero while it lasts.
func (e *Episode) ended() time.Time { return cmp.Or(e.Until, e.NodeGone) }

func (e *Episode) isOver() bool { return !e.ended().IsZero() }

func (e *Episode) gpuName() model.GPUName {
	name := cluster.NameOfGPU(e.Subject.ID, e.GPUIndex)
	name.PCI = cmp.Or(model.PCI(e.PCI), name.PCI)
	return name
}

// joinEpisodes adds to the agents' episodes those that Events tell of, where no agent
// answered, and the pod names that an agent withheld.
func joinEpisodes(episodes []Episode, answered map[string]bool, events []corev1.Event) []Episode {
	type identity struct {
		node, code string
		subject    api.Subject
		since      int64
	}
	identify := func(e *Episode) identity { return identity{e.Node, e.Code, e.Subject, e.Since.Unix()} }
	places := map[identity]int{}
	for i := range episodes {
		places[identify(&episodes[i])] = i
	}
	for _, told := range episodesOf(events) {
		place, isKnown := places[identify(&told)]
		switch {
		case isKnown:
			known := &episodes[place]
			if known.From == fromEvents {
				known.Until = cmp.Or(known.Until, told.Until)
			}
			for _, c := range told.Containers {
				if c.Pod != "" && !slices.Contains(known.Containers, c) {
					known.Containers = append(known.Containers, c)
				}
			}
		case !answered[told.Node]:
			places[identify(&told)], episodes = len(episodes), append(episodes, told)
		}
	}
	return episodes
}

// episodesOf reads the Events of the network, and those of a GPU that a problem has degraded or failed.
func episodesOf(events []corev1.Event) (episodes []Episode) {
	oldestFirst := make([]*corev1.Event, len(events))
	for i := range events {
		oldestFirst[i] = &events[i]
	}
	slices.SortStableFunc(oldestFirst, cluster.OldestFirst)
	open := map[[2]string][]int{} // by node and GPU
	for _, event := range oldestFirst {
		told := Episode{Node: event.Source.Host, From: fromEvents}
		if json.Unmarshal([]byte(event.Annotations[api.AnnotationProblem]), &told.Episode) == nil && told.Code != "" {
			episodes = append(episodes, told)
			continue
		}
		change, isChange := cluster.GPUChangeOf(event)
		gpu := [2]string{told.Node, change.GPU}
		switch {
		case !isChange || event.InvolvedObject.Kind != "Node":
		case event.Reason == api.ReasonRecovered:
			for _, i := range open[gpu] {
				episodes[i].Until = event.FirstTimestamp.UTC()
			}
			delete(open, gpu)
		case len(change.Problems) > 0: // or else a fault did it, which is an incident
			told.Problem = api.Problem{
				Code: change.Problems[0], Layer: string(model.LayerHardware), Subject: api.Subject{Kind: string(model.SubjectGPU), ID: change.GPU},
				State: change.State, Action: change.Action, Message: strings.Join(change.Reasons, " "), Since: event.FirstTimestamp.UTC(),
			}
			told.GPUIndex, told.PCI, told.Containers = change.GPUIndex, change.PCI, []api.Container{}
			open[gpu], episodes = append(open[gpu], len(episodes)), append(episodes, told)
		}
	}
	return episodes
}

func (f Filter) matchesEpisode(e *Episode) bool {
	coversGPU := f.GPU == "" || e.isOnGPU() && e.gpuName().Matches(f.GPU)
	endedBefore := e.isOver() && e.ended().Before(f.Since)
	return f.coversNode(e.Node) && coversGPU && !endedBefore && (!f.isByPod() || slices.ContainsFunc(e.Containers, f.coversContainer))
}
