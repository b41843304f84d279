package why

import (
	"cmp"
	"encoding/json"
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

// A problem is one of a node's hardware or network, past or present, as one source reports it.
type problem struct {
	api.Episode
	node, source string
}

// problemsIn returns each node's problems: those that its agent lists, or else those
// in Events, or else the one in its condition.
func problemsIn(facts *Facts) map[string][]*problem {
	problems := map[string][]*problem{}
	for node, episodes := range facts.Episodes {
		for _, episode := range episodes {
			problems[node] = append(problems[node], &problem{episode, node, byAgent})
		}
	}
	for i := range facts.Events {
		told, ok := problemOf(&facts.Events[i])
		if _, wasAsked := facts.Episodes[told.node]; !ok || wasAsked {
			continue
		}
		place := slices.IndexFunc(problems[told.node], told.isSameAs)
		if place < 0 {
			problems[told.node] = append(problems[told.node], told)
			continue
		}
		known := problems[told.node][place]
		known.Until, known.Containers = cmp.Or(known.Until, told.Until), append(known.Containers, told.Containers...)
	}
	for node, told := range facts.Reports { // in case /incidents was cut short, or did not answer
		for _, current := range told.Problems {
			pr := &problem{api.Episode{Problem: current}, node, byAgent}
			if (pr.isOfNetwork() || pr.isOfDriver()) && !slices.ContainsFunc(problems[node], pr.isSameAs) {
				problems[node] = append(problems[node], pr)
			}
		}
	}
	for i := range facts.Nodes {
		if _, wasAsked := facts.Episodes[facts.Nodes[i].Name]; !wasAsked {
			problems[facts.Nodes[i].Name] = withCondition(problems[facts.Nodes[i].Name], &facts.Nodes[i])
		}
	}
	return problems
}

func problemOf(event *corev1.Event) (*problem, bool) {
	told := &problem{node: cmp.Or(event.Source.Host, event.ReportingInstance), source: "Event " + event.Reason}
	if on := about(event); on.Kind == kindNode {
		told.node = on.Name
	}
	text, ok := event.Annotations[api.AnnotationProblem]
	return told, ok && json.Unmarshal([]byte(text), &told.Episode) == nil && told.Code != ""
}

func (pr *problem) isSameAs(other *problem) bool {
	return pr.Code == other.Code && pr.Subject == other.Subject && (pr.Since.Equal(other.Since) || pr.source == byAgent && other.lasts())
}

// withCondition brings Events up to date with the node's condition, which outlasts them.
func withCondition(problems []*problem, node *corev1.Node) []*problem {
	condition := capacity.NodeCondition(node, api.NodeNetworkProblem)
	changed := condition.LastTransitionTime.Time
	for _, pr := range problems {
		if condition.Status == corev1.ConditionFalse && pr.isOfNetwork() && pr.lasts() && changed.After(pr.Since) {
			pr.Until = changed
		}
	}
	if condition.Status != corev1.ConditionTrue || slices.ContainsFunc(problems, func(pr *problem) bool { return pr.isOfNetwork() && pr.lasts() }) {
		return problems
	}
	told := api.Problem{Layer: string(model.LayerNetwork), Message: cmp.Or(condition.Message, condition.Reason), Since: changed}
	if condition.Reason == api.ReasonNetworkDown {
		told.State = model.Failed.String()
	}
	return append(problems, &problem{api.Episode{Problem: told}, node.Name, "the node's condition " + api.NodeNetworkProblem})
}

func (pr *problem) lasts() bool       { return pr.Until.IsZero() }
func (pr *problem) isOfNetwork() bool { return pr.Layer == string(model.LayerNetwork) }
func (pr *problem) isDown() bool      { return pr.State == model.Failed.String() }
func (pr *problem) isOfFabric() bool  { return strings.HasPrefix(pr.Code, "fabric-") }

// isOfDriver reports whether the driver has told of trouble without naming a GPU.
func (pr *problem) isOfDriver() bool {
	return pr.Layer == string(model.LayerHardware) && pr.Subject.Kind == string(model.SubjectNode)
}

// canBreakRun tells a GPU's problems that lose data from those that only slow it.
func (pr *problem) canBreakRun() bool {
	return pr.isDown() || pr.isOfFabric() || pr.isOfDriver() && model.ParseAction(pr.Action) >= model.ResetGPU ||
		slices.Contains([]string{"pcie-fatal-error", "pcie-nonfatal-error", "pcie-device-gone", "nvlink-down", "nvlink-errors", "iommu-faults"}, pr.Code)
}

func (pr *problem) gpuName() model.GPUName { return cluster.NameOfGPU(pr.Subject.ID, pr.GPUIndex) }

// device names what has the problem.
func (pr *problem) device() string {
	switch {
	case pr.Subject.Kind == string(model.SubjectGPU):
		return nameGPU(pr.gpuName())
	case pr.Subject.Kind == string(model.SubjectNIC):
		return "NIC " + pr.Subject.ID
	case pr.isOfDriver():
		return "the GPU driver"
	default:
		return "a NIC"
	}
}

// wasDuring reports whether a problem came soon enough, and lasted long enough, to have ended a run.
func (pr *problem) wasDuring(r run) bool {
	const raiseLag = time.Minute // the agent looks at intervals, and NCCL gives up within 30 s
	hadBegun := r.end.IsZero() || !pr.Since.After(r.end.Add(raiseLag))
	return hadBegun && (pr.lasts() || pr.Until.After(r.start) && r.end.Sub(pr.Until) < longestHang)
}

func (pr *problem) evidence() []finding.Evidence {
	evidence := []finding.Evidence{evidencef(pr.Since, "A problem began on %s, according to %s. %s", pr.device(), pr.source, quote(pr.Message))}
	if !pr.lasts() {
		evidence = append(evidence, evidencef(pr.Until, "That problem ended."))
	}
	return evidence
}

const causeNICDown, causeNICDegraded, causeDriverProblem = "nic-down", "nic-degraded", "gpu-driver-problem"

func (pr *problem) cause() string {
	switch {
	case pr.isOfDriver():
		return causeDriverProblem
	case !pr.isOfNetwork():
		return causeGPUDegraded
	case pr.isDown():
		return causeNICDown
	default:
		return causeNICDegraded
	}
}

// state completes "which …".
func (pr *problem) state() string {
	switch {
	case pr.cause() == causeNICDown && pr.lasts():
		return "is down"
	case pr.cause() == causeNICDown:
		return "was down for a time"
	case pr.lasts():
		return "has a problem"
	default:
		return "had a problem for a time"
	}
}

func (pr *problem) fix() []string {
	if !pr.lasts() {
		return []string{"# The problem has ended. To see whether it keeps coming back:", seeHistory}
	}
	if pr.isOfDriver() {
		return slices.DeleteFunc(repair(pr.Action, ""), func(step string) bool { return step == move || step == "{replace}" })
	}
	return []string{"# Keep new jobs off the node until it is repaired:", "kubectl cordon {node}", seeHistory}
}
