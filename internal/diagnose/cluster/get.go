package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

var errNoType = errors.New("the cluster has no type")

// Kind returns the kind that kubectl would take a TYPE for: "deploy", "Job",
// "jobsets.jobset.x-k8s.io".
func (c *Client) Kind(typeName string) (*meta.RESTMapping, error) {
	mapper, err := c.flags.ToRESTMapper()
	if err != nil {
		return nil, c.explain("list the cluster's types", err)
	}
	var kind schema.GroupVersionKind
	versioned, unversioned := schema.ParseResourceArg(strings.ToLower(typeName))
	if versioned != nil {
		kind, _ = mapper.KindFor(*versioned) // what looks like a version may be part of the group
	}
	if kind.Empty() {
		kind, err = mapper.KindFor(unversioned.WithVersion(""))
	}
	if meta.IsNoMatchError(err) {
		return nil, fmt.Errorf("%w %q: `kubectl api-resources` lists them", errNoType, typeName)
	}
	if err != nil {
		return nil, c.explain("look up the type "+strconv.Quote(typeName), err)
	}
	return mapper.RESTMapping(kind.GroupKind(), kind.Version)
}

// Metadata returns the kind and metadata of any TYPE/NAME. An owner reference's
// type is its kind and group: "JobSet.jobset.x-k8s.io". If the error satisfies
// IsNotFound or IsForbidden, the answer still has the kind, namespace and name.
func (c *Client) Metadata(ctx context.Context, typeName, namespace, name string) (*metav1.PartialObjectMetadata, error) {
	mapping, err := c.Kind(typeName)
	if err != nil {
		return nil, err
	}
	if mapping.Scope.Name() == meta.RESTScopeNameRoot {
		namespace = ""
	}
	found := &metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}}
	result := c.get(mapping.Resource, namespace).Name(name).SetHeader("Accept", asJSON).Do(ctx)
	if err = result.Error(); err == nil {
		body, _ := result.Raw()
		err = json.Unmarshal(body, found)
	}
	found.SetGroupVersionKind(mapping.GroupVersionKind)
	found.ManagedFields = nil
	if err != nil {
		return found, c.explain("get "+typeName+"/"+name, err)
	}
	return found, nil
}

// Names returns the names of what a query finds, and asks for little else.
func (c *Client) Names(ctx context.Context, q Query) (names []string, err error) {
	err = list(ctx, c, q, asMetadata, func(item *metav1.PartialObjectMetadata) error {
		names = append(names, item.Name)
		return nil
	})
	return names, err
}
