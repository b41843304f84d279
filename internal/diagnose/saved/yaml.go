package saved

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"reflect"
	"strings"
	"sync"

	"go.yaml.in/yaml/v3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	// spareNodes is how much aliases may add to a file.
	spareNodes = 1 << 20
	deepest    = 200
)

var errTooManyAliases = errors.New("its YAML nests too deep, or its aliases expand without end")

// parseYAML reads any number of YAML documents.
func (c *Contents) parseYAML(text []byte) error {
	if len(text) > largestYAML {
		return fmt.Errorf("it is over the limit of %d MiB for YAML: save it with -o json", largestYAML>>20)
	}
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	for {
		var root yaml.Node
		err := decoder.Decode(&root)
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil && strings.Contains(err.Error(), "unexpected end of stream"):
			return errCutShort
		case err != nil:
			return fmt.Errorf("it is not valid YAML, or was cut short: %s", strings.TrimPrefix(err.Error(), "yaml: "))
		}
		if budget := len(text) + spareNodes; !fits(&root, &budget, 0) {
			return errTooManyAliases
		}
		for _, node := range splitJoined(root.Content[0]) {
			if err := c.add(yamlDocument{node}, typeMeta{}, 0); err != nil {
				return err
			}
		}
	}
}

// fits reports whether node, with its aliases expanded, is within budget.
func fits(node *yaml.Node, budget *int, depth int) bool {
	node = resolve(node)
	if *budget -= 1 + len(node.Value)/8; *budget < 0 || depth > deepest {
		return false
	}
	for _, child := range node.Content {
		if !fits(child, budget, depth+1) {
			return false
		}
	}
	return true
}

func resolve(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

// splitJoined parts the objects that `>>` ran together with no "---" between
// them: each begins where a key comes again.
func splitJoined(node *yaml.Node) []*yaml.Node {
	if node.Kind != yaml.MappingNode {
		return []*yaml.Node{node}
	}
	var parts []*yaml.Node
	var seen map[string]bool
	for i := 0; i < len(node.Content); i += 2 {
		key := node.Content[i].Value
		if seen == nil || seen[key] {
			parts, seen = append(parts, &yaml.Node{Kind: yaml.MappingNode}), map[string]bool{}
		}
		seen[key] = true
		last := parts[len(parts)-1]
		last.Content = append(last.Content, node.Content[i:i+2]...)
	}
	return parts
}

// entries returns a mapping's values by key, with those that "<<" merges in.
func entries(mapping *yaml.Node) map[string]*yaml.Node {
	values := map[string]*yaml.Node{}
	var merged []*yaml.Node
	for i := 0; i+1 < len(mapping.Content); i += 2 {
		key, value := resolve(mapping.Content[i]), resolve(mapping.Content[i+1])
		switch {
		case key.ShortTag() != "!!merge":
			values[key.Value] = value
		case value.Kind == yaml.SequenceNode:
			merged = append(merged, value.Content...)
		default:
			merged = append(merged, value)
		}
	}
	for _, other := range merged {
		for key, value := range entries(resolve(other)) {
			if values[key] == nil {
				values[key] = value
			}
		}
	}
	return values
}

type yamlDocument struct{ node *yaml.Node }

func (d yamlDocument) open() (opened envelope, err error) {
	items := d.node
	switch {
	case d.node.ShortTag() == "!!null":
		return envelope{isList: true}, nil
	case d.node.Kind == yaml.ScalarNode:
		return envelope{}, notObjects("plain text")
	case d.node.Kind == yaml.MappingNode:
		if err := d.decode(&opened.typeMeta); err != nil {
			return envelope{}, notObjects("other YAML")
		}
		if items = entries(d.node)["items"]; items == nil {
			return opened, nil
		}
		if opened.APIVersion != "" && opened.Kind == "" { // kubectl writes a List's kind last
			return envelope{}, errCutShort
		}
	}
	opened.isList = true
	for _, item := range items.Content {
		opened.items = append(opened.items, yamlDocument{resolve(item)})
	}
	return opened, nil
}

func (d yamlDocument) decode(into any) error {
	text, err := json.Marshal(convert(d.node, reflect.TypeOf(into)))
	if err != nil {
		return err
	}
	return json.Unmarshal(text, into)
}

// convert turns YAML into the JSON value that a Go type expects. YAML alone would
// take the label value 1.10, or the status True, for something other than text.
func convert(node *yaml.Node, want reflect.Type) any {
	for want.Kind() == reflect.Pointer {
		want = want.Elem()
	}
	switch node = resolve(node); {
	case node.Kind == yaml.MappingNode:
		object := map[string]any{}
		for key, value := range entries(node) {
			if want.Kind() == reflect.Map {
				object[key] = convert(value, want.Elem())
			} else if field := fieldsOf(want)[key]; field != nil {
				object[key] = convert(value, field)
			}
		}
		return object
	case node.Kind == yaml.SequenceNode:
		list := []any{}
		for _, item := range node.Content {
			if want.Kind() == reflect.Slice {
				list = append(list, convert(item, want.Elem()))
			}
		}
		return list
	case node.ShortTag() == "!!null":
		return nil
	case want.Kind() == reflect.String:
		return node.Value
	case want == reflect.TypeFor[metav1.Time](), want == reflect.TypeFor[metav1.MicroTime]():
		return strings.Replace(node.Value, " ", "T", 1) // as Python writes a time
	}
	var value any
	if node.ShortTag() == "!!timestamp" || node.Decode(&value) != nil {
		return node.Value
	}
	return value
}

var fieldCache sync.Map // of fieldsOf, by type

// fieldsOf returns the types of a struct's fields, by their names in JSON.
func fieldsOf(structure reflect.Type) map[string]reflect.Type {
	if cached, ok := fieldCache.Load(structure); ok {
		return cached.(map[string]reflect.Type)
	}
	fields := map[string]reflect.Type{}
	if structure.Kind() == reflect.Struct {
		for field := range structure.Fields() {
			if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); name != "" {
				fields[name] = field.Type
			} else if field.Anonymous {
				maps.Copy(fields, fieldsOf(field.Type))
			}
		}
	}
	fieldCache.Store(structure, fields)
	return fields
}
