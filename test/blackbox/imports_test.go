package blackbox

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/gpuwitness/gpuwitness/"

// goList returns one field of a package, such as its imports or all its dependencies.
func goList(t *testing.T, pkg, field string) []string {
	t.Helper()
	listed, err := exec.CommandContext(t.Context(), "go", "list", "-f", `{{join .`+field+` " "}}`, module+pkg).Output()
	if err != nil {
		t.Fatal(err)
	}
	return strings.Fields(string(listed))
}

// mayImport says which of our packages each part of the tree may import, besides its own and the basics.
// A name stands for all the packages below it too, and the longest name that matches applies.
var mayImport = map[string][]string{
	"internal/model":      nil,
	"internal/plain":      nil,
	"internal/version":    nil,
	"internal/textfile":   nil,
	"internal/clock":      nil,
	"internal/pace":       {"internal/clock"},
	"internal/record":     nil,
	"internal/api":        nil,
	"internal/budget":     {"internal/api"},
	"internal/controller": {"internal/api", "internal/budget", "internal/textfile"},
	"internal/xid":        {"internal/textfile"},
	"internal/health":     {"internal/record", "internal/xid"},
	"internal/scan":       {"internal/health", "internal/textfile", "internal/xid"},
	"internal/display":    {"internal/api", "internal/scan", "internal/xid"},
	"internal/diagnose":   {"internal/api", "internal/inject/wiring", "internal/textfile", "internal/xid"},
	"internal/inject":     {"internal/api", "internal/diagnose/capacity", "internal/textfile"},

	// Sources know nothing of what is made of their observations.
	"internal/source": {"internal/clock", "internal/pace", "internal/xid"},
	"nvml":            {"internal/clock", "internal/pace"},
	"podresources":    {"internal/clock", "internal/pace"},
	"probe":           nil,

	// Only the agent's own package puts the sources together with the rest.
	"agent": {
		"internal/api", "internal/budget", "internal/clock", "internal/health", "internal/pace", "internal/record", "internal/source", "internal/xid",
		"nvml", "podresources",
	},
	"agent/internal": {
		"internal/api", "internal/budget", "internal/clock", "internal/display", "internal/health", "internal/inject/wiring",
		"internal/pace", "internal/record", "internal/textfile", "probe",
	},
	"cmd": {"agent", "internal", "nvml", "probe"},
}

var basics = []string{"internal/model", "internal/plain", "internal/version"}

func isUnder(pkg, dir string) bool { return pkg == dir || strings.HasPrefix(pkg, dir+"/") }

func TestImportsPointInwards(t *testing.T) {
	listed, err := exec.CommandContext(t.Context(), "go", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, module+"...").Output()
	if err != nil {
		t.Fatal(err)
	}
	for line := range strings.Lines(string(listed)) {
		names := strings.Fields(line)
		pkg := strings.TrimPrefix(names[0], module)
		if isUnder(pkg, "test") {
			continue
		}
		part := ""
		for dir := range mayImport {
			if isUnder(pkg, dir) && len(dir) > len(part) {
				part = dir
			}
		}
		allowed := slices.Concat(mayImport[part], basics, []string{part})
		if part == "internal/model" {
			allowed = nil
		}
		for _, imported := range names[1:] {
			ours, isOurs := strings.CutPrefix(imported, module)
			switch {
			case !isOurs:
			case part == "":
				t.Errorf("%s imports %s, and has no entry in mayImport", pkg, ours)
			case part == "cmd" && isUnder(ours, "cmd"):
				t.Errorf("%s imports %s: cmd holds only flags and wiring", pkg, ours)
			case !slices.ContainsFunc(allowed, func(dir string) bool { return isUnder(ours, dir) }):
				t.Errorf("%s imports %s", pkg, ours)
			}
		}
	}
}

func TestHealthDoesNoIO(t *testing.T) {
	impure := []string{"os", "net", "io", "log", "syscall", "sync", "math/rand", "crypto/rand", "golang.org"}
	for _, imported := range goList(t, "internal/health/...", "Imports") {
		isImpure := slices.ContainsFunc(impure, func(dir string) bool { return isUnder(imported, dir) })
		if isImpure && imported != "net/netip" { // which has only values
			t.Errorf("internal/health imports %s", imported)
		}
	}
}

// The simulation can replay a seed only because health is told the time.
func TestHealthReadsNoClock(t *testing.T) {
	readsClock := regexp.MustCompile(`\btime\.(Now|Since|Until|After|AfterFunc|Sleep|Tick|NewTimer|NewTicker)\b`)
	err := filepath.WalkDir("../../internal/health", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || filepath.Ext(path) != ".go" || strings.HasSuffix(path, "_test.go") {
			return err
		}
		text, err := os.ReadFile(path)
		if call := readsClock.Find(text); call != nil {
			t.Errorf("%s uses %s", path, call)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}

func TestProgramsLinkOnlyWhatTheyNeed(t *testing.T) {
	for program, banned := range map[string][]string{
		"cmd/gpuwitness":         {"github.com/NVIDIA/", "k8s.io/client-go/kubernetes", module + "test/"},
		"cmd/gpuwitness-probe":   {"github.com/NVIDIA/", "k8s.io/", "google.golang.org/", "github.com/spf13/", module + "test/"},
		"cmd/kubectl-gpuwitness": {"github.com/NVIDIA/", module + "agent", module + "nvml", module + "test/"},
		"cmd/gpuwitness-driver":  {"k8s.io/", "google.golang.org/", module + "test/"},
	} {
		for _, dependency := range goList(t, program, "Deps") {
			if slices.ContainsFunc(banned, func(prefix string) bool { return strings.HasPrefix(dependency, prefix) }) {
				t.Errorf("%s links %s", program, dependency)
			}
		}
	}
}
