package why

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

const causeGPUFailed, causeGPUDegraded = "gpu-failed", "gpu-degraded"

// heldGPUs returns what the agent says of the GPUs that the pod holds.
func (p *podAnalyzer) heldGPUs() (held []api.GPU) {
	for _, gpu := range p.Agents[p.pod.Spec.NodeName] {
		if slices.ContainsFunc(gpu.Holders, func(h api.Holder) bool { return p.isNamedIn(h.Container, time.Time{}) }) {
			held = append(held, gpu)
		}
	}
	return held
}

// holds reports whether a GPU of the pod's node is known to be the pod's.
func (p *podAnalyzer) holds(uuid string) bool {
	if uuid != "" && slices.ContainsFunc(p.heldGPUs(), func(gpu api.GPU) bool { return gpu.UUID == uuid }) {
		return true
	}
	isIt := func(r corev1.ResourceHealth) bool { return uuid != "" && strings.HasPrefix(string(r.ResourceID), uuid) }
	for _, c := range p.containers {
		for _, allocated := range c.status.AllocatedResourcesStatus {
			if slices.ContainsFunc(allocated.Resources, isIt) {
				return true
			}
		}
	}
	return p.holdsAllGPUs()
}

func (p *podAnalyzer) holdsAllGPUs() bool {
	if p.node == nil {
		return false
	}
	var asked int64
	for _, c := range p.pod.Spec.Containers {
		asked += c.Resources.Limits.Name(capacity.GPU, "").Value()
	}
	// The label still counts a GPU that the plugin has lost sight of.
	all := p.node.Status.Capacity.Name(capacity.GPU, "").Value()
	count := p.node.Labels["nvidia.com/gpu.count"]
	return asked > 0 && asked == all && (count == "" || count == fmt.Sprint(all))
}

// latestStates returns the last state that the Events of the pod and its node give each GPU.
func (p *podAnalyzer) latestStates() map[string]gpuState {
	return latestStates(slices.Concat(p.nodeEvents(), p.podEvents))
}

// addGPUStates adds the pod's GPUs that are not healthy. A failed one comes before
// the crashes that it causes, but after the fault that broke it.
func (p *podAnalyzer) addGPUStates() {
	for _, rf := range p.gpuStates() {
		isExplained := slices.ContainsFunc(p.findings, func(other rankedFinding) bool {
			return other.Layer == model.LayerHardware && other.relevance == current
		})
		switch {
		case capacity.IsFinished(p.pod) && (isExplained || rf.Cause != causeGPUFailed || rf.at.After(p.endedAt())):
		case rf.Cause == causeGPUFailed && !isExplained:
			place := slices.IndexFunc(p.findings, func(other rankedFinding) bool { return !isUnrelatedToGPU(other) })
			if place < 0 {
				place = len(p.findings)
			}
			p.findings = slices.Insert(p.findings, place, rf)
		default:
			p.findings = append(p.findings, rf)
		}
	}
}

// isUnrelatedToGPU reports whether a failed GPU cannot have caused a finding.
func isUnrelatedToGPU(rf rankedFinding) bool {
	return rf.relevance == current && (strings.HasPrefix(rf.Cause, "image-") || strings.HasPrefix(rf.Cause, "evicted-") ||
		slices.Contains([]string{unreachable.cause, causeHostOOM, configError.cause, preempted.cause, heldByFinalizers.cause}, rf.Cause))
}

func (p *podAnalyzer) endedAt() (last time.Time) {
	for _, c := range p.containers {
		if ended := c.lastEnd(); ended != nil && ended.FinishedAt.After(last) {
			last = ended.FinishedAt.Time
		}
	}
	return last
}

