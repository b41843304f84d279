package saved

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	eventsv1 "k8s.io/api/events/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
)

type identity struct{ kind, namespace, name, uid string }

// An envelope is what a value says before its kind is known.
type envelope struct {
	metav1.TypeMeta
	Items  []json.RawMessage `json:"items"`
	Object json.RawMessage   `json:"object"` // from --output-watch-events
}

func (c *Contents) addAll(values []json.RawMessage, implied metav1.TypeMeta, depth int) error {
	const deepestList = 8
	if depth > deepestList {
		return errors.New("its lists nest too deep")
	}
	for _, value := range values {
		if err := c.add(value, implied, depth); err != nil {
			return err
		}
	}
	return nil
}

// add takes in an object or a list. The items of a typed list have no kind but the list's.
func (c *Contents) add(doc json.RawMessage, implied metav1.TypeMeta, depth int) error {
	outer := envelope{TypeMeta: implied}
	var err error
	switch doc[0] {
	case 'n': // null, as an empty document is
		return nil
	case '[':
		outer = envelope{}
		err = json.Unmarshal(doc, &outer.Items)
	case '{':
		err = json.Unmarshal(doc, &outer)
	default:
		return notObjects("plain text")
	}
	itemKind, isList := strings.CutSuffix(strings.ToLower(outer.Kind), "list")
	switch {
	case err != nil && (outer.Kind == "" || isList):
		return notObjects("other data")
	case isList && itemKind != "":
		return c.addAll(outer.Items, metav1.TypeMeta{APIVersion: outer.APIVersion, Kind: outer.Kind[:len(outer.Kind)-len("list")]}, depth+1)
	case outer.Kind == "" && outer.Items != nil && outer.APIVersion != "": // kubectl writes a List's kind last
		return errCutShort
	case isList, outer.Kind == "" && outer.Items != nil:
		return c.addAll(outer.Items, metav1.TypeMeta{}, depth+1)
	case outer.Kind == "" && outer.Object != nil:
		return c.addAll([]json.RawMessage{outer.Object}, metav1.TypeMeta{}, depth+1)
	case outer.Kind == "Table":
		return notObjects("a Table")
	case outer.Kind == "":
		outer.Kind = guessKind(doc)
	}
	return c.addObject(doc, outer.TypeMeta)
}

// guessKind knows the objects that client libraries print without their kind.
func guessKind(doc json.RawMessage) string {
	var marks struct {
		InvolvedObject *struct{} `json:"involvedObject"`
		Spec           struct {
			Containers []struct{} `json:"containers"`
		} `json:"spec"`
		Status struct {
			Allocatable *struct{} `json:"allocatable"`
		} `json:"status"`
	}
	switch {
	case json.Unmarshal(doc, &marks) != nil:
		return ""
	case marks.InvolvedObject != nil:
		return "Event"
	case marks.Spec.Containers != nil:
		return "Pod"
	case marks.Status.Allocatable != nil:
		return "Node"
	default:
		return ""
	}
}

