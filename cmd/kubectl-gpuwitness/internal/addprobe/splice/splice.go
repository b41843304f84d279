// Package splice changes what a YAML or JSON text means by editing the text, so
// that comments, order, quoting and indentation stay as they were written.
package splice

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
)

// mostAliased is how many values a text's aliases may stand for.
const mostAliased = 1_000_000

// Rewrite calls change on each document of text, and returns text with those
// changes. It reads its result back, and fails sooner than return one that means
// anything else.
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
	p := patcher{source: newSource(text + ending), format: format{json: isJSON(text), step: "  ", dash: "  "}, meaning: map[*yaml.Node]*Value{}}
	documents, err := parse(text + ending)
	if err != nil {
		return "", err
	}
	wanted := make([]*Value, len(documents))
	for i, document := range documents {
		wanted[i] = expand(document)
		if err := change(wanted[i]); err != nil {
			return "", err
		}
		p.patchItem(document, wanted[i], layout{})
	}
	if len(p.edits) == 0 {
		return text, nil
	}
	result := p.result()
	return strings.TrimSuffix(result, ending), verify(result, wanted)
}

func verify(result string, wanted []*Value) error {
	const cure = "cannot be edited as it is written; write it out plainly first, as `kubectl create --dry-run=client -o yaml -f FILE` does"
	documents, err := parse(result)
	if err != nil || len(documents) != len(wanted) {
		return errors.New("the input " + cure)
	}
	for i, document := range documents {
		if !equal(expand(document), wanted[i]) {
			return fmt.Errorf("line %d: this document %s", wanted[i].Line, cure)
		}
	}
	return nil
}

// isJSON says whether text is one JSON object, or several.
func isJSON(text string) bool {
	_, ok := splitJSON(text)
	return ok
}

// splitJSON returns the offset at which each object ends.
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

func parse(text string) ([]*yaml.Node, error) {
	if ends, ok := splitJSON(text); ok {
		return parseJSON(text, ends)
	}
	var documents []*yaml.Node
	budget := mostAliased
	for decoder := yaml.NewDecoder(strings.NewReader(text)); ; {
		var document yaml.Node
		err := decoder.Decode(&document)
		if errors.Is(err, io.EOF) {
			return documents, nil
		} else if err != nil {
			return nil, syntaxError(err, text)
		}
		if alias := spend(&document, &budget, false); alias != nil {
			return nil, fmt.Errorf("line %d: the alias *%s contains itself, or aliases stand for more than %d values", alias.Line, alias.Value, mostAliased)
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

// spend counts the values that aliases stand for, and returns the alias at which
// the budget runs out.
func spend(node *yaml.Node, budget *int, aliased bool) *yaml.Node {
	if aliased {
		*budget--
	}
	if node.Kind == yaml.AliasNode {
		if *budget < 0 || spend(node.Alias, budget, true) != nil {
			return node
		}
		return nil
	}
	for _, child := range node.Content {
		if alias := spend(child, budget, aliased); alias != nil {
			return alias
		}
	}
	return nil
}

// notYAML matches what JSON's strings may hold and the YAML parser may refuse.
var notYAML = regexp.MustCompile(`\\.|[^\x00-\x7e]`)

// parseJSON uses the YAML parser, for its positions. That sees each string with
// its awkward characters masked, so the values are read again as JSON.
func parseJSON(text string, ends []int) ([]*yaml.Node, error) {
	whole := newSource(text)
	var documents []*yaml.Node
	from, offset := 0, 0
	for _, end := range ends {
		object := strings.TrimSpace(text[from:end])
		offset = whole.skip(offset, unicode.IsSpace)
		masked := notYAML.ReplaceAllStringFunc(object, func(s string) string { return strings.Repeat("x", utf8.RuneCountInString(s)) })
		var document yaml.Node
		if err := yaml.Unmarshal([]byte(masked), &document); err != nil {
			return nil, fmt.Errorf("in the object that starts on line %d: %w", whole.line(offset)+1, syntaxError(err, masked))
		}
		whole.place(document.Content[0], newSource(masked), offset)
		documents = append(documents, document.Content[0])
		from, offset = end, offset+len(masked)
	}
	return documents, nil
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
