package splice

import (
	"cmp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// An edit replaces a stretch of the source, which may be empty.
type edit struct {
	from, to int
	text     string
}

// A patcher collects the edits that make a text mean what is wanted. It walks the
// text in order, so at each alias it knows what the anchor has come to mean.
type patcher struct {
	source
	format
	edits   []edit
	meaning map[*yaml.Node]*Value // of each anchor that is still there
	anchors []*yaml.Node          // the same, in order
}

// patch edits node in place. If that cannot give want, it changes nothing and
// returns false, and the caller writes the node out anew.
func (p *patcher) patch(node *yaml.Node, want *Value) bool {
	edits, anchors := len(p.edits), len(p.anchors)
	if !p.patchContent(node, want) {
		for _, anchor := range p.anchors[anchors:] {
			delete(p.meaning, anchor)
		}
		p.edits, p.anchors = p.edits[:edits], p.anchors[:anchors]
		return false
	}
	if node.Anchor != "" {
		p.meaning[node], p.anchors = want, append(p.anchors, node)
	}
	return true
}

func (p *patcher) patchContent(node *yaml.Node, want *Value) bool {
	switch {
	case node.Kind == yaml.AliasNode:
		return equal(p.meaning[node.Alias], want)
	case node.Kind != want.kind || len(node.Content) == 0:
		return equal(expand(node), want)
	case node.Kind == yaml.MappingNode:
		return p.patchMapping(node, want)
	default:
		return p.patchList(node, want)
	}
}

// patchList takes want for the list's own items, with new ones among them.
func (p *patcher) patchList(node *yaml.Node, want *Value) bool {
	in := p.layoutOf(node)
	kept := 0
	for _, item := range want.items {
		switch {
		case kept < len(node.Content) && item.origin == node.Content[kept]:
			p.patchItem(node.Content[kept], item, in)
			kept++
		case kept > 0:
			p.insertAfter(node.Content[kept-1], p.item(item, in), in)
		case in.brackets:
			p.insert(p.start(node.Content[0]), p.item(item, in)+in.separator())
		default:
			p.insert(p.body(node), p.item(item, in)+in.separator())
		}
	}
	return kept == len(node.Content)
}

func (p *patcher) patchItem(node *yaml.Node, want *Value, in layout) {
	if p.patch(node, want) {
		return
	}
	if !in.brackets {
		in.margin = strings.Repeat(" ", p.column(p.start(node)))
	}
	p.replace(p.value(want, in), in, node)
}

func (p *patcher) patchMapping(node *yaml.Node, want *Value) bool {
	in, lastSetter := p.layoutOf(node), lastSetters(node)
	added := slices.DeleteFunc(slices.Clone(want.keys), func(key string) bool { return lastSetter[key] != nil })
	have := Mapping()
	for pair := range slices.Chunk(node.Content, 2) {
		key, value := expand(pair[0]), pair[1]
		p.learnIndents(value, in)
		switch {
		case key.tag == mergeTag:
			if !p.patchMerge(value, have) {
				return false
			}
		case lastSetter[key.text] != value:
			p.patchPair(pair, expand(value), in)
		case want.fields[key.text] != nil:
			p.patchPair(pair, want.fields[key.text], in)
			have.Set(key.text, want.fields[key.text])
		case len(added) > 0:
			p.replace(p.pair(added[0], want.fields[added[0]], in), in, pair...)
			have.Set(added[0], want.fields[added[0]])
			added = added[1:]
		default:
			return false
		}
	}
	for _, key := range want.keys {
		if !equal(have.fields[key], want.fields[key]) {
			p.insertAfter(node.Content[len(node.Content)-1], p.pair(key, want.fields[key], in), in)
		}
	}
	// Nothing can take away a key that a merge brings.
	return !slices.ContainsFunc(have.keys, func(key string) bool { return want.fields[key] == nil })
}

// lastSetters finds, for each key of a mapping, the node that decides its value.
func lastSetters(node *yaml.Node) map[string]*yaml.Node {
	setters := make(map[string]*yaml.Node, len(node.Content)/2)
	for pair := range slices.Chunk(node.Content, 2) {
		keys := []string{expand(pair[0]).text}
		if pair[0].Tag == mergeTag {
			merged := Mapping()
			merged.merge(expand(pair[1]))
			keys = merged.keys
		}
		for _, key := range keys {
			setters[key] = pair[1]
		}
	}
	return setters
}

func (p *patcher) patchPair(pair []*yaml.Node, want *Value, in layout) {
	key := expand(pair[0])
	if p.patch(pair[1], want) {
		p.patch(pair[0], key) // to note its anchor
		return
	}
	p.replace(p.pair(key.text, want, in), in, pair...)
}

// patchMerge adds to have what the value of a merge key now brings.
func (p *patcher) patchMerge(node *yaml.Node, have *Value) bool {
	switch node.Kind {
	case yaml.SequenceNode:
		for _, item := range slices.Backward(node.Content) {
			if !p.patchMerge(item, have) {
				return false
			}
		}
		return true
	case yaml.AliasNode:
		if p.meaning[node.Alias] == nil {
			return false
		}
		have.merge(p.meaning[node.Alias])
		return true
	default:
		merged := expand(node)
		have.merge(merged)
		return p.patch(node, merged)
	}
}

// learnIndents makes new lines follow the nearest old ones.
func (p *patcher) learnIndents(child *yaml.Node, parent layout) {
	if len(child.Content) == 0 {
		return
	}
	in := p.layoutOf(child)
	step, deeper := strings.CutPrefix(in.margin, parent.margin)
	switch {
	case !deeper || in.oneLine || in.brackets != parent.brackets:
	case child.Kind == yaml.SequenceNode && !in.brackets:
		p.dash = step
	default:
		p.step = step
	}
}

func (p *patcher) insert(offset int, text string) {
	p.edits = append(p.edits, edit{offset, offset, text})
}

func (p *patcher) insertAfter(node *yaml.Node, entry string, in layout) {
	if in.brackets {
		p.insert(p.end(node), in.separator()+entry)
	} else {
		p.insert(p.afterEntry(node, in.margin), in.separator()+entry)
	}
}

// replace writes text over some neighbouring nodes, and keeps their comments above it.
func (p *patcher) replace(text string, in layout, nodes ...*yaml.Node) {
	from := p.start(nodes[0])
	if in.brackets {
		in.margin = strings.Repeat(" ", p.column(from))
	}
	lines := append(p.comments(nodes...), text)
	p.edits = append(p.edits, edit{from, p.end(nodes[len(nodes)-1]), strings.Join(lines, "\n"+in.margin)})
}

// result applies the edits. New lines end as the line that they are put in does.
func (p *patcher) result() string {
	slices.SortStableFunc(p.edits, func(a, b edit) int { return cmp.Compare(a.from, b.from) })
	var out strings.Builder
	done := 0
	for _, e := range p.edits {
		if strings.Contains(e.text, "\n") && p.at(p.endOfLine(e.from)) == '\r' {
			e.text = strings.ReplaceAll(e.text, "\n", "\r\n")
		}
		out.WriteString(string(p.text[done:max(done, e.from)]) + e.text)
		done = min(e.to, len(p.text))
	}
	return out.String() + string(p.text[done:])
}
