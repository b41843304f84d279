package cluster

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	resourcev1 "k8s.io/api/resource/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// A Query asks for objects of one kind. Each of these asks for all in the cluster,
// until its methods narrow it: Events.In("ml").Where("involvedObject.name", "chat-0").
var (
	Pods         = namespaced(corev1.SchemeGroupVersion, "pods", func(o *Objects) *[]corev1.Pod { return &o.Pods })
	Events       = namespaced(corev1.SchemeGroupVersion, "events", func(o *Objects) *[]corev1.Event { return &o.Events })
	VolumeClaims = namespaced(corev1.SchemeGroupVersion, "persistentvolumeclaims",
		func(o *Objects) *[]corev1.PersistentVolumeClaim { return &o.VolumeClaims })
	ResourceClaims = namespaced(resourcev1.SchemeGroupVersion, "resourceclaims",
		func(o *Objects) *[]resourcev1.ResourceClaim { return &o.ResourceClaims })
	Budgets = namespaced(policyv1.SchemeGroupVersion, "poddisruptionbudgets",
		func(o *Objects) *[]policyv1.PodDisruptionBudget { return &o.Budgets })
	DaemonSets   = namespaced(appsv1.SchemeGroupVersion, "daemonsets", func(o *Objects) *[]appsv1.DaemonSet { return &o.DaemonSets })
	Deployments  = namespaced(appsv1.SchemeGroupVersion, "deployments", func(o *Objects) *[]appsv1.Deployment { return &o.Deployments })
	ReplicaSets  = namespaced(appsv1.SchemeGroupVersion, "replicasets", func(o *Objects) *[]appsv1.ReplicaSet { return &o.ReplicaSets })
	StatefulSets = namespaced(appsv1.SchemeGroupVersion, "statefulsets", func(o *Objects) *[]appsv1.StatefulSet { return &o.StatefulSets })
	Jobs         = namespaced(batchv1.SchemeGroupVersion, "jobs", func(o *Objects) *[]batchv1.Job { return &o.Jobs })

	Nodes          = global(corev1.SchemeGroupVersion, "nodes", func(o *Objects) *[]corev1.Node { return &o.Nodes })
	Namespaces     = global(corev1.SchemeGroupVersion, "namespaces", func(o *Objects) *[]corev1.Namespace { return &o.Namespaces })
	Volumes        = global(corev1.SchemeGroupVersion, "persistentvolumes", func(o *Objects) *[]corev1.PersistentVolume { return &o.Volumes })
	StorageClasses = global(storagev1.SchemeGroupVersion, "storageclasses",
		func(o *Objects) *[]storagev1.StorageClass { return &o.StorageClasses })
	DeviceClasses = global(resourcev1.SchemeGroupVersion, "deviceclasses",
		func(o *Objects) *[]resourcev1.DeviceClass { return &o.DeviceClasses })

	// UnfinishedPods are those that hold, or wait for, a node's resources. There may be very many, so most lack their podDetails.
	UnfinishedPods = Pods.selecting(unfinished).without(podDetails)
	// AgentEvents are those that the agents wrote.
	AgentEvents = Events.Where("source", "gpuwitness")
	// AgentPods are for AgentsAmong.
	AgentPods = Pods.Labelled(agentLabel + "=" + agentName)
)

const unfinished = "status.phase!=Succeeded,status.phase!=Failed"

// A Query names objects of one kind, for Read.
type Query struct {
	resource        schema.GroupVersionResource
	isNamespaced    bool
	namespace, name string
	fields, labels  string
	// skipped are the fields that a pod may lack, unless it needsWhole.
	skipped    []string
	needsWhole func(*corev1.Pod) bool
	// fetch counts what it finds, and returns a function that adds that to Objects.
	fetch func(context.Context, *Client, Query, *atomic.Int64) (func(*Objects), error)
}

func global[Item any, Pointer Object[Item]](version schema.GroupVersion, resource string, field func(*Objects) *[]Item) Query {
	fetch := func(ctx context.Context, c *Client, q Query, count *atomic.Int64) (func(*Objects), error) {
		items, err := fetchItems[Item, Pointer](ctx, c, q, asProtobuf, count)
		return func(o *Objects) { *field(o) = merge[Item, Pointer](*field(o), items) }, err
	}
	return Query{resource: version.WithResource(resource), fetch: fetch}
}

func namespaced[Item any, Pointer Object[Item]](version schema.GroupVersion, resource string, field func(*Objects) *[]Item) Query {
	q := global[Item, Pointer](version, resource, field)
	q.isNamespaced = true
	return q
}

// OfResource returns a query for a resource of any kind. It is not for Read.
func OfResource(resource schema.GroupVersionResource) Query {
	return Query{resource: resource, isNamespaced: true}
}

// In narrows a query to a namespace. The empty one is all.
func (q Query) In(namespace string) Query {
	if q.isNamespaced {
		q.namespace = namespace
	}
	return q
}

// Named narrows a query to one object, and needs only the right to get it. If there
// is none, Read adds none. A kind that has namespaces needs In too. The empty name is all.
func (q Query) Named(name string) Query {
	q.name = name
	return q
}

// Where narrows a query by a field that the API server can select on.
func (q Query) Where(field, value string) Query {
	return q.selecting(field + "=" + fields.EscapeValue(value))
}

// OnNode narrows a query for pods to a node.
func (q Query) OnNode(node string) Query { return q.Where("spec.nodeName", node) }

// Labelled narrows a query by a label selector.
func (q Query) Labelled(selector string) Query {
	q.labels = strings.Trim(q.labels+","+selector, ",")
	return q
}

// WholeIf has UnfinishedPods leave nothing out of some pods. It chooses them without their details.
func (q Query) WholeIf(needsWhole func(*corev1.Pod) bool) Query {
	q.needsWhole = needsWhole
	return q
}

// WithVolumes has UnfinishedPods keep every pod's volumes.
func (q Query) WithVolumes() Query {
	return q.without(slices.DeleteFunc(slices.Clone(q.skipped), func(path string) bool { return path == podVolumes }))
}

func (q Query) without(paths []string) Query {
	q.skipped = paths
	return q
}

func (q Query) selecting(selector string) Query {
	q.fields = strings.Trim(q.fields+","+selector, ",")
	return q
}

func (q Query) coversAllPods() bool {
	isNarrowed := q.namespace+q.name+q.labels != "" || q.fields != "" && q.fields != unfinished
	return q.resource == Pods.resource && !isNarrowed
}
