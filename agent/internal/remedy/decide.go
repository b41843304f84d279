// Package remedy gets work off a failed GPU, if the operator asks for that: it
// taints the node and evicts pods, within a budget that the whole fleet shares. It
// can also keep new work off a node with degraded hardware.
//
// decide is pure, and alone says what may be done. A Controller feeds it and
// carries out one step at a time.
package remedy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	// taintLag gives the scheduler time to see the taint before a new pod needs a node.
	taintLag = 2 * time.Second
	// withheldLag outlasts the 10 s that the kubelet takes to tell the scheduler.
	withheldLag = 15 * time.Second
	// ownerPeriod keeps a workload that faults at each start from churning pods.
	// It is the kubelet's longest back-off.
	ownerPeriod = 5 * time.Minute
)

// facts is all that a decision rests on.
type facts struct {
	trouble  *trouble
	snapshot *model.Snapshot
	judge    func(model.Query) model.Verdict
	pods     map[string]watch.Pod // by UID

	taintedFor  model.Optional[time.Duration]
	hasOtherKey bool                     // the node has the taint, but not as the agent would set it now
	withheldFor map[string]time.Duration // by the ID of a failed GPU
	// replacedAgo is, by ownerKey, how long ago a pod was evicted from a healthy GPU.
	replacedAgo map[string]time.Duration

	// repair is the controller's step on this node, and repairFor how long the node has shown one.
	repair    v1alpha1.Step
	repairFor time.Duration

	// slotAwaitsReplacement is what the node's slot was last made to say.
	slotAwaitsReplacement bool

	mayHoldSlot bool // of the budget
	noBudget    bool // it was just found full, or unreadable
}

type verb string

const (
	taint   verb = "taint"
	untaint verb = "untaint"
	release verb = "release" // the node's slot of the budget
	recount verb = "recount" // that slot, among those that await replacement or not
	evict   verb = "evict"   // from a failed GPU
	replace verb = "replace" // evict from a healthy GPU, as the pod asked
)

// A step is one thing to do.
type step struct {
	verb verb
	pod  watch.Pod
	why  string
}

func (s step) key() string { return string(s.verb) + s.pod.UID }

func (s step) needsSlot() bool { return s.verb == taint || s.verb == evict }

// A refusal is a pod that stays where it is, and why.
type refusal struct {
	pod watch.Pod
	why string
}

type plan struct {
	steps    []step
	refusals []refusal
}

// decide says what is to be done now. Whatever is not known leads to nothing.
func decide(config Config, f facts) (p plan) {
	if f.snapshot.Sources[model.Kubernetes].State != model.SourceOK {
		return p // the node and its pods may have changed unseen
	}
	switch why, isSure := f.trouble.explain(f.snapshot); {
	case why != "" && config.Taint && !f.taintedFor.Known && !f.noBudget && f.repair == "":
		p.steps = append(p.steps, step{verb: taint, why: why})
	case f.repair != "":
		// The taint and the slot are the controller's until the GPU has passed its test.
	case why != "":
		if f.mayHoldSlot && f.slotAwaitsReplacement != f.awaitsReplacement() {
			p.steps = append(p.steps, step{verb: recount})
		}
	case !isSure:
	case f.taintedFor.Known, f.hasOtherKey:
		p.steps = append(p.steps, step{verb: untaint})
	case f.mayHoldSlot:
		p.steps = append(p.steps, step{verb: release})
	}
	if !config.Evict || f.repair == v1alpha1.Paused {
		return p
	}
	for _, uid := range slices.Sorted(maps.Keys(f.pods)) {
		switch pod := f.pods[uid]; {
		case pod.IsEnding, pod.Policy.OnFault == "":
		case len(f.failedGPUsOf(pod)) > 0:
			p.considerHolder(config, f, pod)
		case f.repair == v1alpha1.DrainingNode && f.holdsGPU(pod):
			p.considerNeighbour(f, pod)
		case pod.Policy.OnFault == api.OnFaultEvict && !f.mayHoldFailedGPU(pod):
			p.considerOptedIn(f, pod)
		}
	}
	return p
}

