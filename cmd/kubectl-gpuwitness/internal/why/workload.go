package why

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuwitness/gpuwitness/cmd/kubectl-gpuwitness/internal/capacity"
	"github.com/gpuwitness/gpuwitness/cmd/kubectl-gpuwitness/internal/cluster"
	"github.com/gpuwitness/gpuwitness/cmd/kubectl-gpuwitness/internal/finding"
	"github.com/gpuwitness/gpuwitness/cmd/kubectl-gpuwitness/internal/pending"
	"github.com/gpuwitness/gpuwitness/cmd/kubectl-gpuwitness/internal/show"
)

// explainWorkload explains each of a workload's pods, present or gone, and then
// which of them failed first.
func (in *inquiry) explainWorkload(workload Target) (report, error) {
	pods, family := in.podsOf(workload), in.family(workload)
	if in.GivenLog != "" && len(pods) > 1 {
		return report{}, fmt.Errorf("--logs takes the log of one pod, and %s has %d: ask about that pod", workload, len(pods))
	}
	found := merge(in.explainEach(pods))
	gone := in.goneLeads(family)
	if len(pods)+len(gone)+len(in.events[workload]) == 0 && in.owners[workload] == nil {
		return report{}, ErrNotFound
	}
	job := in.job(workload)
	isComplete := jobCondition(job, batchv1.JobComplete) != nil
	found.leads = append(found.leads, gone...)
	in.age(found.leads, pods, isComplete)
	found.leads = slices.Concat(in.notCreated(family), group(inOrderOfFailure(found.leads)), jobLeads(workload, job))
	found.sort()
	switch name := workload.Kind + " " + workload.Name; {
	case isComplete:
		found.state, found.isWell = name+" completed, and nothing shows that it was harmed.", true
	case len(pods) == 0:
		found.state, found.isWell = name+" has no pods, and nothing says why. It may be scaled to zero, or suspended.", false
	case found.isWell:
		found.state = fmt.Sprintf("%s has %s, and nothing shows that any is harmed.", name, show.Count(len(pods), "pod"))
	}
	if len(pods) == 0 && len(gone) == 0 && !in.CouldNotRead(cluster.Events) {
		found.ruledOut = append(found.ruledOut, "A GPU fault: none that is known hit its pods.")
	}
	return found, nil
}

// age puts in the past the failures that a workload has got over: those before its
// latest spell of trouble, and all if its pods have since settled.
func (in *inquiry) age(leads []lead, pods []*corev1.Pod, isComplete bool) {
	var times []time.Time
	for _, l := range leads {
		if l.standing == current && !l.at.IsZero() {
			times = append(times, l.at)
		}
	}
	isOver := isComplete
	for _, pod := range pods {
		if !capacity.IsFinished(pod) {
			times = append(times, pod.CreationTimestamp.Time)
			isOver = isOver || in.now.Sub(pod.CreationTimestamp.Time) > settled
		}
	}
	slices.SortFunc(times, func(a, b time.Time) int { return b.Compare(a) })
	var began time.Time
	for i, at := range times {
		if i > 0 && began.Sub(at) > longestHang {
			break
		}
		began = at
	}
	isFinished := func(l lead) bool {
		namespace, name, _ := strings.Cut(l.Pods[0], "/")
		pod := in.pods[Target{kindPod, namespace, name}]
		return pod == nil || capacity.IsFinished(pod) || l.fault != nil && l.fault.who.UID != "" && l.fault.who.UID != string(pod.UID)
	}
	isStillBroken := slices.ContainsFunc(leads, func(l lead) bool { return l.standing == current && !isFinished(l) })
	for i, l := range leads {
		isOld := l.at.Before(began) && !l.at.IsZero() || isOver && !isStillBroken && (isComplete || in.now.Sub(l.at) > longestHang)
		if l.standing == current && isOld && isFinished(l) && l.Cause != causeFalselyComplete {
			leads[i].standing = past
		}
	}
}

