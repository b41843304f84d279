// Package splice changes what a YAML or JSON text means by editing the text, so
// that comments, order, quoting and indentation stay as they were written.
package splice

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
)

// mostAliased is how many values a text's aliases may stand for.
const mostAliased = 1_000_000

// Rewrite calls change on each document of text, and returns text with those
// changes. It reads its result back, and fails sooner than return one that means
// anything else. Only one document at a time is held parsed.
func Rewrite(text string, change func(document *Value) error) (string, error) {
	if !utf8.ValidString(text) {
		valid, _, _ := strings.Cut(strings.ToValidUTF8(text, "\x00"), "\x00")
		return "", fmt.Errorf("line %d: not UTF-8 or UTF-16 text", 1+strings.Count(valid, "\n"))
	}
	// kubectl ends the last line too, which matters to a block scalar there.
	ending := ""
	if !strings.HasSuffix(text, "\n") {
		ending = "\n"
		if strings.Contains(text, "\r\n") {
			ending = "\r\n"
		}
	}
	text += ending
	r := rewriter{change: change, format: format{step: "  ", dash: "  "}, aliasBudget: mostAliased}
	ends := yamlEnds(text)
	if objectEnds, ok := splitJSON(text); ok {
		objectEnds[len(objectEnds)-1] = len(text)
		ends, r.format.json = objectEnds, true
	}
	if err := checkSizes(parts(text, ends)); err != nil {
		return "", err
	}
	var result strings.Builder
	for next := range parts(text, ends) {
		rewritten, err := r.rewrite(next)
		if err != nil {
			return "", err
		}
		result.WriteString(rewritten)
	}
	return strings.TrimSuffix(result.String(), ending), nil
}

// A rewriter holds what lasts from one part of a text to the next.
type rewriter struct {
	change      func(document *Value) error
	format      format
	aliasBudget int
}

func (r *rewriter) rewrite(original part) (string, error) {
	budget := r.aliasBudget
	documents, err := r.parse(original.text, &r.aliasBudget)
	if err != nil {
		// The parser counts the lines in its errors from the start of what it is given.
		_, placed := r.parse(strings.Repeat("\n", original.linesBefore)+original.text, &budget)
		return "", cmp.Or(placed, err)
	}
	p := patcher{source: newSource(original.text), format: r.format, meaning: map[*yaml.Node]*Value{}}
	wanted := make([]*Value, len(documents))
	for i, document := range documents {
		wanted[i] = expand(document)
		wanted[i].moveDown(original.linesBefore)
		if err := r.change(wanted[i]); err != nil {
			return "", err
		}
		p.patchItem(document, wanted[i], layout{})
	}
	r.format = p.format
	if len(p.edits) == 0 {
		return original.text, nil
	}
	result := p.result()
	return result, r.verify(result, wanted)
}

func (r *rewriter) verify(result string, wanted []*Value) error {
	const cure = "cannot be edited as it is written; write it out plainly first, as `kubectl create --dry-run=client -o yaml -f FILE` does"
	documents, err := r.parse(result, new(mostAliased))
	isSame := func(document *yaml.Node, want *Value) bool { return equal(expand(document), want) }
	if err != nil || !slices.EqualFunc(documents, wanted, isSame) {
		return fmt.Errorf("line %d: this document %s", wanted[0].Line, cure)
	}
	return nil
}

// splitJSON returns the offset at which each object ends, if text is one JSON
// object or several.
func splitJSON(text string) (ends []int, ok bool) {
	if !strings.HasPrefix(strings.TrimSpace(text), "{") {
		return nil, false
	}
	for decoder := json.NewDecoder(strings.NewReader(text)); ; {
		if err := decoder.Decode(new(json.RawMessage)); err != nil {
			return ends, errors.Is(err, io.EOF)
		}
		ends = append(ends, int(decoder.InputOffset()))
	}
}

func (r *rewriter) parse(text string, aliasBudget *int) ([]*yaml.Node, error) {
	if r.format.json {
		return parseJSON(text)
	}
	var documents []*yaml.Node
	for decoder := yaml.NewDecoder(strings.NewReader(text)); ; {
		var document yaml.Node
		err := decoder.Decode(&document)
		if errors.Is(err, io.EOF) {
			return documents, nil
		} else if err != nil {
			return nil, syntaxError(err, text)
		}
		if alias := countAliased(&document, aliasBudget, false); alias != nil {
			return nil, fmt.Errorf("line %d: the alias *%s contains itself, or aliases stand for more than %d values", alias.Line,
				alias.Value, mostAliased)
		}
		documents = append(documents, document.Content...)
	}
}

var unknownAnchor = regexp.MustCompile(`unknown anchor '(.*)'`)

// syntaxError finds the line for the errors that the parser gives without one.
func syntaxError(err error, text string) error {
	problem := strings.TrimPrefix(err.Error(), "yaml: ")
	if strings.HasPrefix(problem, "line ") {
		return errors.New(problem)
	}
	offset := strings.IndexFunc(text, func(r rune) bool { return unicode.IsControl(r) && !unicode.IsSpace(r) })
	if anchor := unknownAnchor.FindStringSubmatch(problem); anchor != nil {
		offset = strings.Index(text, "*"+anchor[1])
	}
	return fmt.Errorf("line %d: %s", 1+strings.Count(text[:max(offset, 0)], "\n"), problem)
}

// countAliased counts the values that aliases stand for, and returns the alias at which
// the budget runs out.
func countAliased(node *yaml.Node, budget *int, aliased bool) *yaml.Node {
	if aliased {
		*budget--
	}
	if node.Kind == yaml.AliasNode {
		if *budget < 0 || countAliased(node.Alias, budget, true) != nil {
			return node
		}
		return nil
	}
	for _, child := range node.Content {
		if alias := countAliased(child, budget, aliased); alias != nil {
			return alias
		}
	}
	return nil
}

// notYAML matches what JSON's strings may hold and the YAML parser may refuse.
var notYAML = regexp.MustCompile(`\\.|[^\x00-\x7e]`)

// parseJSON uses the YAML parser, for its positions. That sees each string with
// its awkward characters masked, so the values are read again as JSON.
func parseJSON(text string) ([]*yaml.Node, error) {
	object := strings.TrimSpace(text)
	if !json.Valid([]byte(object)) {
		return nil, errors.New("not a JSON object")
	}
	whole := newSource(text)
	offset := whole.skip(0, unicode.IsSpace)
	masked := notYAML.ReplaceAllStringFunc(object, func(s string) string { return strings.Repeat("x", utf8.RuneCountInString(s)) })
	var document yaml.Node
	if err := yaml.Unmarshal([]byte(masked), &document); err != nil {
		return nil, fmt.Errorf("in the object that starts on line %d: %w", whole.line(offset)+1, syntaxError(err, masked))
	}
	whole.place(document.Content[0], newSource(masked), offset)
	return document.Content, nil
}

// place moves a node from its masked part, which starts at offset, to the whole.
func (s source) place(node *yaml.Node, part source, offset int) {
	start := offset + part.start(node)
	node.Line, node.Column = s.line(start)+1, s.column(start)+1
	if node.Style == yaml.DoubleQuotedStyle && strings.Contains(node.Value, "x") {
		_ = json.Unmarshal([]byte(string(s.text[start:s.quotedEnd(start)])), &node.Value) // it is known to be JSON
	}
	for _, child := range node.Content {
		s.place(child, part, offset)
	}
}
