package repair

import (
	"cmp"
	"context"
	"slices"
	"strings"

	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// ruleLabel is on each DeviceTaintRule, and stands for its node, whose name may be too long for a label.
const ruleLabel = "gpuwitness.io/repair-of"

// A device is one that a DRA driver publishes: a GPU, or a MIG device of one.
type device struct{ gpu, pool, name string }

// A slice has the fields that every version of ResourceSlice shares. v1beta1 keeps the attributes under basic.
type slice struct {
	Spec struct {
		Driver   string                  `json:"driver"`
		NodeName string                  `json:"nodeName"`
		Pool     resourcev1.ResourcePool `json:"pool"`
		Devices  []struct {
			Name       string     `json:"name"`
			Attributes attributes `json:"attributes"`
			Basic      struct {
				Attributes attributes `json:"attributes"`
			} `json:"basic"`
		} `json:"devices"`
	} `json:"spec"`
}

type attributes map[string]struct {
	String string `json:"string"`
}

func (a attributes) get(name string) string {
	return cmp.Or(a[name].String, a[model.DRADriver+"/"+name].String)
}

// listServed lists a kind of resource.k8s.io in whichever version the cluster prefers.
// The kind's version is empty if the cluster has none.
func (r *reconciler) listServed(ctx context.Context, kind string, option client.ListOption) (schema.GroupVersionKind, []unstructured.Unstructured, error) {
	mapping, err := r.client.RESTMapper().RESTMapping(schema.GroupKind{Group: resourcev1.GroupName, Kind: kind})
	if meta.IsNoMatchError(err) {
		return schema.GroupVersionKind{}, nil, nil
	} else if err != nil {
		return schema.GroupVersionKind{}, nil, err
	}
	var list unstructured.UnstructuredList
	list.SetGroupVersionKind(mapping.GroupVersionKind.GroupVersion().WithKind(kind + "List"))
	err = r.reader.List(ctx, &list, option)
	return mapping.GroupVersionKind, list.Items, err
}

// devicesOf finds GPUs and their MIG devices. The pool comes from the node's own
// slices, and not from the incident, so that an agent can name no other node's.
func (r *reconciler) devicesOf(ctx context.Context, node string, uuids ...string) (devices []device, err error) {
	_, items, err := r.listServed(ctx, "ResourceSlice", client.MatchingFields{resourcev1.ResourceSliceSelectorNodeName: node})
	if err != nil {
		return nil, err
	}
	for _, item := range items {
		var s slice
		if err := runtime.DefaultUnstructuredConverter.FromUnstructured(item.Object, &s); err != nil {
			return nil, err
		}
		if s.Spec.Driver != model.DRADriver || s.Spec.NodeName != node || s.Spec.Pool.Name == "" {
			continue
		}
		for _, d := range s.Spec.Devices {
			uuid := cmp.Or(d.Attributes.get("parentUUID"), d.Basic.Attributes.get("parentUUID"), d.Attributes.get("uuid"), d.Basic.Attributes.get("uuid"))
			if uuid != "" && d.Name != "" && slices.Contains(uuids, uuid) {
				devices = append(devices, device{uuid, s.Spec.Pool.Name, d.Name})
			}
		}
	}
	return devices, nil
}

func (r *reconciler) rulesOf(ctx context.Context, node string) (schema.GroupVersionKind, []unstructured.Unstructured, error) {
	return r.listServed(ctx, "DeviceTaintRule", client.MatchingLabels{ruleLabel: v1alpha1.Hash(node)})
}

// canTaintDevice reports whether a rule would keep every new pod off a GPU.
func (r *reconciler) canTaintDevice(ctx context.Context, node, uuid string) (bool, error) {
	kind, _, err := r.rulesOf(ctx, node)
	if err != nil || kind.Empty() {
		return false, err
	}
	devices, err := r.devicesOf(ctx, node, uuid)
	return len(devices) > 0, err
}

// taintOnly isolates these GPUs of a node, and no others.
func (r *reconciler) taintOnly(ctx context.Context, node string, uuids []string) error {
	if err := r.taintDevices(ctx, node, uuids); err != nil {
		return err
	}
	return r.untaintDevices(ctx, node, uuids)
}

// taintDevices gives each device of these GPUs a rule.
func (r *reconciler) taintDevices(ctx context.Context, node string, uuids []string) error {
	kind, rules, err := r.rulesOf(ctx, node)
	if err != nil || kind.Empty() {
		return err
	}
	devices, err := r.devicesOf(ctx, node, uuids...)
	if err != nil {
		return err
	}
	for _, d := range devices {
		name := rulePrefix(node, d.gpu) + v1alpha1.Hash(d.pool, d.name)
		if slices.ContainsFunc(rules, func(rule unstructured.Unstructured) bool { return rule.GetName() == name }) {
			continue
		}
		// A selector that lacks one of the three matches every device, and NoExecute heeds no disruption budget.
		spec, err := runtime.DefaultUnstructuredConverter.ToUnstructured(&resourcev1.DeviceTaintRule{Spec: resourcev1.DeviceTaintRuleSpec{
			DeviceSelector: &resourcev1.DeviceTaintSelector{Driver: new(model.DRADriver), Pool: &d.pool, Device: &d.name},
			Taint:          resourcev1.DeviceTaint{Key: api.TaintGPUFailed, Effect: resourcev1.DeviceTaintEffectNoSchedule},
		}})
		if err != nil {
			return err
		}
		rule := &unstructured.Unstructured{Object: spec}
		unstructured.RemoveNestedField(spec, "status") // which older versions lack
		rule.SetGroupVersionKind(kind)
		rule.SetName(name)
		rule.SetLabels(map[string]string{ruleLabel: v1alpha1.Hash(node)})
		if err := r.client.Create(ctx, rule); client.IgnoreAlreadyExists(err) != nil {
			return err
		}
	}
	return nil
}

// untaintDevices removes a node's rules, but for those of the GPUs named. It goes by
// the rules' names, since a driver may withdraw a GPU for a while, and publish it again.
func (r *reconciler) untaintDevices(ctx context.Context, node string, except []string) error {
	_, rules, err := r.rulesOf(ctx, node)
	if err != nil {
		return err
	}
	for _, rule := range rules {
		if !slices.ContainsFunc(except, func(gpu string) bool { return strings.HasPrefix(rule.GetName(), rulePrefix(node, gpu)) }) {
			if err := r.client.Delete(ctx, &rule); client.IgnoreNotFound(err) != nil {
				return err
			}
		}
	}
	return nil
}

func rulePrefix(node, gpu string) string { return "gpuwitness-" + v1alpha1.Hash(node, gpu) + "-" }
