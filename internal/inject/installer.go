package inject

import (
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

// installer makes the init container. It asks for the resources of a container
// that it precedes, which costs nothing, keeps the pod's QoS class, and satisfies
// any quota or LimitRange that the container does.
func (f *filter) installer(like container, spec *corev1.PodSpec) *splice.Value {
	installer := splice.Literal(installerTemplate)
	installer.Set("image", splice.String(f.Image))
	if !f.AssignedUser {
		installer.Get("securityContext").Set("runAsUser", splice.Literal(strconv.FormatInt(userOf(like, spec), 10)))
	}
	set := func(side string, list corev1.ResourceList) {
		for _, name := range []corev1.ResourceName{corev1.ResourceCPU, corev1.ResourceMemory, corev1.ResourceEphemeralStorage} {
			amount, ok := list[name]
			if !ok {
				continue
			}
			if name == corev1.ResourceCPU && mayBePinned(like.Resources) {
				amount = *resource.NewMilliQuantity(amount.MilliValue()-1, resource.DecimalSI)
			}
			installer.Under("resources").Under(side).Set(string(name), splice.String(amount.String()))
		}
	}
	set("requests", like.Resources.Requests)
	set("limits", like.Resources.Limits)
	return installer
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
