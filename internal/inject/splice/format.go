package splice

import (
	"encoding/json"
	"regexp"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// A format writes new values in the manner of the text around them. The lines
// that it returns end in "\n", and the first has no margin: it goes where the
// caller puts it.
type format struct {
	json bool
	step string // the margin that each level adds
	dash string // what a block list adds before its dashes
}

// isPlain matches strings that need no quotes, in a block or between brackets.
var isPlain = regexp.MustCompile(`^(-*[\w/]|\.\w)([\w./=+@-]|:\w)*$`).MatchString

func (f format) scalar(v *Value) string {
	switch {
	case v.IsNull():
		return "null"
	case v.tag != stringTag, !f.json && !v.quoted && isPlain(v.text):
		return v.text
	case f.json:
		text, _ := json.Marshal(v.text) // a string cannot fail
		return string(text)
	default:
		return strconv.Quote(v.text) // YAML has all of Go's escapes
	}
}

func (f format) key(key string) string {
	return f.scalar(&Value{tag: stringTag, text: key}) + ":"
}

// entries writes each pair of a mapping, or each item of a list.
func (f format) entries(v *Value, write func(*Value) string) []string {
	var entries []string
	for _, key := range v.keys {
		entries = append(entries, f.key(key)+" "+write(v.fields[key]))
	}
	for _, item := range v.items {
		entries = append(entries, write(item))
	}
	return entries
}

func bracket(v *Value, inside string) string {
	if v.kind == yaml.MappingNode {
		return "{" + inside + "}"
	}
	return "[" + inside + "]"
}

// inline writes v on one line.
func (f format) inline(v *Value) string {
	if v.kind == yaml.ScalarNode {
		return f.scalar(v)
	}
	return bracket(v, strings.Join(f.entries(v, f.inline), ", "))
}

// spread writes v between brackets, an entry to a line.
func (f format) spread(v *Value, margin string) string {
	if isLeaf(v) {
		return f.inline(v)
	}
	inner := margin + f.step
	entries := f.entries(v, func(entry *Value) string { return f.spread(entry, inner) })
	return bracket(v, "\n"+inner+strings.Join(entries, ",\n"+inner)+"\n"+margin)
}

// block writes v without brackets, unless it had them.
func (f format) block(v *Value, margin string) string {
	if isLeaf(v) || v.flow {
		return f.inline(v)
	}
	var entries []string
	for _, key := range v.keys {
		entries = append(entries, f.blockPair(key, v.fields[key], margin))
	}
	for _, item := range v.items {
		entries = append(entries, f.blockItem(item, margin))
	}
	return strings.Join(entries, "\n"+margin)
}

func (f format) blockPair(key string, v *Value, margin string) string {
	switch {
	case isLeaf(v) || v.flow:
		return f.key(key) + " " + f.inline(v)
	case v.kind == yaml.SequenceNode:
		margin += f.dash
	default:
		margin += f.step
	}
	return f.key(key) + "\n" + margin + f.block(v, margin)
}

func (f format) blockItem(v *Value, margin string) string {
	return "- " + f.block(v, margin+"  ")
}

func isLeaf(v *Value) bool { return len(v.keys)+len(v.items) == 0 }

// A layout is how one collection is written.
type layout struct {
	// brackets is flow style, and oneLine says that it is not spread over lines.
	brackets, oneLine bool
	// margin is what goes before each entry that starts a line.
	margin string
}

// value writes what follows a dash, or stands between commas.
func (f format) value(v *Value, in layout) string {
	switch {
	case !in.brackets:
		return f.block(v, in.margin)
	case in.oneLine || !f.json:
		return f.inline(v)
	default:
		return f.spread(v, in.margin)
	}
}

func (f format) pair(key string, v *Value, in layout) string {
	if in.brackets {
		return f.key(key) + " " + f.value(v, in)
	}
	return f.blockPair(key, v, in.margin)
}

func (f format) item(v *Value, in layout) string {
	if in.brackets {
		return f.value(v, in)
	}
	return f.blockItem(v, in.margin)
}

func (l layout) separator() string {
	switch {
	case l.oneLine:
		return ", "
	case l.brackets:
		return ",\n" + l.margin
	default:
		return "\n" + l.margin
	}
}
