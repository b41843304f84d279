package gang

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

// A gang is the pods of one owner. It goes by the owner's UID, and never by a label of theirs.
type gang struct {
	owner  metav1.OwnerReference
	has    func(*corev1.Pod) bool
	rankOf func(*corev1.Pod) string
	// restartsItself says that the owner will end the peers, and awaitsFailure that the hit pod must fail for that.
	restartsItself, awaitsFailure bool
}

var (
	jobKind         = schema.GroupKind{Group: "batch", Kind: "Job"}
	statefulSetKind = schema.GroupKind{Group: "apps", Kind: "StatefulSet"}
	podKind         = schema.GroupKind{Kind: "Pod"}
	jobSetKind      = schema.GroupKind{Group: "jobset.x-k8s.io", Kind: "JobSet"}
	pyTorchJobKind  = schema.GroupKind{Group: "kubeflow.org", Kind: "PyTorchJob"}
	leaderSetKind   = schema.GroupKind{Group: "leaderworkerset.x-k8s.io", Kind: "LeaderWorkerSet"}

	errNoGang = answer{noGang, "Only the pods of an indexed Job, a JobSet, a TrainJob, a PyTorchJob or a LeaderWorkerSet have a gang."}
)

func kindOf(owner metav1.OwnerReference) schema.GroupKind {
	return schema.FromAPIVersionAndKind(owner.APIVersion, owner.Kind).GroupKind()
}

// Anybody who makes a pod can name any owner in it, so the hit pod must also be one that its owner would make.
func notOf(owner metav1.OwnerReference) answer {
	return answer{refused, fmt.Sprintf("The pod is not one of the ranks of %s/%s.", owner.Kind, owner.Name)}
}

func (r *restarter) gangOf(ctx context.Context, hit *corev1.Pod, cause api.GangCause) (gang, error) {
	switch kindOf(ownerOf(hit)) {
	case jobKind:
		return r.jobGang(ctx, hit, cause)
	case pyTorchJobKind:
		return r.pyTorchGang(ctx, hit)
	case statefulSetKind:
		return r.leaderGang(ctx, hit)
	default:
		return gang{}, errNoGang
	}
}

// read gets the very object that a reference names.
func (r *restarter) read(ctx context.Context, namespace string, owner metav1.OwnerReference, object client.Object) error {
	isName := owner.Name != "" && !strings.ContainsAny(owner.Name, "/%") && strings.Trim(owner.Name, ".") != ""
	if !isName {
		return notOf(owner)
	}
	err := r.owners.Get(ctx, client.ObjectKey{Namespace: namespace, Name: owner.Name}, object)
	switch {
	case apierrors.IsNotFound(err), meta.IsNoMatchError(err), err == nil && object.GetUID() != owner.UID:
		return answer{noGang, fmt.Sprintf("%s/%s does not exist.", owner.Kind, owner.Name)}
	case err == nil && object.GetDeletionTimestamp() != nil:
		return answer{leftToOwner, fmt.Sprintf("%s/%s is being deleted.", owner.Kind, owner.Name)}
	default:
		return err
	}
}

// readSpec reads another project's object, so that its module need not be imported.
func (r *restarter) readSpec(ctx context.Context, namespace string, owner metav1.OwnerReference) (map[string]any, error) {
	object := &unstructured.Unstructured{}
	object.SetGroupVersionKind(schema.FromAPIVersionAndKind(owner.APIVersion, owner.Kind))
	err := r.read(ctx, namespace, owner, object)
	spec, _ := object.Object["spec"].(map[string]any)
	return spec, err
}

// isNumbered reports whether name is prefix, a dash, and a number from first up to but not including end.
func isNumbered(name, prefix string, first, end int64) bool {
	digits, hasPrefix := strings.CutPrefix(name, prefix+"-")
	n, ok := parseIndex(digits)
	return hasPrefix && ok && first <= n && n < end
}

// parseIndex takes only the one way in which controllers write a number.
func parseIndex(text string) (int64, bool) {
	n, err := strconv.ParseInt(text, 10, 32)
	return n, err == nil && n >= 0 && strconv.FormatInt(n, 10) == text
}

