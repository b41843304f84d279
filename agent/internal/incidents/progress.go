package incidents

import (
	"slices"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

const (
	// overdue is how long after its grace period a pod is given up on. A process that is stuck in a dead GPU's driver never ends.
	overdue = time.Minute
	// answerWindow covers the GPUs that one reboot has mended, each of which is verified in its own time.
	answerWindow = time.Hour
)

// A repair is all that the agent's answer to the controller rests on.
type repair struct {
	step      v1alpha1.Step // the node's label
	snapshot  *model.Snapshot
	pods      map[string]watch.Pod // nil until they have been listed
	namespace string               // of the controller and its Jobs
	now       time.Time
}

// progress takes nil for a GPU that has left the node.
func (r repair) progress(gpu *model.GPU) v1alpha1.Progress {
	// One that only the kubelet has named may be the very GPU that is known only by its address.
	mayBeIt := func(other model.GPU) bool {
		return gpu != nil && (other.Name() == gpu.Name() || other.PCI == "" && gpu.UUID == "")
	}
	return v1alpha1.Progress{
		Seen: r.step, IsReleased: r.isReleased(),
		IsDrained: r.areDrained(mayBeIt), IsNodeDrained: r.areDrained(func(model.GPU) bool { return true }),
	}
}

func (r repair) areDrained(isMeant func(model.GPU) bool) bool {
	sources := r.snapshot.Sources
	isSure := r.pods != nil && sources[model.Kubernetes].State == model.SourceOK && sources[model.PodResources].State == model.SourceOK
	mayHoldIt := func(claim model.Claim) bool { return r.counts(claim.Container) }
	if !isSure || slices.ContainsFunc(r.snapshot.Unresolved, mayHoldIt) {
		return false
	}
	return !slices.ContainsFunc(r.snapshot.GPUs, func(gpu model.GPU) bool {
		return isMeant(gpu) && slices.ContainsFunc(gpu.Holders, func(holder model.Holder) bool { return r.counts(holder.ContainerRef) })
	})
}

// counts reports whether a repair must wait for a holder. It must for one whose pod is not known.
func (r repair) counts(holder model.ContainerRef) bool {
	for _, pod := range r.pods {
		if pod.UID == holder.UID || holder.UID == "" && pod.Namespace == holder.Namespace && pod.Name == holder.Pod {
			isRepairs := pod.Namespace == r.namespace && pod.IsJob() && strings.HasPrefix(pod.Owner.Name, "gpuwitness-")
			isOverdue := !pod.GraceEnds.IsZero() && !r.now.Before(pod.GraceEnds.Add(overdue))
			return !pod.IsFinished && !isRepairs && !isOverdue
		}
	}
	return true
}

// nextOverdue returns when a pod will next stop counting, or zero.
func (r repair) nextOverdue() (next time.Time) {
	for _, pod := range r.pods {
		if at := pod.GraceEnds.Add(overdue); at.After(r.now) {
			next = kube.Sooner(next, at)
		}
	}
	return next
}

// isReleased does not count a driver that is still read now and then.
func (r repair) isReleased() bool {
	keepsOff := func(source model.SourceStatus) bool {
		return source.State == model.SourceOff && (source.Requested || !source.Released && !source.Starting)
	}
	return keepsOff(r.snapshot.Sources[model.NVML]) && keepsOff(r.snapshot.Sources[model.DCGM])
}

// answer fills in the progress of a GPU's failure, given what is stored. The agent cannot tell which failure
// holds the repair, so it answers on those that last, that it has answered on, or that ended since lately.
func (r repair) answer(spec *v1alpha1.Spec, stored v1alpha1.Progress, lately time.Time) {
	gpu := gpuOf(r.snapshot, spec.Device)
	spec.Progress = v1alpha1.Progress{}
	if r.step != "" && (lasts(*spec) || stored.Seen != "" || spec.Until.After(lately)) {
		spec.Progress = r.progress(gpu)
	}
	spec.Progress.ReplacedBy = stored.ReplacedBy
	if gpu != nil && isReplacement(gpu, spec.Device) {
		spec.Progress.ReplacedBy = gpu.UUID
	}
	if gpu != nil && lasts(*spec) {
		spec.Progress.Shortfall = plain.Cut(gpu.Shortfall, kube.MaxMessage)
	}
}

// lastFailed returns the last time at which any GPU was failed.
func lastFailed(objects []object, now time.Time) (last time.Time) {
	for _, o := range objects {
		switch {
		case !o.spec.IsGPUFailure():
		case lasts(o.spec):
			return now
		case o.spec.Until.After(last):
			last = o.spec.Until.Time
		}
	}
	return last
}
