package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// The kinds in which batch schedulers and queues say why a group of pods waits.
var (
	KueueWorkload        = schema.GroupKind{Group: "kueue.x-k8s.io", Kind: "Workload"}
	VolcanoPodGroup      = schema.GroupKind{Group: "scheduling.volcano.sh", Kind: "PodGroup"}
	KAIPodGroup          = schema.GroupKind{Group: "scheduling.run.ai", Kind: "PodGroup"}
	CoschedulingPodGroup = schema.GroupKind{Group: "scheduling.x-k8s.io", Kind: "PodGroup"}
)

// IsGroupKind reports whether a kind is one of those.
func IsGroupKind(kind schema.GroupKind) bool {
	return slices.Contains([]schema.GroupKind{KueueWorkload, VolcanoPodGroup, KAIPodGroup, CoschedulingPodGroup}, kind)
}

// A Group is a PodGroup or a Kueue Workload. It has the few fields that say why it
// waits, which are alike in all their versions.
type Group struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`

	Spec struct {
		Queue     string `json:"queue"`
		QueueName string `json:"queueName"` // Kueue's
	} `json:"spec"`
	Status struct {
		Phase                string             `json:"phase"`
		Conditions           []metav1.Condition `json:"conditions"`
		SchedulingConditions []metav1.Condition `json:"schedulingConditions"` // KAI's
		AdmissionChecks      []struct {
			Name    string `json:"name"`
			State   string `json:"state"`
			Message string `json:"message"`
		} `json:"admissionChecks"`
	} `json:"status"`
}

// ReadGroups adds a namespace's groups of one kind to objects. A cluster that lacks the kind
// has none. Any other failure is noted in Unread, since an answer can do without them.
func (c *Client) ReadGroups(ctx context.Context, objects *Objects, kind schema.GroupKind, namespace string) {
	groups, err := c.listGroups(ctx, kind, namespace)
	objects.Groups = append(objects.Groups, groups...)
	if apierrors.IsForbidden(err) {
		err = errors.New("forbidden")
	}
	if err != nil && !errors.Is(err, errNoType) {
		objects.Unread = append(objects.Unread, fmt.Sprintf("%ss.%s in namespace %s: %v", strings.ToLower(kind.Kind), kind.Group, namespace, err))
	}
}

func (c *Client) listGroups(ctx context.Context, kind schema.GroupKind, namespace string) (groups []Group, err error) {
	const mostGroups = 10 * pageSize
	mapping, err := c.Kind(kind.String())
	if err != nil {
		return nil, err
	}
	err = list(ctx, c, OfResource(mapping.Resource).In(namespace), asJSON, func(group *Group) error {
		if len(groups) == mostGroups {
			return fmt.Errorf("only the first %d were read", mostGroups)
		}
		group.ManagedFields = nil
		groups = append(groups, *group)
		return nil
	})
	return groups, err
}
