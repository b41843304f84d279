package cluster

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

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
		return nil, fmt.Errorf("the cluster has no type %q: `kubectl api-resources` lists them", typeName)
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
	result := c.get(mapping.Resource, namespace).Name(name).SetHeader("Accept", runtime.ContentTypeJSON).Do(ctx)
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

// LogTail returns the last 200 lines, within 256 KiB, of a container's log, or
// of that of its previous run.
func (c *Client) LogTail(ctx context.Context, namespace, pod, container string, previous bool) (string, error) {
	// The server's own limit cuts off the end, which is what matters, so it is only a backstop.
	const lines, kept, mostRead = 200, 256 << 10, 16 << 20
	ctx, cancel := context.WithTimeout(ctx, c.nodeTimeout())
	defer cancel()
	stream, err := c.get(Pods.resource, namespace).Name(pod).SubResource("log").Param("container", container).
		Param("previous", strconv.FormatBool(previous)).Param("tailLines", strconv.Itoa(lines)).
		Param("limitBytes", strconv.Itoa(mostRead)).Stream(ctx)
	if err != nil {
		return "", err
	}
	defer stream.Close()
	tail, err := io.ReadAll(io.LimitReader(stream, mostRead))
	return string(tail[max(len(tail)-kept, 0):]), err
}

// Names returns the names of what a query finds, and asks for little else.
func (c *Client) Names(ctx context.Context, q Query) ([]string, error) {
	const onlyMetadata = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
	body, err := c.list(q, metav1.ListOptions{}).SetHeader("Accept", onlyMetadata).DoRaw(ctx)
	if err != nil {
		return nil, err
	}
	var list metav1.PartialObjectMetadataList
	err = json.Unmarshal(body, &list)
	return show.Each(list.Items, func(item metav1.PartialObjectMetadata) string { return item.Name }), err
}
