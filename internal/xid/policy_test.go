package xid

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

func loadText(t *testing.T, text string) (Policy, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "policy.yaml")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return LoadPolicy(path)
}

func mustLoad(t *testing.T, text string) Policy {
	t.Helper()
	policy, err := loadText(t, text)
	if err != nil {
		t.Fatal(err)
	}
	return policy
}

const cleanPolicy = `xids:
  109: restart-application
  200:
    action: reset-gpu
    name: new fault
sxids:
  20034: reboot-node
`

func TestAPolicyReadsAlikeHoweverItWasSaved(t *testing.T) {
	utf16 := func(order unicode.Endianness) string {
		text, err := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(cleanPolicy)
		if err != nil {
			t.Fatal(err)
		}
		return text
	}
	want := Policy{overrides: map[model.Signal]override{
		{Kind: model.Xid, Code: 109}:    {action: model.RestartApplication},
		{Kind: model.Xid, Code: 200}:    {action: model.ResetGPU, name: "new fault"},
		{Kind: model.SXid, Code: 20034}: {action: model.RebootNode},
	}}
	for name, text := range map[string]string{
		"clean":           cleanPolicy,
		"CRLF":            strings.ReplaceAll(cleanPolicy, "\n", "\r\n"),
		"CR":              strings.ReplaceAll(cleanPolicy, "\n", "\r"),
		"BOM":             "\ufeff" + cleanPolicy,
		"UTF-16LE":        utf16(unicode.LittleEndian),
		"UTF-16BE":        utf16(unicode.BigEndian),
		"Latin-1 comment": "# r\xe9glages\n" + cleanPolicy,
		"no-break spaces": strings.ReplaceAll(cleanPolicy, "  ", "\u00a0\u00a0"),
		"blank lines":     "\n" + strings.ReplaceAll(cleanPolicy, "\n", "  \n\n"),
		"document marks":  "---\n" + cleanPolicy + "---\n",
		"other spellings": "SXids: {'20034': Reboot Node}\nXIDS:\n  Xid 109: RESTART_APPLICATION\n  \"0200\": {Name: new fault, Action: reset_gpu}",
		"JSON":            `{"xids": {"109": "restart-application", "200": {"action": "reset-gpu", "name": "new fault"}}, "sxids": {"20034": "reboot-node"}}`,
	} {
		if got, err := loadText(t, text); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %v, %v", name, got, err)
		}
	}
}

func TestAnEmptyPolicyOverridesNothing(t *testing.T) {
	for _, text := range []string{"", "\n", "\ufeff", "# nothing yet\n", "---\n", "{}", "xids:\nsxids: {}\n"} {
		if policy := mustLoad(t, text); len(policy.overrides) > 0 {
			t.Errorf("%q overrides %v", text, policy.overrides)
		}
	}
}

func TestANameMayBeInAnyLanguage(t *testing.T) {
	for _, name := range []string{"d\u00e9faut", "de\u0301faut", "\u6545\u969c 7"} {
		if got := mustLoad(t, "xids: {13: {action: none, name: "+name+"}}").overrides[xidOf(13)].name; got != name {
			t.Errorf("%q is read as %q", name, got)
		}
	}
}

