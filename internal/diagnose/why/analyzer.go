package why

import (
	"cmp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// longestQuote is how much of a message or a log line goes into the evidence.
const longestQuote = 600

// An analyzer indexes Facts, and explains pods and workloads from them.
type analyzer struct {
	*Facts
	now      time.Time
	pods     map[Target]*corev1.Pod
	nodes    map[string]*corev1.Node
	events   map[Target][]*corev1.Event // oldest first
	faults   []*fault
	problems map[string][]*problem // by node
	// owners has every object that may own a pod.
	owners map[Target]*metav1.ObjectMeta
}

func newAnalyzer(facts *Facts) *analyzer {
	az := &analyzer{Facts: facts, now: facts.Now, pods: map[Target]*corev1.Pod{}, nodes: map[string]*corev1.Node{}, events: map[Target][]*corev1.Event{}}
	for i := range facts.Pods {
		pod := &facts.Pods[i]
		if namesake := az.pods[targetOf(pod)]; namesake == nil || !pod.CreationTimestamp.Before(&namesake.CreationTimestamp) {
			az.pods[targetOf(pod)] = pod
		}
	}
	for i := range facts.Nodes {
		az.nodes[facts.Nodes[i].Name] = &facts.Nodes[i]
	}
	for i := range facts.Events {
		event := &facts.Events[i]
		az.events[about(event)] = append(az.events[about(event)], event)
	}
	for _, events := range az.events {
		slices.SortStableFunc(events, cluster.OldestFirst)
	}
	if az.now.IsZero() {
		az.now = latestTime(facts)
	}
	az.faults, az.problems, az.owners = faultsIn(facts), problemsIn(facts), ownersIn(facts)
	return az
}

func targetOf(pod *corev1.Pod) Target { return Target{kindPod, pod.Namespace, pod.Name} }

func about(event *corev1.Event) Target {
	on := event.InvolvedObject
	if on.Kind == kindNode {
		return Target{Kind: on.Kind, Name: on.Name}
	}
	return Target{cmp.Or(on.Kind, kindPod), cmp.Or(on.Namespace, event.Namespace), on.Name}
}

// eventsOn leaves out the Events of an earlier object of the same name.
func (az *analyzer) eventsOn(target Target, uid types.UID) []*corev1.Event {
	return slices.DeleteFunc(slices.Clone(az.events[target]), func(event *corev1.Event) bool {
		return uid != "" && event.InvolvedObject.UID != "" && event.InvolvedObject.UID != uid
	})
}

func firstSeen(event *corev1.Event) time.Time {
	return cmp.Or(event.FirstTimestamp.Time, event.EventTime.Time, event.LastTimestamp.Time, event.CreationTimestamp.Time)
}

// containerOf returns the container that an Event is about, if it says.
func containerOf(event *corev1.Event) string {
	_, name, _ := strings.Cut(event.InvolvedObject.FieldPath, "{")
	return strings.TrimSuffix(name, "}")
}

func eventEvidence(event *corev1.Event) finding.Evidence {
	count := event.Count
	if event.Series != nil {
		count = event.Series.Count
	}
	if count > 1 {
		return evidencef(cluster.LastSeen(event), "Event %s (%d times): %s", event.Reason, count, quote(event.Message))
	}
	return evidencef(cluster.LastSeen(event), "Event %s: %s", event.Reason, quote(event.Message))
}

func quote(message string) string {
	return plain.Cut(strings.Join(strings.Fields(message), " "), longestQuote)
}

// latestTime is the time by which saved objects had certainly been saved.
func latestTime(facts *Facts) (latest time.Time) {
	see := func(times ...metav1.Time) {
		for _, at := range times {
			if at.After(latest) {
				latest = at.Time
			}
		}
	}
	for i := range facts.Events {
		see(metav1.NewTime(cluster.LastSeen(&facts.Events[i])))
	}
	for i := range facts.Nodes {
		for _, condition := range facts.Nodes[i].Status.Conditions {
			see(condition.LastHeartbeatTime, condition.LastTransitionTime)
		}
	}
	for i := range facts.Pods {
		pod := &facts.Pods[i]
		see(pod.CreationTimestamp)
		for _, condition := range pod.Status.Conditions {
			see(condition.LastTransitionTime)
		}
		for _, c := range containersOf(pod) {
			if ended := c.lastEnd(); ended != nil {
				see(ended.FinishedAt)
			}
			if running := c.status.State.Running; running != nil {
				see(running.StartedAt)
			}
		}
	}
	return latest
}
