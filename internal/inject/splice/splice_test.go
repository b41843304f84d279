package splice

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"go.yaml.in/yaml/v3"
	kubeyaml "sigs.k8s.io/yaml"
)

// scribe writes random YAML, in every style that the encoder has.
type scribe struct {
	*rand.Rand
	anchors  []*yaml.Node
	comments int
}

func (s *scribe) node(depth int) *yaml.Node {
	if len(s.anchors) > 0 && s.IntN(6) == 0 {
		anchor := s.anchors[s.IntN(len(s.anchors))]
		return &yaml.Node{Kind: yaml.AliasNode, Alias: anchor, Value: anchor.Anchor}
	}
	node := &yaml.Node{Kind: []yaml.Kind{yaml.ScalarNode, yaml.MappingNode, yaml.SequenceNode}[s.IntN(min(depth+1, 3))]}
	if node.Kind == yaml.ScalarNode {
		node.Value = []string{"a", "é ü", "it's", `"q" \`, "a # b", "x\n  y\n", "x\n\n\n", "1", "true", "- [a]: {b}", "http://a:1"}[s.IntN(11)]
		node.Style = []yaml.Style{0, yaml.SingleQuotedStyle, yaml.DoubleQuotedStyle, yaml.LiteralStyle, yaml.FoldedStyle}[s.IntN(5)]
	} else {
		s.fill(node, depth)
	}
	if s.IntN(4) == 0 {
		node.Anchor = fmt.Sprint("n", len(s.anchors))
		s.anchors = append(s.anchors, node)
	}
	return node
}

func (s *scribe) fill(node *yaml.Node, depth int) {
	if s.IntN(5) == 0 {
		node.Style = yaml.FlowStyle
	}
	if n := len(s.anchors); node.Kind == yaml.MappingNode && n > 0 && s.anchors[n-1].Kind == yaml.MappingNode {
		node.Content = []*yaml.Node{{Kind: yaml.ScalarNode, Value: "<<"}, {Kind: yaml.AliasNode, Value: s.anchors[n-1].Anchor}}
	}
	for i := range s.IntN(4) {
		if node.Kind == yaml.MappingNode {
			key := &yaml.Node{Kind: yaml.ScalarNode, Value: fmt.Sprint("k", i)}
			if s.IntN(4) == 0 {
				s.comments++
				key.HeadComment = fmt.Sprintf("# comment %d.", s.comments)
			}
			node.Content = append(node.Content, key)
		}
		node.Content = append(node.Content, s.node(depth-1))
	}
}

func (s *scribe) document() string {
	root := &yaml.Node{Kind: yaml.MappingNode}
	for _, key := range []string{"a", "b", "c"} {
		root.Content = append(root.Content, &yaml.Node{Kind: yaml.ScalarNode, Value: key}, s.node(3))
	}
	var text strings.Builder
	encoder := yaml.NewEncoder(&text)
	encoder.SetIndent(2 + s.IntN(3))
	if s.IntN(2) == 0 {
		encoder.CompactSeqIndent()
	}
	_ = encoder.Encode(root) // what cannot be read back is skipped
	return text.String()
}

// change makes random changes of each kind.
func (s *scribe) change(v *Value) {
	for _, item := range v.Items() {
		s.change(item)
	}
	for _, key := range v.Keys() {
		s.change(v.Get(key))
		if list := v.Get(key); list.kind == yaml.SequenceNode && s.IntN(3) == 0 {
			v.Insert(key, s.IntN(len(list.items)+1), Literal("p: q\nr: [s]"), String("on"))
		}
	}
	switch roll := s.IntN(8); {
	case !v.IsMapping():
	case roll == 0:
		v.Set("k1", Literal("p:\n- q: r\n  s: {}"))
	case roll == 1 && len(v.keys) > 0:
		v.Replace(v.keys[0], "other", Strings("a: b", "$$"))
	}
}

func TestKubectlReadsTheResultAsWhatWasWanted(t *testing.T) {
	const rounds = 2000
	tried := 0
	for seed := range uint64(rounds) {
		s := &scribe{Rand: rand.New(rand.NewPCG(seed, 0))}
		text := s.document()
		if _, err := kubeyaml.YAMLToJSON([]byte(text)); err != nil || text == "" {
			continue
		}
		tried++
		var want, got any
		result, err := Rewrite(text, func(document *Value) error {
			s.change(document)
			return Decode(document, &want)
		})
		if err == nil {
			err = kubeyaml.Unmarshal([]byte(result), &got)
		}
		if diff := cmp.Diff(want, got); err != nil || diff != "" {
			t.Fatalf("seed %d: %v\n%s\nbecame\n%s\n%s", seed, err, text, result, diff)
		}
		if strings.Count(result, "# comment") != strings.Count(text, "# comment") {
			t.Fatalf("seed %d lost a comment:\n%s\nbecame\n%s", seed, text, result)
		}
	}
	if tried < rounds*3/4 {
		t.Errorf("only %d of %d texts were valid", tried, rounds)
	}
}
