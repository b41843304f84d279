package xid

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
	"github.com/gpuwitness/gpuwitness/internal/textfile"
)

const (
	largestPolicy = 256 << 10
	highestCode   = 99999 // the driver prints an SXid in five digits
	longestName   = 60
)

// LoadPolicy reads a policy file. An error in it starts with "path:line: ".
func LoadPolicy(path string) (Policy, error) {
	text, err := readPolicy(path)
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	if err != nil {
		return Policy{}, fmt.Errorf("read the policy file %s: %w", path, err)
	}
	policy, err := parsePolicy(text)
	if err != nil {
		return Policy{}, fmt.Errorf("%s:%w", path, err)
	}
	return policy, nil
}

func readPolicy(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	limited := &io.LimitedReader{R: file, N: largestPolicy + 1}
	text, err := io.ReadAll(textfile.Decode(bufio.NewReader(limited)))
	if limited.N == 0 {
		return "", fmt.Errorf("it is larger than %d KiB, which no policy needs: check the path", largestPolicy>>10)
	}
	// A comment may be in a Windows code page, and text from a web page is
	// indented with no-break spaces.
	return strings.ReplaceAll(strings.ToValidUTF8(string(text), "\ufffd"), "\u00a0", " "), err
}

func parsePolicy(text string) (Policy, error) {
	policy := Policy{overrides: map[model.Signal]override{}}
	root, err := onlyDocument(text)
	if err != nil || root == nil {
		return policy, err
	}
	sections, err := fieldsOf(root, "xids", "sxids")
	if err != nil {
		return Policy{}, err
	}
	for _, kind := range [...]model.FaultKind{model.Xid, model.SXid} {
		if err := policy.addSection(kind, sections[string(kind)+"s"]); err != nil {
			return Policy{}, err
		}
	}
	return policy, nil
}

// onlyDocument returns the one YAML document that is not empty, if there is one.
func onlyDocument(text string) (root *yaml.Node, err error) {
	decoder := yaml.NewDecoder(strings.NewReader(text))
	for {
		var document yaml.Node
		err := decoder.Decode(&document)
		switch {
		case errors.Is(err, io.EOF):
			return root, nil
		case err != nil:
			return nil, syntaxError(err)
		case isEmpty(document.Content[0]):
		case root != nil:
			return nil, errorAt(&document, "a second YAML document starts here: remove the --- and merge the two")
		default:
			root = document.Content[0]
		}
	}
}

var yamlError = regexp.MustCompile(`(?s)^(?:yaml: )?(?:line (\d+): )?(.*)$`)

func syntaxError(err error) error {
	match := yamlError.FindStringSubmatch(err.Error())
	line, _ := strconv.Atoi(match[1]) // the library leaves the first line unnumbered
	return fmt.Errorf(`%d: not valid YAML (%s): write entries as "109: reset-gpu", indented with spaces`, max(line, 1), plain.Line(match[2]))
}

func (p Policy) addSection(kind model.FaultKind, section *yaml.Node) error {
	if isEmpty(section) {
		return nil
	}
	if section.Kind != yaml.MappingNode {
		return errorAt(section, `%ss holds %s: write a line such as "109: reset-gpu" for each code, indented`, kind, describe(section))
	}
	lines := map[model.Signal]int{}
	for pair := range slices.Chunk(section.Content, 2) {
		key := pair[0]
		signal, ok := ParseSignal(key.Value, kind)
		if !ok || signal.Kind != kind {
			return errorAt(key, "%s is not a code: under %ss, use a number from 1 to %d", describe(key), kind, highestCode)
		}
		if first, isRepeat := lines[signal]; isRepeat {
			return errorAt(key, "%s is already set on line %d: keep one", signal, first)
		}
		chosen, err := overrideOf(signal, key, resolve(pair[1]))
		if err != nil {
			return err
		}
		lines[signal], p.overrides[signal] = key.Line, chosen
	}
	return nil
}

