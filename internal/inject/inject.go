// Package inject gives the GPU containers of a manifest the gpuwitness probe.
package inject

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"unicode"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/gpuwitness/gpuwitness/internal/inject/splice"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
	"github.com/gpuwitness/gpuwitness/internal/textfile"
	"github.com/gpuwitness/gpuwitness/internal/version"
)

// largestInput bounds memory: the input and the result are held whole, so that
// an error leaves nothing half written.
const largestInput = 32 << 20

// Options says which probe to add.
type Options struct {
	Image string
	// PullSecrets are added to each changed pod, for a private Image.
	PullSecrets []string
	// InstallerSize is one of the sizes of the init container. Empty is SizeAuto.
	InstallerSize string
	// FailOn and Port are passed to the probe, unless they are empty.
	FailOn string
	Port   int
	// Readiness wires the readiness probe as well as the liveness probe.
	Readiness bool
	// AssignedUser leaves the init container's user for the platform to choose.
	AssignedUser bool
}

// Validate names the flag of an option that cannot be used.
func (o Options) Validate() error {
	if o.FailOn != "" {
		if _, err := model.ParseFailOn(o.FailOn); err != nil {
			return fmt.Errorf("--fail-on: %w", err)
		}
	}
	if o.Port < 0 || o.Port > 65535 {
		return fmt.Errorf("--agent-port is %d; want 1 to 65535", o.Port)
	}
	if o.Image == "" || strings.ContainsFunc(o.Image, unicode.IsSpace) {
		return fmt.Errorf("--image is %q; want a name such as registry.example.com/gpuwitness:%s", o.Image, version.Version)
	}
	for _, name := range o.PullSecrets {
		if len(validation.IsDNS1123Subdomain(name)) > 0 {
			return fmt.Errorf("--image-pull-secret is %q; want the name of a Secret in the pod's namespace", name)
		}
	}
	if !slices.Contains([]string{"", SizeAuto, SizeSmall, SizeWorkload}, o.InstallerSize) {
		return fmt.Errorf("--installer-size is %q; want %s, %s or %s", o.InstallerSize, SizeAuto, SizeSmall, SizeWorkload)
	}
	return nil
}

// A Result is the changed manifest, and what there is to say about it.
type Result struct {
	Text string
	// GPUContainers counts those that were found, changed or not.
	GPUContainers int
	// Warnings start with a line number of the input.
	Warnings []string
	// Notes say what the additions need of the cluster, which a manifest does not show.
	Notes []string
}

// Print writes the manifest to out, and the warnings to stderr.
func (r Result) Print(out, stderr io.Writer) error {
	for _, warning := range r.Warnings {
		fmt.Fprintln(stderr, "warning:", plain.Line(warning))
	}
	for _, note := range r.Notes {
		fmt.Fprintln(stderr, "note:", plain.Line(note))
	}
	if r.GPUContainers == 0 {
		fmt.Fprintln(stderr, "warning: no container in the input asks for a GPU, so nothing was changed")
	}
	_, err := io.WriteString(out, r.Text)
	return err
}

// Filter reads YAML or JSON, and returns it with the probe added.
func Filter(input io.Reader, options Options) (Result, error) {
	text, err := io.ReadAll(io.LimitReader(textfile.Decode(bufio.NewReader(input)), largestInput+1))
	if err != nil {
		return Result{}, err
	}
	if len(text) > largestInput {
		return Result{}, fmt.Errorf("it is over the limit of %d MiB: pass fewer objects at a time", largestInput>>20)
	}
	f := filter{Options: options}
	f.Text, err = splice.Rewrite(string(text), f.document)
	if err != nil {
		return Result{}, err
	}
	return f.Result, nil
}

type filter struct {
	Options
	Result
	// The object that is being changed.
	kind, name, group string
}

// The API groups whose operators call for a warning.
const (
	kubeRay = "ray.io"
	knative = "serving.knative.dev"
)

