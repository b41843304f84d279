package kube

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// pluginNotices tells the node of the device plugin's gaps, and of each GPU on
// which the plugin and the silicon disagree.
func pluginNotices(node string, snapshot *model.Snapshot) (notices []notice) {
	plugin := snapshot.Plugin
	if plugin.State == model.PluginDown {
		down := downNotice(node, plugin.Since, plugin.Cause, plugin.Explain())
		down.standing = true
		notices = append(notices, down)
	}
	for _, gpu := range snapshot.GPUs {
		if gpu.Mismatch.Kind != "" {
			notices = append(notices, mismatchNotice(node, gpu))
		}
	}
	for _, gap := range plugin.Gaps {
		if gap.Cause != "" { // the API server may have been away for all of it
			notices = append(notices, downNotice(node, gap.Began, gap.Cause, gap.Alarm))
		}
		notices = append(notices, backNotice(node, gap))
	}
	return notices
}

func downNotice(node string, since time.Time, cause, why string) notice {
	return notice{
		subject: fmt.Sprint(since.UnixNano()), reason: api.ReasonPluginDown, count: 1, first: since, last: since,
		message: plain.Cut(fmt.Sprintf("The GPU device plugin on node %s is down (%s). %s", node, cause, why), longestMessage),
	}
}

func backNotice(node string, gap model.PluginGap) notice {
	length := max(gap.Length.Round(time.Second), time.Second).String()
	if gap.AtMost {
		length = "at most " + length
	}
	how := "It healed before it became an alarm."
	switch {
	case gap.Drops > 1:
		how = fmt.Sprintf("It dropped out %d times in that time (%s), and has stayed since.", gap.Drops, gap.Cause)
	case gap.Cause != "":
		how = "The cause was " + gap.Cause + "."
	}
	return notice{
		subject: fmt.Sprint(gap.Began.UnixNano()), reason: api.ReasonPluginRecovered, count: 1, first: gap.Ended, last: gap.Ended,
		message: fmt.Sprintf("The GPU device plugin on node %s is back after a gap of %s, which began at %s. %s "+
			"A pod that was rejected meanwhile with UnexpectedAdmissionError stays Failed, and must be created again.",
			node, length, gap.Began.UTC().Format(time.RFC3339), how),
	}
}

func mismatchNotice(node string, gpu model.GPU) notice {
	mismatch := gpu.Mismatch
	told := notice{subject: fmt.Sprint(gpu.Name().ID(), mismatch.Since.UnixNano()), count: 1, first: mismatch.Since, last: mismatch.Since, standing: true}
	share := func(devices int) string {
		if devices >= mismatch.Devices {
			return "it"
		}
		return fmt.Sprintf("%d of its %d devices", devices, mismatch.Devices)
	}
	if mismatch.Kind == model.StillOffered {
		told.reason = api.ReasonStillOffered
		told.message = fmt.Sprintf("%s on node %s has failed, but the device plugin still offers %s, so a new pod can be given a dead GPU. "+
			"Keep pods off with `kubectl cordon %s`, or run the agent with --remedy=taint. %s", gpu.Name(), node, share(mismatch.Offered), node, gpu.Action.Advice())
	} else {
		told.reason = api.ReasonWithheld
		told.message = fmt.Sprintf("%s on node %s is healthy as far as the agent can see, but the device plugin withholds %s from new pods, "+
			"and takes a device back only when it restarts. Read the plugin's log for its reason, then delete its pod on this node; running pods keep their GPUs.",
			gpu.Name(), node, share(mismatch.Devices-mismatch.Offered))
	}
	told.message = plain.Cut(told.message, longestMessage)
	return told
}

func schedulingOf(node *corev1.Node) model.Scheduling {
	scheduling := model.Scheduling{
		Closed:    node.Spec.Unschedulable || slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool { return taint.Key == api.TaintGPUFailed }),
		PluginOff: node.Labels["nvidia.com/gpu.deploy.device-plugin"] == "false" || node.Labels["nvidia.com/gpu.deploy.operands"] == "false",
	}
	for name, capacity := range node.Status.Capacity {
		if name == "nvidia.com/gpu" || name == "nvidia.com/gpu.shared" || strings.HasPrefix(string(name), "nvidia.com/mig-") {
			allocatable := node.Status.Allocatable[name]
			scheduling.Unhealthy += int(capacity.Value() - allocatable.Value())
		}
	}
	return scheduling
}

// pluginTrouble says why a device plugin's pod is not running, or last ended.
// It is empty for any other pod.
func pluginTrouble(pod *corev1.Pod) string {
	// Only a DaemonSet's or a static pod: anybody can give a bare pod such a name.
	isNodes := slices.ContainsFunc(pod.OwnerReferences, func(owner metav1.OwnerReference) bool { return owner.Kind == "DaemonSet" || owner.Kind == "Node" })
	if !isNodes || !model.IsPluginPod(pod.Name) {
		return ""
	}
	unfinished := slices.DeleteFunc(slices.Clone(pod.Status.InitContainerStatuses), func(status corev1.ContainerStatus) bool { return status.Ready })
	statuses := slices.Concat(unfinished, pod.Status.ContainerStatuses)
	// A sidecar's old exit must not hide why the plugin is not running now.
	isRunning := func(status corev1.ContainerStatus) bool { return status.State.Running != nil }
	for _, status := range slices.Concat(slices.DeleteFunc(slices.Clone(statuses), isRunning), statuses) {
		if trouble := containerTrouble(status); trouble != "" {
			return plain.Line(fmt.Sprintf("Container %s of pod %s/%s %s.", status.Name, pod.Namespace, pod.Name, trouble))
		}
	}
	return ""
}

func containerTrouble(status corev1.ContainerStatus) string {
	const longestQuote = 160
	var parts []string
	if waiting := status.State.Waiting; waiting != nil && waiting.Reason != "" {
		parts = append(parts, "is waiting ("+waiting.Reason+")")
	}
	if ended := cmp.Or(status.State.Terminated, status.LastTerminationState.Terminated); ended != nil {
		exit := fmt.Sprintf("last exited at %s with code %d (%s)", ended.FinishedAt.UTC().Format(time.RFC3339), ended.ExitCode, ended.Reason)
		if message := strings.Join(strings.Fields(ended.Message), " "); message != "" {
			exit += fmt.Sprintf(", saying %q", plain.Cut(message, longestQuote))
		}
		parts = append(parts, exit)
	}
	return strings.Join(parts, " and ")
}
