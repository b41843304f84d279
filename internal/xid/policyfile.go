package xid

import (
	"cmp"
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
	maxPolicyKeys = 2000  // the library compares every key of a map with every other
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
	text, err := io.ReadAll(textfile.Decode(limited))
	if limited.N == 0 {
		return "", fmt.Errorf("it is larger than %d KiB, which no policy needs: check the path", largestPolicy>>10)
	}
	if strings.Count(string(text), ":") > maxPolicyKeys {
		return "", fmt.Errorf("it has more than %d keys, which no policy needs: check the path", maxPolicyKeys)
	}
	// A comment may be in a Windows code page, and text from a web page is
	// indented with no-break spaces.
	return strings.ReplaceAll(strings.ToValidUTF8(string(text), "\ufffd"), "\u00a0", " "), err
}

type policyFile struct {
	Xids  map[scalar]policyRule `yaml:"xids"`
	SXids map[scalar]policyRule `yaml:"sxids"`
}

// A policyRule is written as an action alone, or as a map.
type policyRule struct {
	Action scalar `yaml:"action"`
	Name   scalar `yaml:"name"`
}

// UnmarshalYAML has the library's older signature, the only one that still refuses unknown keys.
func (r *policyRule) UnmarshalYAML(unmarshal func(any) error) error {
	if unmarshal(&r.Action) == nil {
		return nil
	}
	type ruleMap policyRule // without this method
	return unmarshal((*ruleMap)(r))
}

// A scalar is a YAML value with its line, for error messages.
type scalar struct {
	text string
	line int
}

func (s *scalar) UnmarshalYAML(node *yaml.Node) error {
	s.line = node.Line
	return node.Decode(&s.text)
}

func (s scalar) String() string { return strconv.Quote(plain.Cut(s.text, 80)) }

// Keys may be in any letter case, but the library matches them exactly.
var policyKey = regexp.MustCompile(`(?i)\b(s?xids|action|name)["']?\s*:`)

func parsePolicy(text string) (Policy, error) {
	file, err := unmarshalPolicy(policyKey.ReplaceAllStringFunc(text, strings.ToLower))
	if err != nil {
		return Policy{}, err
	}
	policy := Policy{overrides: map[model.Signal]override{}}
	return policy, cmp.Or(policy.addRules(model.Xid, file.Xids), policy.addRules(model.SXid, file.SXids))
}

// unmarshalPolicy decodes the first YAML document that is not empty, and refuses a second.
func unmarshalPolicy(text string) (file policyFile, err error) {
	decoder := yaml.NewDecoder(strings.NewReader(text))
	decoder.KnownFields(true)
	var first *policyFile
	for first == nil && err == nil {
		err = decoder.Decode(&first)
	}
	for err == nil {
		file = *first
		var next yaml.Node
		if err = decoder.Decode(&next); err == nil && next.Content[0].ShortTag() != "!!null" {
			return file, fmt.Errorf("%d: a second YAML document starts here: remove the --- and merge the two", next.Line)
		}
	}
	if errors.Is(err, io.EOF) {
		return file, nil
	}
	return file, explainYAMLError(err)
}

const entryHint = `write entries as "109: reset-gpu" under xids or sxids, indented with spaces`

// yamlErrorLine finds the first error's line and cause.
var yamlErrorLine = regexp.MustCompile(`^(?:yaml: )?(?:unmarshal errors:\s+)?(?:line (\d+): )?(.*)`)

// yamlCauses rewords the library's messages, which name Go types. The first match is used.
var yamlCauses = []struct{ pattern, cause string }{
	{`^field (.*) not found in type .*policyFile$`, `unknown key "$1": only xids and sxids are allowed here; check its spelling and indentation`},
	{`^field (.*) not found in type .*`, `unknown key "$1": only action and name are allowed here; check its spelling and indentation`},
	{`^mapping key "(.*)" already defined at line (\d+)$`, `$1 is already set on line $2: keep one`},
	{`^cannot unmarshal !!seq.*`, `a list does not belong here: ` + entryHint},
	{`^cannot unmarshal !!map.*`, `a map does not belong here: ` + entryHint},
	{"^cannot unmarshal \\S+ `(.*)` into .*", `"$1" does not belong here: ` + entryHint},
}

