package health

import (
	"math"
	"reflect"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// never is the end of a run that has not ended.
const never = model.Uptime(math.MaxInt64)

// workloads is what is known of the node's pods and their devices.
type workloads struct {
	pods    map[string]*pod // by UID
	byName  map[podName]*pod
	mpsNode bool

	holders      []*holder
	lastAsked    model.Uptime // when the kubelet was, for its last answer
	kubeletWatch watch
	// A kubelet that is starting may leave holders out, so one that it lists by the
	// time it has settled may be much older.
	isKubeletStarting bool
	kubeletSettled    model.Uptime
	offeredIDs        []model.DeviceID
	unresolved        []model.Claim
	grantsStale       bool // the holders must be matched with the GPUs again
	newestRun         model.Uptime
}

func newWorkloads() workloads {
	return workloads{pods: map[string]*pod{}, byName: map[podName]*pod{}}
}

type podName struct{ namespace, name string }

type pod struct {
	model.Pod
	firstSeen model.Uptime
	runs      map[string][]run    // by container, oldest first
	claimed   map[string][]string // see model.DRAGrants
}

// A run is a model.Run on the boot clock.
type run struct {
	model.Run
	start, end model.Window
}

func (p *pod) ref(container string) model.ContainerRef {
	return model.ContainerRef{Namespace: p.Namespace, Pod: p.Name, UID: p.UID, Container: container}
}

func (t *Tracker) observePod(seen model.Pod) {
	name := podName{seen.Namespace, seen.Name}
	if namesake := t.byName[name]; namesake != nil && namesake.UID != seen.UID {
		t.forgetPod(namesake.UID)
	}
	known := t.pods[seen.UID]
	if known == nil {
		known = &pod{firstSeen: t.now.Boot}
		t.pods[seen.UID], t.byName[name] = known, known
	}
	t.unsaved = true // the writers that follow the journal read more of a Pod than this
	t.changed = t.changed || !reflect.DeepEqual(known.Pod, seen)
	runs := map[string][]run{}
	for _, container := range seen.Containers {
		runs[container.Name] = t.timeRuns(container.Runs, known.runs[container.Name])
	}
	known.Pod, known.runs = seen, runs
	t.grantsStale = true
}

func (t *Tracker) forgetPod(uid string) {
	if gone := t.pods[uid]; gone != nil {
		delete(t.pods, uid)
		delete(t.byName, podName{gone.Namespace, gone.Name})
		t.grantsStale = true
	}
}

func (t *Tracker) keepOnlyPods(uids map[string]bool) {
	for uid := range t.pods {
		if !uids[uid] {
			t.forgetPod(uid)
		}
	}
}

// timeRuns puts runs on the boot clock. Each time is converted once, when first
// seen, so that a later step of the wall clock cannot move it.
func (t *Tracker) timeRuns(seen []model.Run, known []run) []run {
	runs := make([]run, len(seen))
	for i, next := range seen {
		runs[i] = run{Run: next, start: t.onBootClock(next.Started), end: t.onBootClock(next.Finished)}
		for _, before := range known {
			if before.ContainerID == next.ContainerID && before.Started.Equal(next.Started) {
				runs[i].start = before.start
				if before.Finished.Equal(next.Finished) {
					runs[i].end = before.end
				}
			}
		}
	}
	return runs
}

// onBootClock bounds a time from a pod's status, which is rounded down to the
// second. Of one from before the wall clock last stepped, or from before the
// agent was there to see it step, only that much is certain.
func (t *Tracker) onBootClock(wall time.Time) model.Window {
	if wall.IsZero() {
		return model.Window{After: never, By: never}
	}
	at := t.now.Boot - t.now.Wall.Sub(wall)
	by := min(max(at+time.Second, t.wallSteady), t.now.Boot)
	return model.Window{After: min(at, by), By: by}
}

// runsOf returns a container's runs, and whether the pod's status lists it.
func (w *workloads) runsOf(ref model.ContainerRef) (runs []run, listed bool) {
	if known := w.pods[ref.UID]; known != nil {
		runs, listed = known.runs[ref.Container]
	}
	return runs, listed
}

// findRun returns the run that a process is in.
func (w *workloads) findRun(process model.Process) (model.ContainerRef, run, bool) {
	if known := w.pods[process.PodUID]; known != nil {
		return known.findRun(process.ContainerID)
	}
	for _, known := range w.pods { // a static pod has another UID in the API than on its node
		if ref, found, ok := known.findRun(process.ContainerID); ok {
			return ref, found, true
		}
	}
	return model.ContainerRef{}, run{}, false
}

func (p *pod) findRun(containerID string) (model.ContainerRef, run, bool) {
	for container, runs := range p.runs {
		i := slices.IndexFunc(runs, func(r run) bool { return r.ContainerID == containerID })
		if i >= 0 && containerID != "" {
			return p.ref(container), runs[i], true
		}
	}
	return model.ContainerRef{}, run{}, false
}

func (w *workloads) ownerOf(ref model.ContainerRef) model.Owner {
	if known := w.pods[ref.UID]; known != nil {
		return known.Owner
	}
	return model.Owner{}
}

// samePod goes by UID, and by name only where one of the two has none: names
// are used again.
func samePod(a, b model.ContainerRef) bool {
	if a.UID != "" && b.UID != "" {
		return a.UID == b.UID
	}
	return a.Pod != "" && a.Pod == b.Pod && a.Namespace == b.Namespace
}

func sameContainer(a, b model.ContainerRef) bool {
	return a.Container == b.Container && samePod(a, b)
}
