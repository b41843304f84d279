package inject

import (
	"fmt"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/inject/splice"
	"github.com/gpuwitness/gpuwitness/internal/inject/wiring"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// safeToEvict lists the emptyDir volumes that must not keep the cluster autoscaler
// from removing a node.
const safeToEvict = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"

// A container is read as a Kubernetes type, and changed as it was written.
type container struct {
	*corev1.Container
	written *splice.Value
	// initIndex is its place among the init containers, or just past them.
	initIndex int
}

// pod wires the GPU containers of a pod or a template, and gives it the probe's program.
func (f *filter) pod(pod *splice.Value) error {
	written, annotations := pod.Get("spec"), annotationsOf(pod)
	if !mayHaveGPU(written) && !model.AsksForGPUFraction(annotations) {
		return nil
	}
	var spec corev1.PodSpec
	if err := splice.Decode(written, &spec); err != nil {
		f.GPUContainers++
		return f.unreadable(written, err)
	}
	containers := gpuContainers(&spec, annotations, written)
	f.GPUContainers += len(containers)
	var wired []container
	for _, c := range containers {
		if f.wire(c, &spec) {
			wired = append(wired, c)
		}
	}
	if len(wired) == 0 {
		return nil
	}
	if installerIndex(&spec) < 0 {
		written.Insert("initContainers", wired[0].initIndex, f.installer(wired[0], &spec))
		f.addPullSecrets(written, &spec)
	}
	if !hasVolume(&spec) {
		// The kubelet's own disk may be busy, or mounted noexec.
		written.Append("volumes", splice.Literal("name: "+wiring.Volume+"\nemptyDir:\n medium: Memory"))
		markSafeToEvict(pod.Under("metadata").Under("annotations"))
		if !slices.ContainsFunc(spec.Volumes, func(v corev1.Volume) bool { return v.EmptyDir != nil }) {
			f.note("the probe is in an emptyDir: if the GPU Operator upgrades your driver, " +
				"set its driver.upgradePolicy.gpuPodDeletion.deleteEmptyDir=true, or the upgrade fails at such a pod")
		}
	}
	return nil
}

// addPullSecrets lets a pod use a private image. From Kubernetes 1.35, it needs its own
// credentials even if the agent has pulled that image to the node.
func (f *filter) addPullSecrets(written *splice.Value, spec *corev1.PodSpec) {
	for _, name := range f.PullSecrets {
		if secret := (corev1.LocalObjectReference{Name: name}); !slices.Contains(spec.ImagePullSecrets, secret) {
			spec.ImagePullSecrets = append(spec.ImagePullSecrets, secret)
			entry := splice.Mapping()
			entry.Set("name", splice.String(name))
			written.Append("imagePullSecrets", entry)
		}
	}
	if len(f.PullSecrets) == 0 {
		f.note("a changed pod starts only if it can pull " + f.Image + ": if that is private, give --image-pull-secret")
	}
}

// annotationsOf reads a number as text, since a fraction is often written as one.
func annotationsOf(pod *splice.Value) map[string]string {
	written, annotations := pod.Get("metadata", "annotations"), map[string]string{}
	for _, key := range written.Keys() {
		annotations[key] = written.Get(key).Text()
	}
	return annotations
}

func markSafeToEvict(annotations *splice.Value) {
	volumes := strings.Split(annotations.Get(safeToEvict).Text(), ",")
	if !slices.Contains(volumes, wiring.Volume) {
		annotations.Set(safeToEvict, splice.String(strings.TrimPrefix(strings.Join(append(volumes, wiring.Volume), ","), ",")))
	}
}

// mayHaveGPU is a loose first test, so that a mistake in a pod without GPUs is no error.
func mayHaveGPU(spec *splice.Value) bool {
	containers := spec.Get("containers")
	if containers.IsMapping() || containers.Text() != "" {
		return true
	}
	return slices.ContainsFunc(slices.Concat(containers.Items(), spec.Get("initContainers").Items()), func(c *splice.Value) bool {
		return mentionsGPU(c) || c.Get("resources", "claims") != nil
	})
}

// gpuContainers leaves out init containers, which cannot have probes, unless they are sidecars.
func gpuContainers(spec *corev1.PodSpec, annotations map[string]string, written *splice.Value) []container {
	var all []container
	for i, c := range written.Get("initContainers").Items() {
		if capacity.IsSidecar(&spec.InitContainers[i]) {
			all = append(all, container{&spec.InitContainers[i], c, i})
		}
	}
	for i, c := range written.Get("containers").Items() {
		all = append(all, container{&spec.Containers[i], c, len(spec.InitContainers)})
	}
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Annotations: annotations}, Spec: *spec}
	return slices.DeleteFunc(all, func(c container) bool { return !capacity.GetsGPU(pod, c.Container) })
}