func explainYAMLError(err error) error {
	match := yamlErrorLine.FindStringSubmatch(err.Error())
	line, cause := cmp.Or(match[1], "1"), match[2] // the library leaves the first line unnumbered
	for _, known := range yamlCauses {
		if pattern := regexp.MustCompile(known.pattern); pattern.MatchString(cause) {
			return fmt.Errorf("%s: %s", line, plain.Cut(plain.Line(pattern.ReplaceAllString(cause, known.cause)), 240))
		}
	}
	return fmt.Errorf("%s: not valid YAML (%s): %s", line, plain.Line(cause), entryHint)
}

func (p Policy) addRules(kind model.FaultKind, rules map[scalar]policyRule) error {
	byLine := func(a, b scalar) int { return cmp.Or(a.line-b.line, strings.Compare(a.text, b.text)) }
	lines := map[model.Signal]int{}
	for _, code := range slices.SortedFunc(maps.Keys(rules), byLine) {
		signal, ok := ParseSignal(code.text, kind)
		if !ok || signal.Kind != kind {
			return fmt.Errorf("%d: %s is not a code: under %ss, use a number from 1 to %d", code.line, code, kind, highestCode)
		}
		if first, isRepeat := lines[signal]; isRepeat {
			return fmt.Errorf("%d: %s is already set on line %d: keep one", code.line, signal, first)
		}
		chosen, err := rules[code].validate(signal, code.line)
		if err != nil {
			return err
		}
		lines[signal], p.overrides[signal] = code.line, chosen
	}
	return nil
}

// A name goes into Events, where other programs read "key=value" and brackets.
var plainName = regexp.MustCompile(`^[\pL\pN][\pL\pM\pN ,.'/+_-]*$`)

func (r policyRule) validate(signal model.Signal, line int) (override, error) {
	action, isAction := parseAction(r.Action.text, signal.Kind)
	name, hasName := strings.TrimSpace(r.Name.text), r.Name != scalar{}
	switch {
	case r.Action.text == "":
		return override{}, fmt.Errorf("%d: %s has no action: use one of %s", line, signal, actionNames(signal.Kind))
	case !isAction:
		return override{}, fmt.Errorf("%d: %s is not an action for %s: use one of %s", r.Action.line, r.Action, signal, actionNames(signal.Kind))
	case hasName && (len(name) > longestName || !plainName.MatchString(name)):
		return override{}, fmt.Errorf("%d: %s cannot be a name: use up to %d letters, digits, spaces and , . ' / + _ -",
			r.Name.line, r.Name, longestName)
	case !hasName && !InCatalog(signal):
		return override{}, fmt.Errorf(`%d: %s is not in the catalog (see "gpuwitness xid"): correct it or, if a newer driver has it, `+
			`write "%d: {action: %s, name: a few words}"`, line, signal, signal.Code, action)
	}
	return override{action: action, name: name}, nil
}

// parseAction accepts any letter case, and "_" or a space for "-".
func parseAction(text string, kind model.FaultKind) (model.Action, bool) {
	name := strings.Join(strings.Fields(strings.ToLower(strings.ReplaceAll(text, "_", " "))), "-")
	for action := range policyEffects[kind] {
		if action.String() == name {
			return action, true
		}
	}
	return 0, false
}

func actionNames(kind model.FaultKind) string {
	var names []string
	for _, action := range slices.Sorted(maps.Keys(policyEffects[kind])) {
		names = append(names, action.String())
	}
	return strings.Join(names, ", ")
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
