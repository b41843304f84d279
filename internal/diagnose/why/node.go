package why

import (
	"cmp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A nodeAnalyzer explains one node.
type nodeAnalyzer struct {
	*analyzer
	report
	name string
	node *corev1.Node // nil if it is not known
}

// explainNode says what is wrong with a node, the worst first, and which pods each thing touches.
func (az *analyzer) explainNode(name string) (report, error) {
	n := &nodeAnalyzer{analyzer: az, name: name, node: az.nodes[name]}
	if az.GivenLog != "" || az.SavedLogs != nil {
		return report{}, errLogOfNode
	}
	if _, wasAsked := az.Reports[name]; n.node == nil && !wasAsked && len(az.events[Target{Kind: kindNode, Name: name}]) == 0 {
		return report{}, ErrNotFound
	}
	n.addReadiness()
	n.addGPUs(true)
	n.addLasting(causeDriverProblem)
	n.addLasting(causeNICDown)
	n.addPlugin()
	n.addPodsErrors()
	n.addLasting(causeNICDegraded)
	n.addGPUs(false)
	n.addPressureAndCordon()
	n.addAgentsProblems()
	n.addRecentTrouble()
	n.conclude()
	n.sort()
	return n.report, nil
}

// add makes a finding of a diagnosis whose only blank is {node}.
func (n *nodeAnalyzer) add(d diagnosis, evidence ...finding.Evidence) *rankedFinding {
	found := finding.Finding{Layer: d.layer, Cause: d.cause, Summary: "Node " + n.name + " " + d.says, Evidence: evidence}
	for _, step := range d.fix {
		if step != move && step != "{replace}" {
			found.Fix = append(found.Fix, strings.ReplaceAll(step, "{node}", show.Quote(n.name)))
		}
	}
	if n.node != nil && n.node.Spec.Unschedulable {
		found.Fix = withoutStep(found.Fix, show.Shell("kubectl", "cordon", n.name))
	}
	n.findings = append(n.findings, rankedFinding{Finding: found})
	return &n.findings[len(n.findings)-1]
}

func (n *nodeAnalyzer) has(causes ...string) bool {
	return slices.ContainsFunc(n.findings, func(rf rankedFinding) bool { return slices.Contains(causes, rf.Cause) })
}

// touching names the pods that a finding is about.
func (rf *rankedFinding) touching(containers []api.Container) {
	for _, who := range containers {
		if who.Pod != "" {
			rf.Pods = append(rf.Pods, who.Namespace+"/"+who.Pod)
		}
	}
	if rf.Pods = slices.Compact(slices.Sorted(slices.Values(rf.Pods))); len(rf.Pods) > 0 {
		rf.Evidence = append(rf.Evidence, evidencef(time.Time{}, "It touches %s.", show.Some(rf.Pods, 5)))
	}
}

const causeNotReady = "node-not-ready"

func (n *nodeAnalyzer) addReadiness() {
	ready := capacity.NodeCondition(n.node, corev1.NodeReady)
	said := evidencef(ready.LastTransitionTime.Time, "It became Ready=%s: %s", ready.Status, quote(cmp.Or(ready.Message, ready.Reason)))
	switch ready.Status {
	case corev1.ConditionUnknown:
		n.add(diagnosis{unreachable.layer, unreachable.cause, "has stopped reporting, so all else that is known of it may be stale.", unreachable.fix}, said)
	case corev1.ConditionFalse:
		n.add(diagnosis{model.LayerKubelet, causeNotReady, "is not ready, so it takes no pods.", []string{
			"kubectl describe node {node}", "# On the node: journalctl -u kubelet -u containerd",
		}}, said)
	}
}

func (n *nodeAnalyzer) addGPUs(areFailed bool) {
	for _, gpu := range n.gpuStatesOn(n.name) {
		if isFailed := gpu.State == model.Failed.String(); isFailed != areFailed {
			continue
		}
		d := diagnosis{model.LayerHardware, causeGPUFailed, "has " + nameGPU(gpu.name()) + ", which has failed.", repair(gpu.Action, gpu.name().UUID)}
		if !areFailed {
			d.cause, d.says = causeGPUDegraded, "has "+nameGPU(gpu.name())+", which still works but is degraded."
		}
		d.says = strings.TrimSpace(d.says + " " + quote(strings.Join(gpu.Reasons, " ")))
		n.add(d, gpu.evidence).touching(gpu.holders)
	}
}

func (n *nodeAnalyzer) addLasting(cause string) {
	for _, pr := range n.problems[n.name] {
		if pr.lasts() && pr.cause() == cause {
			n.addProblem(pr)
		}
	}
}

func (n *nodeAnalyzer) addProblem(pr *problem) *rankedFinding {
	rf := n.add(diagnosis{model.Layer(pr.Layer), pr.cause(), "", pr.fix()}, pr.evidence()...)
	rf.Summary = "On node " + n.name + ", " + pr.device() + " " + pr.state() + ". " + quote(pr.Message)
	rf.touching(pr.Containers)
	return rf
}

func (n *nodeAnalyzer) addPlugin() {
	evidence := conditionsOf(n.node, api.NodePluginProblem)
	if plugin := n.Reports[n.name].DevicePlugin; plugin.State == string(model.PluginDown) {
		evidence = []finding.Evidence{evidencef(plugin.Since, "The agent says: %s", quote(plugin.Detail))}
	}
	if n.has(unreachable.cause, causeNotReady) {
		return
	}
	if evidence != nil {
		n.add(diagnosis{pluginDown.layer, pluginDown.cause, "offers no GPU: its device plugin is down, or has not registered.", pluginDown.fix}, evidence...)
		return
	}
	if n.node == nil {
		return
	}
	known, offered := capacity.AmountsOf(n.node.Status.Capacity).GPUs(), capacity.AmountsOf(n.node.Status.Allocatable).GPUs()
	said := evidencef(time.Time{}, "It has a capacity of %s, of which it offers %d.", show.Count(known, "GPU"), offered)
	_, wasOffered := n.node.Status.Capacity[capacity.GPU]
	switch {
	case len(n.node.Status.Allocatable) == 0: // it was saved in part
	case offered == 0 && wasOffered && len(n.DeviceClasses) == 0:
		n.add(diagnosis{model.LayerDevicePlugin, "no-gpus-offered", "offers no GPU: its device plugin is down, or has marked every GPU unhealthy.", pluginDown.fix}, said)
	case offered < known && !n.has(causeGPUFailed):
		n.add(diagnosis{model.LayerDevicePlugin, "devices-unhealthy", "has GPUs that its device plugin has marked unhealthy.", []string{
			seeHistory, seePlugin, "# Read the plugin's log. It takes a GPU back only when it restarts.",
		}}, said)
	}
}

// addPodsErrors adds what the node's pods have met that lies with the node. Where no agent runs, that is all there is to go by.
func (n *nodeAnalyzer) addPodsErrors() {
	var findings []rankedFinding
	for _, pod := range n.troubledPodsOn(n.name) {
		found := n.explainPod(pod)
		if len(found.findings) == 0 {
			continue
		}
		rf := found.findings[0]
		isOfNode := rf.Layer == model.LayerHardware || rf.Layer == model.LayerDevicePlugin || rf.Cause == causeLocalError || rf.Cause == causePortDown ||
			slices.Contains(runtimeCauses, rf.Cause)
		if isOfNode && rf.relevance == current && rf.fault == nil && !rf.mayFollow && !n.has(rf.Cause) {
			findings = append(findings, rf)
		}
	}
	n.findings = append(n.findings, group(findings)...)
}

// runtimeCauses are those of the kubelet's layer that would meet any GPU pod on the node.
var runtimeCauses = []string{"runtime-not-configured", "cdi-device-unresolved", driverMismatch.cause, "driver-not-loaded", "nvidia-runtime-error", "stuck-terminating"}

// troubledPodsOn returns the newest few of a node's GPU pods that are in trouble, or lately failed.
func (az *analyzer) troubledPodsOn(node string) (pods []*corev1.Pod) {
	const most = 8
	for _, pod := range az.pods {
		if pod.Spec.NodeName != node || !capacity.AsksForGPU(pod) {
			continue
		}
		p := az.forPod(pod)
		isOld := capacity.IsFinished(pod) && az.now.Sub(cmp.Or(p.endedAt(), pod.CreationTimestamp.Time)) > eventsLast
		if (!p.isReady() || pod.DeletionTimestamp != nil) && !isOld {
			pods = append(pods, pod)
		}
	}
	slices.SortFunc(pods, func(a, b *corev1.Pod) int {
		return cmp.Or(b.CreationTimestamp.Compare(a.CreationTimestamp.Time), byName(a, b))
	})
	return pods[:min(len(pods), most)]
}

func (n *nodeAnalyzer) addPressureAndCordon() {
	if evidence := conditionsOf(n.node, pressures...); evidence != nil {
		n.add(diagnosis{model.LayerKubelet, "node-under-pressure", "is short of memory, disk or process IDs, so its kubelet evicts and refuses pods.", []string{
			"kubectl describe node {node}",
		}}, evidence...)
	}
	if n.node == nil || !n.node.Spec.Unschedulable {
		return
	}
	fix := []string{"# If its maintenance is over:", "kubectl uncordon {node}"}
	if len(n.findings) > 0 {
		fix = []string{"# Leave it cordoned until the rest is repaired."}
	}
	n.add(diagnosis{model.LayerScheduler, "node-cordoned", "is cordoned, so it takes no new pods.", fix}, evidencef(time.Time{}, "Its spec has unschedulable: true."))
}

// addAgentsProblems adds, under their own codes, those that no other finding covers, such as the agent's blindness.
func (n *nodeAnalyzer) addAgentsProblems() {
	for _, told := range n.Reports[n.name].Problems {
		isCovered := told.Layer == string(model.LayerHardware) || told.Layer == string(model.LayerNetwork) || told.Code == pluginDown.cause
		if !isCovered && told.State != model.Healthy.String() {
			d := diagnosis{model.Layer(told.Layer), told.Code, "has a problem. " + quote(told.Message), []string{"kubectl gpuwitness status {node}"}}
			n.add(d, evidencef(told.Since, "The problem %s began, according to the agent.", told.Code))
		}
	}
}

// addRecentTrouble adds the last day's hardware faults and problems that the node has got over.
func (n *nodeAnalyzer) addRecentTrouble() {
	var faults []finding.Evidence
	var hit []api.Container
	seen := map[string]bool{}
	for _, f := range n.faults {
		isOfHardware := !f.isApplicationBug() && !f.Drill && (f.lostWork() || f.State != model.Healthy.String())
		if f.Node != n.name || !isOfHardware || n.now.Sub(f.LastSeen) > forgetAfter {
			continue
		}
		if f.lostWork() {
			hit = append(hit, f.who.Container)
		}
		if key := f.Cause + f.gpuKey(); !seen[key] {
			faults, seen[key] = append(faults, f.evidence()), true
		}
	}
	const most = 8
	if len(faults) > 0 {
		rf := n.add(diagnosis{model.LayerHardware, "hardware-fault", "had a hardware fault in the last day.", []string{seeHistory}}, faults[:min(len(faults), most)]...)
		rf.touching(hit)
		rf.relevance, rf.isSideNote = past, true
	}
	ended := slices.DeleteFunc(slices.Clone(n.problems[n.name]), func(pr *problem) bool { return pr.lasts() || n.now.Sub(pr.Until) > forgetAfter })
	for _, pr := range ended[:min(len(ended), most)] {
		rf := n.addProblem(pr)
		rf.relevance, rf.isSideNote = past, true
	}
}

// conclude calls a node well only if its agent, or the agent's conditions, have said so.
func (n *nodeAnalyzer) conclude() {
	if capacity.NodeCondition(n.node, corev1.NodeReady).Status == corev1.ConditionTrue && conditionsOf(n.node, pressures...) == nil {
		n.ruleOutf(theNode, "The node: it is Ready, and reports no pressure.")
	}
	told := n.Reports[n.name]
	isClear := func(kind corev1.NodeConditionType) bool {
		return capacity.NodeCondition(n.node, kind).Status == corev1.ConditionFalse
	}
	switch {
	case seesAll(told.GPUs):
		n.ruleOutf(gpuFault, "Its GPUs: the agent finds %d of %d healthy.", len(told.GPUs), len(told.GPUs))
		n.state, n.isWell = "Node "+n.name+" has no problem that its agent can see now.", true
	case len(n.Reports) == 0 && n.Now.IsZero() && isClear(api.NodeGPUProblem):
		n.state, n.isWell = "Node "+n.name+" has no problem in its conditions or in the saved Events.", true
	case n.node != nil && !capacity.IsGPUNode(n.node):
		n.state, n.isWell = "Node "+n.name+" shows no sign of a GPU, and nothing shows a problem.", true
	default:
		n.state = "Nothing shows a problem on node " + n.name + ", but no agent has spoken for its GPUs."
	}
	switch rdma := told.Sources[model.RDMA]; {
	case rdma.State == string(model.SourceOK) && len(told.NICs) > 0:
		n.ruleOutf(theNetwork, "Its NICs: the agent watches %d, and sees no problem.", len(told.NICs))
	case rdma.State == string(model.SourceDown):
		n.unread = append(n.unread, "the NICs of "+n.name+": "+quote(rdma.Detail))
	}
	if n.node == nil && n.Now.IsZero() {
		n.unread = append(n.unread, "node "+n.name+": not in the file")
	}
}
