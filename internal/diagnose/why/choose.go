package why

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// ErrNotFound says that neither the target nor any trace of it is known.
var ErrNotFound = errors.New("not found")

var errLogOfNode = errors.New("--logs takes a container's log, so ask about its pod; `gpuwitness scan` reads a node's kernel log")

// shortNames are kubectl's, for the kinds that own pods.
var shortNames = map[string]string{"po": "pod", "deploy": "deployment", "rs": "replicaset", "sts": "statefulset", "ds": "daemonset", "cj": "cronjob", "rc": "replicationcontroller"}

func isNodeType(typeName string) bool {
	return slices.Contains([]string{"no", "node", "nodes"}, typeName)
}

// findTarget returns the target that TYPE/NAME stands for among saved objects. An empty
// namespace stands for any.
func findTarget(typeName, namespace, name string, facts *Facts) (Target, error) {
	if isNodeType(typeName) {
		return Target{Kind: kindNode, Name: name}, nil
	}
	az := newAnalyzer(facts)
	known := slices.Concat(slices.Collect(maps.Keys(az.owners)), slices.Collect(maps.Keys(az.events)))
	for _, pod := range az.pods {
		for _, owner := range az.ownersOf(pod) {
			known = append(known, Target{owner.Kind, pod.Namespace, owner.Name})
		}
	}
	word, _, _ := strings.Cut(strings.ToLower(typeName), ".")
	matches := distinct(slices.DeleteFunc(known, func(t Target) bool {
		isKind := slices.Contains([]string{word, shortNames[word], strings.TrimSuffix(word, "s")}, strings.ToLower(t.Kind))
		return !isKind || t.Name != name || namespace != "" && t.Namespace != namespace
	}))
	switch len(matches) {
	case 0:
		return Target{}, ErrNotFound
	case 1:
		return matches[0], nil
	}
	namespaces := show.Each(matches, func(match Target) string { return match.Namespace })
	slices.Sort(namespaces)
	return Target{}, fmt.Errorf("%s is in more than one namespace (%s): choose one with -n", name, show.Some(namespaces, 5))
}

// explainNamed explains a pod, or what is left of it.
func (az *analyzer) explainNamed(target Target) (report, error) {
	if pod := az.pods[target]; pod != nil {
		return az.explainPod(pod), nil
	}
	uid := ""
	if events := az.events[target]; len(events) > 0 {
		uid = string(events[len(events)-1].InvolvedObject.UID)
	}
	found := az.explainDeleted(target, uid)
	if len(found.findings) == 0 && len(az.events[target]) == 0 {
		return report{}, ErrNotFound
	}
	return found, nil
}

// mostExamined bounds the work on a file or a workload with very many waiting pods,
// each of which is set against every node.
const mostExamined = 20

// explainEach explains pods. Of the waiting pods of one owner, one stands for all.
func (az *analyzer) explainEach(pods []*corev1.Pod) []report {
	reports := make([]report, len(pods))
	alike := map[string]int{}
	for i, pod := range pods {
		key := az.waitingKey(pod)
		first, isKnown := alike[key]
		switch {
		case key != "" && isKnown:
			reports[i] = reports[first]
			reports[i].findings = slices.Clone(reports[first].findings)
			for j := range reports[i].findings {
				reports[i].findings[j].Pods = []string{fullName(pod)}
			}
		case key != "" && len(alike) >= mostExamined:
			reports[i] = report{state: "Pod " + pod.Name + " has no node.", unread: []string{fmt.Sprintf("waiting pods beyond the first %d kinds: ask about one by name", mostExamined)}}
		default:
			reports[i] = az.explainPod(pod)
			if key != "" {
				alike[key] = i
			}
		}
	}
	return reports
}

// waitingKey is the same for unscheduled pods that wait for the same reason, and empty for others.
func (az *analyzer) waitingKey(pod *corev1.Pod) string {
	if pod.Spec.NodeName != "" {
		return ""
	}
	scheduled, owner := capacity.PodCondition(pod, corev1.PodScheduled), parent(&pod.ObjectMeta)
	switch {
	case !az.forPod(pod).isUnscheduled():
		return ""
	case scheduled.Type == "" || owner == nil:
		return fullName(pod)
	default:
		return strings.Join([]string{pod.Namespace, owner.Kind, owner.Name, scheduled.Message}, "\n")
	}
}

