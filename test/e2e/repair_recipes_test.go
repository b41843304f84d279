//go:build e2e

package e2e

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/gpuwitness/gpuwitness/internal/controller/repair"
)

const recipesDir = "../../deploy/recipes/repair/"

func (shop) testRecipes(t *testing.T) {
	t.Parallel()
	_ = create(`{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "` + agentNamespace + `"}}`) // an earlier test may have
	jobs, _ := filepath.Glob(recipesDir + "*-job.yaml")
	if len(jobs) == 0 {
		t.Fatal(recipesDir, "has no Job")
	}
	for _, path := range jobs {
		kubectl(t, "create", "--dry-run=server", "--validate=strict", "-n", agentNamespace, "-f", path)
		if _, err := (repair.Config{Mode: "on", Budget: "1", ResetJob: path}).Load(agentNamespace); err != nil {
			t.Error(err)
		}
	}

	const pause, elsewhere, onlyLabels = `{"metadata": {"labels": {"nvidia.com/gpu.deploy.dcgm": "paused"}}}`, "only on the node where", "only the labels"
	wantRecipeRights(t, "reset-rights.yaml", "gpuwitness-reset", []tokenWrite{
		{"patch node spare", pause, ""},
		{"patch node " + lyingNode, pause, elsewhere},
		{"patch node spare", `{"metadata": {"labels": {"pool": "system"}}}`, onlyLabels},
		{"patch node spare", `{"spec": {"unschedulable": true}}`, onlyLabels},
	})
	wantRecipeRights(t, "karpenter-rights.yaml", "gpuwitness-replace", []tokenWrite{
		{"delete node spare", "", ""},
		{"delete node " + lyingNode, "", elsewhere},
	})
}

// wantRecipeRights tries the token of a Job's pod on the node spare.
func wantRecipeRights(t *testing.T, file, account string, writes []tokenWrite) {
	t.Helper()
	rights, err := os.ReadFile(recipesDir + file)
	must(t, err)
	createForTest(t, string(rights))
	kubeconfig := boundKubeconfig(t, agentNamespace, account, "spare")
	for _, write := range writes {
		waitFor(t, "the API server's answer", func() error { return write.try(kubeconfig) })
	}
}
