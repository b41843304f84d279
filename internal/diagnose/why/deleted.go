package why

import (
	"cmp"
	"maps"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
)

var createdPod = regexp.MustCompile(`^(?:Created pod: |create Pod )([a-z0-9.-]+)`)

// deletedPodFindings explains the pods of a workload that no longer exist, as far as their
// faults and Events are on record.
func (az *analyzer) deletedPodFindings(family []Target) (findings []rankedFinding) {
	workload := family[0]
	created := az.metaOf(workload).CreationTimestamp.Time
	isMember := map[string]bool{}
	for _, member := range family {
		isMember[member.Kind+"/"+member.Name] = true
		for _, event := range az.eventsOn(member, az.metaOf(member).UID) {
			if match := createdPod.FindStringSubmatch(event.Message); match != nil {
				isMember[match[1]] = true
			}
		}
	}
	type deletedPod struct{ name, uid string }
	var gone []deletedPod
	for _, f := range az.faults {
		who := f.who
		isOwn := who.Namespace == workload.Namespace && (isMember[who.Owner] || isMember[who.Pod] || az.wasChild(who.Owner, workload))
		isOfEarlierWorkload := !f.LastSeen.IsZero() && f.LastSeen.Before(created)
		if !isOwn || isOfEarlierWorkload || !f.lostWork() {
			continue
		}
		if pod := az.pods[Target{kindPod, who.Namespace, who.Pod}]; pod == nil || !az.forPod(pod).isNamedIn(who.Container, f.LastSeen) {
			gone = append(gone, deletedPod{who.Pod, who.UID})
		}
	}
	for _, node := range slices.Sorted(maps.Keys(az.problems)) {
		for _, pr := range az.problems[node] {
			for _, who := range pr.Containers {
				isOwn := who.Namespace == workload.Namespace && (isMember[who.Owner] || isMember[who.Pod]) && (pr.lasts() || pr.Until.After(created))
				if isOwn && pr.cause() == causeNICDown && az.pods[Target{kindPod, who.Namespace, who.Pod}] == nil {
					gone = append(gone, deletedPod{who.Pod, who.UID})
				}
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(isMember)) {
		target := Target{kindPod, workload.Namespace, name}
		if az.pods[target] == nil && cluster.Newest(az.events[target], endReasons...) != nil {
			gone = append(gone, deletedPod{name: name})
		}
	}
	gone = distinct(gone)
	for _, pod := range gone {
		isKnownByUID := pod.uid == "" && slices.ContainsFunc(gone, func(other deletedPod) bool { return other.name == pod.name && other.uid != "" })
		if !isKnownByUID {
			findings = append(findings, az.explainDeleted(Target{kindPod, workload.Namespace, pod.name}, pod.uid).findings...)
		}
	}
	// Of pods that took the same name in turn, the latest speaks first.
	slices.SortStableFunc(findings, func(a, b rankedFinding) int { return b.at.Compare(a.at) })
	return findings
}

// wasChild guesses by name whether a Job that is gone belonged to a workload that makes Jobs.
func (az *analyzer) wasChild(owner string, workload Target) bool {
	name, isJob := strings.CutPrefix(owner, "Job/")
	rest, isPrefixed := strings.CutPrefix(name, workload.Name+"-")
	if !isJob || !isPrefixed || az.owners[Target{"Job", workload.Namespace, name}] != nil {
		return false
	}
	return workload.Kind == "CronJob" && strings.Trim(rest, "0123456789") == "" || workload.Kind == "JobSet" && generated.MatchString(rest)
}

// endReasons are the Events that say how a pod was ended.
var endReasons = []string{"Evicted", "Preempted", "UnexpectedAdmissionError", "TopologyAffinityError"}

// explainDeleted explains a pod that no longer exists.
func (az *analyzer) explainDeleted(target Target, uid string) report {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: target.Namespace, Name: target.Name, UID: types.UID(uid)}}
	p := az.forPod(pod)
	p.state = "Pod " + pod.Name + " is gone, and its Events do not say why."
	faults := slices.DeleteFunc(p.podFaults, func(f *fault) bool { return !f.lostWork() })
	if len(faults) > 0 {
		last := slices.MaxFunc(faults, func(a, b *fault) int { return a.FirstSeen.Compare(b.FirstSeen) })
		faults = slices.DeleteFunc(faults, func(f *fault) bool { return last.FirstSeen.Sub(f.FirstSeen) > longestHang })
		slices.SortStableFunc(faults, func(a, b *fault) int { return cmp.Compare(b.weight(), a.weight()) })
		pod.Spec.NodeName = faults[0].Node
		c := container{Container: &corev1.Container{Name: faults[0].who.Container.Container}}
		p.findings = p.withPattern(p.blame(c, faults))
	} else if stopped, isPeer := p.stoppedWithGang(); isPeer {
		p.findings = []rankedFinding{stopped}
	} else if event := cluster.Newest(p.podEvents, endReasons...); event != nil {
		pod.Spec.NodeName, pod.Status.Reason = event.Source.Host, event.Reason
		p.findings = p.podFailure()
		for i := range p.findings {
			p.findings[i].at = cluster.LastSeen(event)
		}
	} else if outage := p.lastOutage(); outage != nil {
		pod.Spec.NodeName = outage.node
		p.findings = []rankedFinding{p.onProblem(outage, run{end: outage.Since, isOver: true}, true)}
	}
	for i := range p.findings {
		rf := &p.findings[i]
		rf.Summary += " The pod is gone."
		rf.Fix = slices.DeleteFunc(rf.Fix, func(step string) bool { return isAboutMoving(step) || strings.Contains(step, " logs ") })
	}
	return p.report
}
