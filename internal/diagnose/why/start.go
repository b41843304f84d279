package why

import (
	"cmp"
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

// sandboxReasons are the Events of a pod that the kubelet cannot prepare.
var sandboxReasons = []string{"FailedCreatePodSandBox", "FailedMount", "FailedAttachVolume", "FailedMapVolume", "FailedPrepareDynamicResources", "NetworkNotReady"}

var (
	wrongPlatform = diagnosis{model.LayerApplication, "wrong-platform", "has an image, {image}, that was not built for the CPU of node {node}.", []string{
		"kubectl get node {node} -L kubernetes.io/arch",
		"# Use an image for that architecture.",
	}}
	pluginDown = diagnosis{model.LayerDevicePlugin, "device-plugin-down", "cannot have its GPU: the device plugin on node {node} is down, or has not registered.", []string{
		seePlugin,
		"# Read the plugin's log, and delete its pod.",
	}}
	pullFailed = diagnosis{model.LayerKubelet, "image-pull-failed", "cannot start, because node {node} cannot pull the image {image}.", []string{
		"kubectl -n {ns} events --for pod/{pod}",
		"# Check the image's name, and that the node can reach its registry.",
	}}
	startFailed = diagnosis{model.LayerKubelet, "start-failed", "cannot be started by the container runtime of node {node}.", []string{
		"kubectl -n {ns} describe pod {pod}",
	}}
	configError = diagnosis{model.LayerKubelet, "container-config", "cannot be created as it is configured.", []string{
		"# Create the Secret or ConfigMap that the message names, or correct the pod. The kubelet keeps trying.",
	}}
)

var pullSignatures = []signature{
	{anyOf(`toomanyrequests`, `too many requests`, `rate limit`, `pull QPS exceeded`), diagnosis{model.LayerKubelet, "image-rate-limited", "cannot start, because pulls of the image {image} have hit a rate limit.", []string{
		"# Pull with an account (imagePullSecrets), or through a mirror. The kubelet keeps trying.",
	}}},
	{anyOf(`no match for platform`, `no matching manifest for`), wrongPlatform},
	{anyOf(`unauthorized`, `authorization failed`, `authentication required`, `access denied`, `\bdenied:`, `403 Forbidden`, `no basic auth credentials`, `insufficient_scope`), diagnosis{
		model.LayerKubelet, "image-unauthorized", "cannot start, because the registry refuses access to the image {image}. Some registries say that of a misspelt name too.", []string{
			"kubectl -n {ns} get pod {pod} -o jsonpath='{.spec.imagePullSecrets}'",
			"# Check the name. Then give the pod an imagePullSecret for that registry, in namespace {ns}.",
		},
	}},
	{anyOf(`: not found`, `404 Not Found`, `manifest unknown`, `name unknown`, `code = NotFound`, `manifest for .* not found`), diagnosis{
		model.LayerKubelet, "image-not-found", "cannot start, because the registry has no image {image}.", []string{"# Correct the image's name or tag, or push it."},
	}},
	{anyOf(`ErrImageNeverPull`), diagnosis{model.LayerKubelet, "image-not-found", "cannot start, because node {node} does not have the image {image}, and its imagePullPolicy is Never.", []string{
		"# Load the image onto the node, or change the imagePullPolicy.",
	}}},
	{anyOf(`InvalidImageName`, `invalid reference format`), diagnosis{model.LayerKubelet, "image-name-invalid", "cannot start, because {image} is not a valid name for an image.", []string{"# Correct the image's name."}}},
	{anyOf(`no space left on device`), diagnosis{model.LayerKubelet, "image-disk-full", "cannot start, because the disk of node {node} has no room for the image {image}.", []string{
		"# Give the node a larger disk, or use a smaller image.",
	}}},
}

// runtimeSignatures are the errors of the kubelet, the container runtime and
// NVIDIA's hook, in starting a sandbox or a container.
var runtimeSignatures = slices.Concat([]signature{
	{anyOf(`no runtime for .* is configured`, `RuntimeHandler .* not supported`, `failed to find runtime handler`, `nvidia-container-runtime[\w.-]*"?: (no such file|executable file not found)`), diagnosis{
		model.LayerKubelet, "runtime-not-configured", "cannot start: the container runtime of node {node} lacks the handler that its runtime class names.", []string{
			"# With the GPU Operator, check its container-toolkit pod on that node.",
			seePlugin,
			"# Without it, on the node: nvidia-ctk runtime configure --runtime=containerd && systemctl restart containerd",
		},
	}},
	noIMEXChannel,
	{after(`no such file or directory`, `(stat|mounting|host device) "?(/dev/nvidia|/(var/)?run/nvidia|[\w/.-]*/lib(cuda|nvidia))`), diagnosis{
		model.LayerKubelet, "driver-file-missing", "cannot start: node {node} lacks a device file, a library or a socket of the NVIDIA driver that it was to be given.", []string{
			askTheNode,
			"# If nvidia-smi lists every GPU on the node, the list of files is stale, as after a driver upgrade. Restart the container-toolkit and device-plugin pods there.",
			seePlugin,
		},
	}},
	{anyOf(`unresolvable CDI devices`, `CDI device injection failed`, `failed to inject CDI devices`), diagnosis{
		model.LayerKubelet, "cdi-device-unresolved", "cannot start: the CDI spec on node {node} has no entry for its GPU.", []string{
			"# With the GPU Operator, restart its container-toolkit and device-plugin pods on that node.",
			"# Without it, on the node: nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml",
		},
	}},
	{anyOf(lostGPU), diagnosis{model.LayerHardware, "gpu-lost", "cannot start: a GPU of node {node} no longer answers the driver.", repair(model.RebootNode.String(), "")}},
	{mismatchWords, driverMismatch},
	{anyOf(`unsatisfied condition: cuda`), driverTooOld},
	{anyOf(`device error: .*unknown device`, `failed to get device handle from UUID`), diagnosis{
		model.LayerDevicePlugin, "assigned-gpu-missing", "cannot start: the GPU that it was given is no longer in node {node}, as after a move to another host or a change of MIG layout.", []string{
			move, "{replace}", "# If a new pod fails alike, delete the device plugin's pod on that node, so that it lists the GPUs again.",
		},
	}},
	{anyOf(`driver not loaded`, `initialization error: load library failed`, `libnvidia-ml\.so[.\d]*: cannot open`, `ERROR_LIBRARY_NOT_FOUND`), diagnosis{
		model.LayerKubelet, "driver-not-loaded", "cannot start: the NVIDIA driver is not loaded on node {node}.", []string{
			"# Check that nvidia-smi answers on the node, or read the log of the GPU Operator's driver pod there.", seePlugin,
		},
	}},
	{anyOf(silentGPU), notAnswering},
	{anyOf(`system not yet initialized`), fabricNotReady},
	{anyOf(`nvidia-container-(cli|runtime|toolkit)`, `nvidia-(cdi-hook|ctk)`), diagnosis{model.LayerKubelet, "nvidia-runtime-error", "cannot start: the NVIDIA container toolkit fails on node {node}.", []string{
		"# On the node: nvidia-container-cli -k -d /dev/tty info", seePlugin,
	}}},
	{anyOf(`container init was OOM-killed`), diagnosis{model.LayerApplication, causeHostOOM, "cannot start within its memory limit.", []string{
		"# Raise resources.limits.memory of container {container}, and check its unit: 512m is half a byte.",
	}}},
	{anyOf(`endpoint not found in cache for a registered resource`), pluginDown},
	{anyOf(`exec format error`), wrongPlatform},
	{anyOf(`exec:? "?nvidia-smi"?: executable file not found`), noDevice},
	{anyOf(`executable file .*not found`, `exec:? .*no such file or directory`), byCode[127]},
	{anyOf(`exec:? .*(permission denied|is a directory)`), byCode[126]},
}, draSignatures, []signature{
	{anyOf(`^Failed(Mount|AttachVolume|MapVolume)`), diagnosis{model.LayerKubelet, "volume-mount-failed", "cannot start: node {node} cannot mount one of its volumes.", []string{
		"# Create or repair what the message names. The kubelet keeps trying.", "kubectl -n {ns} events --for pod/{pod}",
	}}},
	{anyOf(`(sriov|ib-sriov|host-device|ipoib|rdma)\b.*failed \(add\)`, `SRIOV-CNI failed`), diagnosis{
		model.LayerNetwork, "rdma-attach-failed", "cannot start: node {node} cannot attach its RDMA or SR-IOV network.", []string{
			askTheNode, "kubectl -n {ns} get network-attachment-definitions", "# Read the logs of Multus and of the SR-IOV device plugin on that node.",
		},
	}},
	{anyOf(`^NetworkNotReady`, `failed to set ?up network`), diagnosis{model.LayerKubelet, "pod-network-failed", "cannot start: node {node} cannot set up its network.", []string{
		"# Read the log of the network plugin's pod on that node.",
	}}},
	{anyOf(`^CreateContainerConfigError`), configError},
})

func isStartError(ended *corev1.ContainerStateTerminated) bool {
	return ended.Reason == "StartError" || ended.Reason == "ContainerCannotRun" || strings.Contains(ended.Message, "OCI runtime create failed")
}

// startFailures explains the containers that cannot start.
func (p *podAnalyzer) startFailures() (findings []rankedFinding) {
	for _, c := range p.containers {
		if rf, ok := p.startFailure(c); ok && !slices.ContainsFunc(findings, func(other rankedFinding) bool { return other.Cause == rf.Cause }) {
			findings = append(findings, rf)
		}
	}
	if len(findings) > 0 || p.pod.Status.Phase != corev1.PodPending && p.pod.Status.Phase != "" {
		return findings
	}
	// Whatever the kubelet last said of the pod is what it is stuck on.
	switch event := cluster.Newest(p.podEvents, slices.Concat(sandboxReasons, []string{"Pulling", "Pulled", "Started", "Failed"})...); {
	case event == nil, event.Reason == "Pulled", event.Reason == "Started":
		return p.slowInit()
	case event.Reason == "Pulling":
		return []rankedFinding{p.about(diagnosis{model.LayerKubelet, "image-pulling", "is still pulling an image. Nothing has failed; a CUDA image can take many minutes.", []string{
			"kubectl -n {ns} events --for pod/{pod} --watch",
		}}, eventEvidence(event))}
	case strings.Contains(strings.ToLower(event.Message), "pull"):
		return []rankedFinding{p.pullFailure(p.mainContainer(), event.Message, eventEvidence(event))}
	default:
		return []rankedFinding{p.runtimeFailure(p.mainContainer(), event.Reason+": "+event.Message, eventEvidence(event))}
	}
}

func (p *podAnalyzer) startFailure(c container) (rankedFinding, bool) {
	waiting := c.waiting()
	text := waiting.Reason + ": " + waiting.Message
	said := evidencef(time.Time{}, "Container %s waits in %s", c.Name, strings.TrimSuffix(quote(text), ":"))
	_, isKnown := recognise(runtimeSignatures, text)
	isFailure := isKnown || strings.HasSuffix(waiting.Reason, "Error")
	switch ended := c.lastEnd(); {
	case c.isRunning():
		return rankedFinding{}, false
	case strings.Contains(waiting.Reason, "Image") || waiting.Reason == "RegistryUnavailable":
		return p.pullFailure(c, text, said), true
	case ended != nil && isStartError(ended) && (!isFailure || waiting.Reason == "RunContainerError"):
		text, said = ended.Message, evidencef(ended.FinishedAt.Time, "Container %s did not start: %s", c.Name, quote(ended.Message))
	case !isFailure:
		return rankedFinding{}, false
	}
	return p.runtimeFailure(c, text, said), true
}

func (p *podAnalyzer) runtimeFailure(c container, text string, said finding.Evidence) rankedFinding {
	d, ok := recognise(runtimeSignatures, text)
	switch {
	case !ok:
		d = startFailed
	case d.cause == noDevice.cause:
		return p.whyNoGPU(c, d, said)[0]
	}
	rf := p.aboutContainer(c, d, said)
	rf.Fix = slices.DeleteFunc(rf.Fix, func(step string) bool { return strings.Contains(step, " logs ") }) // it has none
	if capacity.GetsGPU(p.pod, c.Container) && d.layer != model.LayerApplication {
		rf.Evidence = append(rf.Evidence, p.nodeTrouble(api.NodePluginProblem)...)
	}
	return rf
}

// pullFailure looks to the Events too: in back-off, older kubelets drop the error
// from the status.
func (p *podAnalyzer) pullFailure(c container, text string, evidence ...finding.Evidence) rankedFinding {
	image := cmp.Or(c.Image, c.status.Image)
	withoutName := strings.NewReplacer(`"`+image+`"`, "")
	d, ok := recognise(pullSignatures, withoutName.Replace(text))
	for _, event := range slices.Backward(p.podEvents) {
		named := containerOf(event)
		if !ok && event.Reason == "Failed" && strings.HasPrefix(event.Message, "Failed to pull image") && (named == "" || named == c.Name) {
			d, ok = recognise(pullSignatures, withoutName.Replace(event.Message))
			evidence = append(evidence, eventEvidence(event))
			break
		}
	}
	if !ok {
		d = pullFailed
	}
	return p.aboutContainer(c, d, evidence...)
}

func (p *podAnalyzer) slowInit() []rankedFinding {
	for _, c := range p.containers {
		if c.isInit && c.isRunning() && c.lastEnd() == nil {
			return []rankedFinding{p.aboutContainer(c, diagnosis{model.LayerApplication, "init-container-running", "has not finished yet, and the pod waits for it.", []string{"{logs}"}},
				evidencef(c.status.State.Running.StartedAt.Time, "Container %s started.", c.Name))}
		}
	}
	return nil
}