// gpuStates asks the agent, and else the Events, the probe and the device plugin.
func (p *podAnalyzer) gpuStates() (findings []rankedFinding) {
	for _, gpu := range p.heldGPUs() {
		if gpu.State == model.Healthy.String() || gpu.State == model.Unseen.String() {
			continue
		}
		findings = append(findings, p.onUnhealthyGPU(stateOf(gpu)))
	}
	if len(p.heldGPUs()) == 0 {
		findings = p.statesInEvents()
	}
	for _, c := range p.containers {
		for _, allocated := range c.status.AllocatedResourcesStatus {
			i := slices.IndexFunc(allocated.Resources, func(r corev1.ResourceHealth) bool { return r.Health == corev1.ResourceHealthStatusUnhealthy })
			if i >= 0 && len(findings) == 0 {
				findings = append(findings, p.aboutContainer(c, diagnosis{model.LayerDevicePlugin, "gpu-marked-unhealthy", "holds a device that the device plugin of node {node} has marked unhealthy.", []string{
					seeHistory, move, "{replace}",
				}}, evidencef(time.Time{}, "The pod's status has %s as Unhealthy.", allocated.Resources[i].ResourceID)))
			}
		}
	}
	return findings
}

// failedGPUInProbe matches a failed probe whose output starts with a GPU's name. The
// agent answers so only for a failed GPU, and for as long as it is failed.
var failedGPUInProbe = regexp.MustCompile(`probe failed:\s+(GPU \d+ |GPU )?GPU-[[:xdigit:]]{8}`)

// statesInEvents is for a pod whose agent was not asked.
func (p *podAnalyzer) statesInEvents() (findings []rankedFinding) {
	states := p.latestStates()
	for _, event := range p.podEvents {
		if event.Reason != "Unhealthy" || !failedGPUInProbe.MatchString(event.Message) || p.isReady() {
			continue
		}
		for _, gpu := range cluster.GPUsNamedIn(event.Message) {
			if _, isKnown := states[gpu.UUID]; !isKnown && gpu.UUID != "" {
				failed := api.GPUChange{GPU: gpu.UUID, GPUIndex: gpu.Index.Pointer(), State: model.Failed.String(), Action: model.RebootNode.String()}
				states[gpu.UUID] = gpuState{failed, event}
			}
		}
	}
	for _, state := range unhealthyStates(states, p.node) {
		if !p.isOwnGPU(state) {
			continue
		}
		rf := p.onUnhealthyGPU(state.GPUChange, state.evidence(p.node))
		if rf.at = capacity.NodeCondition(p.node, state.condition()).LastTransitionTime.Time; state.event != nil {
			rf.at = firstSeen(state.event)
		}
		findings = append(findings, rf)
	}
	return findings
}

func (p *podAnalyzer) isOwnGPU(state gpuState) bool {
	if slices.Contains(p.podEvents, state.event) || p.holds(state.GPU) {
		return true
	}
	isAboutIt := func(event *corev1.Event) bool {
		return strings.Contains(event.Message+event.Annotations[api.AnnotationGPU], state.GPU)
	}
	hitIt := func(f *fault) bool { return f.GPU == state.GPU }
	return state.GPU != "" && (slices.ContainsFunc(p.podEvents, isAboutIt) || slices.ContainsFunc(p.podFaults, hitIt))
}

func (p *podAnalyzer) isReady() bool {
	_, isWell := p.describe()
	return isWell
}

func (p *podAnalyzer) onUnhealthyGPU(state api.GPUChange, evidence finding.Evidence) rankedFinding {
	name := cluster.NameOfGPU(state.GPU, state.GPUIndex)
	d := diagnosis{model.LayerHardware, causeGPUFailed, "has " + nameGPU(name) + " of node {node}, which ", repair(state.Action, name.UUID)}
	if state.State == model.Failed.String() {
		d.says += "has failed."
	} else {
		// Only the summary is printed of most findings, and degraded GPUs differ in their reasons.
		d.cause, d.says = causeGPUDegraded, d.says+"still works but is degraded. "+quote(strings.Join(state.Reasons, " "))
	}
	rf := p.about(d, evidence)
	rf.Summary, rf.detail = strings.TrimSpace(rf.Summary), p.pod.Spec.NodeName+" "+name.String()
	rf.isSlowdown = d.cause == causeGPUDegraded
	return rf
}
