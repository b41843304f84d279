package why

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/pending"
)

// A podAnalyzer explains one pod.
type podAnalyzer struct {
	*analyzer
	report
	pod        *corev1.Pod
	node       *corev1.Node // nil if it is not known
	containers []container
	podEvents  []*corev1.Event
	podFaults  []*fault
	// givenLog is the log that the user brought for this pod.
	givenLog string
}

func (az *analyzer) forPod(pod *corev1.Pod) *podAnalyzer {
	p := &podAnalyzer{analyzer: az, pod: pod, node: az.nodes[pod.Spec.NodeName], containers: containersOf(pod)}
	p.podEvents = az.eventsOn(targetOf(pod), pod.UID)
	p.podFaults = p.ownFaults()
	p.givenLog = cmp.Or(az.GivenLog, strings.TrimSpace(az.SavedLogs[pod.Name].Text))
	return p
}

// explainPod goes through a pod's life backwards: how it was ended, how its runs
// ended, and what holds it up now.
func (az *analyzer) explainPod(pod *corev1.Pod) report {
	p := az.forPod(pod)
	if stopped, isPeer := p.stoppedWithGang(); isPeer {
		p.findings = append(p.findings, stopped)
		p.findings = append(p.findings, slices.DeleteFunc(p.termination(), isSymptom)...)
	} else if p.isUnscheduled() {
		p.explainWait()
	} else {
		p.findings = slices.Concat(p.termination(), p.podFailure(), p.startFailures(), p.crashes())
		p.addLiveFindings()
		p.addRelayedSource()
		p.addFailureByAgent()
		p.addProblems()
		p.addStall()
		p.addMisplacement()
		p.ruleOut()
	}
	p.state, p.isWell = p.describe()
	p.sort()
	return p.report
}

func (p *podAnalyzer) explainWait() {
	answer := pending.Explain(p.pod, &p.Objects)
	// No scheduler has seen a manifest, so its silence means nothing.
	isManifest := p.pod.Status.Phase == "" && p.pod.CreationTimestamp.IsZero()
	for _, found := range answer.Findings {
		if found.Pods = []string{fullName(p.pod)}; !isManifest || found.Cause != pending.CauseSilent {
			p.findings = append(p.findings, rankedFinding{Finding: found})
		}
	}
	p.clauses = answer.Clauses
	for _, text := range answer.RuledOut {
		p.ruledOut = append(p.ruledOut, ruling{otherTopic, text})
	}
	if p.Now.IsZero() && len(p.Nodes) == 0 {
		p.unread = append(p.unread, "nodes: not in the file")
	}
	if p.Now.IsZero() && !p.HasAllPods {
		p.unread = append(p.unread, "other namespaces' pods, which may hold what looks free: save them with -A")
	}
}

func (p *podAnalyzer) isUnscheduled() bool {
	status := &p.pod.Status
	if p.pod.Spec.NodeName != "" || p.pod.DeletionTimestamp != nil || len(status.ContainerStatuses)+len(status.InitContainerStatuses) > 0 {
		return false
	}
	if scheduled := capacity.PodCondition(p.pod, corev1.PodScheduled); scheduled.Type != "" {
		return scheduled.Status != corev1.ConditionTrue
	}
	// A pod that was saved in part can show in other ways that it had a node.
	hasLeft := status.Phase != "" && status.Phase != corev1.PodPending || status.Reason != "" || p.givenLog != ""
	return !hasLeft && cluster.Newest(p.podEvents, sandboxReasons...) == nil
}

func (p *podAnalyzer) nodeTrouble(kinds ...corev1.NodeConditionType) []finding.Evidence {
	return conditionsOf(p.node, kinds...)
}

// conditionsOf returns as evidence those of a node's conditions that are True.
func conditionsOf(node *corev1.Node, kinds ...corev1.NodeConditionType) (evidence []finding.Evidence) {
	for _, kind := range kinds {
		if c := capacity.NodeCondition(node, kind); c.Status == corev1.ConditionTrue {
			evidence = append(evidence, evidencef(c.LastTransitionTime.Time, "Node %s has the condition %s: %s", node.Name, kind,
				quote(cmp.Or(c.Message, c.Reason))))
		}
	}
	return evidence
}

// describe says what state the pod is in, for when there is no more to say.
func (p *podAnalyzer) describe() (state string, isWell bool) {
	name, phase := "Pod "+p.pod.Name, p.pod.Status.Phase
	isReady := !slices.ContainsFunc(p.containers, func(c container) bool { return !c.isInit && c.status.Name != "" && !c.status.Ready })
	switch {
	case phase == corev1.PodSucceeded:
		return name + " completed, and nothing shows that it was harmed.", true
	case phase == corev1.PodRunning && isReady:
		return name + " is running and ready, and nothing shows that it is harmed.", true
	case phase == "":
		return name + " has no status, so there is nothing to explain: save it from the cluster, with `kubectl get pod,events,nodes -o yaml`.", false
	case p.isUnscheduled():
		return name + " has no node, and the cause is not known.", false
	case phase == corev1.PodPending:
		return name + " has a node and has not started yet. Nothing shows an error, so the cause is not known; it may only need time.", false
	case phase == corev1.PodRunning:
		return name + " is running but not ready, and the cause is not known.", false
	default:
		return fmt.Sprintf("%s is in the phase %s, and the cause is not known.", name, phase), false
	}
}

// workload returns the pod's outermost known owner, as TYPE/NAME.
func (p *podAnalyzer) workload() string {
	chain := p.ownersOf(p.pod)
	if len(chain) == 0 {
		return "TYPE/NAME"
	}
	top := chain[len(chain)-1]
	return strings.ToLower(top.Kind) + "/" + top.Name
}

// usesGPU counts a pod that reaches the GPUs without asking the kubelet, too.
func (p *podAnalyzer) usesGPU() bool {
	return capacity.AsksForGPU(p.pod) || len(p.podFaults) > 0 || slices.ContainsFunc(p.containers, container.namesDevices)
}

func (c container) namesDevices() bool {
	devices, _ := c.env("NVIDIA_VISIBLE_DEVICES")
	return devices != "" && devices != "void" && devices != "none"
}
