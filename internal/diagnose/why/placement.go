package why

import (
	"cmp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

const requestGPU = "# Give container {container} a GPU: resources.limits: {nvidia.com/gpu: 1}"

var (
	misplaced = diagnosis{model.LayerScheduler, "misplaced", "asks for no GPU, so it was put on node {node}, which has none. A toleration allows a GPU node, but does not ask for one.", []string{requestGPU}}
	noRequest = diagnosis{model.LayerApplication, "no-gpu-request", "found no GPU because it asks for none. A container sees only the GPUs that it requests itself.", []string{requestGPU}}
	gpuHidden = diagnosis{model.LayerApplication, "gpu-hidden", "has a GPU, but its own environment hides it.", []string{
		"# Remove the variable from container {container}. The device plugin chooses the GPUs.",
	}}
	noRuntimeClass = diagnosis{model.LayerKubelet, "runtime-class-missing", "cannot reach the NVIDIA driver, probably because the pod names no runtime class and the default runtime of node {node} is not NVIDIA's.", []string{
		"kubectl get runtimeclass",
		"# If nvidia is listed, set `runtimeClassName: nvidia` in the pod's spec.",
	}}
)

// whyNoGPU explains a container that cannot find the driver or a device. CUDA
// calls a driver that is absent "insufficient", as it does one that is old.
func (p *podAnalyzer) whyNoGPU(c container, d diagnosis, said finding.Evidence) []rankedFinding {
	one := func(d diagnosis, more ...finding.Evidence) []rankedFinding {
		return []rankedFinding{p.aboutContainer(c, d, append(more, said)...)}
	}
	sawDriver := d.cause == driverTooOld.cause && !strings.Contains(strings.ToLower(said.Text), "insufficient")
	asks, isOnCPUNode := capacity.GetsGPU(p.pod, c.Container), p.node != nil && !capacity.IsGPUNode(p.node)
	switch {
	case sawDriver:
		return one(d)
	case !capacity.AsksForGPU(p.pod) && isOnCPUNode:
		return one(misplaced, p.placement()...)
	case !capacity.AsksForGPU(p.pod) && p.node == nil && !c.namesDevices() && !p.selectsNodes():
		unsure := misplaced
		unsure.says = "asks for no GPU and selects no GPU node, so it was probably put on a node that has none. A toleration allows a GPU node, but does not ask for one."
		return one(unsure, p.placement()...)
	case !asks && !c.namesDevices():
		return one(noRequest)
	case c.hiddenBy() != "":
		return one(gpuHidden, evidencef(time.Time{}, "It sets %s.", c.hiddenBy()))
	case p.pod.Spec.RuntimeClassName != nil || p.hasNVIDIADefault():
		return one(d)
	default:
		return append(one(noRuntimeClass, evidencef(time.Time{}, "The pod has no runtimeClassName.")), one(d)...)
	}
}

func (c container) hiddenBy() string {
	for _, hiding := range []string{"CUDA_VISIBLE_DEVICES=", "CUDA_VISIBLE_DEVICES=-1", "NVIDIA_VISIBLE_DEVICES=void", "NVIDIA_VISIBLE_DEVICES=none"} {
		name, _, _ := strings.Cut(hiding, "=")
		if value, isSet := c.env(name); isSet && name+"="+value == hiding {
			return hiding
		}
	}
	return ""
}

// hasNVIDIADefault reports whether the node gives GPUs to pods with no runtime
// class: a fault shows that this one reached its GPU, and GKE uses no such class.
func (p *podAnalyzer) hasNVIDIADefault() bool {
	return slices.ContainsFunc(p.podFaults, (*fault).lostWork) || p.node != nil && p.node.Labels["cloud.google.com/gke-accelerator"] != ""
}

func (p *podAnalyzer) selectsNodes() bool {
	affinity := cmp.Or(p.pod.Spec.Affinity, &corev1.Affinity{}).NodeAffinity
	return len(p.pod.Spec.NodeSelector) > 0 || affinity != nil && affinity.RequiredDuringSchedulingIgnoredDuringExecution != nil
}

// gpuToleration returns the key of a toleration that is meant for GPU nodes.
func (p *podAnalyzer) gpuToleration() string {
	for _, t := range p.pod.Spec.Tolerations {
		if model.IsGPUResource(t.Key) || strings.Contains(strings.ToLower(t.Key+t.Value), "gpu") && !strings.HasPrefix(t.Key, "gpuwitness.io/") {
			return t.Key
		}
	}
	return ""
}

func (p *podAnalyzer) placement() []finding.Evidence {
	evidence := []finding.Evidence{evidencef(time.Time{}, "No container requests a GPU.")}
	if key := p.gpuToleration(); key != "" {
		evidence = append(evidence, evidencef(time.Time{}, "The pod tolerates the taint %s.", key))
	}
	if p.node != nil {
		evidence = append(evidence, evidencef(time.Time{}, "Node %s has no GPU.", p.node.Name))
	}
	return evidence
}

// addMisplacement finds a pod that was meant for a GPU and got none, where no log
// says so. Many frameworks carry on with the CPU in silence.
func (p *podAnalyzer) addMisplacement() {
	isOnCPUNode := p.node != nil && !capacity.IsGPUNode(p.node) && p.pod.Status.Phase != corev1.PodSucceeded
	onlyTolerates := p.gpuToleration() != "" && capacity.IsCPUOnly(p.pod)
	if !isOnCPUNode || !onlyTolerates || slices.ContainsFunc(p.findings, func(rf rankedFinding) bool { return rf.Cause == misplaced.cause }) {
		return
	}
	rf := p.about(misplaced, p.placement()...)
	rf.Fix = append(rf.Fix, "# If it needs no GPU, remove the toleration.")
	if len(p.findings) > 0 && slices.Contains([]string{"exit-error", crashLoop.cause}, p.findings[0].Cause) {
		p.findings = slices.Insert(p.findings, 0, rf)
		return
	}
	if p.isReady() {
		rf.relevance = advice
	}
	p.findings = append(p.findings, rf)
}
