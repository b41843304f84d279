package saved

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	"sigs.k8s.io/yaml"
)

const (
	podBody   = `"metadata": {"name": "chat", "namespace": "ml"}, "spec": {"containers": [{"name": "main"}]}, "novelty": [1]`
	eventBody = `"metadata": {"name": "chat.1"}, "involvedObject": {"kind": "Pod", "name": "chat"}, "message": "Hello", "lastTimestamp": "2024-03-01T08:00:00Z"`
	pod       = `{"apiVersion": "v1", "kind": "Pod", ` + podBody + `}`
	event     = `{"apiVersion": "v1", "kind": "Event", ` + eventBody + `}`
	newEvent  = `{"apiVersion": "events.k8s.io/v1", "kind": "Event", "metadata": {"name": "chat.1"}, "regarding": {"kind": "Pod", "name": "chat"}, "note": "Hello", "deprecatedLastTimestamp": "2024-03-01T08:00:00Z"}`
	foreign   = `{"apiVersion": "longhorn.io/v1beta2", "kind": "Node", "metadata": {"name": "n1"}, "status": {"conditions": 7}}`
	list      = `{"apiVersion": "v1", "items": [` + pod + `,` + event + `,` + foreign + `], "kind": "List"}`
)

func asYAML(t *testing.T, json string) string {
	t.Helper()
	text, err := yaml.JSONToYAML([]byte(json))
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func read(text string) (Contents, error) { return Read([]string{"-"}, strings.NewReader(text)) }

func TestObjectsReadAlikeHoweverTheyWereSaved(t *testing.T) {
	utf16 := func(text string) string {
		encoded, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
		return encoded
	}
	otherCase := strings.NewReplacer(`"kind": "Pod", "meta`, `"Kind": "pod", "Meta`, `"List"`, `"LIST"`, "items", "Items", "spec", "SPEC")
	for name, text := range map[string]string{
		"a List":          list,
		"joined JSON":     pod + event + "\n" + foreign,
		"an array":        "[" + pod + "," + event + "]",
		"typed lists":     `{"kind": "PodList", "apiVersion": "v1", "items": [{` + podBody + `}]} {"kind": "EventList", "apiVersion": "v1", "items": [{` + eventBody + `}]}`,
		"no kinds":        `{"items": [{` + podBody + `}, {` + eventBody + `}]}`,
		"a watch":         `{"type": "ADDED", "object": ` + pod + `} {"type": "MODIFIED", "object": ` + pod + `} {"type": "ADDED", "object": ` + event + `}`,
		"events.k8s.io":   pod + newEvent,
		"both Event APIs": pod + event + newEvent,
		"an empty List":   list + `{"kind": "List", "items": null}`,
		"JSON documents":  pod + "\n---\n" + event,
		"a YAML List":     asYAML(t, list),
		"YAML documents":  "# saved\n---\n" + asYAML(t, pod) + "---\n---\n" + asYAML(t, newEvent) + "...\n",
		"blank lines":     "\n\n" + strings.ReplaceAll(asYAML(t, list), "\n", "\n\n"),
		"capital JSON":    otherCase.Replace(list),
		"capital YAML":    asYAML(t, otherCase.Replace(list)),
		"aliases":         "shared: &pod " + pod + "\nkind: List\nitems: [*pod, " + event + "]",
		"indented YAML":   "  " + strings.ReplaceAll(asYAML(t, list), "\n", "\n  "),
		"CRLF and a mark": "\ufeff" + strings.ReplaceAll(asYAML(t, list), "\n", "\r\n"),
		"CR":              strings.ReplaceAll(asYAML(t, pod)+"---\n"+asYAML(t, event), "\n", "\r"),
		"UTF-16 JSON":     utf16(list),
		"UTF-16 YAML":     utf16(asYAML(t, list)),
	} {
		got, err := read(text)
		if err != nil || len(got.Pods) != 1 || len(got.Events) != 1 || len(got.Nodes) != 0 {
			t.Errorf("%s: %d pods, %d Events, %d nodes, error %v", name, len(got.Pods), len(got.Events), len(got.Nodes), err)
			continue
		}
		told := got.Events[0]
		if text := fmt.Sprint(got.Pods[0].Spec.Containers[0].Name, " ", told.InvolvedObject.Name, " ", told.Message, " ", told.LastTimestamp.UTC().Hour()); text != "main chat Hello 8" {
			t.Errorf("%s: got %q", name, text)
		}
	}
}

func TestWhatIsNotObjectsGetsAnErrorThatSaysWhatItIs(t *testing.T) {
	bomb := []byte("a0: &a0 [x, x, x, x, x, x, x, x]\n")
	for i := range 12 {
		bomb = fmt.Appendf(bomb, "a%d: &a%[1]d [%s]\n", i+1, strings.Repeat(fmt.Sprintf("*a%d, ", i), 8))
	}
	for text, want := range map[string]string{
		"Name:         chat\nNamespace:    ml\nPriority:     0\n":                              "kubectl describe",
		"NAME   READY   STATUS\nchat   0/1     Pending\n":                                      "a table",
		"Error from server (NotFound): pods \"chat\" not found\n":                              "an error message from kubectl",
		"\x1f\x8b\x08compressed":                                                               "compressed",
		"Traceback (most recent call last)":                                                    "plain text",
		`{"kind": "Table", "rows": []}`:                                                        "a Table",
		list[:len(list)/2]:                                                                     "cut short",
		list[:60] + "\n":                                                                       "cut short",
		strings.TrimSuffix(asYAML(t, list), "kind: List\n"):                                    "cut short",
		pod + "\n\n{\"kind\": ]}":                                                              "line 3",
		"kind: Pod\nmetadata:\n\tname: chat":                                                   "line 3",
		`{"kind": "Pod", "metadata": {"name": "chat"}, "spec": []}`:                            `the Pod "chat" is malformed: spec`,
		strings.Replace(event, "08:00:00Z", "8am", 1):                                          `one Event has the time "2024-03-01T8am"`,
		asYAML(t, pod) + asYAML(t, event):                                                      "put a line of --- between them",
		"```yaml\n" + asYAML(t, list) + "```\n":                                                "not valid YAML",
		pod + "\n---\nkind: Pod\nmetadata:\n\tname: chat":                                      "line 5",
		pod + "\nWarning: deprecated":                                                          "line 2",
		"{kind: Pod, metadata: {name: a, labels: {cuda: 12.10}}}":                              "wrong type (number): put it in quotes",
		"#" + strings.Repeat(" ", largestYAML):                                                 "64 MiB",
		"a: &a " + strings.Repeat("x", 1<<20) + "\nb: [" + strings.Repeat("*a, ", 1<<16) + "]": "aliases",
		string(bomb): "aliases",
		"&a [*a]":    "aliases",
	} {
		if _, err := read(text); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "standard input") {
			t.Errorf("%.40q: got %v, want %q", text, err, want)
		}
	}
}

