package fleet

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A check looks for one cause of trouble.
type check struct {
	cause, title string
	style        show.Style
	// find returns nil if the node does not have it.
	find func(*nodeStatus) *Problem
	// hiddenBy names the causes of which it would be a mere symptom.
	hiddenBy []string
}

// checks are worst first.
var checks = []check{
	{"repair-stuck", "Repair stuck", show.Bad, repairStuck, nil},
	{"gpu-failed", "GPU failed", show.Bad, gpuFailed, nil},
	{api.ProblemBudgetFull, "Waiting for the budget", show.Bad, budgetFull, nil},
	{"node-not-ready", "Node not ready", show.Bad, nodeNotReady, nil},
	{"ready-on-failed-gpu", "Pod Ready on a failed GPU", show.Bad, readyOnFailedGPU, []string{"node-not-ready"}},
	{"hit-still-running", "Pod hit and still running", show.Bad, hitStillRunning, []string{"node-not-ready"}},
	{api.ProblemRestartStuck, "Container will not stop", show.Bad, restartTrouble(api.ProblemRestartStuck), []string{"node-not-ready"}},
	{"network-problem", "Network problem", show.Bad, networkProblem, nil},
	{"device-plugin-down", "Device plugin down", show.Bad, pluginDown, []string{"node-not-ready"}},
	{"gpus-not-offered", "GPUs not offered", show.Warning, gpusNotOffered, []string{"gpu-failed", "node-not-ready", "device-plugin-down"}},
	{"gpu-degraded", "GPU degraded", show.Warning, gpuDegraded, []string{"gpu-failed"}},
	{api.ProblemDegradedBudgetFull, "Waiting for the budget of degraded nodes", show.Warning, remedyWaits(api.ProblemDegradedBudgetFull), nil},
	{"repair-left-behind", "Repair label left behind", show.Warning, repairLeftBehind, nil},
	{"agent-blind", "Agent blind", show.Warning, agentIsBlind, nil},
	{"agent-down", "Agent down", show.Warning, agentIsDown, nil},
	{"agent-missing", "No agent", show.Warning, agentIsMissing, []string{"node-not-ready"}},
	{api.ProblemRuntimeUnreachable, "Agent cannot restart containers", show.Warning, runtimeUnreachable, []string{"node-not-ready"}},
	{api.ProblemSettingInvalid, "Setting invalid", show.Warning, settingInvalid, nil},
	{api.ProblemRestartLimited, "Restarts held back", show.Warning, restartTrouble(api.ProblemRestartLimited), nil},
	{"journal-down", "Journal not written", show.Warning, journalDown, nil},
	{"still-cordoned", "Recovered and still cordoned", show.Warning, stillCordoned, []string{
		"gpu-failed", "node-not-ready", "network-problem", "gpu-degraded", "repair-left-behind", "agent-blind", "agent-down", "agent-missing",
	}},
}

// rankOf puts a cause that only the agent knows after those of checks.
func rankOf(cause string) int {
	if rank := slices.IndexFunc(checks, func(c check) bool { return c.cause == cause }); rank >= 0 {
		return rank
	}
	return len(checks)
}

// rank is that of the node's worst problem. Trouble that may be over comes after those.
func (s *nodeStatus) rank() int {
	if problems := s.problems(); len(problems) > 0 {
		return rankOf(problems[0].Cause)
	}
	if s.hasRecentTrouble() {
		return len(checks)
	}
	return len(checks) + 1
}

func (s *nodeStatus) problems() (problems []Problem) {
	for _, check := range checks {
		if slices.ContainsFunc(problems, func(p Problem) bool { return slices.Contains(check.hiddenBy, p.Cause) }) {
			continue
		}
		if problem := check.find(s); problem != nil {
			problem.Node, problem.Cause, problem.Since = s.Name, check.cause, problem.Since.UTC()
			problems = append(problems, *problem)
		}
	}
	return s.withOtherProblems(problems)
}

// withOtherProblems adds those of the agent's that no check has told of, with their codes as causes.
// So a check that is added to the agent needs nothing here.
func (s *nodeStatus) withOtherProblems(problems []Problem) []Problem {
	for _, p := range s.details.Problems {
		toldAs := []string{p.Code}
		switch {
		case p.Layer == string(model.LayerNetwork):
			toldAs = append(toldAs, "network-problem")
		case p.Subject.Kind == string(model.SubjectGPU): // its problems are the reasons for its state
			toldAs = append(toldAs, "gpu-failed", "gpu-degraded")
		case p.Code == "blind":
			toldAs = append(toldAs, "agent-blind")
		}
		isTold := slices.ContainsFunc(problems, func(told Problem) bool { return slices.Contains(toldAs, told.Cause) })
		if !isTold && p.State != model.Healthy.String() {
			fix := []string{logsOf(s.agent.Pod)} // the message says what to do
			problems = append(problems, Problem{Node: s.Name, Cause: p.Code, Since: p.Since.UTC(), Summary: p.Message, Fix: fix})
		}
	}
	return problems
}