// considerHolder evicts a failed GPU's holder only if its replacement cannot get the same GPU.
func (p *plan) considerHolder(config Config, f facts, pod watch.Pod) {
	gpus := f.failedGPUsOf(pod)
	refuse := func(why string) {
		p.refusals = append(p.refusals, refusal{pod, fmt.Sprintf("It holds %s, which has failed, but %s", gpus[0].Name(), why)})
	}
	withheldFor, isWithheld := f.allWithheldFor(gpus)
	// A fraction is cut from a GPU that the plugin handed out long ago, and cannot take back.
	isWithheld = isWithheld && !pod.IsFractional
	keptOffByPlugin := isWithheld && withheldFor >= withheldLag
	keptOffByTaint := f.taintedFor.Known && f.taintedFor.Value >= taintLag && !pod.PassesTaint
	// Without the node's taint, the controller has tainted the GPU itself.
	keptOffByRule := f.repair != "" && !f.taintedFor.Known
	keptOffByTaint = keptOffByTaint || keptOffByRule && f.repairFor >= taintLag
	awaitsTaint := (f.taintedFor.Known || config.Taint) && !pod.PassesTaint || keptOffByRule
	switch {
	case whyExempt(pod) != "":
		refuse(whyExempt(pod))
	case keptOffByPlugin, keptOffByTaint:
		if !f.noBudget {
			p.steps = append(p.steps, step{evict, pod, model.ExplainFailures(gpus)})
		}
	case isWithheld, awaitsTaint:
		// It is a matter of seconds, or else the taint's refusal says why not.
	case pod.IsFractional && !pod.PassesTaint:
		refuse("its scheduler shares that GPU out whatever the device plugin says, so its replacement could get the same one. " +
			"With --remedy=taint,evict the agent would keep it off this node.")
	case pod.PassesTaint:
		refuse("it tolerates the taint " + config.FailedTaint() + " or names its node, " +
			"and the GPU is not known to be withheld, so its replacement could get the same one.")
	default:
		refuse("the GPU is not known to be withheld, so its replacement could get the same one. " +
			"With --remedy=taint,evict the agent would keep it off this node.")
	}
}

// considerNeighbour moves a pod off a good GPU, for a repair that needs the whole node.
func (p *plan) considerNeighbour(f facts, pod watch.Pod) {
	const why = "The repair of another GPU needs the whole node"
	switch {
	case whyExempt(pod) != "":
		p.refusals = append(p.refusals, refusal{pod, why + ", but " + whyExempt(pod)})
	case pod.PassesTaint:
		p.refusals = append(p.refusals, refusal{pod, why + ", but it tolerates the taint or names its node, so it would come back."})
	case f.taintedFor.Value >= taintLag && !f.noBudget:
		p.steps = append(p.steps, step{evict, pod, why + "."})
	}
}

// considerOptedIn does for a pod on healthy GPUs what a liveness probe would.
func (p *plan) considerOptedIn(f facts, pod watch.Pod) {
	fault, isHit := f.faultOf(pod)
	ago, wasReplaced := f.replacedAgo[ownerKey(pod)]
	switch {
	case !isHit:
	case whyExempt(pod) != "":
		p.refusals = append(p.refusals, refusal{pod, "A GPU fault hit it, but " + whyExempt(pod)})
	case wasReplaced && ago < ownerPeriod:
		p.refusals = append(p.refusals, refusal{pod, fmt.Sprintf(
			"A GPU fault hit it, but %s has just had a pod replaced on this node. The agent replaces one every %.0f minutes, so this one waits.",
			cmp.Or(pod.Owner.String(), "a pod of this name"), ownerPeriod.Minutes())})
	default:
		p.steps = append(p.steps, step{replace, pod, "It has " + api.KeyOnFault + ": evict, and was hit by " + fault})
	}
}

