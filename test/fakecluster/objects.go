package fakecluster

import (
	"encoding/json"
	"net/http"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes/scheme"
)

func (c *Cluster) serveObjects(w http.ResponseWriter, r *http.Request, resource schema.GroupVersionResource, asked Request) {
	found, err := c.find(r, asked)
	answer := runtime.Object(nil)
	switch {
	case err != nil:
	case asked.Name == "":
		answer, err = pageOf(r, resource, found)
	case len(found) == 0:
		refuse(w, apierrors.NewNotFound(resource.GroupResource(), asked.Name))
		return
	default:
		answer = found[0].DeepCopyObject() // encoding sets its kind
	}
	if err != nil {
		refuse(w, apierrors.NewBadRequest(err.Error()))
		return
	}
	mediaType := runtime.ContentTypeJSON
	if !c.OnlyJSON && strings.HasPrefix(r.Header.Get("Accept"), runtime.ContentTypeProtobuf) {
		mediaType = runtime.ContentTypeProtobuf
	}
	info, _ := runtime.SerializerInfoForMediaType(scheme.Codecs.SupportedMediaTypes(), mediaType)
	w.Header().Set("Content-Type", mediaType)
	_ = scheme.Codecs.WithoutConversion().EncoderForVersion(info.Serializer, resource.GroupVersion()).Encode(answer, w) // the caller may have gone
}

func (c *Cluster) find(r *http.Request, asked Request) (found []runtime.Object, err error) {
	byLabel, err := labels.Parse(r.FormValue("labelSelector"))
	if err != nil {
		return nil, err
	}
	byField, err := fields.ParseSelector(r.FormValue("fieldSelector"))
	if err != nil {
		return nil, err
	}
	for _, object := range c.objects[asked.Resource] {
		item := object.(metav1.Object)
		isNamed := (asked.Namespace == "" || item.GetNamespace() == asked.Namespace) && (asked.Name == "" || item.GetName() == asked.Name)
		if isNamed && byLabel.Matches(labels.Set(item.GetLabels())) && byField.Matches(fieldsOf(item)) {
			found = append(found, object)
		}
	}
	return found, nil
}

func fieldsOf(object metav1.Object) fields.Set {
	set := fields.Set{"metadata.name": object.GetName(), "metadata.namespace": object.GetNamespace()}
	switch object := object.(type) {
	case *corev1.Pod:
		set["spec.nodeName"], set["status.phase"] = object.Spec.NodeName, string(object.Status.Phase)
	case *corev1.Event:
		on := object.InvolvedObject
		set["source"], set["reason"], set["type"] = object.Source.Component, object.Reason, object.Type
		set["involvedObject.kind"], set["involvedObject.name"], set["involvedObject.uid"] = on.Kind, on.Name, string(on.UID)
	}
	return set
}

func pageOf(r *http.Request, resource schema.GroupVersionResource, items []runtime.Object) (runtime.Object, error) {
	list, err := scheme.Scheme.New(resource.GroupVersion().WithKind(kindsOf(resource.GroupVersion())[resource.Resource] + "List"))
	if err != nil {
		return nil, err
	}
	start, _ := strconv.Atoi(r.FormValue("continue"))
	items = items[start:]
	if limit, _ := strconv.Atoi(r.FormValue("limit")); limit > 0 && len(items) > limit {
		items = items[:limit]
		list.(metav1.ListInterface).SetContinue(strconv.Itoa(start + limit))
	}
	return list, meta.SetList(list, items)
}

// kindsOf returns the kinds that have lists, by resource.
func kindsOf(version schema.GroupVersion) map[string]string {
	kinds := map[string]string{}
	for name := range scheme.Scheme.KnownTypes(version) {
		if kind, ok := strings.CutSuffix(name, "List"); ok && kind != "" {
			resource, _ := meta.UnsafeGuessKindToResource(version.WithKind(kind))
			kinds[resource.Resource] = kind
		}
	}
	return kinds
}

func serveDiscovery(w http.ResponseWriter, path string, version schema.GroupVersion) {
	switch path {
	case "/api":
		writeJSON(w, http.StatusOK, &metav1.APIVersions{Versions: []string{"v1"}})
	case "/apis":
		var groups metav1.APIGroupList
		for _, name := range []string{"apps", "batch"} {
			v1 := metav1.GroupVersionForDiscovery{GroupVersion: name + "/v1", Version: "v1"}
			groups.Groups = append(groups.Groups, metav1.APIGroup{Name: name, Versions: []metav1.GroupVersionForDiscovery{v1}, PreferredVersion: v1})
		}
		writeJSON(w, http.StatusOK, &groups)
	default:
		shortNames := map[string][]string{"pods": {"po"}, "deployments": {"deploy"}, "statefulsets": {"sts"}}
		list := metav1.APIResourceList{GroupVersion: version.String()}
		for name, kind := range kindsOf(version) {
			isGlobal := name == "nodes" || name == "namespaces" || name == "persistentvolumes"
			list.APIResources = append(list.APIResources, metav1.APIResource{Name: name, Kind: kind, Namespaced: !isGlobal, ShortNames: shortNames[name]})
		}
		writeJSON(w, http.StatusOK, &list)
	}
}

func writeJSON(w http.ResponseWriter, code int, answer runtime.Object) {
	w.Header().Set("Content-Type", runtime.ContentTypeJSON)
	w.WriteHeader(code)
	_ = json.NewEncoder(w).Encode(answer) // the caller may have gone
}
