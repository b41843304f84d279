package cluster

import "k8s.io/apimachinery/pkg/runtime/schema"

// OfResource returns a query for a namespaced resource of any kind. It is only for Names.
func OfResource(resource schema.GroupVersionResource) Query {
	return Query{resource: resource, isNamespaced: true}
}
