package restart

import (
	"cmp"
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/health"
	"github.com/gpuwitness/gpuwitness/internal/inject/wiring"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/pace"
)

// A podIndex is the node's pods at one moment, by UID. It never changes.
type podIndex struct {
	// listed is empty until the API server has answered. Only these are acted on.
	listed map[string]watch.Pod
	notes  map[string]podNote
}

// A podNote is what a probe's answer needs of a pod. It is saved, so that an agent
// which starts without an API server does not fail a run that had asked to be spared.
type podNote struct {
	Namespace string       `json:"namespace"`
	Name      string       `json:"name"`
	FailOn    model.FailOn `json:"failOn,omitempty"`
	Runs      []runNote    `json:"runs,omitempty"`
}

type runNote struct {
	ID string `json:"id"`
	// Seen is when the pod's status first showed it, so it had begun by then.
	Seen     model.Uptime     `json:"seen"`
	Liveness *wiring.Question `json:"liveness,omitempty"`
	// EndsJob says that an exit with status 0 could complete a Job.
	EndsJob bool `json:"endsJob,omitempty"`
}

func endsJob(pod watch.Pod, container watch.Container) bool {
	return pod.IsJob() && container.Restarts != corev1.RestartPolicyAlways
}

// indexPods runs after each change to a pod.
func (c *Controller) indexPods(context.Context) (never time.Time) {
	if !c.cluster.HasListedPods() {
		return never
	}
	last := c.pods.Load()
	next := &podIndex{listed: c.cluster.Pods(), notes: map[string]podNote{}}
	now := clock.Uptime() // after the pods were read
	for uid, pod := range next.listed {
		known, wasKnown := last.notes[uid]
		note := podNote{Namespace: pod.Namespace, Name: pod.Name, FailOn: pod.Policy.FailOn}
		if pod.Policy.OnFault == "" && !wasKnown {
			continue
		}
		if !pod.HasNamespace {
			note.FailOn = cmp.Or(note.FailOn, known.FailOn) // its label may still ask for that
		}
		for _, container := range pod.Containers {
			if container.RunID != "" {
				note.Runs = append(note.Runs, runNote{
					ID: container.RunID, Seen: cmp.Or(last.seen(uid, container.RunID), now),
					Liveness: container.Liveness.Pointer(), EndsJob: endsJob(pod, container),
				})
			}
		}
		next.notes[uid] = note
	}
	c.pods.Store(next)
	c.ledger.setPods(next)
	pace.Nudge(c.wake)
	return never
}

// seen returns zero for a run that is not noted.
func (x *podIndex) seen(uid, runID string) model.Uptime {
	for _, noted := range x.notes[uid].Runs {
		if noted.ID == runID {
			return noted.Seen
		}
	}
	return 0
}

func (x *podIndex) hasRun(runID string) bool {
	for uid := range x.notes {
		if x.seen(uid, runID) != 0 {
			return true
		}
	}
	return false
}

// noteOf goes by name only for an asker that gives no UID: names are used again.
func (x *podIndex) noteOf(who model.ContainerRef) (podNote, bool) {
	if who.UID != "" {
		note, ok := x.notes[who.UID]
		return note, ok
	}
	for _, note := range x.notes {
		if note.Name == who.Pod && note.Namespace == who.Namespace {
			return note, true
		}
	}
	return podNote{}, false
}

// A user is a container that holds or uses a GPU.
type user struct {
	pod       watch.Pod
	container watch.Container
	isTouched bool // by some fault or drill, though perhaps in an earlier run
}

func (u user) ref() model.ContainerRef { return u.pod.Ref(u.container.Name) }

func (u user) needsRuntime() bool { return u.pod.Policy.OnFault.Restarts() && u.container.RunID != "" }

// usersIn leaves out the pods that are on their way out, or whose policy is not known yet.
func (x *podIndex) usersIn(snapshot *health.Snapshot) (users []user) {
	for ref, isTouched := range snapshot.Users() {
		pod := x.listed[ref.UID]
		for _, container := range pod.Containers {
			if container.Name == ref.Container && !pod.IsEnding && pod.Policy.OnFault != "" {
				users = append(users, user{pod, container, isTouched})
			}
		}
	}
	return users
}