func TestFilesAndDirectoriesAreJoinedWithinALimit(t *testing.T) {
	dir := t.TempDir()
	for name, text := range map[string]string{"pod.JSON": pod, "events.yaml": asYAML(t, event), "notes.txt": "hello"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	got, err := Read([]string{dir, "-"}, strings.NewReader(strings.Replace(pod, "ml", "kube-system", 1)))
	if err != nil || len(got.Pods) != 2 || len(got.Events) != 1 || !got.HasAllPods {
		t.Errorf("%d pods, %d Events, all pods %t, error %v", len(got.Pods), len(got.Events), got.HasAllPods, err)
	}
	if err := os.Truncate(filepath.Join(dir, "pod.JSON"), largestFile+1); err != nil {
		t.Fatal(err)
	}
	if _, err := Read([]string{dir}, nil); err == nil || !strings.Contains(err.Error(), "512 MiB") {
		t.Errorf("a file over the limit gives %v", err)
	}
}

func TestALogReadsAlikeHoweverItWasSaved(t *testing.T) {
	const want = "CUDA out of memory"
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(want + "\r\n")
	for _, text := range []string{utf16, "\ufeff" + want, "CUDA\u00a0out\u00a0of memory\n"} {
		if got, err := ReadLog("-", strings.NewReader(text)); got != want || err != nil {
			t.Errorf("%q reads as %q, with the error %v", text, got, err)
		}
	}
}

func FuzzReadFailsOnlyWithAnErrorThatNamesTheFile(f *testing.F) {
	for _, seed := range []string{list, newEvent, "kind: Pod\nmetadata: {<<: [a], ? [x] : y}\n", "items: 3", "[null, [], 1]"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if _, err := read(text); err != nil && !strings.HasPrefix(err.Error(), "cannot read standard input: ") {
			t.Errorf("%q gives %v", text, err)
		}
	})
}
