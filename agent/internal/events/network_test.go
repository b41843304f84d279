package events

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// episodeOf returns one that began and ended so many minutes before now. It lasts if until is 0.
func episodeOf(now time.Time, code, reason string, since, until int) model.Episode {
	episode := model.Episode{Problem: model.Problem{
		Check: model.Check{Code: code, Layer: model.LayerNetwork, Event: reason}, Subject: model.Subject{Kind: model.SubjectNIC, ID: "mlx5_0"},
		Message: "NIC mlx5_0 is unwell.", Since: now.Add(-time.Duration(since) * time.Minute),
	}}
	if until > 0 {
		episode.Until = now.Add(-time.Duration(until) * time.Minute)
	}
	return episode
}

func TestANICHasRecoveredOnlyWhenItsLastProblemEnds(t *testing.T) {
	now := time.Now()
	const down, degraded, recovered = api.ReasonNetworkDown, api.ReasonNetworkDegraded, api.ReasonNetworkRecovered
	outage := episodeOf(now, "nic-port-down", down, 9, 5)
	for name, test := range map[string]struct {
		episodes []model.Episode
		want     []string
	}{
		"over":           {[]model.Episode{outage}, []string{down, recovered}},
		"long over":      {[]model.Episode{episodeOf(now, "nic-port-down", down, 90, 80)}, nil},
		"still flapping": {[]model.Episode{outage, episodeOf(now, "nic-flapping", degraded, 9, 0)}, []string{down, degraded}},
		"both at once":   {[]model.Episode{outage, episodeOf(now, "nic-flapping", degraded, 9, 5)}, []string{down, degraded, recovered}},
		"down again":     {[]model.Episode{outage, episodeOf(now, "nic-port-down", down, 2, 0)}, []string{down, recovered, down}},
	} {
		onNode, _ := networkEvents("n1", test.episodes, now)
		var got []string
		for _, event := range onNode {
			got = append(got, event.reason)
		}
		if !slices.Equal(got, test.want) {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}

func TestEachTouchedPodGetsOneEventThatNamesNoOther(t *testing.T) {
	episode := episodeOf(time.Now(), "nic-port-down", api.ReasonNetworkDown, 1, 0)
	for _, name := range []string{"alpha/main", "beta/main", "alpha/sidecar", "gone/main"} {
		pod, container, _ := strings.Cut(name, "/")
		ref := model.ContainerRef{Namespace: "ml", Pod: pod, UID: pod + "-uid", Container: container}
		episode.Containers = append(episode.Containers, model.Touched{ContainerRef: ref, IsGone: pod == "gone"})
	}
	_, onPods := networkEvents("n1", []model.Episode{episode}, time.Now())
	if len(onPods) != 2 || len(problemEvents([]model.Problem{episode.Problem})) > 0 {
		t.Fatalf("got %+v, or a second Event on the node", onPods)
	}
	for i, other := range []string{"beta", "alpha"} {
		text := onPods[i].message + onPods[i].annotations()[api.AnnotationProblem]
		if strings.Contains(text, other) || !strings.Contains(text, onPods[i].on.Name) {
			t.Errorf("%s is told: %s", onPods[i].on.Name, text)
		}
	}
}

func TestAPodsProblemIsAnEventOnThatPod(t *testing.T) {
	problem := model.Problem{Check: model.Check{Event: api.ReasonRestartFailed}, Pod: model.ContainerRef{Namespace: "ml", Pod: "chat", UID: "u1"}}
	if got := problemEvents([]model.Problem{problem}); len(got) != 1 || got[0].on != podTarget(problem.Pod) {
		t.Errorf("got %+v", got)
	}
}
