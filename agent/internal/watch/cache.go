package watch

import (
	"context"
	"encoding/json"
	"maps"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/internal/pace"
)

// An objectCache holds what the watches last showed, for those who must compare before
// they write. Its objects never change.
type objectCache struct {
	mu      sync.Mutex
	node    *corev1.Node
	nodeUID types.UID
	// written is the node as the agent's own write left it, until the watch catches up.
	written *corev1.Node

	config        Config
	pods          map[string]Pod // by UID
	arePodsListed bool
	podsChanged   chan struct{}

	namespaces        map[string]namespace // by name
	namespacesRefused bool
}

// Node returns this node, or nil if the API server has not shown it.
func (w *Watcher) Node() *corev1.Node {
	w.cache.mu.Lock()
	defer w.cache.mu.Unlock()
	if w.cache.written != nil {
		return w.cache.written
	}
	return w.cache.node
}

// NodeUID returns the UID that this node had when it was last seen, if it ever was.
func (w *Watcher) NodeUID() types.UID {
	w.cache.mu.Lock()
	defer w.cache.mu.Unlock()
	return w.cache.nodeUID
}

// PatchNode sends patch as JSON. Node shows the result at once, even if the watch lags.
func (w *Watcher) PatchNode(ctx context.Context, kind types.PatchType, patch any, subresource ...string) error {
	body, err := json.Marshal(patch)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, kube.WriteTimeout)
	defer cancel()
	var node corev1.Node
	err = w.REST.Patch(kind).Resource("nodes").Name(w.NodeName).SubResource(subresource...).Body(body).MaxRetries(0).Do(ctx).Into(&node)
	if err == nil {
		w.cache.wroteNode(&node)
	}
	return err
}

// Pods returns this node's pods by UID.
func (w *Watcher) Pods() map[string]Pod {
	w.cache.mu.Lock()
	defer w.cache.mu.Unlock()
	return maps.Clone(w.cache.pods)
}

// HasListedPods reports whether Pods has all of them, as of the API server's last word.
func (w *Watcher) HasListedPods() bool {
	w.cache.mu.Lock()
	defer w.cache.mu.Unlock()
	return w.cache.arePodsListed
}

// PodsChanged tells its one reader when Pods has a new answer.
func (w *Watcher) PodsChanged() <-chan struct{} { return w.cache.podsChanged }

func (c *objectCache) setNode(node *corev1.Node) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.node = node
	if node != nil {
		c.nodeUID = node.UID
	}
	if node == nil || c.written != nil && !isOlder(node, c.written) {
		c.written = nil
	}
}

func (c *objectCache) wroteNode(node *corev1.Node) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.node != nil && !isOlder(node, c.node) && (c.written == nil || !isOlder(node, c.written)) {
		c.written = node
	}
}

// listedNodes trusts a list over all else: after a restore of etcd, versions go back.
func (c *objectCache) listedNodes(uids map[string]bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.written = nil
	if len(uids) == 0 {
		c.node = nil
	}
}

func isOlder(node, other *corev1.Node) bool {
	order, err := resourceversion.CompareResourceVersion(node.ResourceVersion, other.ResourceVersion)
	return err == nil && order < 0
}

func (c *objectCache) setPod(pod *corev1.Pod) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.putPod(summarize(pod, c.config.Taint))
}

// putPod needs the lock.
func (c *objectCache) putPod(pod Pod) {
	pod.Policy = c.policyOf(pod)
	_, pod.HasNamespace = c.namespaces[pod.Namespace]
	c.pods[pod.UID] = pod
	pace.Nudge(c.podsChanged)
}

func (c *objectCache) dropPods(isGone func(uid string) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.pods, func(uid string, _ Pod) bool { return isGone(uid) })
	c.arePodsListed = true // a list ends by dropping those that it lacks
	pace.Nudge(c.podsChanged)
}
