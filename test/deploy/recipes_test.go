//go:build deploy

package deploy

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	batchv1 "k8s.io/api/batch/v1"

	"github.com/gpuwitness/gpuwitness/test/await"
)

// standIns are all that a recipe's script can run but for text tools. Those that
// give a verdict print $SAYS and exit with $STATUS, and the others note their work.
var standIns = map[string]string{
	"dcgmi": `echo "$SAYS"; exit $STATUS`, "all_reduce_perf": `echo "$SAYS"; exit $STATUS`,
	"chroot":     `case "$*" in *--gpu-reset*) echo "$SAYS"; exit $STATUS ;; *persistence_mode*) echo Enabled ;; *-pm*) echo "$*" >>"$DONE" ;; esac`,
	"curl":       `case "$*" in *GET*) echo "$NODE" ;; *) echo "$*" >>"$DONE" ;; esac`,
	"nvidia-smi": `case "$*" in -L) echo "GPU 0: H100" ;; *) echo 4 ;; esac`,
	"pkill":      `echo "pkill $*" >>"$DONE"`,
	"cat":        "", "mount": "", "sleep": "", "nv-hostengine": "",
}

func recipeScript(t *testing.T, name string) *exec.Cmd {
	t.Helper()
	job := parseAs[batchv1.Job](t, textOf(t, checkout, "deploy/recipes/repair", name+"-job.yaml"))
	return exec.CommandContext(t.Context(), "sh", "-c", job.Spec.Template.Spec.Containers[0].Args[0])
}

// runRecipe returns the exit status of a Job's script, and what it did.
func runRecipe(t *testing.T, name string, env ...string) (status int, done string) {
	t.Helper()
	dir := t.TempDir()
	for program, script := range standIns {
		noError(t, os.WriteFile(filepath.Join(dir, program), []byte("#!/bin/sh\n"+script+"\n"), 0o700))
	}
	for _, tool := range []string{"grep", "sed", "cut", "seq"} {
		path, err := exec.LookPath(tool)
		noError(t, err)
		noError(t, os.Symlink(path, filepath.Join(dir, tool)))
	}
	noError(t, os.WriteFile(filepath.Join(dir, "done"), nil, 0o600))
	cmd := recipeScript(t, name)
	cmd.Env = append([]string{"PATH=" + dir, "DONE=" + filepath.Join(dir, "done"), "NODE_NAME=a", "GPU_UUID=GPU-1"}, env...)
	output, _ := cmd.CombinedOutput() // its status is the result
	t.Logf("%s with %q says: %s", name, env, output)
	return cmd.ProcessState.ExitCode(), textOf(t, dir, "done")
}

// The outputs have the shapes of DCGM's dcgmi/Diag.cpp, and of nccl-tests' src/common.cu.
func TestAnAcceptanceRecipeGivesAVerdictOnlyIfItsTestDid(t *testing.T) {
	const deployment, hardware = "|--- Deployment ---|\n| software | ", "\n+--- Hardware ---+\n| memory | "
	for _, c := range []struct {
		recipe, status, says string
		want                 int
	}{
		{"dcgm", "0", deployment + "Pass" + hardware + "Pass", 0},
		{"dcgm", "0", deployment + "Pass" + hardware + "Skip", 75},
		{"dcgm", "226", deployment + "Pass" + hardware + "Fail", 1},
		{"dcgm", "226", deployment + "Fail" + hardware + "Skip", 75},
		{"dcgm", "226", "Error: Failed to start", 75},
		{"dcgm", "205", deployment + "Fail", 1},
		{"dcgm", "235", "Error: no connection", 75},
		{"nccl", "0", "# Out of bounds values : 0 OK\n# Avg bus bandwidth    : 470 OK", 0},
		{"nccl", "1", "# Out of bounds values : 0 OK\n# Avg bus bandwidth    : 90 FAILED", 1},
		{"nccl", "1", "# Out of bounds values : 2 FAILED", 1},
		{"nccl", "2", "a: Test CUDA failure common.cu:1 'out of memory'", 75},
		{"nccl", "0", "USAGE: all_reduce_perf", 75},
	} {
		if got, _ := runRecipe(t, c.recipe, "STATUS="+c.status, "SAYS="+c.says); got != c.want {
			t.Errorf("%s, after status %s and %q, exits with %d, want %d", c.recipe, c.status, c.says, got, c.want)
		}
	}
}

func TestTheResetRecipeRestoresWhatItPausedHoweverItEnds(t *testing.T) {
	const node = `NODE={"nvidia.com/gpu.deploy.device-plugin": "true", "nvidia.com/gpu.deploy.dcgm": "false", "nvidia.com/gpu.deploy.driver": "true"}`
	for _, c := range []struct {
		status, says string
		want         int
	}{{"0", "All done.", 0}, {"255", "In use by another client", 75}, {"3", "Not Supported", 75}, {"255", "Unknown Error", 1}} {
		got, done := runRecipe(t, "reset", node, "STATUS="+c.status, "SAYS="+c.says)
		if got != c.want {
			t.Errorf("after %q it exits with %d, want %d", c.says, got, c.want)
		}
		steps := strings.Split(strings.TrimSpace(done), "\n")
		want := []string{`device-plugin": "paused-for-reset"`, "-pm 0", "-pm 1", `device-plugin": "true"`, "pkill -HUP"}
		for i := range want {
			if len(steps) != len(want) || !strings.Contains(steps[i], want[i]) {
				t.Fatalf("after %q it has done:\n%swant %q", c.says, done, want)
			}
		}
	}
}

func TestTheKarpenterRecipeDeletesOnlyKarpentersNode(t *testing.T) {
	for finalizer, want := range map[string]int{"karpenter.sh/termination": 0, "example.com/other": 75} {
		got, done := runRecipe(t, "karpenter", `NODE={"finalizers": ["`+finalizer+`"]}`)
		if got != want || strings.Contains(done, "DELETE") != (want == 0) {
			t.Errorf("with the finalizer %s it exits with %d, and has done: %s", finalizer, got, done)
		}
	}
}

func TestTheKuredRecipeWithdrawsItsOwnRequestAndNoOther(t *testing.T) {
	dir := t.TempDir()
	sentinel := filepath.Join(dir, "reboot-required")
	isAsked := func() error {
		_, err := os.Stat(sentinel)
		return err
	}
	first, second := recipeScript(t, "kured"), recipeScript(t, "kured")
	first.Dir, second.Dir = dir, dir
	noError(t, first.Start())
	await.Poller{Patience: time.Minute, Period: 10 * time.Millisecond}.WaitFor(t, "the request", isAsked)

	noError(t, second.Run())
	noError(t, isAsked())

	noError(t, first.Process.Signal(syscall.SIGTERM))
	if err := first.Wait(); isAsked() == nil {
		t.Errorf("the request outlives its Job, which ended with %v", err)
	}
}

// NCCL and PyTorch's data loaders need more shared memory than a container's 64 MiB.
func TestEachTrainingRecipeMountsSharedMemory(t *testing.T) {
	for _, name := range []string{"training-job", "training-indexed-job", "training-jobset", "training-trainjob", "leaderworkerset"} {
		text := textOf(t, checkout, "deploy/recipes", name+".yaml")
		if !strings.Contains(text, "{name: shm, mountPath: /dev/shm}") || !strings.Contains(text, "{name: shm, emptyDir: {medium: Memory}}") {
			t.Errorf("%s has no volume in memory at /dev/shm", name)
		}
	}
}