// explainTroubled explains the pods of a file that are worst off. The others are
// often there only because they hold the GPUs.
func (az *analyzer) explainTroubled(namespace string) (report, error) {
	pods := slices.SortedFunc(maps.Values(az.pods), byName)
	pods = slices.DeleteFunc(pods, func(pod *corev1.Pod) bool { return namespace != "" && pod.Namespace != namespace })
	if len(pods) == 0 {
		return report{}, ErrNotFound
	}
	if len(pods) == 1 {
		return az.explainPod(pods[0]), nil
	}
	// A log is of one pod, so first find which.
	log := az.GivenLog
	az.GivenLog = ""
	pods, reports := worstOff(pods, az.explainEach(pods))
	if az.GivenLog = log; log != "" {
		if len(pods) > 1 {
			return report{}, fmt.Errorf("the log may be of any of %d pods (%s): name one, as in `why %s -f FILE --logs FILE`", len(pods),
				show.Some(show.Each(pods, (*corev1.Pod).GetName), 3), pods[0].Name)
		}
		return az.explainPod(pods[0]), nil
	}
	if len(pods) == 1 {
		return reports[0], nil
	}
	if workload, ok := az.commonWorkload(pods); ok && reports[0].relevance() < advice {
		return az.explainWorkload(workload)
	}
	merged := merge(reports)
	merged.findings = group(merged.findings)
	if merged.isWell {
		merged.state = fmt.Sprintf("Nothing shows that any of the %d pods is harmed.", len(pods))
	}
	return merged, nil
}

// worstOff keeps the pods whose trouble is most current. Those that want a GPU come first,
// and so a crashing device plugin comes after the pod that waits for it.
func worstOff(pods []*corev1.Pod, reports []report) (keptPods []*corev1.Pod, kept []report) {
	worst := fine
	for i := range reports {
		worst = min(worst, reports[i].relevance())
	}
	for _, wantsGPU := range []bool{true, false} {
		for i, pod := range pods {
			if reports[i].relevance() == worst && capacity.AsksForGPU(pod) == wantsGPU {
				keptPods, kept = append(keptPods, pod), append(kept, reports[i])
			}
		}
	}
	return keptPods, kept
}

func (az *analyzer) commonWorkload(pods []*corev1.Pod) (Target, bool) {
	chain := az.ownersOf(pods[0])
	if len(chain) == 0 {
		return Target{}, false
	}
	top := chain[len(chain)-1]
	workload := Target{top.Kind, pods[0].Namespace, top.Name}
	return workload, top.Kind != kindPod && !slices.ContainsFunc(pods, func(pod *corev1.Pod) bool {
		return pod.Namespace != workload.Namespace || !az.leadsTo(az.ownersOf(pod), workload)
	})
}

// merge joins the reports of several pods. It keeps the clauses of the first that
// has any, and what was ruled out for every one.
func merge(reports []report) report {
	merged := report{isWell: true}
	for i, r := range reports {
		merged.findings, merged.unread = append(merged.findings, r.findings...), append(merged.unread, r.unread...)
		if len(merged.clauses) == 0 {
			merged.clauses = r.clauses
		}
		if merged.isWell && !r.isWell {
			merged.state, merged.isWell = r.state, false
		}
		if i == 0 {
			merged.ruledOut = slices.Clone(r.ruledOut)
		}
		merged.ruledOut = slices.DeleteFunc(merged.ruledOut, func(ruled ruling) bool { return !slices.Contains(r.ruledOut, ruled) })
	}
	merged.sort()
	return merged
}

// group makes one finding of those that say the same of several pods.
func group(findings []rankedFinding) (grouped []rankedFinding) {
	places := map[string]int{}
	for _, rf := range findings {
		key := rf.Cause + rf.detail
		if rf.Layer == model.LayerHardware && len(rf.Fix) > 0 {
			key += rf.Fix[0] // each node needs its own repair
		}
		if place, ok := places[key]; ok {
			grouped[place].Pods = append(grouped[place].Pods, rf.Pods...)
			continue
		}
		rf.Pods = slices.Clone(rf.Pods)
		places[key], grouped = len(grouped), append(grouped, rf)
	}
	for i := range grouped {
		rf := &grouped[i]
		if rf.Pods = distinct(rf.Pods); len(rf.Pods) > 1 {
			rf.Evidence = append(slices.Clip(rf.Evidence), evidencef(time.Time{}, "The same cause goes for %s.", show.Some(rf.Pods[1:], 5)))
		}
	}
	return grouped
}
