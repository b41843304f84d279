package kube

import (
	"maps"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/resourceversion"
)

// A mirror holds what the watches last showed, for those who must compare before
// they write. Its objects never change.
type mirror struct {
	mu   sync.Mutex
	node *corev1.Node
	// written is the node as the agent's own write left it, until the watch catches up.
	written *corev1.Node
	pods    map[string]Pod // by UID
}

// Node returns this node, or nil if the API server has not shown it.
func (c *Client) Node() *corev1.Node {
	c.seen.mu.Lock()
	defer c.seen.mu.Unlock()
	if c.seen.written != nil {
		return c.seen.written
	}
	return c.seen.node
}

// Pods returns this node's pods by UID.
func (c *Client) Pods() map[string]Pod {
	c.seen.mu.Lock()
	defer c.seen.mu.Unlock()
	return maps.Clone(c.seen.pods)
}

func (m *mirror) setNode(node *corev1.Node) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.node = node
	if node == nil || m.written != nil && !isOlder(node, m.written) {
		m.written = nil
	}
}

func (m *mirror) wroteNode(node *corev1.Node) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.node != nil && !isOlder(node, m.node) && (m.written == nil || !isOlder(node, m.written)) {
		m.written = node
	}
}

// listedNodes trusts a list over all else: after a restore of etcd, versions go back.
func (m *mirror) listedNodes(uids map[string]bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.written = nil
	if len(uids) == 0 {
		m.node = nil
	}
}

func isOlder(node, other *corev1.Node) bool {
	order, err := resourceversion.CompareResourceVersion(node.ResourceVersion, other.ResourceVersion)
	return err == nil && order < 0
}

func (m *mirror) setPod(pod *corev1.Pod) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.pods == nil {
		m.pods = map[string]Pod{}
	}
	m.pods[string(pod.UID)] = summarize(pod)
}

func (m *mirror) dropPod(uid string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.pods, uid)
}

func (m *mirror) listedPods(uids map[string]bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.DeleteFunc(m.pods, func(uid string, _ Pod) bool { return !uids[uid] })
}