// whyExempt says why a pod is never evicted, if it is not.
func whyExempt(pod watch.Pod) string {
	switch {
	case pod.Policy.OnFault == api.OnFaultIgnore:
		return cmp.Or(pod.Policy.Mistake, "it has "+api.KeyOnFault+": ignore") + "."
	case pod.IsStatic:
		return "it is a static pod, which no eviction can move."
	case pod.Owner.Kind == "DaemonSet":
		return "it belongs to a DaemonSet, which would only put it back."
	case pod.Owner.Kind == "" && pod.Policy.OnFault != api.OnFaultEvict:
		return "nothing owns it, so nothing would replace it. Delete it yourself, or give it " + api.KeyOnFault + ": evict."
	default:
		return ""
	}
}

// ownerKey is the same for a pod and those that replace it.
func ownerKey(pod watch.Pod) string {
	return pod.Namespace + "/" + cmp.Or(pod.Owner.String(), pod.Name)
}

func (f facts) failedGPUsOf(pod watch.Pod) []model.GPU {
	return slices.DeleteFunc(f.snapshot.FailedGPUs(), func(gpu model.GPU) bool { return !isHeldBy(gpu, pod) })
}

func (f facts) holdsGPU(pod watch.Pod) bool {
	return slices.ContainsFunc(f.snapshot.GPUs, func(gpu model.GPU) bool { return isHeldBy(gpu, pod) })
}

func isHeldBy(gpu model.GPU, pod watch.Pod) bool {
	return slices.ContainsFunc(gpu.Holders, func(holder model.Holder) bool { return holder.UID == pod.UID })
}

func (f facts) awaitsReplacement() bool {
	return f.trouble == failedGPU && slices.ContainsFunc(f.snapshot.FailedGPUs(), func(gpu model.GPU) bool { return gpu.Action == model.ReplaceGPU })
}

// mayHoldFailedGPU reports whether a holder whose UID is not known yet has the pod's name.
func (f facts) mayHoldFailedGPU(pod watch.Pod) bool {
	return slices.ContainsFunc(f.snapshot.FailedGPUs(), func(gpu model.GPU) bool {
		return slices.ContainsFunc(gpu.Holders, func(holder model.Holder) bool {
			return holder.UID == "" && holder.Namespace == pod.Namespace && holder.Pod == pod.Name
		})
	})
}

func (f facts) allWithheldFor(gpus []model.GPU) (shortest time.Duration, ok bool) {
	shortest = withheldLag
	for _, gpu := range gpus {
		length, isWithheld := f.withheldFor[gpu.Name().ID()]
		if !isWithheld {
			return 0, false
		}
		shortest = min(shortest, length)
	}
	return shortest, true
}

// faultOf asks for each container, since a question about the whole pod goes by its newest run.
func (f facts) faultOf(pod watch.Pod) (reason string, isHit bool) {
	for _, container := range pod.Containers {
		query := model.Query{Check: model.Liveness, Who: pod.Ref(container.Name), FailOn: pod.Policy.FailOn, RealOnly: true}
		if verdict := f.judge(query); verdict.Outcome == model.Fail {
			return verdict.Reason, true
		}
	}
	return "", false
}

// isWithheld reports whether a living plugin keeps a GPU back. A dead one offers
// nothing either, but will offer it again when it returns.
func isWithheld(snapshot *model.Snapshot, gpu model.GPU) bool {
	if gpu.Offered != model.Some(false) || snapshot.Sources[model.PodResources].State != model.SourceOK {
		return false
	}
	if snapshot.Plugin.State == model.PluginDown {
		return snapshot.Plugin.WithholdsAll
	}
	return slices.ContainsFunc(snapshot.GPUs, func(other model.GPU) bool { return other.Offered.Value })
}