func installerIndex(spec *corev1.PodSpec) int {
	return slices.IndexFunc(spec.InitContainers, func(c corev1.Container) bool { return c.Name == wiring.Installer })
}

func hasVolume(spec *corev1.PodSpec) bool {
	return slices.ContainsFunc(spec.Volumes, func(v corev1.Volume) bool { return v.Name == wiring.Volume })
}

// whyUnwirable says why a container cannot be given the probe's program, if it cannot.
func (f *filter) whyUnwirable(c container, spec *corev1.PodSpec) string {
	takesName := func(v corev1.Volume) bool { return v.Name == wiring.Volume && v.EmptyDir == nil }
	takesPath := func(m corev1.VolumeMount) bool {
		return !isOurMount(m) && strings.HasPrefix(path.Clean(m.MountPath)+"/", wiring.Directory+"/")
	}
	switch {
	case f.group == knative:
		return "Knative refuses init containers and fieldRef unless they are switched on"
	case spec.OS != nil && spec.OS.Name == corev1.Windows:
		return "the probe runs only on Linux"
	case slices.ContainsFunc(spec.Volumes, takesName):
		return "the pod has another volume named " + wiring.Volume
	case slices.ContainsFunc(c.VolumeMounts, takesPath):
		return "it mounts something else at " + wiring.Directory
	case installerIndex(spec) > c.initIndex:
		return "it starts before " + wiring.Installer
	default:
		return ""
	}
}

func isOurMount(m corev1.VolumeMount) bool {
	return m.Name == wiring.Volume && path.Clean(m.MountPath) == wiring.Directory
}

// wire changes a container's probes, and reports whether it changed any.
func (f *filter) wire(c container, spec *corev1.PodSpec) bool {
	checks := f.missingChecks(c)
	if len(checks) == 0 {
		return false
	}
	if why := f.whyUnwirable(c, spec); why != "" {
		f.warn(c.written, fmt.Sprintf("container %s is left without the probe: %s", c.Name, why))
		return false
	}
	changed := false
	for _, check := range checks {
		if err := f.add(check, c, spec); err != nil {
			f.warn(c.written.Get(check.field),
				fmt.Sprintf("the %s of container %s is left as it is, and will not see GPU faults: %v", check.field, c.Name, err))
			continue
		}
		changed = true
	}
	if changed {
		c.addVariable(wiring.HostVariable, "status.hostIP")
		if spec.RuntimeClassName != nil {
			c.addIdentity()
		}
		if !slices.ContainsFunc(c.VolumeMounts, isOurMount) {
			c.written.Append("volumeMounts", splice.Literal("name: "+wiring.Volume+"\nmountPath: "+wiring.Directory+"\nreadOnly: true"))
		}
	}
	return changed
}

// addIdentity serves a pod with a runtime class. That may be a sandbox, such as
// gVisor, which hides the mounts that tell the probe who it is.
func (c container) addIdentity() {
	c.addVariable(podUIDVariable, "metadata.uid")
	if !c.hasVariable(containerVariable) {
		variable := splice.Literal("name: " + containerVariable)
		variable.Set("value", splice.String(c.Name))
		c.written.Append("env", variable)
	}
}

func (c container) addVariable(name, field string) {
	if !c.hasVariable(name) {
		c.written.Append("env", splice.Literal("name: "+name+"\nvalueFrom:\n fieldRef:\n  fieldPath: "+field))
	}
}

func (c container) hasVariable(name string) bool {
	return slices.ContainsFunc(c.written.Get("env").Items(), func(v *splice.Value) bool { return v.Get("name").Text() == name })
}
