package watch

import (
	"cmp"
	"fmt"
	"maps"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

// A namespace is kept even if it has no settings, to tell it from one not seen yet.
type namespace struct {
	uid      string
	settings map[string]string
}

func (c *objectCache) setNamespace(seen *corev1.Namespace) {
	c.mu.Lock()
	defer c.mu.Unlock()
	next := namespace{string(seen.UID), settingsOf(seen.Labels)}
	known, wasKnown := c.namespaces[seen.Name]
	c.namespaces[seen.Name] = next
	if !wasKnown || !maps.Equal(known.settings, next.settings) {
		c.resolvePolicies(func(pod Pod) bool { return pod.Namespace == seen.Name })
	}
}

func (c *objectCache) dropNamespaces(isGone func(uid string) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.namespaces, func(_ string, known namespace) bool { return isGone(known.uid) })
}

// refusedNamespaces returns a warning if err says that the agent has no right to see them.
func (c *objectCache) refusedNamespaces(err error) (warning error) {
	if apierrors.IsForbidden(err) || apierrors.IsNotFound(err) {
		warning = fmt.Errorf("the agent may not list and watch namespaces (%w), so it misses their labels, such as %s: "+
			"apply its ClusterRole and binding", err, api.KeyOnFault)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if isRefused := warning != nil; isRefused != c.namespacesRefused {
		c.namespacesRefused = isRefused
		c.resolvePolicies(func(Pod) bool { return true })
	}
	return warning
}

// resolvePolicies needs the lock.
func (c *objectCache) resolvePolicies(isAffected func(Pod) bool) {
	for _, pod := range c.pods {
		if isAffected(pod) {
			c.putPod(pod)
		}
	}
}

// policyOf needs the lock.
func (c *objectCache) policyOf(pod Pod) api.Policy {
	defaults := api.Policy{OnFault: cmp.Or(c.config.OnFault, api.OnFaultNone)}
	known, isKnown := c.namespaces[pod.Namespace]
	switch {
	case isKnown:
		return api.PolicyOf(pod.settings, known.settings, defaults)
	case c.namespacesRefused:
		// A label that cannot be read may exempt the pod from the default.
		return api.PolicyOf(pod.settings, nil, api.Policy{OnFault: api.OnFaultNone})
	default:
		return api.Policy{}
	}
}