func gpuFailed(s *nodeStatus) *Problem {
	if s.failed() == 0 {
		return nil
	}
	failed := s.gpusIn(model.Failed)
	for i := range failed {
		if isPastTheDrain := failed[i].Action == model.RebootNode.String() && s.isDrained(); isPastTheDrain || s.isUnderRepair() {
			failed[i].Advice = ""
		}
	}
	problem := &Problem{Summary: describeGPUs(failed)}
	if condition := s.Condition(api.NodeGPUProblem); condition.Status == corev1.ConditionTrue {
		problem.Since, problem.Summary = condition.LastTransitionTime.Time, cmp.Or(problem.Summary, condition.Message)
	}
	if state := s.agentState(); state == agentMissing || state == agentDown {
		problem.Summary += " No agent runs there now, so this may be out of date."
	}
	problem.Fix = s.stepsLeft()
	return problem
}

// describeGPUs gives the reason of the one that needs most, and whose work is on them.
func describeGPUs(gpus []api.GPU) string {
	if len(gpus) == 0 {
		return ""
	}
	worst := slices.MaxFunc(gpus, byAction)
	state := " is " + worst.State + "."
	if worst.State == model.Failed.String() {
		state = " has failed."
	}
	sentences := []string{nameOf(worst).Short() + state}
	sentences = append(sentences, worst.Reasons[:min(len(worst.Reasons), 1)]...)
	var others []string
	for _, gpu := range gpus {
		if nameOf(gpu) != nameOf(worst) {
			others = append(others, nameOf(gpu).Short())
		}
	}
	if len(others) > 0 {
		sentences = append(sentences, "Also affected: "+strings.Join(others, ", ")+".")
	}
	if holders := holdersOf(gpus...); len(holders) > 0 {
		sentences = append(sentences, "Held by "+show.Some(holders, mostNames)+".")
	}
	return strings.TrimSpace(strings.Join(append(sentences, worst.Advice), " "))
}

func nodeNotReady(s *nodeStatus) *Problem {
	if s.Is(corev1.NodeReady) {
		return nil
	}
	ready := s.Condition(corev1.NodeReady)
	return &Problem{
		Since: ready.LastTransitionTime.Time, Summary: cmp.Or(ready.Message, "Its kubelet does not say that it is ready."),
		Fix: []string{show.Shell("kubectl", "describe", "node", s.Name)},
	}
}

func pluginDown(s *nodeStatus) *Problem {
	if s.pluginState() != model.PluginDown {
		return nil
	}
	condition := s.Condition(api.NodePluginProblem)
	problem := &Problem{Since: condition.LastTransitionTime.Time, Summary: condition.Message, Fix: s.pluginFix()}
	if s.details.DevicePlugin.State == string(model.PluginDown) {
		problem.Since, problem.Summary = s.details.DevicePlugin.Since, s.details.DevicePlugin.Detail
	}
	return problem
}

func gpusNotOffered(s *nodeStatus) *Problem {
	known, offered := s.Capacity.GPUs(), s.Allocatable.GPUs()
	var summary string
	switch {
	case offered > 0 && offered < known:
		summary = fmt.Sprintf("The device plugin calls %d of its %d devices unhealthy. It takes one back only when it restarts: read its log, then delete its pod.", known-offered, known)
	case offered > 0, s.usesDRA(), s.Labels["nvidia.com/gpu.deploy.device-plugin"] == "false", s.Labels["nvidia.com/gpu.deploy.operands"] == "false":
		return nil
	case s.details.DevicePlugin.Detail != "":
		summary = "The node offers no GPU. " + s.details.DevicePlugin.Detail
	default:
		summary = "The node offers no GPU: its device plugin is not running, has not registered, or calls every device unhealthy."
	}
	return &Problem{Summary: summary, Fix: s.pluginFix()}
}

func (s *nodeStatus) pluginFix() []string {
	if pod := s.pluginPod(); pod != nil {
		return []string{logsOf(pod)}
	}
	return []string{show.Shell("kubectl", "get", "pods", "-A", "--field-selector", "spec.nodeName="+s.Name)}
}

