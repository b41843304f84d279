package splice

import (
	"encoding/json"
	"maps"
	"slices"

	"go.yaml.in/yaml/v3"
	kubeyaml "sigs.k8s.io/yaml"
)

const (
	stringTag = "!!str"
	nullTag   = "!!null"
	mergeTag  = "!!merge"
)

// A Value is a mapping, a list or a scalar, with aliases and merge keys resolved.
// It shares nothing, so a change to one place changes no other. A nil Value can
// be read, and is empty.
type Value struct {
	// Line is where the value is written.
	Line int

	kind   yaml.Kind
	tag    string
	text   string
	quoted bool
	flow   bool
	keys   []string
	fields map[string]*Value
	items  []*Value
	// origin is the node that the value was read from, or nil if it is new.
	origin *yaml.Node
}

// Literal makes a new value from YAML that is part of the program.
func Literal(text string) *Value {
	var document yaml.Node
	if err := yaml.Unmarshal([]byte(text), &document); err != nil {
		panic(err)
	}
	return expand(document.Content[0])
}

// String makes a new string.
func String(text string) *Value {
	// Kubernetes reads YAML 1.1, where more than "1" needs quotes: "on", for one.
	written, _ := kubeyaml.Marshal(text) // a string cannot fail
	return &Value{kind: yaml.ScalarNode, tag: stringTag, text: text, quoted: string(written) != text+"\n"}
}

// Strings makes a new list, to be written on one line.
func Strings(texts ...string) *Value {
	list := &Value{kind: yaml.SequenceNode, flow: true}
	for _, text := range texts {
		list.items = append(list.items, String(text))
	}
	return list
}

// IsMapping says whether v has keys.
func (v *Value) IsMapping() bool { return v != nil && v.kind == yaml.MappingNode }

// IsNull says whether v is missing, or written as nothing.
func (v *Value) IsNull() bool { return v == nil || v.tag == nullTag }

// Text is a scalar's text, and empty for any other value.
func (v *Value) Text() string {
	if v.IsNull() {
		return ""
	}
	return v.text
}

// Keys lists a mapping's keys, in order.
func (v *Value) Keys() []string {
	if v == nil {
		return nil
	}
	return v.keys
}

// Items lists a list's items.
func (v *Value) Items() []*Value {
	if v == nil {
		return nil
	}
	return v.items
}

// Get follows a path of keys, and returns nil where it ends early.
func (v *Value) Get(path ...string) *Value {
	for _, key := range path {
		if v == nil {
			return nil
		}
		v = v.fields[key]
	}
	return v
}

// Set gives a mapping's key a value. A new key goes last.
func (v *Value) Set(key string, value *Value) {
	if v.fields[key] == nil {
		v.keys = append(v.keys, key)
	}
	v.fields[key] = value
}

// Under returns the mapping under key. It makes one if there is none.
func (v *Value) Under(key string) *Value {
	if len(v.Get(key).Keys()) == 0 {
		v.Set(key, Mapping())
	}
	return v.Get(key)
}

// Replace puts a new key and its value in the place of an old key.
func (v *Value) Replace(old, key string, value *Value) {
	v.keys = slices.DeleteFunc(v.keys, func(k string) bool { return k == key })
	v.keys[slices.Index(v.keys, old)] = key
	delete(v.fields, old)
	v.fields[key] = value
}

// Insert puts new items before the one at index, in the list under key. It makes
// the list if there is none.
func (v *Value) Insert(key string, index int, items ...*Value) {
	if len(v.Get(key).Items()) == 0 {
		v.Set(key, &Value{kind: yaml.SequenceNode})
	}
	list := v.Get(key)
	list.items = slices.Insert(list.items, index, items...)
}

// Append adds a new item to the list under key.
func (v *Value) Append(key string, item *Value) {
	v.Insert(key, len(v.Get(key).Items()), item)
}

// Decode fills target from v as Kubernetes would, through its JSON field names.
func Decode[T any](v *Value, target *T) error {
	text, err := kubeyaml.YAMLToJSON([]byte(format{}.inline(v)))
	if err != nil {
		return err
	}
	return json.Unmarshal(text, target)
}

func equal(a, b *Value) bool {
	switch {
	case a == b:
		return true
	case a == nil || b == nil || a.kind != b.kind:
		return false
	case a.kind == yaml.ScalarNode:
		return a.tag == b.tag && a.Text() == b.Text()
	default:
		return slices.EqualFunc(a.items, b.items, equal) && maps.EqualFunc(a.fields, b.fields, equal)
	}
}

// expand copies what a node means. As in kubectl, of two pairs that set a key
// the later wins, even if it is a merge.
func expand(node *yaml.Node) *Value {
	if node.Kind == yaml.AliasNode {
		return expand(node.Alias)
	}
	v := &Value{Line: node.Line, kind: node.Kind, flow: node.Style&yaml.FlowStyle != 0, origin: node}
	switch node.Kind {
	case yaml.MappingNode:
		v.fields = make(map[string]*Value, len(node.Content)/2)
		for pair := range slices.Chunk(node.Content, 2) {
			if value := expand(pair[1]); pair[0].Tag == mergeTag {
				v.merge(value)
			} else {
				v.Set(expand(pair[0]).text, value)
			}
		}
	case yaml.SequenceNode:
		for _, item := range node.Content {
			value := expand(item)
			value.origin = item
			v.items = append(v.items, value)
		}
	default:
		v.tag, v.text, v.quoted = node.ShortTag(), node.Value, node.Style != 0 && node.ShortTag() == stringTag
	}
	return v
}

// moveDown counts a value's lines from the start of the text, and not of its part.
func (v *Value) moveDown(lines int) {
	v.Line += lines
	for _, item := range v.items {
		item.moveDown(lines)
	}
	for _, field := range v.fields {
		field.moveDown(lines)
	}
}

// merge takes in a mapping, or a list of mappings of which the first wins.
func (v *Value) merge(from *Value) {
	for _, item := range slices.Backward(from.items) {
		v.merge(item)
	}
	for _, key := range from.keys {
		v.Set(key, from.fields[key])
	}
}

// Mapping makes a new mapping, with no keys.
func Mapping() *Value { return &Value{kind: yaml.MappingNode, fields: map[string]*Value{}} }