func (f *filter) document(object *splice.Value) error {
	if object.IsNull() {
		return nil
	}
	return f.object(object, "")
}

// object takes the kind of its list, as the API server's lists name it only once.
func (f *filter) object(object *splice.Value, kind string) error {
	if own := object.Get("kind").Text(); own != "" {
		kind = own
	}
	if kind == "" || !object.IsMapping() {
		return fmt.Errorf("line %d: not a Kubernetes object: it has no kind", object.Line)
	}
	if itemKind, isList := strings.CutSuffix(kind, "List"); isList && object.Get("items") != nil {
		for _, item := range object.Get("items").Items() {
			if err := f.object(item, itemKind); err != nil {
				return err
			}
		}
		return nil
	}
	f.kind, f.name = kind, object.Get("metadata", "name").Text()+object.Get("metadata", "generateName").Text()
	f.group, _, _ = strings.Cut(object.Get("apiVersion").Text(), "/")
	switch kind {
	case "Pod":
		return f.pod(object)
	case "PodTemplate":
		return f.search(object.Get("template"))
	case "CustomResourceDefinition":
		return nil
	default:
		return f.search(object.Get("spec"))
	}
}

// search finds pod templates by their shape, which serves every kind alike.
func (f *filter) search(v *splice.Value) error {
	if containers := v.Get("spec", "containers"); len(containers.Items()) > 0 || containers != nil && f.isBuiltIn() {
		return f.pod(v)
	}
	if mentionsGPU(v) {
		f.GPUContainers++
		f.warn(v.Get("resources"), "left alone: this GPU request is not in a pod template; add the probe by hand")
	}
	children := slices.Clone(v.Items())
	for _, key := range v.Keys() {
		children = append(children, v.Get(key))
	}
	for _, child := range children {
		if err := f.search(child); err != nil {
			return err
		}
	}
	return nil
}

func (f *filter) isBuiltIn() bool {
	return slices.Contains([]string{"", "v1", "apps", "batch"}, f.group)
}

func mentionsGPU(container *splice.Value) bool {
	names := slices.Concat(container.Get("resources", "limits").Keys(), container.Get("resources", "requests").Keys())
	return slices.ContainsFunc(names, model.IsGPUResource)
}

// unreadable handles a pod spec that is not valid. A custom resource may fill
// in its placeholders later, so there it is no mistake.
func (f *filter) unreadable(spec *splice.Value, err error) error {
	place, problem := spec, err.Error()
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		problem = fmt.Sprintf("%s cannot be a %s", wrong.Field, wrong.Value)
		place = findField(spec, wrong.Field)
	}
	if f.isBuiltIn() {
		return errors.New(f.describe(place, "not a valid pod spec: "+problem))
	}
	f.warn(place, "left alone: not a valid pod spec: "+problem)
	return nil
}

// findField follows the path of a field that could not be read, as far as it can.
// The path does not say which container it goes through, so each is read to see.
func findField(spec *splice.Value, path string) *splice.Value {
	isUnreadable := func(c *splice.Value) bool { return splice.Decode(c, new(corev1.Container)) != nil }
	place := spec
	for key := range strings.SplitSeq(path, ".") {
		place = cmp.Or(place.Get(key), place)
		if key != "containers" && key != "initContainers" {
			continue
		}
		if i := slices.IndexFunc(place.Items(), isUnreadable); i >= 0 {
			place = place.Items()[i]
		}
	}
	return place
}

func (f *filter) warn(place *splice.Value, text string) {
	f.Warnings = append(f.Warnings, f.describe(place, text))
}

func (f *filter) note(text string) {
	if !slices.Contains(f.Notes, text) {
		f.Notes = append(f.Notes, text)
	}
}

func (f *filter) describe(place *splice.Value, text string) string {
	return fmt.Sprintf("line %d: %s/%s: %s", place.Line, f.kind, f.name, text)
}
