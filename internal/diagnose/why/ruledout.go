package why

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A topic is something that can be ruled out.
type topic int

const (
	otherTopic topic = iota
	scheduling
	theNode
	theNetwork
	gpuFault
	hostMemory
	aProbe
	knownError
)

// isNamedBy reports whether a finding blames the topic, which then cannot be ruled out beside it.
func (t topic) isNamedBy(rf rankedFinding) bool {
	switch t {
	case scheduling:
		return rf.Layer == model.LayerScheduler
	case theNode:
		isKubelets := rf.Layer == model.LayerKubelet && !isVague(rf.Cause) && !aProbe.isNamedBy(rf)
		return isKubelets || rf.Layer == model.LayerHardware || rf.Layer == model.LayerNetwork || rf.Layer == model.LayerDevicePlugin
	case theNetwork:
		return rf.Layer == model.LayerNetwork
	case gpuFault:
		return rf.fault != nil || rf.Layer == model.LayerHardware ||
			slices.Contains([]string{stoppedForFault.cause, "evicted-by-remedy", "gpu-marked-unhealthy", deviceBusy.cause, cudaKernel.cause}, rf.Cause)
	case hostMemory:
		return slices.Contains([]string{causeHostOOM, frameworkOOM.cause, workerKilled.cause, evicted.cause, "killed", causeShmTooSmall, "bus-error"}, rf.Cause)
	case aProbe:
		return slices.Contains([]string{startupKill.cause, livenessKill.cause, outageKill.cause, bystanderKill.cause}, rf.Cause)
	case knownError:
		return rf.isFromLog
	default:
		return false
	}
}

// A ruling says that something was checked, and is not the cause.
type ruling struct {
	topic topic
	text  string
}

func (r *report) ruleOutf(t topic, format string, args ...any) {
	r.ruledOut = append(r.ruledOut, ruling{t, fmt.Sprintf(format, args...)})
}

// standingRulings returns those that no finding contradicts.
func (r *report) standingRulings() (texts []string) {
	for _, ruled := range r.ruledOut {
		if !slices.ContainsFunc(r.findings, ruled.topic.isNamedBy) {
			texts = append(texts, ruled.text)
		}
	}
	return texts
}

// ruleOut notes what was looked at, and found in order.
func (p *podAnalyzer) ruleOut() {
	node := p.pod.Spec.NodeName
	if node != "" {
		p.ruleOutf(scheduling, "Scheduling: it was given node %s.", node)
	}
	agentsConditions := p.nodeTrouble(api.NodeGPUProblem, api.NodePluginProblem, api.NodeGPUDegraded, api.NodeNetworkProblem)
	switch ready := capacity.NodeCondition(p.node, corev1.NodeReady); {
	case ready.Status == corev1.ConditionTrue && p.nodeTrouble(pressures...) == nil && agentsConditions == nil:
		p.ruleOutf(theNode, "The node: it is Ready, and reports no pressure.")
	case p.node == nil && node != "" && p.Now.IsZero():
		p.unread = append(p.unread, "node "+node+": not in the file")
	}
	if p.usesGPU() && !slices.ContainsFunc(p.findings, func(rf rankedFinding) bool { return rf.fault != nil || rf.Layer == model.LayerHardware }) {
		p.ruleOutFaults()
		p.notePassedFaults()
	}
}

func (p *podAnalyzer) ruleOutKills(c container, ended *corev1.ContainerStateTerminated) {
	if ended.ExitCode != exitKilled {
		p.ruleOutf(hostMemory, "Host memory: the kernel did not kill container %s.", c.Name)
	}
	switch {
	case c.isTrimmed:
	case c.LivenessProbe == nil && c.StartupProbe == nil:
		p.ruleOutf(aProbe, "A probe: container %s has none that can kill it.", c.Name)
	case len(p.podEvents) > 0 && p.now.Sub(ended.FinishedAt.Time) < eventsLast:
		p.ruleOutf(aProbe, "A probe: no Event says that one killed this run of container %s.", c.Name)
	}
}

// eventsLast is how long the API server keeps an Event by default.
const eventsLast = time.Hour

// ruleOutFaults says why no GPU fault is blamed. The lack of an Event counts only
// where an agent would have written one, and it would still be there.
func (p *podAnalyzer) ruleOutFaults() {
	node := p.pod.Spec.NodeName
	_, wasAsked := p.Agents[node]
	hasAgent := capacity.NodeCondition(p.node, api.NodeGPUProblem).Status == corev1.ConditionFalse
	isRecent := p.endedAt().IsZero() || p.now.Sub(p.endedAt()) < eventsLast
	switch {
	case len(p.podFaults) > 0:
	case wasAsked:
		p.ruleOutf(gpuFault, "A GPU fault: the agent on %s knows of none that hit this pod.", node)
	case len(p.podEvents) > 0 && hasAgent && isRecent:
		p.ruleOutf(gpuFault, "A GPU fault in the last hour: the agent on %s has written no Event of one on this pod.", node)
	case !p.Now.IsZero(): // Unread says why the agent was not asked
	case len(p.podEvents) == 0:
		p.unread = append(p.unread, "the pod's events: not in the file, so a GPU fault is not ruled out")
	default:
		p.unread = append(p.unread, "GPU faults: the file does not show that an agent watched this run, so one is not ruled out")
	}
}

// notePassedFaults names the faults that were passed over.
func (p *podAnalyzer) notePassedFaults() {
	noted := map[string]bool{} // sources date one fault differently
	for _, f := range p.podFaults {
		key := f.Cause + f.gpuName()
		if f.Drill {
			key = string(model.Pretend)
		}
		switch {
		case noted[key]:
		case f.Drill:
			p.ruleOutf(gpuFault, "A GPU fault: the one%s was a drill.", when(f.FirstSeen))
		case f.lostWork():
			p.ruleOutf(gpuFault, "%s on %s%s: it hit an earlier run.", f.Cause, f.gpuName(), when(f.FirstSeen))
		case !slices.ContainsFunc(p.findings, func(rf rankedFinding) bool { return rf.Cause == bystanderKill.cause }):
			p.ruleOutf(gpuFault, "%s on %s%s: it did this pod no known harm.", f.Cause, f.gpuName(), when(f.FirstSeen))
		}
		noted[key] = true
	}
	var others []string
	for _, f := range p.faults {
		isOwn := slices.ContainsFunc(p.podFaults, func(own *fault) bool { return own.GPU == f.GPU && own.Cause == f.Cause })
		wasThere := f.Node != "" && f.Node == p.pod.Spec.NodeName && !f.Historic && f.LastSeen.After(p.pod.CreationTimestamp.Time)
		if wasThere && !isOwn && !f.Drill {
			others = append(others, f.Cause+" on "+f.gpuName())
		}
	}
	if len(others) > 0 {
		p.ruleOutf(gpuFault, "Other faults on the node, which are not known to have hit this pod: %s.", show.Some(distinct(others), 3))
	}
}