func overrideOf(signal model.Signal, key, value *yaml.Node) (chosen override, err error) {
	fields := map[string]*yaml.Node{"action": value}
	if value.Kind == yaml.MappingNode {
		if fields, err = fieldsOf(value, "action", "name"); err != nil {
			return chosen, err
		}
	}
	if isEmpty(fields["action"]) {
		return chosen, errorAt(key, "%s has no action: use one of %s", signal, actionNames(signal.Kind))
	}
	if chosen.action, err = actionOf(signal, fields["action"]); err != nil {
		return chosen, err
	}
	switch {
	case !isEmpty(fields["name"]):
		chosen.name, err = nameOf(fields["name"])
	case !InCatalog(signal):
		err = errorAt(key, `%s is not in the catalog (see "gpuwitness xid"): correct it or, if a newer driver has it, write "%d: {action: %s, name: a few words}"`,
			signal, signal.Code, chosen.action)
	}
	return chosen, err
}

func actionOf(signal model.Signal, value *yaml.Node) (model.Action, error) {
	for action := range policyEffects[signal.Kind] {
		if action.String() == word(value) {
			return action, nil
		}
	}
	return 0, errorAt(value, "%s is not an action for %s: use one of %s", describe(value), signal, actionNames(signal.Kind))
}

func actionNames(kind model.FaultKind) string {
	var names []string
	for _, action := range slices.Sorted(maps.Keys(policyEffects[kind])) {
		names = append(names, action.String())
	}
	return strings.Join(names, ", ")
}

// A name goes into Events, where other programs read "key=value" and brackets.
var plainName = regexp.MustCompile(`^[\pL\pN][\pL\pM\pN ,.'/+_-]*$`)

func nameOf(value *yaml.Node) (string, error) {
	name := strings.TrimSpace(value.Value)
	if len(name) > longestName || !plainName.MatchString(name) {
		return "", errorAt(value, "%s cannot be a name: use up to %d letters, digits, spaces and , . ' / + _ -", describe(value), longestName)
	}
	return name, nil
}

// fieldsOf returns the values of a mapping that may have only the given keys.
func fieldsOf(mapping *yaml.Node, keys ...string) (map[string]*yaml.Node, error) {
	allowed := strings.Join(keys, " and ")
	if mapping.Kind != yaml.MappingNode {
		return nil, errorAt(mapping, "found %s where the keys %s belong", describe(mapping), allowed)
	}
	fields, lines := map[string]*yaml.Node{}, map[string]int{}
	for pair := range slices.Chunk(mapping.Content, 2) {
		key := word(pair[0])
		switch {
		case !slices.Contains(keys, key):
			return nil, errorAt(pair[0], "unknown key %s: only %s are allowed here; check its spelling and indentation", describe(pair[0]), allowed)
		case fields[key] != nil:
			return nil, errorAt(pair[0], "%s is already set on line %d: keep one", key, lines[key])
		}
		fields[key], lines[key] = resolve(pair[1]), pair[0].Line
	}
	return fields, nil
}

// word returns a key or an action in the one spelling that is compared.
func word(node *yaml.Node) string {
	return strings.Join(strings.Fields(strings.ToLower(strings.ReplaceAll(node.Value, "_", " "))), "-")
}

func resolve(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

func isEmpty(node *yaml.Node) bool { return node == nil || node.ShortTag() == "!!null" }

func describe(node *yaml.Node) string {
	switch node.Kind {
	case yaml.SequenceNode:
		return "a list"
	case yaml.MappingNode:
		return "a map"
	default:
		return strconv.Quote(plain.Cut(node.Value, 80))
	}
}

func errorAt(node *yaml.Node, format string, values ...any) error {
	return fmt.Errorf("%d: %s", node.Line, fmt.Sprintf(format, values...))
}

var signalSpelling = regexp.MustCompile(`(?i)^\s*(s?xid)?[\s:=_#-]*?0*(\d{1,5})\s*$`)

// ParseSignal reads "79", "Xid 79" or "sxid-20034". A bare number is of the given kind.
func ParseSignal(text string, bare model.FaultKind) (model.Signal, bool) {
	match := signalSpelling.FindStringSubmatch(text)
	if match == nil || match[1] == "" && strings.ContainsAny(text, ":=_#-") {
		return model.Signal{}, false
	}
	signal := model.Signal{Kind: bare}
	if match[1] != "" {
		signal.Kind = model.FaultKind(strings.ToLower(match[1]))
	}
	signal.Code, _ = strconv.Atoi(match[2])
	return signal, signal.Code > 0
}
