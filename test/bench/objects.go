package main

import (
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"

	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

var (
	//go:embed testdata/node.yaml
	nodeYAML []byte
	//go:embed testdata/pod.yaml
	podYAML []byte
)

const podsPath = "/api/v1/namespaces/" + podNamespace + "/pods"

// templates have been through the API server, so they have its defaults and its
// managed fields. Copies go straight into etcd, which is many times quicker.
type templates struct {
	node corev1.Node
	pod  corev1.Pod
}

func (c *cluster) loadTemplates(ctx context.Context) error {
	node, err := bulkyNode()
	if err != nil {
		return err
	}
	if err := poll(ctx, 100*time.Millisecond, func() error {
		_, err := c.call(ctx, http.MethodGet, "/api/v1/namespaces/"+podNamespace, nil)
		return err
	}); err != nil {
		return err
	}
	var nodeErr, podErr error
	c.templates.node, nodeErr = roundTrip[corev1.Node](ctx, c, "/api/v1/nodes", node)
	c.templates.pod, podErr = roundTrip[corev1.Pod](ctx, c, podsPath, podYAML)
	return errors.Join(nodeErr, podErr)
}

// bulkyNode adds what makes real Nodes large: feature labels, and the kubelet's 50 images.
func bulkyNode() ([]byte, error) {
	var node corev1.Node
	if err := yaml.Unmarshal(nodeYAML, &node); err != nil {
		return nil, err
	}
	for n := range 50 {
		node.Labels[fmt.Sprint("feature.node.kubernetes.io/cpu-cpuid.FEATURE", n)] = "true"
		image := fmt.Sprint("registry.example.com/ml/image-", n)
		node.Status.Images = append(node.Status.Images, corev1.ContainerImage{
			Names: []string{image + "@sha256:" + simnode.ContainerID(image), image + ":v1.2.3"}, SizeBytes: 1 << 30,
		})
	}
	return json.Marshal(node)
}

// roundTrip creates an object called "template", sets its status and deletes it.
func roundTrip[T any](ctx context.Context, c *cluster, collection string, body []byte) (stored T, err error) {
	if _, err := c.call(ctx, http.MethodPost, collection, body); err != nil {
		return stored, err
	}
	if stored, err = callFor[T](ctx, c, http.MethodPut, collection+"/template/status", body); err != nil {
		return stored, err
	}
	_, err = c.call(ctx, http.MethodDelete, collection+"/template?gracePeriodSeconds=0", nil)
	return stored, err
}

// A storable is a Node, a Pod or a GPUIncident.
type storable interface {
	runtime.Object
	metav1.Object
}

func (t *templates) newNode(name string) *corev1.Node {
	node := t.node.DeepCopy()
	node.Name, node.UID, node.ResourceVersion = name, types.UID(simnode.PodUID("node", name)), ""
	node.Labels[corev1.LabelHostname] = name
	return node
}

func (t *templates) newPod(node string, number int, holdsGPU bool) *corev1.Pod {
	pod := t.pod.DeepCopy()
	pod.Name, pod.Spec.NodeName, pod.ResourceVersion = podName(node, number), node, ""
	pod.UID = types.UID(simnode.PodUID(podNamespace, pod.Name))
	owner := &pod.OwnerReferences[0]
	owner.Name, owner.UID = "trainer-"+node, types.UID(simnode.PodUID("owner", node))

	started := metav1.NewTime(time.Now().Add(-runAge))
	pod.CreationTimestamp, pod.Status.StartTime = started, &started
	status := &pod.Status.ContainerStatuses[0]
	status.ContainerID, status.State.Running.StartedAt = "containerd://"+simnode.ContainerID(string(pod.UID)), started
	if resources := pod.Spec.Containers[0].Resources; !holdsGPU {
		delete(resources.Limits, simnode.GPUResource)
		delete(resources.Requests, simnode.GPUResource)
	}
	return pod
}

func (t *templates) nodeWithPods(name string, size size) []storable {
	objects := []storable{t.newNode(name)}
	for n := range size.pods {
		objects = append(objects, t.newPod(name, n, n < size.holders))
	}
	return objects
}

func (c *cluster) addNode(ctx context.Context, name string, size size) error {
	return c.store(ctx, c.templates.nodeWithPods(name, size))
}

// store writes objects to etcd as the API server would, through etcd's JSON gateway. Those of one call
// may share a version, and a watch that resumes among them misses the rest, so what is watched comes alone.
func (c *cluster) store(ctx context.Context, objects []storable) error {
	const perTransaction = 64 // within etcd's limits on operations and bytes
	type put struct {
		Key   []byte `json:"key"`
		Value []byte `json:"value"`
	}
	for batch := range slices.Chunk(objects, perTransaction) {
		var puts []map[string]put
		for _, object := range batch {
			value, err := etcdValue(object)
			if err != nil {
				return err
			}
			puts = append(puts, map[string]put{"requestPut": {[]byte(etcdKey(object)), value}})
		}
		transaction, err := json.Marshal(map[string][]map[string]put{"success": puts})
		if err != nil {
			return err
		}
		if _, err := readAll(send(ctx, http.DefaultClient, http.MethodPost, c.etcdURL+"/v3/kv/txn", transaction)); err != nil {
			return err
		}
	}
	return nil
}

// etcdValue is JSON for a custom resource, and protobuf for Kubernetes' own.
func etcdValue(object storable) ([]byte, error) {
	if incident, isOne := object.(*v1alpha1.GPUIncident); isOne {
		return json.Marshal(incident)
	}
	return runtime.Encode(protobuf.NewSerializer(nil, nil), object)
}

func etcdKey(object storable) string {
	if _, isIncident := object.(*v1alpha1.GPUIncident); isIncident {
		return "/registry/gpuwitness.io/gpuincidents/" + object.GetName()
	}
	if object.GetNamespace() == "" {
		return "/registry/minions/" + object.GetName()
	}
	return strings.Join([]string{"/registry/pods", object.GetNamespace(), object.GetName()}, "/")
}
