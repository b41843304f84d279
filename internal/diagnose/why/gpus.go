package why

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

const causeGPUFailed = "gpu-failed"

// heldGPUs returns what the agent says of the GPUs that the pod holds.
func (p *podCase) heldGPUs() (held []api.GPU) {
	for _, gpu := range p.Agents[p.pod.Spec.NodeName] {
		if slices.ContainsFunc(gpu.Holders, func(h api.Holder) bool { return p.isNamedIn(h.Container, time.Time{}) }) {
			held = append(held, gpu)
		}
	}
	return held
}

// holds reports whether a GPU of the pod's node is known to be the pod's.
func (p *podCase) holds(uuid string) bool {
	if uuid != "" && slices.ContainsFunc(p.heldGPUs(), func(gpu api.GPU) bool { return gpu.UUID == uuid }) {
		return true
	}
	for _, c := range p.containers {
		for _, allocated := range c.status.AllocatedResourcesStatus {
			if uuid != "" && slices.ContainsFunc(allocated.Resources, func(r corev1.ResourceHealth) bool { return strings.HasPrefix(string(r.ResourceID), uuid) }) {
				return true
			}
		}
	}
	return p.holdsAllGPUs()
}

func (p *podCase) holdsAllGPUs() bool {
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

// stateEvents returns the latest news of each GPU's state, on the pod or its node.
func (p *podCase) stateEvents() map[string]*corev1.Event {
	news := map[string]*corev1.Event{}
	for _, event := range slices.Concat(p.nodeEvents(), p.podEvents) {
		uuid := gpuUUID.FindString(event.Message)
		isState := slices.Contains([]string{api.ReasonFailed, api.ReasonDegraded, api.ReasonRecovered}, event.Reason)
		if known := news[uuid]; isState && (known == nil || !lastSeen(event).Before(lastSeen(known))) {
			news[uuid] = event
		}
	}
	return news
}

// addGPUStates adds the pod's GPUs that are not healthy. A failed one comes before
// the crashes that it causes, but after the fault that broke it.
func (p *podCase) addGPUStates() {
	for _, l := range p.gpuStates() {
		isExplained := slices.ContainsFunc(p.leads, func(other lead) bool { return other.Layer == model.LayerHardware && other.standing == current })
		switch {
		case capacity.IsFinished(p.pod) && (isExplained || l.Cause != causeGPUFailed || l.at.After(p.endedAt())):
		case l.Cause == causeGPUFailed && !isExplained:
			place := slices.IndexFunc(p.leads, func(other lead) bool { return !isBeyondGPU(other) })
			if place < 0 {
				place = len(p.leads)
			}
			p.leads = slices.Insert(p.leads, place, l)
		default:
			p.leads = append(p.leads, l)
		}
	}
}

// isBeyondGPU tells the troubles that a failed GPU cannot account for.
func isBeyondGPU(l lead) bool {
	return l.standing == current && (strings.HasPrefix(l.Cause, "image-") || strings.HasPrefix(l.Cause, "evicted-") ||
		slices.Contains([]string{unreachable.cause, causeHostOOM, configError.cause, preempted.cause, "finalizers"}, l.Cause))
}

func (p *podCase) endedAt() (last time.Time) {
	for _, c := range p.containers {
		if ended := c.lastEnd(); ended != nil && ended.FinishedAt.After(last) {
			last = ended.FinishedAt.Time
		}
	}
	return last
}

// gpuStates asks the agent, and else the Events, the probe and the device plugin.
func (p *podCase) gpuStates() (leads []lead) {
	for _, gpu := range p.heldGPUs() {
		name := gpuName(gpu.Index, cmp.Or(gpu.UUID, gpu.PCI))
		if gpu.State != model.Healthy.String() && gpu.State != model.Unseen.String() {
			leads = append(leads, p.onSickGPU(name, gpu.UUID, gpu.State == model.Failed.String(), gpu.Action,
				fact(time.Time{}, "The agent says that %s (%s) is %s. %s", name, gpu.UUID, gpu.State, quote(strings.Join(gpu.Reasons, " ")))))
		}
	}
	if len(p.heldGPUs()) == 0 {
		leads = p.statesInEvents()
	}
	for _, c := range p.containers {
		for _, allocated := range c.status.AllocatedResourcesStatus {
			i := slices.IndexFunc(allocated.Resources, func(r corev1.ResourceHealth) bool { return r.Health == corev1.ResourceHealthStatusUnhealthy })
			if i >= 0 && len(leads) == 0 {
				leads = append(leads, p.aboutContainer(c, diagnosis{model.LayerDevicePlugin, "gpu-marked-unhealthy", "holds a device that the device plugin of node {node} has marked unhealthy.", []string{
					seeHistory, move, "{replace}",
				}}, fact(time.Time{}, "The pod's status has %s as Unhealthy.", allocated.Resources[i].ResourceID)))
			}
		}
	}
	return leads
}

func (p *podCase) statesInEvents() (leads []lead) {
	news := p.stateEvents()
	for _, event := range p.podEvents {
		// The readiness probe says the same, for as long as it is true.
		uuid := gpuUUID.FindString(event.Message)
		if event.Reason == "Unhealthy" && uuid != "" && strings.Contains(event.Message, uuid+" has failed.") && news[uuid] == nil && !p.isReady() {
			news[uuid] = event
		}
	}
	if c := p.nodeCondition(api.NodeGPUProblem); c != nil && c.Status == corev1.ConditionTrue {
		for _, uuid := range gpuUUID.FindAllString(c.Message, -1) {
			if before, _, hasFailed := strings.Cut(c.Message, uuid+" has failed."); hasFailed && news[uuid] == nil {
				news[uuid] = &corev1.Event{Reason: api.NodeGPUProblem, Message: c.Message[max(strings.LastIndex(before, "GPU "), 0):], FirstTimestamp: c.LastTransitionTime}
			}
		}
	}
	for _, uuid := range slices.Sorted(maps.Keys(news)) {
		event := news[uuid]
		isOwn := slices.ContainsFunc(p.podEvents, func(e *corev1.Event) bool { return e == event || uuid != "" && strings.Contains(e.Message, uuid) }) ||
			slices.ContainsFunc(p.podFaults, func(f *fault) bool { return uuid != "" && f.GPU == uuid }) || p.holds(uuid)
		isFailed := event.Reason != api.ReasonDegraded
		problem := p.nodeCondition(api.NodeGPUProblem)
		isOver := isFailed && problem != nil && problem.Status == corev1.ConditionFalse && problem.LastTransitionTime.After(lastSeen(event))
		if !isOwn || isOver || event.Reason == api.ReasonRecovered {
			continue
		}
		f, evidence := p.newFault("", "", event.Message, event.Message), told(event)
		if event.Reason == api.NodeGPUProblem {
			evidence = p.nodeTrouble(api.NodeGPUProblem)[0]
		}
		if !isFailed && !strings.Contains(event.Message, f.Advice) {
			f.Action = model.Inspect.String()
		}
		l := p.onSickGPU(f.gpuName(), uuid, isFailed, f.Action, evidence)
		l.at = firstSeen(event)
		leads = append(leads, l)
	}
	return leads
}

func (p *podCase) isReady() bool {
	_, isWell := p.describe()
	return isWell
}

func (p *podCase) onSickGPU(name, uuid string, isFailed bool, action string, evidence finding.Evidence) lead {
	if isFailed {
		return p.about(diagnosis{model.LayerHardware, causeGPUFailed, "has " + name + " of node {node}, which has failed.", repair(action, uuid)}, evidence)
	}
	return p.about(diagnosis{model.LayerHardware, "gpu-degraded", "has " + name + " of node {node}, which still works but is degraded.", repair(action, uuid)}, evidence)
}
