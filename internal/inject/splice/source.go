package splice

import (
	"regexp"
	"slices"
	"strings"
	"unicode"

	"go.yaml.in/yaml/v3"
)

// A source finds nodes in their text. The parser gives only the line and column
// at which each starts, and counts in characters.
type source struct {
	text  []rune
	lines []int // the offset of each
}

func newSource(text string) source {
	s := source{text: []rune(text), lines: []int{0}}
	for i, r := range s.text {
		if isBreak(r) && (r != '\r' || s.at(i+1) != '\n') {
			s.lines = append(s.lines, i+1)
		}
	}
	return s
}

const lineBreaks = "\n\r\u0085\u2028\u2029"

func isBreak(r rune) bool { return strings.ContainsRune(lineBreaks, r) }

// at reads past the end of the text as a line break.
func (s source) at(offset int) rune {
	if offset >= len(s.text) {
		return '\n'
	}
	return s.text[offset]
}

func (s source) skip(offset int, while func(rune) bool) int {
	for offset < len(s.text) && while(s.text[offset]) {
		offset++
	}
	return offset
}

// line returns the index of the line that offset is on.
func (s source) line(offset int) int {
	next, _ := slices.BinarySearch(s.lines, offset+1)
	return next - 1
}

func (s source) column(offset int) int { return offset - s.lines[s.line(offset)] }

func (s source) endOfLine(offset int) int {
	return s.skip(offset, func(r rune) bool { return !isBreak(r) })
}

// indent returns the spaces and tabs that start the line of offset.
func (s source) indent(offset int) string {
	start := s.lines[s.line(offset)]
	return string(s.text[start:s.skip(start, func(r rune) bool { return r == ' ' || r == '\t' })])
}

// nextToken skips white space and comments.
func (s source) nextToken(offset int) int {
	for offset = s.skip(offset, unicode.IsSpace); s.at(offset) == '#'; {
		offset = s.skip(s.endOfLine(offset), unicode.IsSpace)
	}
	return offset
}

func (s source) start(node *yaml.Node) int {
	return min(s.lines[min(node.Line, len(s.lines))-1]+node.Column-1, len(s.text))
}

// afterProperties skips a node's anchor and tag.
func (s source) afterProperties(node *yaml.Node) int {
	offset := s.start(node)
	for _, has := range []bool{node.Anchor != "", node.Style&yaml.TaggedStyle != 0} {
		if has {
			offset = s.skip(s.nextToken(offset), func(r rune) bool { return !unicode.IsSpace(r) && !strings.ContainsRune(",[]{}", r) })
		}
	}
	return offset
}

// body is where a node's content starts: its bracket, dash, quote or first letter.
func (s source) body(node *yaml.Node) int { return s.nextToken(s.afterProperties(node)) }

// end is the offset just past a node.
func (s source) end(node *yaml.Node) int {
	switch {
	case node.Kind == yaml.AliasNode:
		return s.start(node) + len("*"+node.Value)
	case node.Kind == yaml.ScalarNode:
		return s.scalarEnd(node)
	case len(node.Content) == 0:
		return s.nextToken(s.body(node)+1) + 1
	}
	end := s.end(node.Content[len(node.Content)-1])
	if !s.hasBrackets(node) {
		return end
	}
	if end = s.nextToken(end); s.at(end) == ',' {
		end = s.nextToken(end + 1)
	}
	return end + 1
}

// hasBrackets is false for the mapping in `[key: value]`, which is in flow style.
func (s source) hasBrackets(node *yaml.Node) bool {
	return node.Style&yaml.FlowStyle != 0 && strings.ContainsRune("[{", s.at(s.body(node)))
}

func (s source) scalarEnd(node *yaml.Node) int {
	switch {
	case node.Style&(yaml.SingleQuotedStyle|yaml.DoubleQuotedStyle) != 0:
		return s.quotedEnd(s.body(node))
	case node.Style&(yaml.LiteralStyle|yaml.FoldedStyle) != 0:
		end := s.past(s.endOfLine(s.body(node)), node.Value)
		// Blank lines at the end can be part of the value.
		blank := node.Value[len(strings.TrimRightFunc(node.Value, unicode.IsSpace)):]
		breaks := strings.Count(blank, "\n")
		if blank != node.Value && strings.HasSuffix(blank, "\n") {
			breaks--
		}
		return s.endOfLine(s.lines[min(s.line(end)+breaks, len(s.lines)-1)])
	case node.Value == "":
		return s.afterProperties(node)
	default:
		return s.past(s.body(node), node.Value)
	}
}

// past steps over an unquoted value, whose text differs only in white space.
func (s source) past(offset int, value string) int {
	for _, r := range value {
		if !unicode.IsSpace(r) {
			offset = s.skip(offset, unicode.IsSpace) + 1
		}
	}
	return offset
}

func (s source) quotedEnd(offset int) int {
	quote := s.at(offset)
	for offset++; offset < len(s.text); offset++ {
		switch r := s.text[offset]; {
		case r == '\\' && quote == '"', r == '\'' && quote == '\'' && s.at(offset+1) == '\'':
			offset++
		case r == quote:
			return offset + 1
		}
	}
	return len(s.text)
}

// afterEntry is where a new line can follow a block collection's entry: past the
// comment on its last line, and the comments that are indented under it.
func (s source) afterEntry(node *yaml.Node, margin string) int {
	end := s.endOfLine(s.end(node))
	for {
		next := s.skip(end, unicode.IsSpace)
		if s.at(next) != '#' || s.column(next) <= len(margin) {
			return end
		}
		end = s.endOfLine(next)
	}
}

var comment = regexp.MustCompile(`#[^\r\n]*`)

// comments lists those that lie between the given nodes' scalars.
func (s source) comments(nodes ...*yaml.Node) []string {
	var found []string
	offset := s.start(nodes[0])
	var visit func(node *yaml.Node)
	visit = func(node *yaml.Node) {
		if start := s.start(node); start > offset {
			found = append(found, comment.FindAllString(string(s.text[offset:start]), -1)...)
			offset = start
		}
		for _, child := range node.Content {
			visit(child)
		}
		if len(node.Content) == 0 {
			offset = s.end(node)
		}
	}
	for _, node := range nodes {
		visit(node)
	}
	return found
}

func (s source) layoutOf(node *yaml.Node) layout {
	first := s.start(node.Content[0])
	switch {
	case node.Style&yaml.FlowStyle != 0:
		if s.line(first) == s.line(s.body(node)) {
			return layout{brackets: true, oneLine: true}
		}
		return layout{brackets: true, margin: s.indent(first)}
	case node.Kind == yaml.SequenceNode:
		first = s.body(node)
	}
	return layout{margin: strings.Repeat(" ", s.column(first))}
}
