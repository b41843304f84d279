package why

import (
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A process that a signal ends exits with 128 and the signal's number.
const (
	exitKilled     = 128 + 9
	exitSegfault   = 128 + 11
	exitTerminated = 128 + 15
)

const causeHostOOM = "host-out-of-memory"

var byCode = map[int32]diagnosis{
	0: {model.LayerApplication, "exited-zero", "ran to its end and exited 0, and the kubelet restarts it because the pod's restartPolicy is Always. Nothing failed.", []string{
		"# Give it a command that keeps running, or run it as a Job.",
		"{logs}",
	}},
	126: {model.LayerApplication, "not-executable", "cannot run its command: the file is there, but is not executable.", []string{
		"{logs}",
		"# Check the file's mode and its #! line in the image, and that its volume is not mounted noexec.",
	}},
	127: {model.LayerApplication, "command-not-found", "cannot find its command, or a library that the command needs.", []string{
		"{logs}",
		"# Check the container's command and PATH against the image {image}.",
	}},
	128 + 4: {model.LayerApplication, "illegal-instruction", "died of SIGILL (exit code 132): it was built for another CPU than that of node {node}.", []string{
		"# Rebuild it without the missing extension, such as AVX-512, or select nodes that have it.",
		"{logs}",
	}},
	128 + 6: {model.LayerApplication, "aborted", "aborted itself (SIGABRT, exit code 134), as after a failed assertion or an uncaught C++ exception.", []string{"{logs}"}},
	128 + 7: {model.LayerApplication, "bus-error", "died of SIGBUS (exit code 135), which mostly means that /dev/shm is full.", []string{shmFix, "{logs}"}},
	exitKilled: {model.LayerKubelet, "killed", "was killed with SIGKILL (exit code 137), and nothing says by what: it is not marked OOMKilled, and no probe is known to have failed.", []string{
		"# The runtime can miss an OOM kill of a child process. The kernel logs every one; on node {node}: dmesg -T | grep -i 'killed process'",
		"# Otherwise look for a restart of the runtime, or a person: journalctl -u kubelet -u containerd",
		"{logs}",
	}},
	exitSegfault: {model.LayerApplication, "segfault", "crashed with a segmentation fault (exit code 139), which is a bad address on the CPU, not on the GPU.", []string{
		"{logs}",
		"# Suspect native libraries that do not match each other. For Python, PYTHONFAULTHANDLER=1 prints where it died.",
	}},
	exitTerminated: {model.LayerKubelet, "terminated", "was told to stop with SIGTERM, and nothing says by what. It did not crash.", []string{
		"# Look for a rollout, a drain, a failed probe or a node shutdown at that time.",
		"kubectl -n {ns} events --for pod/{pod}",
		"{logs}",
	}},
}

const shmFix = "# A pod's /dev/shm has 64 MiB. Mount an emptyDir with `medium: Memory` there, and leave room for it in the memory limit."

var (
	crashLoop = diagnosis{model.LayerApplication, "crash-loop", "keeps exiting, and its status no longer says how. It may only lack a command that keeps running.", []string{
		"kubectl -n {ns} logs {pod} -c {container} --tail=100 --previous",
	}}
	nodeRestarted = diagnosis{model.LayerKubelet, "node-restarted", "was lost when node {node}, or its container runtime, restarted. It did not exit by itself.", []string{
		"kubectl events -n default --for node/{node}",
	}}
)

func (p *podAnalyzer) byExitCode(r run, ended *corev1.ContainerStateTerminated) rankedFinding {
	c, code := r.container, ended.ExitCode
	d, isKnown := byCode[code]
	switch {
	case ended.Reason == "Unknown" || ended.Reason == "ContainerStatusUnknown":
		d = nodeRestarted
	case code != exitKilled && code != exitSegfault && p.saysStopped(c, ended):
		d, isKnown = byCode[exitTerminated], true
	case !isKnown && c.isInit:
		d = diagnosis{model.LayerApplication, "init-container-failed", fmt.Sprintf("exited with code %d, so the pod cannot start.", code), []string{"{logs}"}}
	case !isKnown:
		d = diagnosis{model.LayerApplication, "exit-error", fmt.Sprintf("exited by itself with code %d. Its log should say why.", code), []string{"{logs}"}}
	}
	rf := p.aboutContainer(c, d)
	rf.mayFollow = !isKnown && !c.isInit && d.cause != nodeRestarted.cause || slices.Contains([]string{"killed", "terminated", "aborted"}, d.cause)
	if log := p.logOfEnd(c, ended); strings.TrimSpace(log) != "" {
		rf.Evidence = append(rf.Evidence, evidencef(r.end, "Its log says: %s", quote(lastErrorLine(log))))
		p.ruleOutf(knownError, "A known CUDA, NVML or NCCL error: the tail of container %s's log has none.", c.Name)
	} else if p.Now.IsZero() && p.givenLog == "" && p.SavedLogs == nil {
		p.unread = append(p.unread, "the container's log: give it with --logs")
	}
	if code == exitKilled {
		rf.Evidence = append(rf.Evidence, p.nodeEventsDuring(r, "SystemOOM", "OOMKilling")...)
	}
	if d.cause == nodeRestarted.cause {
		rf.Evidence = append(rf.Evidence, p.nodeEventsDuring(r, "Rebooted")...)
	}
	return rf
}

func (p *podAnalyzer) nodeEvents() []*corev1.Event {
	return p.events[Target{Kind: kindNode, Name: p.pod.Spec.NodeName}]
}

// nodeEventsDuring returns the node's Events from about the end of a run.
func (p *podAnalyzer) nodeEventsDuring(r run, reasons ...string) (evidence []finding.Evidence) {
	if event := cluster.Newest(p.nodeEvents(), reasons...); event != nil && cluster.LastSeen(event).Sub(r.end).Abs() < time.Minute {
		evidence = append(evidence, eventEvidence(event))
	}
	return evidence
}

// hostOOM blames the application for passing its own limit, and else the node.
func (p *podAnalyzer) hostOOM(c container) rankedFinding {
	limit, hasLimit := c.Resources.Limits[corev1.ResourceMemory]
	if !hasLimit {
		return p.aboutContainer(c, diagnosis{model.LayerKubelet, causeHostOOM, "was killed by the kernel for lack of host memory (OOMKilled), not of GPU memory. It has no memory limit of its own, so the node or the pod ran out.", []string{
			"# Give it a memory request of what it really uses, so that the scheduler leaves it room.",
			"kubectl describe node {node}",
		}}, p.nodeTrouble(corev1.NodeMemoryPressure)...)
	}
	return p.aboutContainer(c, diagnosis{model.LayerApplication, causeHostOOM, fmt.Sprintf("was killed by the kernel for lack of host memory (OOMKilled), not of GPU memory. Its limit is %s.", &limit), []string{
		"# Raise resources.limits.memory of container {container}, or use less: data-loader workers, pinned memory and /dev/shm all count.",
		"# A larger GPU will not help.",
	}}, p.nodeTrouble(corev1.NodeMemoryPressure)...)
}

// isVague reports whether a cause says only how a run ended, and not why.
func isVague(cause string) bool {
	return slices.Contains([]string{"exit-error", "killed", "terminated", "aborted", "job-failed", crashLoop.cause, cudaError.cause, startFailed.cause}, cause)
}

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
