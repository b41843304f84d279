package simulation

import (
	"encoding/json"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

var oldFaults = flag.Bool("old-faults", false, "put old faults back into the agent, and see that the stories find each")

// Each is a way in which gpuwitness once was wrong, as an edit of today's source.
var oldFaultEdits = map[string]struct{ file, right, wrong, symptom string }{
	"a caller's pid convicts": {
		"internal/xid/channel.go", "	return false\n}", "	return fault.PID != 0 && fault.Code != FirmwareTimeout\n}", "an innocent run",
	},
	"the only holder is charged when nobody was watching": {
		"internal/health/onlyuser.go", "case !a.watched, ", "case ", "an innocent run",
	},
	"a contained memory error fails every tenant": {
		"internal/health/context.go", "case xid.MayBeContained(v.fault):", "case false:", "an innocent run",
	},
	"one firmware timeout is fatal": {
		"internal/health/context.go", "case code == xid.FirmwareTimeout &&", "case false &&", "an innocent run",
	},
	"a container is failed for its sibling's GPU": {
		"internal/health/dra.go", "if !id.IsDRA() {", "if true {", "an innocent run",
	},
	"each line of a dead GPU restarts its holder": {
		"internal/health/faults.go", "!g.isRepeat(v.cause, v.fault.Window)", "!g.damage.has(fellOffBus)", "failed twice",
	},
	"the loss of a GPU that had failed hits nobody": {
		"internal/health/wholegpu.go", "case isRecent && known.cause.Signal == cause.Signal:", "case is == xid.OffTheBus:", "a fault was lost",
	},
}

func TestStoriesFindOldFaults(t *testing.T) {
	for name, edit := range oldFaultEdits {
		t.Run(name, func(t *testing.T) {
			path, err := filepath.Abs(filepath.Join("..", "..", edit.file))
			if err != nil {
				t.Fatal(err)
			}
			source, err := os.ReadFile(path)
			if err != nil || strings.Count(string(source), edit.right) != 1 {
				t.Fatalf("%s must hold %q once, so rewrite this edit: %v", edit.file, edit.right, err)
			}
			if !*oldFaults {
				t.Skip("it compiles the agent again: give -old-faults")
			}
			overlay := overlayOf(t, path, strings.Replace(string(source), edit.right, edit.wrong, 1))

			said, _ := exec.CommandContext(t.Context(), "go", "test", "-overlay", overlay, "-vet=off", ".",
				"-run", "^TestStories$", "-stories", "100000", "-most-wrong", "2").CombinedOutput()

			_, story, isFound := strings.Cut(string(said), edit.symptom)
			if !isFound {
				t.Fatalf("no story says %q:\n%s", edit.symptom, said)
			}
			t.Log(edit.symptom + strings.Join(strings.SplitN(story, "\n", 3)[:2], "\n"))
		})
	}
}

// overlayOf returns a file that has the go command compile text in place of path.
func overlayOf(t *testing.T, path, text string) string {
	t.Helper()
	edited, overlay := filepath.Join(t.TempDir(), "edited.go"), filepath.Join(t.TempDir(), "overlay.json")
	replacements, err := json.Marshal(map[string]map[string]string{"Replace": {path: edited}})
	if err != nil {
		t.Fatal(err)
	}
	for name, content := range map[string][]byte{edited: []byte(text), overlay: replacements} {
		if err := os.WriteFile(name, content, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return overlay
}
