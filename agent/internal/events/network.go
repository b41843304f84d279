package events

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// networkEvents reports each problem of a NIC and its end, on the node and on each pod that it touched.
// One that has ended keeps its Warning for a while, since the API server may have been away for all of it.
func networkEvents(node string, episodes []model.Episode, now time.Time) (onNode, onPods []desiredEvent) {
	add := func(event desiredEvent, forPods string) {
		onNode = append(onNode, event)
		onPods = append(onPods, podCopies(event, forPods)...)
	}
	for i, episode := range episodes {
		if !hasNetworkEvents(episode.Problem) || !episode.Lasts() && now.Sub(episode.Until) > eventTTL {
			continue
		}
		event := desiredEvent{
			subject: fmt.Sprint(nicID(episode), episode.Code, episode.Since.UnixNano()), reason: episode.Event, renew: episode.Lasts(),
			message: plain.Cut(fmt.Sprintf("On node %s, %s", node, episode.Message), kube.MaxMessage-len(notRestarted)),
			count:   1, first: episode.Since, last: episode.Since, episode: &episodes[i],
		}
		add(event, notRestarted)
		if isRecovery(episodes, i) {
			event.reason, event.first, event.last = api.ReasonNetworkRecovered, episode.Until, episode.Until
			event.message = fmt.Sprintf("On node %s, NIC %s has no problem any more. Its last (%s) began at %s.",
				node, episode.Subject.ID, episode.Code, episode.Since.UTC().Format(time.RFC3339))
			add(event, "")
		}
	}
	return onNode, onPods
}

const notRestarted = " This pod was given the NIC or has it open, and is not restarted for this."

func hasNetworkEvents(problem model.Problem) bool {
	return problem.Subject.Kind == model.SubjectNIC && problem.Layer == model.LayerNetwork && problem.Event != ""
}

func nicID(episode model.Episode) string { return cmp.Or(string(episode.NIC), episode.Subject.ID) }

// isRecovery reports whether an episode has ended, and left its NIC with no other.
func isRecovery(episodes []model.Episode, i int) bool {
	ended := episodes[i]
	for n, other := range episodes {
		outlasts := other.Lasts() || other.Until.After(ended.Until) || other.Until.Equal(ended.Until) && n > i
		if nicID(other) == nicID(ended) && !other.Since.After(ended.Until) && outlasts {
			return false
		}
	}
	return !ended.Lasts()
}

// podCopies gives each pod one Event, whose annotation names no other pod.
func podCopies(event desiredEvent, addition string) (copies []desiredEvent) {
	touched := event.episode.Containers
	for i, container := range touched {
		isOwn := func(other model.Touched) bool { return other.UID == container.UID }
		if container.UID == "" || container.Pod == "" || container.IsGone || slices.IndexFunc(touched, isOwn) < i {
			continue
		}
		own, onPod := *event.episode, event
		own.Containers = slices.DeleteFunc(slices.Clone(touched), func(other model.Touched) bool { return !isOwn(other) })
		onPod.on, onPod.episode, onPod.message = podTarget(container.ContainerRef), &own, event.message+addition
		copies = append(copies, onPod)
	}
	return copies
}
