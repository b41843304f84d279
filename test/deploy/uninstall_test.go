//go:build deploy

package deploy

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// refusingKubectl lists one marked pod, cannot patch it, and then finds $FOUND.
const refusingKubectl = `#!/bin/sh
case "$*" in
  "get pods --all-namespaces --output go-template"*) echo "ml trainer" ;;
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
