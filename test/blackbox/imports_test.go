package blackbox

import (
	"os/exec"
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

func TestImportsPointInwards(t *testing.T) {
	for pkg, allowed := range map[string][]string{
		"internal/model":  nil,
		"internal/record": {"internal/model"},
		"internal/xid":    {"internal/model", "internal/plain", "internal/textfile"},
		"internal/health": {"internal/model", "internal/plain", "internal/record", "internal/xid"},
		"internal/api":    {"internal/model", "internal/plain"},
		"podresources":    {"internal/model", "internal/clock"},
	} {
		for _, imported := range goList(t, pkg, "Imports") {
			if ours, ok := strings.CutPrefix(imported, module); ok && !slices.Contains(allowed, ours) {
				t.Errorf("%s imports %s", pkg, ours)
			}
		}
	}
}

func TestHealthDoesNoIO(t *testing.T) {
	for _, imported := range goList(t, "internal/health", "Imports") {
		if imported == "net/netip" {
			continue // values only
		}
		if root, _, _ := strings.Cut(imported, "/"); slices.Contains([]string{"os", "net", "io", "log", "syscall", "sync", "golang.org"}, root) {
			t.Errorf("internal/health imports %s", imported)
		}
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
