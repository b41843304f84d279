package main

import (
	"context"
	"fmt"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

const incidentsPerNode = 2

var incidentsPath = "/apis/" + v1alpha1.Resource.GroupVersion().String() + "/gpuincidents"

// newIncident returns a GPU's failure, with half the evidence that one may have. It lasts if until is nil.
func newIncident(node, key string, until *metav1.Time) *v1alpha1.GPUIncident {
	name, since := v1alpha1.Name(node, key), metav1.NewTime(time.Now().Add(-time.Hour))
	const line = "NVRM: Xid (PCI:0000:3b:00): 95, Uncontained: FBHUB. RST: Yes, D-RST: No\n"
	return &v1alpha1.GPUIncident{
		TypeMeta:   metav1.TypeMeta{APIVersion: v1alpha1.Resource.GroupVersion().String(), Kind: "GPUIncident"},
		ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(simnode.PodUID("incident", name)), CreationTimestamp: since, Generation: 1},
		Spec: v1alpha1.Spec{
			Node: node, ID: v1alpha1.Hash(name), Since: since, Until: until,
			Device: v1alpha1.Device{
				Kind: "gpu", Name: "GPU 0", Index: new(0), UUID: "GPU-" + simnode.PodUID("gpu", node), PCI: "0000:3b:00",
				Serial: "1650000000000", Model: "NVIDIA H100 80GB HBM3",
			},
			Cause: "Xid 95 (uncontained memory error)", Message: strings.Repeat("The GPU needs a reset. ", 8),
			Layer: "hardware", State: "failed", Action: "reset-gpu",
			Hit: []v1alpha1.Hit{{Namespace: podNamespace, Pod: podName(node, 0), Container: "main", Role: "victim"}}, HitCount: 1,
			Evidence: strings.Repeat(line, v1alpha1.LongestEvidence/2/len(line)),
		},
	}
}

// storeHistory gives the cluster its nodes, each with incidents that have ended.
func (c *controllerRun) storeHistory(ctx context.Context) error {
	var objects []storable
	for n := range c.nodes {
		objects = append(objects, c.templates.fullNode(n, false)[0])
		for i := range incidentsPerNode {
			objects = append(objects, newIncident(fullNodeName(n), fmt.Sprint(i), new(metav1.Now())))
		}
	}
	if err := c.store(ctx, objects); err != nil {
		return err
	}
	return c.awaitPath(ctx, incidentsPath+"/"+objects[len(objects)-1].GetName()+"?resourceVersion=0")
}
