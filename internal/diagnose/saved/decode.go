package saved

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"

	yamlnodes "go.yaml.in/yaml/v3"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
	"sigs.k8s.io/yaml"
)

var errCutShort = errors.New("it ends in the middle of an object, so it was cut short: save it again")

// decode returns the values in a file's documents, each as JSON. It does without
// cli-runtime's Builder, which takes keys in one letter case only, and keeps only
// the last of two YAML objects that have no "---" between them.
func decode(text []byte) (values []json.RawMessage, err error) {
	if !bytes.Contains(text, []byte("\n")) { // the reader would miss every "---" between lines that end in CR
		text = bytes.ReplaceAll(text, []byte("\r"), []byte("\n"))
	}
	documents := utilyaml.NewYAMLReader(bufio.NewReader(bytes.NewReader(text)))
	nodesLeft := len(text) + mostAliasedNodes
	for linesBefore := 0; ; {
		document, err := documents.Read()
		if errors.Is(err, io.EOF) {
			return values, nil
		}
		if err != nil {
			return nil, err
		}
		found, err := decodeJSON(document, linesBefore)
		if err != nil && len(found) == 0 && !looksLikeJSON.Match(document) {
			if len(text) > largestYAML {
				return nil, fmt.Errorf("it is over the limit of %d MiB for YAML: save it with -o json", largestYAML>>20)
			}
			found, err = decodeYAML(document, linesBefore, &nodesLeft)
		}
		if err != nil {
			return nil, err
		}
		values = append(values, found...)
		linesBefore += bytes.Count(document, []byte("\n")) + 1 // and the "---"
	}
}

// looksLikeJSON tells JSON from YAML's flow style, whose keys need no quotes.
var looksLikeJSON = regexp.MustCompile(`^[\s\[]*\{\s*"`)

// decodeJSON reads any number of JSON values. With an error, it returns those before it.
func decodeJSON(document []byte, linesBefore int) (values []json.RawMessage, err error) {
	decoder := json.NewDecoder(bytes.NewReader(document))
	for {
		start := decoder.InputOffset()
		var value json.RawMessage
		switch err := decoder.Decode(&value); {
		case err == nil && (value[0] == '{' || value[0] == '['):
			values = append(values, value)
		case errors.Is(err, io.EOF):
			return values, nil
		case errors.Is(err, io.ErrUnexpectedEOF):
			return values, errCutShort
		default:
			// Unmarshal's offset is exact, where a Decoder's leaves out earlier values.
			syntax, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(document[start:], &value))
			if !ok {
				return values, notObjects("plain text")
			}
			if int(start+syntax.Offset) == len(document) { // the last line ends inside a value
				return values, errCutShort
			}
			line := linesBefore + 1 + bytes.Count(document[:start+syntax.Offset-1], []byte("\n"))
			return values, fmt.Errorf("it is not valid JSON: line %d: %w", line, syntax)
		}
	}
}

// decodeYAML converts one document as Kubernetes does.
func decodeYAML(document []byte, linesBefore int, nodesLeft *int) ([]json.RawMessage, error) {
	// The converter limits how many aliases there are, but not how long their values are.
	var root yamlnodes.Node
	if anchor.Match(document) && yamlnodes.Unmarshal(document, &root) == nil && !fits(&root, nodesLeft, 0) {
		return nil, errors.New("its YAML nests too deep, or its aliases expand without end")
	}
	value, err := yaml.YAMLToJSONStrict(document)
	if err == nil {
		return []json.RawMessage{value}, nil
	}
	// Again behind blank lines, so that the error has the file's line number.
	_, err = yaml.YAMLToJSONStrict(append(bytes.Repeat([]byte("\n"), linesBefore), document...))
	cause := strings.TrimPrefix(fmt.Sprint(err), "yaml: ")
	if repeats, ok := strings.CutPrefix(cause, "unmarshal errors:\n"); ok {
		first, _, _ := strings.Cut(strings.TrimSpace(repeats), "\n")
		return nil, fmt.Errorf("it is not valid YAML: %s: if objects were appended, put a line of --- between them", first)
	}
	return nil, fmt.Errorf("it is not valid YAML, or was cut short: %s", cause)
}

var anchor = regexp.MustCompile(`&[\w-]`)

const (
	mostAliasedNodes = 1 << 20
	deepestYAML      = 200
)

// fits counts a node, with its aliases expanded, against nodesLeft. A long value counts as several.
func fits(node *yamlnodes.Node, nodesLeft *int, depth int) bool {
	if node.Kind == yamlnodes.AliasNode {
		node = node.Alias
	}
	if *nodesLeft -= 1 + len(node.Value)/8; *nodesLeft < 0 || depth > deepestYAML {
		return false
	}
	for _, child := range node.Content {
		if !fits(child, nodesLeft, depth+1) {
			return false
		}
	}
	return true
}
