//go:build deploy

package deploy

import (
	"maps"
	"reflect"
	"slices"
	"strings"
	"testing"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
)

func incidentVersion(t *testing.T) apiextensionsv1.CustomResourceDefinitionVersion {
	t.Helper()
	definition := parseAs[apiextensionsv1.CustomResourceDefinition](t, textOf(t, checkout, "deploy/crds.yaml"))
	version := definition.Spec.Versions[0]
	if definition.Name != v1alpha1.Resource.GroupResource().String() || version.Name != v1alpha1.Resource.Version {
		t.Fatalf("it defines %s %s", definition.Name, version.Name)
	}
	return version
}

// The API server drops a field that the schema lacks, and says nothing.
func TestDefinitionHasEachFieldOfTheGoTypeAndBoundsIt(t *testing.T) {
	top := incidentVersion(t).Schema.OpenAPIV3Schema.Properties
	wantSchemaOf(t, "spec", reflect.TypeFor[v1alpha1.Spec](), top["spec"])
	wantSchemaOf(t, "status", reflect.TypeFor[v1alpha1.Status](), top["status"])
	spec := top["spec"].Properties
	if hit, evidence := ptr.Deref(spec["hit"].MaxItems, 0), ptr.Deref(spec["evidence"].MaxLength, 0); hit != v1alpha1.MostHit || evidence != v1alpha1.LongestEvidence {
		t.Errorf("it allows %d hit, and %d letters of evidence", hit, evidence)
	}
}

func wantSchemaOf(t *testing.T, path string, goType reflect.Type, schema apiextensionsv1.JSONSchemaProps) {
	t.Helper()
	if goType.Kind() == reflect.Pointer {
		goType = goType.Elem()
	}
	var isRight bool
	switch kind := goType.Kind(); {
	case goType == reflect.TypeFor[metav1.Time]():
		isRight = schema.Type == "string" && schema.Format == "date-time"
	case kind == reflect.String:
		isRight = schema.Type == "string" && schema.MaxLength != nil
	case kind == reflect.Int, kind == reflect.Int64:
		isRight = schema.Type == "integer"
	case kind == reflect.Bool:
		isRight = schema.Type == "boolean"
	case kind == reflect.Slice && schema.Items != nil:
		isRight = schema.Type == "array" && schema.MaxItems != nil
		wantSchemaOf(t, path+"[]", goType.Elem(), *schema.Items.Schema)
	case kind == reflect.Struct:
		isRight = schema.Type == "object"
		wantFieldsOf(t, path, goType, schema)
	}
	if !isRight {
		t.Errorf("%s is %s in Go, and in the schema it is missing, unbounded or of another type (%q)", path, goType, schema.Type)
	}
}

func wantFieldsOf(t *testing.T, path string, goType reflect.Type, schema apiextensionsv1.JSONSchemaProps) {
	t.Helper()
	unmatched := maps.Clone(schema.Properties)
	for field := range goType.Fields() {
		name, _, isOptional := strings.Cut(field.Tag.Get("json"), ",omit")
		if slices.Contains(schema.Required, name) == isOptional {
			t.Errorf("%s.%s: optional is %t in Go, and not so in the schema", path, name, isOptional)
		}
		wantSchemaOf(t, path+"."+name, field.Type, schema.Properties[name])
		delete(unmatched, name)
	}
	for name := range unmatched {
		t.Errorf("%s.%s is not in the Go type", path, name)
	}
}

func TestEachPrintedColumnIsAField(t *testing.T) {
	version := incidentVersion(t)
	for _, column := range version.AdditionalPrinterColumns {
		schema := *version.Schema.OpenAPIV3Schema
		for name := range strings.SplitSeq(column.JSONPath[1:], ".") {
			if schema = schema.Properties[strings.TrimSuffix(name, "[0]")]; schema.Items != nil {
				schema = *schema.Items.Schema
			}
		}
		if schema.Type != column.Type && schema.Format != column.Type+"-time" {
			t.Errorf("the column %s is of type %s, and %s of type %q", column.Name, column.Type, column.JSONPath, schema.Type)
		}
	}
}
