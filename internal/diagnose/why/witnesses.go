package why

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

var (
	// probeReason is "Xid 31 on GPU 2: GPU memory page fault. …".
	probeReason = regexp.MustCompile(`(S?Xid \d+|Lost GPU|Failed initialisation|Drill) on ((?:GPU|NVSwitch|an unnamed GPU).*?): (.+?)\.(?: |$)`)
	// conditionMessage is "Xid 79 (…) on GPU 5 GPU-… hit container trainer. …".
	conditionMessage = regexp.MustCompile(`^(.+?) on ((?:GPU|NVSwitch|an unnamed GPU).*?) hit container ([a-z0-9-]*)`)
	gpuIndex         = regexp.MustCompile(`\bGPU (\d+)\b`)
	gpuUUID          = regexp.MustCompile(`\bGPU-[0-9a-fA-F][0-9a-fA-F-]{7,}`)
)

// ownFaults returns every account of a fault that hit this pod, or its GPU.
func (p *podCase) ownFaults() (own []*fault) {
	for _, f := range p.faults {
		if p.isNamedIn(f.who.Container, f.LastSeen) {
			own = append(own, f)
		}
	}
	for _, c := range p.containers {
		if ended := c.lastEnd(); ended != nil {
			own = append(own, p.fromProbe(c.Name, ended.Message, byTermination, ended.FinishedAt.Time, ended.FinishedAt.Time)...)
		}
	}
	for _, event := range p.podEvents {
		if event.Reason == "Unhealthy" {
			own = append(own, p.fromProbe(containerOf(event), event.Message, byProbe, firstSeen(event), lastSeen(event))...)
		}
	}
	if marked := p.condition(api.PodGPUFault); marked != nil && marked.Status == corev1.ConditionTrue {
		own = append(own, p.fromCondition(marked))
	}
	return append(own, p.unclaimedFaults(own)...)
}

// isNamedIn goes by UID if it can. By name, what came before the pod is a namesake's.
func (p *podCase) isNamedIn(who api.Container, at time.Time) bool {
	if who.UID != "" && p.pod.UID != "" {
		return who.UID == string(p.pod.UID)
	}
	return who.Pod != "" && who.Pod == p.pod.Name && who.Namespace == p.pod.Namespace && (at.IsZero() || !at.Before(p.pod.CreationTimestamp.Time))
}

func (p *podCase) newFault(container, cause, gpu, words string) *fault {
	f := &fault{who: api.Involved{Container: api.Container{Namespace: p.pod.Namespace, Pod: p.pod.Name, UID: string(p.pod.UID), Container: container}}}
	f.Node, f.Cause, f.GPU = p.pod.Spec.NodeName, cause, gpuUUID.FindString(words)
	if index := gpuIndex.FindStringSubmatch(gpu); index != nil {
		number, _ := strconv.Atoi(index[1])
		f.GPUIndex = &number
	}
	fillFromCatalog(&f.Incident.Incident, words)
	f.who.Role = roleIn(&f.Incident.Incident, words).String()
	return f
}

func (p *podCase) fromProbe(container, words, witness string, first, last time.Time) []*fault {
	match := probeReason.FindStringSubmatch(words)
	if match == nil {
		return nil
	}
	f := p.newFault(container, fmt.Sprintf("%s (%s)", match[1], match[3]), match[2], words)
	f.witness, f.FirstSeen, f.LastSeen, f.Drill = witness, first, last, match[1] == "Drill"
	return []*fault{f}
}

func (p *podCase) fromCondition(marked *corev1.PodCondition) *fault {
	f := &fault{}
	if match := conditionMessage.FindStringSubmatch(marked.Message); match != nil {
		f = p.newFault(match[3], match[1], match[2], marked.Message)
	} else {
		f.Node, f.Cause, f.who.Namespace, f.who.Pod = p.pod.Spec.NodeName, "a GPU fault", p.pod.Namespace, p.pod.Name
	}
	f.who.Role, f.witness = model.Victim.String(), "the pod's condition "+api.PodGPUFault
	f.FirstSeen, f.LastSeen = marked.LastTransitionTime.Time, marked.LastTransitionTime.Time
	return f
}

// unclaimedFaults returns the node's faults that name no pod, and yet must have
// hit this one: they cost all holders their work, and it held the GPU.
func (p *podCase) unclaimedFaults(own []*fault) (faults []*fault) {
	for _, f := range p.faults {
		isFatal := f.Reach == model.ReachesHolders.String() || f.Reach == model.ReachesFabric.String()
		if f.who.Role != "" || !isFatal || f.Node != p.pod.Spec.NodeName || f.Historic || f.Drill || f.Switch || f.FirstSeen.Before(p.pod.CreationTimestamp.Time) {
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
