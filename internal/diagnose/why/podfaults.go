package why

import (
	"cmp"
	"regexp"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

// sourceByReason has the Events on a pod whose messages may tell of a fault.
var sourceByReason = map[string]string{"Unhealthy": byProbe, api.ReasonRestarted: byRestart, api.ReasonJobPodFailed: byJobFailure}

// ownFaults returns every report of a fault that hit this pod, or its GPU.
func (p *podAnalyzer) ownFaults() (own []*fault) {
	for _, f := range p.faults {
		if p.isNamedIn(f.who.Container, f.LastSeen) {
			own = append(own, f)
		}
	}
	add := func(source, container, message string, first, last time.Time) {
		if f := p.faultIn(message, source); f != nil {
			f.who.Container.Container, f.FirstSeen, f.LastSeen = cmp.Or(container, f.who.Container.Container), first, last
			f.completeFrom(own)
			own = append(own, f)
		}
	}
	for _, c := range p.containers {
		if ended := c.lastEnd(); ended != nil {
			add(byTermination, c.Name, ended.Message, ended.FinishedAt.Time, ended.FinishedAt.Time)
		}
	}
	for _, event := range p.podEvents {
		if source, ok := sourceByReason[event.Reason]; ok {
			add(source, containerOf(event), event.Message, firstSeen(event), cluster.LastSeen(event))
		}
	}
	if signal := capacity.PodCondition(p.pod, api.PodGangFault); signal.Status == corev1.ConditionTrue {
		age, _ := api.ParseFaultAge(signal.Message)
		at := signal.LastTransitionTime.Add(-age)
		add(byGangSignal, "", signal.Message, at, at)
	}
	// The controller gives a peer the condition too, so that its Job does not count it.
	marked := capacity.PodCondition(p.pod, api.PodGPUFault)
	if _, isOfPeer := api.ParseGangFields(marked.Message); marked.Status == corev1.ConditionTrue && !isOfPeer {
		since := marked.LastTransitionTime.Time
		add(byCondition, "", marked.Message, since, since)
	}
	return append(own, p.unclaimedFaults(own)...)
}

// isNamedIn goes by UID if it can. By name, what came before the pod is a namesake's.
func (p *podAnalyzer) isNamedIn(who api.Container, at time.Time) bool {
	if who.UID != "" && p.pod.UID != "" {
		return who.UID == string(p.pod.UID)
	}
	return who.Pod != "" && who.Pod == p.pod.Name && who.Namespace == p.pod.Namespace && (at.IsZero() || !at.Before(p.pod.CreationTimestamp.Time))
}

// signalAndGPU matches the two names that start a message without fields, as the first
// release's agent writes it: "Xid 31 on GPU 2: …", or "Xid 79 (…) on GPU 5 …".
var signalAndGPU = regexp.MustCompile(
	`(S?Xid \d+|Lost GPU|Failed initialisation|Drill)(?: on (?:GPU|NVSwitch|an unnamed GPU).*?: | \(.*?\) on (?:GPU|NVSwitch|an unnamed GPU))`)

// hitIn reads a probe's or a pod condition's message. If it has no fields, the role and
// the action are the usual ones for its signal.
func hitIn(message string) (hit model.HitFields, hasFields, ok bool) {
	if hit, ok := model.ParseHitFields(message); ok {
		return hit, true, true
	}
	match := signalAndGPU.FindStringSubmatch(message)
	if match == nil {
		return hit, false, false
	}
	hit.Signal, _ = xid.ParseSignal(match[1], model.Xid)
	for _, kind := range []model.FaultKind{model.OffBus, model.InitFailed, model.Pretend} {
		if signal := (model.Signal{Kind: kind}); signal.String() == match[1] {
			hit.Signal = signal
		}
	}
	known := lookUp(hit.Signal)
	hit.Role, hit.Action = usualRole(known), known.Action
	return hit, false, true
}

// faultIn returns the fault that a message of this pod reports, or nil.
func (p *podAnalyzer) faultIn(message, source string) *fault {
	hit, hasFields, ok := hitIn(message)
	if !ok && source != byCondition {
		return nil
	}
	if !hasFields && source == byCondition { // only a victim gets the condition
		hit.Role = model.Victim
	}
	f := &fault{source: source, isRoleAssumed: !hasFields && source != byCondition}
	f.who = api.Involved{Container: api.Container{Namespace: p.pod.Namespace, Pod: p.pod.Name, UID: string(p.pod.UID)}, Role: hit.Role.String()}
	f.who.Container.Container = hit.Container
	f.Node, f.Cause, f.GPU, f.Drill = p.pod.Spec.NodeName, "a GPU fault", hit.GPUUUID, hit.Signal.Kind == model.Pretend
	for _, gpu := range cluster.GPUsNamedIn(message) {
		f.GPU, f.GPUIndex = cmp.Or(f.GPU, gpu.UUID), cmp.Or(f.GPUIndex, gpu.Index.Pointer())
	}
	if !ok {
		return f
	}
	known := lookUp(hit.Signal)
	switch {
	case hit.Role == model.Culprit:
		known.Reach = model.ReachesCulprit
	case hit.Role == model.Victim && hit.Action > known.Action: // the agent's policy takes it for the hardware's fault
		known.Reach = model.ReachesHolders
	}
	known.Action = hit.Action
	setDiagnosis(&f.Incident.Incident, known)
	return f
}

// completeFrom takes the container and the role, where a message gave none, from the
// latest other report of the same fault.
func (f *fault) completeFrom(others []*fault) {
	var same *fault
	for _, other := range others {
		mine, theirs := f.who.Container.Container, other.who.Container.Container
		isSameContainer := mine == "" || theirs == "" || mine == theirs
		isSameHit := len(f.Codes) > 0 && slices.Contains(other.Codes, f.Codes[0]) && isSameContainer
		isClose := other.FirstSeen.Before(f.LastSeen.Add(reportLag)) && f.FirstSeen.Sub(other.LastSeen) < longestHang
		isVictimIfMarked := f.source != byCondition || other.is(model.Victim)
		if isSameHit && isClose && isVictimIfMarked && (same == nil || other.FirstSeen.After(same.FirstSeen)) {
			same = other
		}
	}
	if same == nil {
		return
	}
	f.who.Container.Container = cmp.Or(f.who.Container.Container, same.who.Container.Container)
	if f.isRoleAssumed {
		f.who.Role, f.Reach, f.isRoleAssumed = same.who.Role, same.Reach, same.isRoleAssumed
	}
}

// unclaimedFaults returns the node's faults that name no pod, and yet must have
// hit this one: they cost all holders their work, and it held the GPU.
func (p *podAnalyzer) unclaimedFaults(own []*fault) (faults []*fault) {
	for _, f := range p.faults {
		isFatal := f.Reach == model.ReachesHolders.String() || f.Reach == model.ReachesFabric.String()
		wasThere := f.Node == p.pod.Spec.NodeName && !f.Historic && !f.FirstSeen.Before(p.pod.CreationTimestamp.Time)
		isUnclaimed := f.who.Role == "" && !f.Drill && !f.Switch
		if !isFatal || !wasThere || !isUnclaimed {
			continue
		}
		isKnown := slices.ContainsFunc(own, func(o *fault) bool { return o.GPU == f.GPU && o.Cause == f.Cause })
		if !isKnown && p.holds(f.GPU) {
			claimed := *f
			claimed.who = api.Involved{Container: api.Container{Namespace: p.pod.Namespace, Pod: p.pod.Name}, Role: model.Victim.String()}
			faults = append(faults, &claimed)
		}
	}
	return faults
}
