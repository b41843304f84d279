package incidents

import (
	"context"
	"encoding/json"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
)

// A client makes the requests for one node's GPUIncidents.
type client struct{ *kube.Client }

func (c client) list(ctx context.Context) ([]v1alpha1.GPUIncident, error) {
	var list v1alpha1.GPUIncidentList
	text, err := send(ctx, c.REST.Get().Param("fieldSelector", "spec.node="+c.NodeName), "")
	if err == nil {
		err = json.Unmarshal(text, &list)
	}
	return list.Items, err
}

func (c client) get(ctx context.Context, name string) (v1alpha1.Spec, error) {
	var found v1alpha1.GPUIncident
	text, err := send(ctx, c.REST.Get(), name)
	if err == nil {
		err = json.Unmarshal(text, &found)
	}
	return found.Spec, err
}

func (c client) create(ctx context.Context, o object) error {
	body, err := json.Marshal(v1alpha1.GPUIncident{
		TypeMeta:   metav1.TypeMeta{APIVersion: v1alpha1.Resource.GroupVersion().String(), Kind: "GPUIncident"},
		ObjectMeta: metav1.ObjectMeta{Name: o.name}, Spec: o.spec,
	})
	if err == nil {
		_, err = send(ctx, c.REST.Post().SetHeader("Content-Type", runtime.ContentTypeJSON).Body(body), "")
	}
	return err
}

// patch replaces the whole spec, which clears what it leaves out, and touches neither the status nor an operator's order.
func (c client) patch(ctx context.Context, o object) error {
	spec, err := json.Marshal(o.spec)
	if err == nil {
		body := fmt.Appendf(nil, `[{"op":"replace","path":"/spec","value":%s}]`, spec)
		_, err = send(ctx, c.REST.Patch(types.JSONPatchType).Body(body), o.name)
	}
	return err
}

// send addresses a request to one object, or without a name to all.
func send(ctx context.Context, request *rest.Request, name string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, kube.WriteTimeout)
	defer cancel()
	resource := v1alpha1.Resource
	result := request.AbsPath("/apis", resource.Group, resource.Version, resource.Resource, name).
		SetHeader("Accept", runtime.ContentTypeJSON).MaxRetries(0).Do(ctx)
	text, _ := result.Raw()
	return text, result.Error() // which, unlike Raw's, has the API server's own words
}
