package why

import (
	"cmp"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

var createdPod = regexp.MustCompile(`^(?:Created pod: |create Pod )([a-z0-9.-]+)`)

// goneLeads explains the pods of a workload that are no more, as far as their
// faults and Events are on record.
func (in *inquiry) goneLeads(family []Target) (leads []lead) {
	workload := family[0]
	var born time.Time
	if meta := in.owners[workload]; meta != nil {
		born = meta.CreationTimestamp.Time
	}
	isMember := map[string]bool{}
	for _, member := range family {
		isMember[member.Kind+"/"+member.Name] = true
		for _, event := range in.eventsOn(member, in.uidOf(member)) {
			if match := createdPod.FindStringSubmatch(event.Message); match != nil {
				isMember[match[1]] = true
			}
		}
	}
	type gonePod struct{ name, uid string }
	var gone []gonePod
	for _, f := range in.faults {
		who := f.who
		if who.Namespace != workload.Namespace || !f.isHarm() || f.LastSeen.Before(born) && !f.LastSeen.IsZero() || !isMember[who.Owner] && !isMember[who.Pod] && !in.wasChild(who.Owner, workload) {
			continue
		}
		if pod := in.pods[Target{kindPod, who.Namespace, who.Pod}]; pod == nil || !in.newCase(pod).isNamedIn(who.Container, f.LastSeen) {
			gone = append(gone, gonePod{who.Pod, who.UID})
		}
	}
	for _, name := range slices.Sorted(maps.Keys(isMember)) {
		target := Target{kindPod, workload.Namespace, name}
		if in.pods[target] == nil && newest(in.events[target], goneReasons...) != nil {
			gone = append(gone, gonePod{name: name})
		}
	}
	gone = distinct(gone)
	for _, pod := range gone {
		isKnownByUID := pod.uid == "" && slices.ContainsFunc(gone, func(other gonePod) bool { return other.name == pod.name && other.uid != "" })
		if !isKnownByUID {
			leads = append(leads, in.explainGone(Target{kindPod, workload.Namespace, pod.name}, pod.uid).leads...)
		}
	}
	// Of pods that took the same name in turn, the latest speaks first.
	slices.SortStableFunc(leads, func(a, b lead) int { return b.at.Compare(a.at) })
	return leads
}

// wasChild guesses by name whether a Job that is gone belonged to a workload that makes Jobs.
func (in *inquiry) wasChild(owner string, workload Target) bool {
	name, isJob := strings.CutPrefix(owner, "Job/")
	rest, isPrefixed := strings.CutPrefix(name, workload.Name+"-")
	if !isJob || !isPrefixed || in.owners[Target{"Job", workload.Namespace, name}] != nil {
		return false
	}
	return workload.Kind == "CronJob" && strings.Trim(rest, "0123456789") == "" || workload.Kind == "JobSet" && generated.MatchString(rest)
}

func (in *inquiry) uidOf(object Target) types.UID {
	if meta := in.owners[object]; meta != nil {
		return meta.UID
	}
	return ""
}

// goneReasons are the Events that say how a pod was ended.
var goneReasons = []string{"Evicted", "Preempted", "UnexpectedAdmissionError", "TopologyAffinityError"}

// explainGone explains a pod that no longer exists.
func (in *inquiry) explainGone(target Target, uid string) report {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: target.Namespace, Name: target.Name, UID: types.UID(uid)}}
	p := in.newCase(pod)
	p.state = "Pod " + pod.Name + " is gone, and its Events do not say why."
	faults := slices.DeleteFunc(p.podFaults, func(f *fault) bool { return !f.isHarm() })
	if len(faults) > 0 {
		last := slices.MaxFunc(faults, func(a, b *fault) int { return a.FirstSeen.Compare(b.FirstSeen) })
		faults = slices.DeleteFunc(faults, func(f *fault) bool { return last.FirstSeen.Sub(f.FirstSeen) > longestHang })
		slices.SortStableFunc(faults, func(a, b *fault) int { return cmp.Compare(b.weight(), a.weight()) })
		pod.Spec.NodeName = faults[0].Node
		c := container{Container: &corev1.Container{Name: faults[0].who.Container.Container}}
		p.leads = p.withPattern(p.blame(c, faults))
	} else if event := newest(p.podEvents, goneReasons...); event != nil {
		pod.Spec.NodeName, pod.Status.Reason = event.Source.Host, event.Reason
		p.leads = p.podFailure()
		for i := range p.leads {
			p.leads[i].at = lastSeen(event)
		}
	}
	for i := range p.leads {
		l := &p.leads[i]
		l.Summary += " The pod is gone."
		l.Fix = slices.DeleteFunc(l.Fix, func(step string) bool { return isAboutMoving(step) || strings.Contains(step, " logs ") })
	}
	return p.report
}