// replicasOf reads a count that is 1 by default.
func replicasOf(spec any) int64 {
	fields, _ := spec.(map[string]any)
	if replicas, ok := fields["replicas"].(int64); ok {
		return replicas
	}
	return 1
}

// pyTorchGang follows the Training Operator 1.9, pkg/controller.v1/common/pod.go. It names
// each pod JOB-TYPE-INDEX, and replaces those that fail one by one.
func (r *restarter) pyTorchGang(ctx context.Context, hit *corev1.Pod) (gang, error) {
	owner := ownerOf(hit)
	spec, err := r.readSpec(ctx, hit.Namespace, owner)
	if err != nil {
		return gang{}, err
	}
	roles, _ := spec["pytorchReplicaSpecs"].(map[string]any)
	isRank := false
	for role, replicas := range roles {
		isRank = isRank || isNumbered(hit.Name, owner.Name+"-"+strings.ToLower(role), 0, replicasOf(replicas))
	}
	switch {
	case !isRank:
		return gang{}, notOf(owner)
	case spec["elasticPolicy"] != nil:
		return gang{}, answer{leftToOwner, "The PyTorchJob is elastic, so torchrun restarts its other workers."}
	}
	return gang{
		owner:  owner,
		has:    func(pod *corev1.Pod) bool { return ownerOf(pod).UID == owner.UID },
		rankOf: func(pod *corev1.Pod) string { return strings.TrimPrefix(pod.Name, owner.Name+"-") },
	}, nil
}

// leaderGang follows LeaderWorkerSet's pkg/controllers/pod_controller.go. The set owns a StatefulSet of leaders,
// and each leader one of workers, with its own name. Unless told not to, it makes a group anew when a container restarts.
func (r *restarter) leaderGang(ctx context.Context, hit *corev1.Pod) (gang, error) {
	var leaders, workers appsv1.StatefulSet
	leader := hit
	if err := r.readStatefulSet(ctx, hit, &leaders); err != nil {
		return gang{}, err
	}
	if owner := ownerOf(&leaders); kindOf(owner) == podKind {
		workers, leaders, leader = leaders, appsv1.StatefulSet{}, &corev1.Pod{}
		if err := r.read(ctx, hit.Namespace, owner, leader); err != nil {
			return gang{}, err
		}
		if workers.Name != leader.Name || kindOf(ownerOf(leader)) != statefulSetKind {
			return gang{}, notOf(owner)
		}
		if err := r.readStatefulSet(ctx, leader, &leaders); err != nil {
			return gang{}, err
		}
	}
	owner := ownerOf(&leaders)
	if kindOf(owner) != leaderSetKind || owner.Name != leaders.Name {
		return gang{}, errNoGang
	}
	if leader == hit {
		if err := r.owners.Get(ctx, client.ObjectKeyFromObject(hit), &workers); client.IgnoreNotFound(err) != nil {
			return gang{}, err
		}
	}
	spec, err := r.readSpec(ctx, hit.Namespace, owner)
	if err != nil {
		return gang{}, err
	}
	policy, _, _ := unstructured.NestedString(spec, "leaderWorkerTemplate", "restartPolicy")
	hasWorkers := ownerOf(&workers).UID == leader.UID
	return gang{
		owner: owner, restartsItself: policy != "None" && policy != "Default", // an old name for None
		has: func(pod *corev1.Pod) bool {
			return pod.UID == leader.UID || hasWorkers && ownerOf(pod).UID == workers.UID
		},
		rankOf: func(pod *corev1.Pod) string {
			if pod.UID == leader.UID {
				return "0"
			}
			return strings.TrimPrefix(pod.Name, leader.Name+"-")
		},
	}, nil
}

// readStatefulSet gets a pod's owner, if the pod has one of the names that it gives.
func (r *restarter) readStatefulSet(ctx context.Context, pod *corev1.Pod, set *appsv1.StatefulSet) error {
	if err := r.read(ctx, pod.Namespace, ownerOf(pod), set); err != nil {
		return err
	}
	first := int64(ptr.Deref(set.Spec.Ordinals, appsv1.StatefulSetOrdinals{}).Start)
	if !isNumbered(pod.Name, set.Name, first, first+int64(ptr.Deref(set.Spec.Replicas, 1))) {
		return notOf(ownerOf(pod))
	}
	return nil
}
