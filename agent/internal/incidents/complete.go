package incidents

import (
	"cmp"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// orphans returns this node's objects that the journal no longer has, each ended if it can be.
func (w *Writer) orphans(objects []object, snapshot *model.Snapshot, node *corev1.Node) (orphans []object) {
	known := namesOf(objects)
	for _, name := range slices.Sorted(maps.Keys(w.stored)) {
		spec := w.stored[name].spec
		if known[name] || spec.NodeUID != node.UID {
			continue
		}
		if lasts(spec) && isOver(snapshot, spec) {
			spec.Until = endOf(spec, time.Now())
		}
		orphans = append(orphans, object{name, spec})
	}
	return orphans
}

// complete adds what the journal does not say.
func (w *Writer) complete(objects []object, node *corev1.Node, r repair) {
	lately := lastFailed(objects, r.now).Add(-answerWindow)
	for i, o := range objects {
		spec, stored := &objects[i].spec, cmp.Or(w.stored[o.name], &storedObject{}).spec
		spec.NodeUID, spec.Evidence = node.UID, stored.Evidence
		if !lasts(stored) && stored.Progress.Seen == "" {
			spec.NodeUID = stored.NodeUID // it is history, of the node as it was then
		}
		if !spec.IsGPUFailure() {
			continue
		}
		r.answer(spec, stored.Progress, lately)
		// The driver may since have asked for more than the fault did.
		asked := model.ParseAction(stored.Action)
		if gpu := gpuOf(r.snapshot, spec.Device); gpu != nil && lasts(*spec) {
			asked = max(asked, gpu.Action)
		}
		if asked >= model.ResetGPU {
			spec.Action = max(asked, model.ParseAction(spec.Action)).String()
		}
	}
}
