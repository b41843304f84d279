package main

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpuwitness/gpuwitness/test/fakecluster"
)

const soundCluster = "../../internal/diagnose/audit/testdata/sound.yaml"

func TestAuditsExitStatusSuitsCI(t *testing.T) {
	sound, err := os.ReadFile(soundCluster)
	if err != nil {
		t.Fatal(err)
	}
	untainted := strings.Replace(string(sound), "{key: nvidia.com/gpu, value: present, effect: NoSchedule}", "", 1)
	const onlyANode = "{apiVersion: v1, kind: Node, metadata: {name: a}}"
	for _, c := range []struct {
		objects, flags, words string
		status                int
	}{
		{string(sound), "", "nothing found", 0},
		{untainted, "", "kubectl taint node gpu-1", 2},
		{untainted, "-o json", `"check": "untainted-gpu-node"`, 2},
		{untainted, "--threshold error", "1 warning", 0},
		{untainted, "--skip untainted-gpu-node", "nothing found", 0},
		{untainted, "-n ml", "in namespace ml, and not the nodes", 0},
		{onlyANode, "", "the file does not have pods", 3},
	} {
		file := filepath.Join(t.TempDir(), "saved.yaml")
		if err := os.WriteFile(file, []byte(c.objects), 0o600); err != nil {
			t.Fatal(err)
		}
		var output bytes.Buffer
		status := execute(t.Context(), append([]string{"audit", "-f", file}, strings.Fields(c.flags)...), &output, &output)
		if status != c.status || !strings.Contains(output.String(), c.words) {
			t.Errorf("%q: want status %d and %q, got %d:\n%s", c.flags, c.status, c.words, status, &output)
		}
	}
}

func TestAMistakeInAnAuditsFlagsNeverPasses(t *testing.T) {
	wantOneError(t, `namespace "mll"`, "audit", "-f", soundCluster, "-n", "mll")
	wantOneError(t, `"no-probes" is not a check`, "audit", "-f", soundCluster, "--skip", "no-probes")
	wantOneError(t, `"fatal" is not a severity`, "audit", "-f", soundCluster, "--threshold", "fatal")
}

func TestAnAuditSaysWhatItMayNotRead(t *testing.T) {
	c := fakecluster.Start(t)
	c.Forbids = func(r fakecluster.Request) bool { return r.Resource == "daemonsets" }
	var output bytes.Buffer
	status := execute(t.Context(), append([]string{"audit"}, c.Flags()...), &output, &output)
	if got := output.String(); status != 3 || !strings.Contains(got, "could not read daemonsets: forbidden") || strings.Count(got, "INCOMPLETE") != 1 {
		t.Errorf("want status 3 and only the DaemonSets missing, got %d:\n%s", status, got)
	}
}
