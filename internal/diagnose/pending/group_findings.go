package pending

import (
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
)

// CauseGangWaiting is the cause for a pod that waits only because others of its gang do not fit.
const CauseGangWaiting = "gang-waiting"

// groupWordings are those of Kueue, Volcano, KAI and the coscheduling plugin, with causes before their symptoms.
var groupWordings = []struct {
	pattern *regexp.Regexp
	cause   string
	// says has the group, and then its queue, as blanks.
	says, advice string
}{
	{
		regexp.MustCompile(`(?i)queue \S* ?(doesn't exist|does not exist|not found|is inactive|is stopped|is not open|is closed)|QueueDoesNotExist|` +
			`doesn't match ClusterQueue selector|unavailable in ClusterQueue`),
		"queue-unusable", "%[1]s cannot be admitted: %[2]s is missing, stopped, or not set up for it. Waiting will not help.",
		"Correct the queue's name, or repair the queue",
	},
	{
		regexp.MustCompile(`> maximum capacity|insufficient quota for`),
		"queue-quota", "%[1]s asks for more than the whole quota of %[2]s. Waiting will not help.",
		"Ask for less, or have the quota raised",
	},
	{
		regexp.MustCompile(`(?i)insufficient unused quota|borrowing limit|resource quota insufficient|queue \S* ?is overused|over ?quota|allowable limit|OverLimit`),
		"queue-quota", "%[1]s waits for quota in %[2]s, however many GPUs are free.",
		"Wait for the queue's other work to end, ask for less, or have the quota raised",
	},
	{
		regexp.MustCompile(`(?i)not enough valid tasks|NotEnoughTasks|not ready for scheduling|cannot find enough sibling pods|fewer runnable pods`),
		"gang-incomplete", "%[1]s has fewer pods than its minimum, so none of them is placed.",
		"Find out why the other pods were not created, or lower the group's minMember",
	},
	{
		regexp.MustCompile(`(?i)pod ?group is not ready|in gang unschedulable|minAvailable|for gang scheduling|can possibly be assigned|rejected by Coscheduling|` +
			`optimistic rejection|rejected in Unreserve|resource in cluster is overused`),
		CauseGangWaiting, "%[1]s is placed whole or not at all, and there is no room for all of its pods, or %[2]s has not let it in.",
		"The group's status and Events say what its pods lack",
	},
}

// explain is false if nothing that is said of the group is about a queue or a gang.
func (g podGroup) explain() (finding.Finding, bool) {
	subject, queue := "The pod's group", "its queue"
	if g.name != "" {
		subject = "The " + g.kind.Kind + " " + g.name
	}
	if g.queue != "" {
		queue = "the queue " + g.queue
	}
	for _, wording := range groupWordings {
		if slices.ContainsFunc(g.said, func(said finding.Evidence) bool { return wording.pattern.MatchString(said.Text) }) {
			found := scheduler(wording.cause, wording.says, subject, queue)
			found.Evidence, found.Fix = g.said, g.commands(wording.advice)
			return found, true
		}
	}
	if g.kind != cluster.KueueWorkload || len(g.said) == 0 {
		return finding.Finding{}, false
	}
	found := scheduler("queue-waiting", "%s waits in %s, and Kueue has not admitted it.", subject, queue)
	found.Evidence, found.Fix = g.said, g.commands("The Workload's status says what it waits for")
	return found, true
}

// commands shows the group and its queue.
func (g podGroup) commands(advice string) []string {
	steps := []string{"# " + advice + ":"}
	if g.name == "" {
		return append(steps, kubectl("describe", "podgroups", "-n", g.namespace))
	}
	steps = append(steps, kubectl("describe", "-n", g.namespace, strings.ToLower(g.kind.Kind)+"s."+g.kind.Group+"/"+g.name))
	switch g.kind {
	case cluster.KueueWorkload:
		steps = append(steps, kubectl("get", "localqueues.kueue.x-k8s.io", "-n", g.namespace), kubectl("describe", "clusterqueues.kueue.x-k8s.io"))
	case cluster.VolcanoPodGroup, cluster.KAIPodGroup:
		if queues := "queues." + g.kind.Group; g.queue == "" {
			steps = append(steps, kubectl("get", queues))
		} else {
			steps = append(steps, kubectl("describe", queues+"/"+g.queue))
		}
	}
	return steps
}

// Queued says why a queue holds back a workload, which then has no pods. The owners are as for NotCreated.
func Queued(owners []corev1.ObjectReference, objects *cluster.Objects) (findings []finding.Finding) {
	for _, group := range groupsOwnedBy(owners, objects) {
		if found, ok := group.explain(); ok {
			findings = append(findings, found)
		}
	}
	return deduplicate(findings)
}

// withGroup puts what holds back the pod's group in place of the findings that only relay it.
// A queue comes before any node. A gang comes after what keeps this very pod from every node.
func (a *analyzer) withGroup(findings []finding.Finding, ranked ranking) []finding.Finding {
	group := a.podGroup()
	found, ok := group.explain()
	onlyRelays := func(other finding.Finding) bool {
		return other.Cause == causeRefused || other.Cause == CauseSilent || other.Cause == causeFitsNow
	}
	if !ok {
		if i := slices.IndexFunc(findings, onlyRelays); i >= 0 && group.name != "" {
			findings[i].Evidence = append(findings[i].Evidence, group.said...)
			findings[i].Fix = append(group.commands("Its group and its queue may say more"), findings[i].Fix...)
		}
		return findings
	}
	findings = slices.DeleteFunc(findings, onlyRelays)
	if found.Cause != CauseGangWaiting {
		return slices.Insert(findings, 0, found)
	}
	if len(ranked.feasible) > 0 && a.objects.HasAllPods {
		found.Evidence = append(found.Evidence, facts("This pod alone would fit on %s.", nodeNames(ranked.feasible))...)
	}
	return append(findings, found)
}
