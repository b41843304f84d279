package watch

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/pace"
)

// A grantCache keeps the pods that use DRA, and what their claims give them. The pod
// watch writes in it without waiting, and one goroutine reads the claims.
//
// A claim cannot change while it is reserved for a pod, so it is read once for each.
type grantCache struct {
	changed chan struct{}

	mu   sync.Mutex
	pods map[string]*draPod // by UID
}

// A draPod is a pod with claims. The cache's lock guards it.
type draPod struct {
	namespace string
	uses      map[string][]claimUse // by container; replaced, never changed
	running   []string              // its ordinary containers that run
	devices   map[string][]string   // as in model.DRAGrants; replaced, never changed

	isStale     bool // its claims are to be read
	retry       kube.Retry
	isForbidden bool // its last read was refused
}

// setPod has a pod's claims read, unless that is done. A claim that was not ready is
// read again when its pod changes, as it must before any container runs.
func (g *grantCache) setPod(pod *corev1.Pod) {
	uid, uses := string(pod.UID), claimUsesOf(pod)
	if uses == nil || isFinished(pod) {
		g.drop(func(other string) bool { return other == uid })
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	known := g.pods[uid]
	if known == nil {
		known = &draPod{namespace: pod.Namespace}
		g.pods[uid] = known
	}
	if len(known.devices) < len(uses) || !maps.EqualFunc(known.uses, uses, slices.Equal) {
		known.isStale = true
		pace.Nudge(g.changed)
	}
	known.uses, known.running = uses, nil
	for _, status := range pod.Status.ContainerStatuses {
		if status.State.Running != nil {
			known.running = append(known.running, status.Name)
		}
	}
}

func (g *grantCache) drop(isGone func(uid string) bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	before := len(g.pods)
	maps.DeleteFunc(g.pods, func(uid string, _ *draPod) bool { return isGone(uid) })
	if len(g.pods) < before {
		pace.Nudge(g.changed) // the warning may have been about that pod
	}
}

// takeDue returns copies of the pods whose claims are to be read now.
func (g *grantCache) takeDue() map[string]draPod {
	g.mu.Lock()
	defer g.mu.Unlock()
	due := map[string]draPod{}
	for uid, pod := range g.pods {
		if pod.isStale && pod.retry.IsDue() {
			pod.isStale, due[uid] = false, *pod
		}
	}
	return due
}

// record notes how a read went, and reports whether it changed the grants of a pod that is still here.
func (g *grantCache) record(uid string, devices map[string][]string, err error) (isChanged bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	pod := g.pods[uid]
	if pod == nil {
		return false
	}
	pod.isForbidden = apierrors.IsForbidden(err)
	if err != nil {
		pod.isStale = true
		pod.retry.Failed(err, kube.MaxBackoff)
	}
	for container, names := range pod.devices {
		if _, isRead := devices[container]; !isRead && err != nil {
			devices[container] = names // a failed read keeps what was known
		}
	}
	isChanged = !maps.EqualFunc(pod.devices, devices, slices.Equal)
	pod.devices = devices
	return isChanged
}

// status returns when the next retry is due, if any is, and a warning if reads are forbidden.
func (g *grantCache) status() (next time.Time, warning error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, pod := range g.pods {
		if pod.isStale {
			next = kube.Sooner(next, pod.retry.NotBefore)
		}
		if pod.isForbidden {
			warning = errClaimsForbidden
		}
	}
	return next, warning
}

// errClaimsForbidden names no claim or pod, since anybody may read a source's detail.
var errClaimsForbidden = errors.New("the agent may not get resourceclaims, so it cannot tell which container of a pod has which DRA device, " +
	"or which pods only monitor one: apply this version's ClusterRole")

// readGrants reports the grants of the pods that are due.
func (w *Watcher) readGrants(ctx context.Context, report func(model.Observation)) {
	for uid, pod := range w.grants.takeDue() {
		devices, err := w.grantsOf(ctx, uid, pod)
		if w.grants.record(uid, devices, err) {
			report(model.DRAGrants{PodUID: uid, Devices: devices})
		}
	}
}

// grantsOf leaves out each container that has a claim which is not ready, or not read.
func (w *Watcher) grantsOf(ctx context.Context, uid string, pod draPod) (map[string][]string, error) {
	claims, err := w.reservedClaims(ctx, uid, pod)
	devices := map[string][]string{}
	for container, uses := range pod.uses {
		if slices.ContainsFunc(uses, func(use claimUse) bool { return claims[use.claim] == nil }) {
			continue
		}
		names := []string{}
		for _, use := range uses {
			names = append(names, claims[use.claim].gpusFor(use.request)...)
		}
		slices.Sort(names)
		devices[container] = slices.Compact(names)
	}
	return devices, err
}

// reservedClaims returns, by name, the pod's claims that are ready, up to the first failure.
func (w *Watcher) reservedClaims(ctx context.Context, uid string, pod draPod) (map[string]*resourceClaim, error) {
	names := map[string]bool{}
	for _, uses := range pod.uses {
		for _, use := range uses {
			names[use.claim] = true
		}
	}
	delete(names, "")
	claims := map[string]*resourceClaim{}
	for _, name := range slices.Sorted(maps.Keys(names)) {
		switch claim, err := w.getClaim(ctx, pod.namespace, name); {
		case apierrors.IsNotFound(err):
		case err != nil:
			return claims, err
		case claim.isReservedFor(uid):
			claims[name] = claim
		}
	}
	return claims, nil
}

// RunningWithDRA returns the UIDs of the pods in which a container runs that has a GPU from DRA.
func (w *Watcher) RunningWithDRA() map[string]bool {
	w.grants.mu.Lock()
	defer w.grants.mu.Unlock()
	uids := map[string]bool{}
	for uid, pod := range w.grants.pods {
		if slices.ContainsFunc(pod.running, func(container string) bool { return len(pod.devices[container]) > 0 }) {
			uids[uid] = true
		}
	}
	return uids
}