func (c *Contents) addObject(doc json.RawMessage, is metav1.TypeMeta) error {
	// The group matters: Volcano has a Job, and Longhorn a Node.
	matches := func(group, kind string) bool {
		return strings.EqualFold(is.Kind, kind) && (is.APIVersion == "" || strings.EqualFold(is.GroupVersionKind().Group, group))
	}
	const clusterWide, namespaced = "", metav1.NamespaceDefault
	switch {
	case is.Kind == "":
		return nil
	case matches("", "Pod"):
		return keep(c, doc, &c.Pods, namespaced)
	case matches("", "Node"):
		return keep(c, doc, &c.Nodes, clusterWide)
	case matches("", "Event"):
		return keep(c, doc, &c.Events, namespaced)
	case matches("events.k8s.io", "Event"):
		return c.keepNewerEvent(doc)
	case matches("", "Namespace"):
		return keep(c, doc, &c.Namespaces, clusterWide)
	case matches("", "PersistentVolumeClaim"):
		return keep(c, doc, &c.VolumeClaims, namespaced)
	case matches("", "PersistentVolume"):
		return keep(c, doc, &c.Volumes, clusterWide)
	case matches("storage.k8s.io", "StorageClass"):
		return keep(c, doc, &c.StorageClasses, clusterWide)
	case matches("resource.k8s.io", "ResourceClaim"):
		return keep(c, doc, &c.ResourceClaims, namespaced)
	case matches("resource.k8s.io", "DeviceClass"):
		return keep(c, doc, &c.DeviceClasses, clusterWide)
	case matches("policy", "PodDisruptionBudget"):
		return keep(c, doc, &c.Budgets, namespaced)
	case matches("apps", "DaemonSet"):
		return keep(c, doc, &c.DaemonSets, namespaced)
	case matches("apps", "Deployment"):
		return keep(c, doc, &c.Deployments, namespaced)
	case matches("apps", "ReplicaSet"):
		return keep(c, doc, &c.ReplicaSets, namespaced)
	case matches("apps", "StatefulSet"):
		return keep(c, doc, &c.StatefulSets, namespaced)
	case matches("batch", "Job"):
		return keep(c, doc, &c.Jobs, namespaced)
	}
	var group cluster.Group
	if cluster.IsGroupKind(is.GroupVersionKind().GroupKind()) && json.Unmarshal(doc, &group) == nil {
		group.TypeMeta, group.Namespace = is, cmp.Or(group.Namespace, namespaced)
		c.Groups = slices.Insert(c.Groups, 0, group) // so that the later of two copies is found
	}
	var other metav1.PartialObjectMetadata
	if json.Unmarshal(doc, &other) == nil { // what is of no use here need not be well formed
		other.APIVersion, other.Kind = is.APIVersion, is.Kind
		c.Others = append(c.Others, other)
	}
	return nil
}

// keep decodes an object into its list.
func keep[T any, P cluster.Object[T]](c *Contents, doc json.RawMessage, list *[]T, defaultNamespace string) error {
	value, err := unmarshal[T, P](doc)
	if err == nil {
		store[T, P](c, value, list, defaultNamespace)
	}
	return err
}

func unmarshal[T any, P cluster.Object[T]](doc json.RawMessage) (value T, err error) {
	if err = json.Unmarshal(doc, &value); err == nil {
		return value, nil
	}
	kind := reflect.TypeFor[T]().Name()
	if wrong, ok := errors.AsType[*time.ParseError](err); ok { // which stops the decoder, often before the name
		return value, fmt.Errorf("one %s has the time %q, which is not written as 2006-01-02T15:04:05Z", kind, wrong.Value)
	}
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		err = fmt.Errorf("%s has a value of the wrong type (%s)", wrong.Field, wrong.Value)
		if wrong.Type.Kind() == reflect.String {
			err = fmt.Errorf("%w: put it in quotes", err)
		}
	}
	return value, fmt.Errorf("the %s %q is malformed: %w", kind, P(&value).GetName(), err)
}

// store adds an object to its list, in place of an earlier copy.
func store[T any, P cluster.Object[T]](c *Contents, value T, list *[]T, defaultNamespace string) {
	object := P(&value)
	object.SetManagedFields(nil)
	object.SetNamespace(cmp.Or(object.GetNamespace(), defaultNamespace))
	id := identity{reflect.TypeFor[T]().Name(), object.GetNamespace(), object.GetName(), string(object.GetUID())}
	if i, ok := c.indexes[id]; ok && id.name != "" {
		(*list)[i] = value
		return
	}
	c.indexes[id] = len(*list)
	*list = append(*list, value)
}

// keepNewerEvent keeps an Event of events.k8s.io as one of core/v1.
func (c *Contents) keepNewerEvent(doc json.RawMessage) error {
	from, err := unmarshal[eventsv1.Event](doc)
	if err != nil {
		return err
	}
	event := corev1.Event{
		ObjectMeta: from.ObjectMeta, InvolvedObject: from.Regarding, Related: from.Related,
		Type: from.Type, Reason: from.Reason, Action: from.Action, Message: from.Note,
		EventTime: from.EventTime, FirstTimestamp: from.DeprecatedFirstTimestamp, LastTimestamp: from.DeprecatedLastTimestamp,
		Count: from.DeprecatedCount, Source: from.DeprecatedSource,
		ReportingController: from.ReportingController, ReportingInstance: from.ReportingInstance,
	}
	if from.Series != nil {
		event.Series = &corev1.EventSeries{Count: from.Series.Count, LastObservedTime: from.Series.LastObservedTime}
	}
	store(c, event, &c.Events, metav1.NamespaceDefault)
	return nil
}
