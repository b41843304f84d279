package watch

import (
	"context"
	"encoding/json"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

const claimTimeout = 5 * time.Second

// claimVersions are the versions of resource.k8s.io whose claims name their devices.
var claimVersions = [...]string{"v1", "v1beta2", "v1beta1", "v1alpha3"}

// A resourceClaim is the little that the agent reads of a ResourceClaim. It is the same
// in every version, and spares the agent Kubernetes's types for each of them.
type resourceClaim struct {
	Spec struct {
		Devices struct {
			Requests []deviceRequest `json:"requests"`
		} `json:"devices"`
	} `json:"spec"`
	Status struct {
		Allocation struct {
			Devices struct {
				Results []allocatedDevice `json:"results"`
			} `json:"devices"`
		} `json:"allocation"`
		ReservedFor []claimConsumer `json:"reservedFor"`
	} `json:"status"`
}

type deviceRequest struct {
	Name string `json:"name"`
	// AdminAccess is needed for Kubernetes 1.31, which does not repeat it in the result.
	AdminAccess bool `json:"adminAccess"`
}

type allocatedDevice struct {
	Request     string `json:"request"` // "request", or "request/subrequest"
	Driver      string `json:"driver"`
	Device      string `json:"device"`
	AdminAccess bool   `json:"adminAccess"`
}

type claimConsumer struct {
	Resource string `json:"resource"`
	UID      string `json:"uid"`
}

// isReservedFor reports whether the claim's devices are settled for as long as the pod lives.
func (c *resourceClaim) isReservedFor(podUID string) bool {
	return slices.ContainsFunc(c.Status.ReservedFor, func(consumer claimConsumer) bool {
		return consumer.UID == podUID || consumer.Resource == "podgroups"
	})
}

// gpusFor returns the GPUs that one request gives a container to work on. The empty
// request stands for all.
func (c *resourceClaim) gpusFor(request string) (names []string) {
	for _, result := range c.Status.Allocation.Devices.Results {
		parent, _, _ := strings.Cut(result.Request, "/")
		isAsked := request == "" || request == parent || request == result.Request
		isMonitored := result.AdminAccess || slices.Contains(c.Spec.Devices.Requests, deviceRequest{Name: parent, AdminAccess: true})
		if result.Driver == model.DRADriver && isAsked && !isMonitored {
			names = append(names, result.Device)
		}
	}
	return names
}

// getClaim tries the version that answered last, and then the others.
func (w *Watcher) getClaim(ctx context.Context, namespace, name string) (*resourceClaim, error) {
	ctx, cancel := context.WithTimeout(ctx, claimTimeout)
	defer cancel()
	var result error
	for i := range claimVersions {
		version := (w.claimVersion + i) % len(claimVersions)
		body, err := w.REST.Get().AbsPath("/apis/resource.k8s.io", claimVersions[version]).
			Namespace(namespace).Resource("resourceclaims").Name(name).
			SetHeader("Accept", runtime.ContentTypeJSON).MaxRetries(0).DoRaw(ctx)
		if err == nil {
			w.claimVersion = version
			claim := &resourceClaim{}
			return claim, json.Unmarshal(body, claim)
		}
		if result = err; !apierrors.IsNotFound(err) {
			break
		}
	}
	return nil, result
}

// A claimUse is a container's use of a ResourceClaim, or of one request in it.
type claimUse struct {
	claim   string // empty until it has been made from its template
	request string
}

// claimUsesOf returns what each container uses, as the kubelet works it out in
// pkg/kubelet/cm/dra. It is nil for a pod without DRA.
func claimUsesOf(pod *corev1.Pod) map[string][]claimUse {
	extended := pod.Status.ExtendedResourceClaimStatus
	if len(pod.Spec.ResourceClaims) == 0 && extended == nil {
		return nil
	}
	uses := map[string][]claimUse{}
	for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		uses[container.Name] = nil
		for _, used := range container.Resources.Claims {
			if name, isNeeded := claimName(pod, used.Name); isNeeded {
				uses[container.Name] = append(uses[container.Name], claimUse{name, used.Request})
			}
		}
	}
	if extended != nil {
		for _, mapping := range extended.RequestMappings {
			uses[mapping.ContainerName] = append(uses[mapping.ContainerName], claimUse{extended.ResourceClaimName, mapping.RequestName})
		}
	}
	return uses
}

// claimName returns the object behind an entry of the pod's resourceClaims. A status
// without a name says that the entry needs none.
func claimName(pod *corev1.Pod, entry string) (name string, isNeeded bool) {
	for _, claim := range pod.Spec.ResourceClaims {
		if claim.Name == entry && claim.ResourceClaimName != nil {
			return *claim.ResourceClaimName, true
		}
	}
	for _, status := range pod.Status.ResourceClaimStatuses {
		if status.Name == entry && status.ResourceClaimName == nil {
			return "", false
		} else if status.Name == entry {
			return *status.ResourceClaimName, true
		}
	}
	return "", true
}
