package inject

import (
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpuwitness/gpuwitness/internal/inject/splice"
	"github.com/gpuwitness/gpuwitness/internal/inject/wiring"
)

const nonRootUser = 65532

const installerTemplate = `
name: ` + wiring.Installer + `
image:
command: [/usr/local/bin/` + wiring.Program + `, install, ` + wiring.Directory + `]
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
  seccompProfile:
    type: RuntimeDefault
  runAsNonRoot: true
volumeMounts:
  - name: ` + wiring.Volume + `
    mountPath: ` + wiring.Directory

// The sizes of the init container.
const (
	// SizeAuto is SizeWorkload in a Guaranteed pod, and else SizeSmall.
	SizeAuto = "auto"
	// SizeSmall lets the pod's requests be lowered later, as by VPA, which leaves init containers alone.
	SizeSmall = "small"
	// SizeWorkload passes any LimitRange that the GPU container does.
	SizeWorkload = "workload"
)

// small is the most that a small init container asks for. The admission policy has the same.
var small = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("100m"), corev1.ResourceMemory: resource.MustParse("128Mi")}

// installer makes the init container. It has each request and limit that a container
// which it precedes has, and none larger. That costs nothing, keeps the pod's QoS class,
// and satisfies any quota that the container does.
func (f *filter) installer(like container, spec *corev1.PodSpec) *splice.Value {
	installer := splice.Literal(installerTemplate)
	installer.Set("image", splice.String(f.Image))
	if !f.AssignedUser {
		installer.Get("securityContext").Set("runAsUser", splice.Literal(strconv.FormatInt(userOf(like, spec), 10)))
	}
	isSmall := f.InstallerSize == SizeSmall || f.InstallerSize != SizeWorkload && !isGuaranteed(spec)
	set := func(side string, list corev1.ResourceList) {
		for _, name := range []corev1.ResourceName{corev1.ResourceCPU, corev1.ResourceMemory, corev1.ResourceEphemeralStorage} {
			amount, ok := list[name]
			if !ok {
				continue
			}
			if most, isCapped := small[name]; isSmall && isCapped && amount.Cmp(most) > 0 {
				amount = most
				f.note("the init container asks for at most 100m of CPU and 128Mi of memory: " +
					"if a LimitRange's minimum is higher, give --installer-size=workload, or the pod is refused")
			} else if name == corev1.ResourceCPU && mayBePinned(like.Resources) {
				amount = *resource.NewMilliQuantity(amount.MilliValue()-1, resource.DecimalSI)
			}
			installer.Under("resources").Under(side).Set(string(name), splice.String(amount.String()))
		}
	}
	set("requests", like.Resources.Requests)
	set("limits", like.Resources.Limits)
	return installer
}

// isGuaranteed reports whether each container's CPU and memory have a limit, and no lower request.
func isGuaranteed(spec *corev1.PodSpec) bool {
	for _, c := range slices.Concat(spec.InitContainers, spec.Containers) {
		for name := range small {
			limit := c.Resources.Limits[name]
			if request, hasRequest := c.Resources.Requests[name]; limit.IsZero() || hasRequest && !request.Equal(limit) {
				return false
			}
		}
	}
	return true
}

// mayBePinned says that the CPU manager may give a container whole CPUs. It would
// choose an init container's with no thought for the GPU, and the topology manager
// would then hold the GPU container to that NUMA node, or reject the pod.
func mayBePinned(resources corev1.ResourceRequirements) bool {
	limit := resources.Limits.Cpu().MilliValue()
	request, hasRequest := resources.Requests[corev1.ResourceCPU]
	isWholeCPUs := limit > 1000 && limit%1000 == 0
	return isWholeCPUs && (!hasRequest || request.MilliValue() == limit)
}

// userOf prefers the workload's own user, since admission policies already allow it.
func userOf(c container, spec *corev1.PodSpec) int64 {
	if own := c.SecurityContext; own != nil && own.RunAsUser != nil && *own.RunAsUser > 0 {
		return *own.RunAsUser
	}
	if pod := spec.SecurityContext; pod != nil && pod.RunAsUser != nil && *pod.RunAsUser > 0 {
		return *pod.RunAsUser
	}
	return nonRootUser
}
