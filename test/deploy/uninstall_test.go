//go:build deploy

package deploy

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

// refusingKubectl lists one marked pod, cannot patch it, and then finds $FOUND.
const refusingKubectl = `#!/bin/sh
case "$*" in
  "get pods --all-namespaces --output go-template"*) echo "ml trainer gpuwitness.io/GPUFault" ;;
  "patch pod/trainer "*) exit 1 ;;
  "get pod/trainer "*) printf %s "$FOUND" ;;
  "delete leases "*) echo "No resources found" ;;
esac
`

func TestUninstallFailsOnlyForAPodThatIsStillThere(t *testing.T) {
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "kubectl"), []byte(refusingKubectl), 0o700); err != nil {
		t.Fatal(err)
	}
	for found, want := range map[string]string{
		"":            "no taint, condition or Lease of gpuwitness is left",
		"pod/trainer": "uninstall: cannot remove the condition gpuwitness.io/GPUFault from pod/trainer",
	} {
		cmd := exec.CommandContext(t.Context(), "../../deploy/uninstall.sh")
		cmd.Env = []string{"PATH=" + dir + ":" + os.Getenv("PATH"), "FOUND=" + found}
		output, err := cmd.CombinedOutput()
		if strings.TrimSpace(string(output)) != want || (err == nil) != (found == "") {
			t.Errorf("finding %q, it ends with %v and says:\n%s", found, err, output)
		}
	}
}

// recordingKubectl finds nothing, and notes what it was asked in $ASKED.
const recordingKubectl = `#!/bin/sh
echo "$*" >>"$ASKED"
`

func TestUninstallAndConfinementKnowEachTaintAndCondition(t *testing.T) {
	dir := t.TempDir()
	noError(t, os.WriteFile(filepath.Join(dir, "kubectl"), []byte(recordingKubectl), 0o700))
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	t.Setenv("ASKED", filepath.Join(dir, "asked"))
	runIn(t, checkout, "deploy/uninstall.sh")
	asked, manifest := textOf(t, dir, "asked"), textOf(t, checkout, "deploy/gpuwitness.yaml")
	for _, name := range append([]string{api.NodeGPUProblem, api.NodePluginProblem, api.NodeGPUDegraded, api.NodeNetworkProblem}, api.Taints...) {
		if quoted := `"` + name + `"`; !strings.Contains(asked, quoted) || !strings.Contains(manifest, quoted) {
			t.Errorf("uninstall.sh does not look for %s, or the policies do not allow it", name)
		}
	}
}
