package why

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// reasonRestartingAll marks an end that the kubelet made up, with exit code 137 and
// no times, for a container that it removed to restart the whole pod in place.
const reasonRestartingAll = "RestartingAllContainers"

var restartedWithPod = diagnosis{
	model.LayerKubelet, "restarted-with-pod",
	"was stopped so that the whole pod could start again, as a RestartAllContainers rule asks when a container exits. Its exit code 137 only stands for that.",
	[]string{
		"# The cause is the exit of the container that has the rule. The pod keeps its GPUs, and its init containers run again.",
		"kubectl -n {ns} events --for pod/{pod}",
	},
}

// restartedWithOthers explains such an end, which has no log and no cause of its own.
func (p *podAnalyzer) restartedWithOthers(c container) rankedFinding {
	rf := p.aboutContainer(c, restartedWithPod)
	rf.mayFollow = true
	for _, other := range p.containers {
		if slices.ContainsFunc(other.RestartPolicyRules, restartsAll) {
			rf.Evidence = append(rf.Evidence, evidencef(time.Time{}, "Container %s has a rule with the action RestartAllContainers.", other.Name))
		}
	}
	return rf
}

func restartsAll(rule corev1.ContainerRestartRule) bool {
	return rule.Action == corev1.ContainerRestartRuleActionRestartAllContainers
}