func TestAMistakeInAPolicyIsNamedWithItsLine(t *testing.T) {
	for text, want := range map[string]string{
		"\nxid:\n  13: none":                          `2: unknown key "xid": only xids and sxids`,
		"xids:\n13: none":                             `2: unknown key "13"`,
		"xids:\nXIDS:":                                `2: xids is already set on line 1`,
		"- 13":                                        `1: a list does not belong here`,
		"xids:\n  - 13: none":                         `2: a list does not belong here`,
		"xids:\n  13:none":                            `2: "13:none" does not belong here`,
		"xids:\n  thirteen: none":                     `2: "thirteen" is not a code`,
		"xids:\n  -13: none":                          `2: "-13" is not a code`,
		"xids:\n  0: none":                            `2: "0" is not a code`,
		"xids:\n  13.5: none":                         `2: "13.5" is not a code`,
		"xids:\n  SXid 20034: none":                   `2: "SXid 20034" is not a code`,
		"xids:\n  13: none\n  '013': watch":           `3: Xid 13 is already set on line 2`,
		"xids:\r\n\r\n  13: explode":                  `3: "explode" is not an action for Xid 13: use one of none, watch, restart-application,`,
		"xids:\n  13: none\n  13: watch":              `3: 13 is already set on line 2`,
		"xids:\n  13: {action: none, ACTION: watch}":  `2: action is already set on line 2`,
		"xids:\n  13: [none]":                         `2: a list does not belong here`,
		"xids:\n  13:":                                `2: Xid 13 has no action`,
		"xids:\n  13: {name: trap}":                   `2: Xid 13 has no action`,
		"xids:\n  13:\n    action: none\n    why: x":  `4: unknown key "why": only action and name`,
		"xids:\n  999: none":                          `2: Xid 999 is not in the catalog`,
		"sxids:\n  79: none":                          `2: SXid 79 is not in the catalog`,
		"sxids:\n  20034: restart-application":        `2: "restart-application" is not an action for SXid 20034`,
		"xids:\n  13: {action: none, name: a xid=7}":  `2: "a xid=7" cannot be a name`,
		"xids:\n  13: {action: none, name: \"a\\e\"}": `2: "a\x1b" cannot be a name`,
		"xids:\n  13: {action: none, name: [a]}":      `2: a list does not belong here`,
		"xids:\n\t13: none":                           `2: not valid YAML`,
		"xids:\n---\nsxids:":                          `2: a second YAML document`,
		"xids: &a\n  13: *a":                          `2: unknown key "13"`,

		"xids:\n  13: {action: none, name: " + strings.Repeat("a", 61) + "}": `2: "aaaa`,
	} {
		_, err := loadText(t, text)
		if err == nil || !strings.Contains(err.Error(), "policy.yaml:"+want) || strings.Contains(err.Error(), "\n") {
			t.Errorf("%q: got %v, want policy.yaml:%s", text, err, want)
		}
	}
}

func TestAPathThatHoldsNoPolicyIsRefused(t *testing.T) {
	dir := t.TempDir()
	huge := filepath.Join(dir, "huge")
	if err := os.WriteFile(huge, []byte(strings.Repeat("#\n", largestPolicy)), 0o600); err != nil {
		t.Fatal(err)
	}
	repeats := filepath.Join(dir, "repeats")
	if err := os.WriteFile(repeats, []byte(strings.Repeat("a: b\n", maxPolicyKeys+1)), 0o600); err != nil {
		t.Fatal(err)
	}
	for path, want := range map[string]string{
		dir: "is a directory", dir + "/none": "no such file", huge: "larger than 256 KiB", repeats: "more than 2000 keys",
	} {
		if _, err := LoadPolicy(path); err == nil || !strings.Contains(err.Error(), path+": ") || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", path, err, want)
		}
	}
}

func TestAPolicyHasTheLastWord(t *testing.T) {
	policy := mustLoad(t, `
xids:
  13: &quiet none
  48: *quiet
  31: reset-gpu
  94: restart-application
  109: restart-application
  154: reset-gpu
  200: {action: replace-gpu, name: new fault}
sxids:
  20034: reboot-node
  12020: inspect-switch
  12028: reset-gpu
`)
	for line, want := range map[string]string{
		xidLine(13, "Graphics Exception"):                           "nobody healthy none",
		xidLine(48, "An uncorrectable double bit error"):            "nobody healthy none",
		xidLine(31, "Ch 00000008"):                                  "all-holders failed reset-gpu",
		xidLine(43, "Ch 00000008"):                                  "culprit healthy restart-application",
		xidLine(94, "Contained: SM (0x1). RST: Yes, D-RST: No"):     "one-process healthy restart-application",
		xidLine(109, "Ch 00000008"):                                 "culprit healthy restart-application",
		xidLine(154, "changed from 0x0 (None) to 0x1 (Reset)"):      "all-holders failed reset-gpu",
		xidLine(200, "who knows"):                                   "all-holders failed replace-gpu",
		sxidLine(20034, "Fatal, Link 3 LTSSM Fault Up"):             "all-gpus failed reboot-node",
		sxidLine(12020, "Fatal, Link 3 egress sequence ID error"):   "nobody healthy inspect-switch",
		sxidLine(12028, "Non-fatal, Link 3 egress non-posted PRIV"): "all-holders failed reset-gpu",
	} {
		if got := verdictOf(policy.Diagnose(mustParse(t, line), "")); got != want {
			t.Errorf("%s\n got %s\nwant %s", line, got, want)
		}
	}
	if got := policy.Diagnose(mustParse(t, xidLine(200, "")), "").Title(); got != "Xid 200 (new fault)" {
		t.Errorf("the named code is called %q", got)
	}
}