// logsOf reads the last run of a container that is waiting for its next.
func logsOf(pod *corev1.Pod) string {
	words := []string{"kubectl", "logs", "-n", pod.Namespace, pod.Name}
	for _, status := range pod.Status.ContainerStatuses {
		switch {
		case status.State.Waiting != nil && status.RestartCount == 0:
			return show.Shell("kubectl", "describe", "pod", "-n", pod.Namespace, pod.Name)
		case status.State.Waiting != nil:
			return show.Shell(append(words, "-c", status.Name, "--previous")...)
		}
	}
	return show.Shell(words...)
}

func gpuDegraded(s *nodeStatus) *Problem {
	problem := &Problem{
		Summary: describeGPUs(s.gpusIn(model.Degraded, model.Draining)),
		Fix:     []string{show.Shell("kubectl", "gpuwitness", "history", "node/"+s.Name)},
	}
	// The condition lasts as long as the problem. An agent that is older than it has only Events.
	if condition := s.Condition(api.NodeGPUDegraded); condition.Status == corev1.ConditionTrue {
		problem.Since, problem.Summary = condition.LastTransitionTime.Time, cmp.Or(problem.Summary, condition.Message, "A GPU is degraded.")
	} else if event := s.openDegradation(); event != nil {
		problem.Since = event.FirstTimestamp.Time
		if !s.answered {
			problem.Summary = event.Message
		}
	}
	if problem.Summary == "" {
		return nil
	}
	return problem
}

// openDegradation returns a GPUDegraded Event whose GPU has not recovered since.
func (s *nodeStatus) openDegradation() *corev1.Event {
	for _, degraded := range s.events {
		change, _ := cluster.GPUChangeOf(degraded)
		isRecovery := func(later *corev1.Event) bool {
			recovery, _ := cluster.GPUChangeOf(later)
			isSameGPU := cluster.NameOfGPU(recovery.GPU, recovery.GPUIndex).Matches(change.GPU) ||
				change.GPUIndex != nil && recovery.GPUIndex != nil && *change.GPUIndex == *recovery.GPUIndex
			return later.Reason == api.ReasonRecovered && isSameGPU && !later.FirstTimestamp.Before(&degraded.FirstTimestamp)
		}
		if degraded.Reason == api.ReasonDegraded && !slices.ContainsFunc(s.events, isRecovery) {
			return degraded
		}
	}
	return nil
}

func agentIsBlind(s *nodeStatus) *Problem {
	if s.agentState() != agentBlind {
		return nil
	}
	problem := &Problem{Since: s.agentUnreadySince(), Summary: "Its agent is not ready, so faults may go unseen.", Fix: []string{logsOf(s.agent.Pod)}}
	if s.answered {
		sources := s.details.Sources
		for _, source := range []api.Source{sources[model.KernelLog], sources[model.NVML], sources[model.DCGM], sources[model.PodResources]} {
			if source.State == string(model.SourceDown) {
				problem.Summary += " " + strings.TrimSuffix(source.Detail, ".") + "."
			}
		}
	} else if event := cluster.Newest(s.events, api.ReasonBlind); event != nil {
		problem.Summary = event.Message
	}
	return problem
}

func agentIsDown(s *nodeStatus) *Problem {
	if s.agentState() != agentDown {
		return nil
	}
	why := string(s.agent.Pod.Status.Phase)
	for _, status := range s.agent.Pod.Status.ContainerStatuses {
		if waiting := status.State.Waiting; waiting != nil {
			why = waiting.Reason
		} else if ended := status.State.Terminated; ended != nil {
			why = ended.Reason
		}
	}
	return &Problem{
		Since: s.agentUnreadySince(), Fix: []string{logsOf(s.agent.Pod)},
		Summary: fmt.Sprintf("Its agent is not running (%s), so faults go unseen and probes pass.", why),
	}
}

func agentIsMissing(s *nodeStatus) *Problem {
	if s.agentState() != agentMissing {
		return nil
	}
	problem := &Problem{Summary: "No agent runs there, so faults go unseen and probes pass."}
	if s.Labels["gpuwitness.io/enabled"] != "true" {
		problem.Fix = []string{"# Install gpuwitness. If its DaemonSet does not select this node:", show.Shell("kubectl", "label", "--overwrite", "node", s.Name, "gpuwitness.io/enabled=true")}
	} else {
		problem.Fix = []string{"# Install gpuwitness, or see why its DaemonSet has no pod there:", "kubectl describe daemonset -A -l app.kubernetes.io/name=gpuwitness"}
	}
	return problem
}

func journalDown(s *nodeStatus) *Problem {
	if s.details.Journal.State != string(model.SourceDown) {
		return nil
	}
	return &Problem{Summary: s.details.Journal.Detail, Fix: []string{logsOf(s.agent.Pod)}}
}

func (s *nodeStatus) agentUnreadySince() time.Time {
	return capacity.PodCondition(s.agent.Pod, corev1.PodReady).LastTransitionTime.Time
}