// inOrderOfFailure puts first the pod that failed first, and folds into it those
// that only followed.
func inOrderOfFailure(leads []lead) []lead {
	// A GPU fault beats an exit that is dated just before it: the nodes' clocks differ.
	brokeAt := func(l lead) time.Time {
		if l.fault != nil {
			return l.at.Add(-lag)
		}
		return l.at
	}
	// Each pod's findings stay in their own order, so only its first takes part.
	var firsts, rest []lead
	seen := map[string]bool{}
	for _, l := range leads {
		if l.standing == current && !seen[l.Pods[0]] {
			firsts, seen[l.Pods[0]] = append(firsts, l), true
		} else {
			rest = append(rest, l)
		}
	}
	slices.SortStableFunc(firsts, func(a, b lead) int {
		return cmp.Or(compareFalseFirst(isSymptom(a), isSymptom(b)), compareFalseFirst(a.at.IsZero() && a.Layer != finding.Hardware, b.at.IsZero() && b.Layer != finding.Hardware), brokeAt(a).Compare(brokeAt(b)))
	})
	if len(firsts) < 2 {
		return append(firsts, rest...)
	}
	// An exit that says nothing is a cause only if nothing better came close behind it.
	if i := slices.IndexFunc(firsts, func(l lead) bool { return !l.mayFollow }); i > 0 && firsts[i].at.Sub(firsts[0].at) < time.Minute {
		firsts[0], firsts[i] = firsts[i], firsts[0]
	}
	first, kept := firsts[0], []lead{}
	var followers []string
	for _, l := range firsts[1:] {
		isSoonAfter := first.at.IsZero() && isSymptom(l) || !first.at.IsZero() && !l.at.Before(first.at.Add(-time.Minute)) && (isSymptom(l) || l.at.Sub(first.at) < longestHang)
		if !l.mayFollow || !isSoonAfter || l.Cause == first.Cause {
			kept = append(kept, l)
			continue
		}
		const mostShown = 8
		if followers = append(followers, l.Pods[0]); len(followers) <= mostShown {
			first.Evidence = append(slices.Clip(first.Evidence), fact(l.at, "Pod %s followed (%s).", l.Pods[0], l.Cause))
		}
	}
	if len(followers) > 0 {
		first.Summary += fmt.Sprintf(" It failed first, and %s only followed.", show.Count(len(followers), "other pod"))
	} else if len(kept) > 0 && !first.at.IsZero() && kept[0].at.After(first.at) {
		first.Summary += " It failed first."
	}
	return slices.Concat([]lead{first}, kept, rest)
}

// isSymptom tells the ends that need another pod to have failed, or somebody to have stopped this one.
func isSymptom(l lead) bool {
	return slices.Contains([]string{ncclPeerLost.cause, ncclTimeout.cause, "terminated", "terminating"}, l.Cause)
}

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

func (in *inquiry) notCreated(family []Target) (leads []lead) {
	var owners []corev1.ObjectReference
	for _, member := range family {
		owners = append(owners, corev1.ObjectReference{Kind: member.Kind, Namespace: member.Namespace, Name: member.Name, UID: in.uidOf(member)})
	}
	for _, found := range pending.NotCreated(owners, &in.Objects) {
		leads = append(leads, lead{Finding: found})
	}
	return leads
}

func (in *inquiry) job(workload Target) *batchv1.Job {
	for i, job := range in.Jobs {
		if workload == (Target{"Job", job.Namespace, job.Name}) {
			return &in.Jobs[i]
		}
	}
	return nil
}

func jobCondition(job *batchv1.Job, kind batchv1.JobConditionType) *batchv1.JobCondition {
	for i := 0; job != nil && i < len(job.Status.Conditions); i++ {
		if c := &job.Status.Conditions[i]; c.Type == kind && c.Status == corev1.ConditionTrue {
			return c
		}
	}
	return nil
}

// jobLeads says what the Job itself has to say. It comes after what its pods do.
func jobLeads(workload Target, job *batchv1.Job) []lead {
	var found finding.Finding
	condition := cmp.Or(jobCondition(job, batchv1.JobFailed), jobCondition(job, batchv1.JobSuspended))
	switch {
	case condition == nil:
		return nil
	case condition.Type == batchv1.JobSuspended:
		found = finding.Finding{Layer: finding.Scheduler, Cause: "job-suspended", Summary: "Job " + job.Name + " is suspended, so it has no pods.", Fix: []string{
			"# If a queue such as Kueue holds it, ask the queue. Otherwise:",
			show.Shell("kubectl", "-n", workload.Namespace, "patch", "job", job.Name, "-p", `{"spec":{"suspend":false}}`),
		}}
	case condition.Reason == batchv1.JobReasonDeadlineExceeded:
		found = finding.Finding{Layer: finding.Application, Cause: "job-deadline-exceeded", Summary: "Job " + job.Name + " ran for longer than its activeDeadlineSeconds, and its pods were deleted.", Fix: []string{
			"# Raise activeDeadlineSeconds, which also counts the wait for a node, and create the Job again.",
		}}
	default:
		found = finding.Finding{Layer: finding.Application, Cause: "job-failed", Summary: "Job " + job.Name + " has failed, and will not try again.", Fix: []string{
			"# Create it again once the cause is fixed. With restartPolicy: Never, its failed pods and their logs are kept.",
		}}
	}
	found.Evidence = []finding.Evidence{fact(condition.LastTransitionTime.Time, "The Job has the condition %s (%s): %s", condition.Type, condition.Reason, quote(condition.Message))}
	return []lead{{Finding: found}}
}
