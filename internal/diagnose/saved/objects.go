package saved

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	eventsv1 "k8s.io/api/events/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// A document is an object or a list, in JSON or YAML.
type document interface {
	open() (envelope, error)
	decode(into any) error
}

type typeMeta struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
}

func (t typeMeta) group() string {
	return t.APIVersion[:max(strings.IndexByte(t.APIVersion, '/'), 0)]
}

// An envelope is what a document says before its kind is known.
type envelope struct {
	typeMeta
	isList bool
	items  []document
}

type identity struct{ kind, namespace, name, uid string }

// add takes in a document. The items of a typed list have no kind but the list's.
func (c *Contents) add(doc document, implied typeMeta, depth int) error {
	const deepestList = 8
	opened, err := doc.open()
	if err != nil {
		return err
	}
	is := typeMeta{cmp.Or(opened.APIVersion, implied.APIVersion), cmp.Or(opened.Kind, implied.Kind)}
	itemKind, isList := strings.CutSuffix(is.Kind, "List")
	switch {
	case depth > deepestList:
		return errors.New("its lists nest too deep")
	case isList, is.Kind == "" && opened.isList, opened.isList && opened.Kind == "" && len(opened.items) == 0:
		if itemKind == "" {
			is.APIVersion = ""
		}
		for _, item := range opened.items {
			if err := c.add(item, typeMeta{is.APIVersion, itemKind}, depth+1); err != nil {
				return err
			}
		}
		return nil
	case is.Kind == "Table":
		return notObjects("a Table")
	case is.Kind == "":
		is.Kind = guessKind(doc)
	}
	return c.addObject(doc, is)
}

// guessKind knows the objects that client libraries print without their kind.
func guessKind(doc document) string {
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
	case doc.decode(&marks) != nil:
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

func (c *Contents) addObject(doc document, is typeMeta) error {
	// The group matters: Volcano has a Job, and Longhorn a Node.
	matches := func(group, kind string) bool {
		return strings.EqualFold(is.Kind, kind) && (is.APIVersion == "" || is.group() == group)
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
		return keep(c, newerEvent{doc}, &c.Events, namespaced)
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
	var other metav1.PartialObjectMetadata
	if doc.decode(&other) == nil { // what is of no use here need not be well formed
		other.APIVersion, other.Kind = is.APIVersion, is.Kind
		c.Others = append(c.Others, other)
	}
	return nil
}

// keep decodes an object into its list.
func keep[T any, P interface {
	*T
	metav1.Object
}](c *Contents, doc document, list *[]T, defaultNamespace string) error {
	var value T
	object, kind := P(&value), reflect.TypeFor[T]().Name()
	if err := doc.decode(object); err != nil {
		if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
			err = fmt.Errorf("%s has a value of the wrong type (%s)", wrong.Field, wrong.Value)
		}
		if wrong, ok := errors.AsType[*time.ParseError](err); ok { // which stops the decoder, often before the name
			return fmt.Errorf("one %s has the time %q, which is not written as 2006-01-02T15:04:05Z", kind, wrong.Value)
		}
		return fmt.Errorf("the %s %q is malformed: %w", kind, object.GetName(), err)
	}
	object.SetManagedFields(nil)
	object.SetNamespace(cmp.Or(object.GetNamespace(), defaultNamespace))
	id := identity{kind, object.GetNamespace(), object.GetName(), string(object.GetUID())}
	if place, ok := c.places[id]; ok && id.name != "" {
		(*list)[place] = value
		return nil
	}
	c.places[id] = len(*list)
	*list = append(*list, value)
	return nil
}

// A newerEvent is one of events.k8s.io, and decodes as one of core/v1.
type newerEvent struct{ document }

func (n newerEvent) decode(into any) error {
	var from eventsv1.Event
	err := n.document.decode(&from)
	event := into.(*corev1.Event)
	*event = corev1.Event{
		ObjectMeta: from.ObjectMeta, InvolvedObject: from.Regarding, Related: from.Related,
		Type: from.Type, Reason: from.Reason, Action: from.Action, Message: from.Note,
		EventTime: from.EventTime, FirstTimestamp: from.DeprecatedFirstTimestamp, LastTimestamp: from.DeprecatedLastTimestamp,
		Count: from.DeprecatedCount, Source: from.DeprecatedSource,
		ReportingController: from.ReportingController, ReportingInstance: from.ReportingInstance,
	}
	if from.Series != nil {
		event.Series = &corev1.EventSeries{Count: from.Series.Count, LastObservedTime: from.Series.LastObservedTime}
	}
	return err
}
