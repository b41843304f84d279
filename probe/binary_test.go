package probe

import (
	"errors"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

func build(t *testing.T, cgo string, flags ...string) string {
	t.Helper()
	binary := filepath.Join(t.TempDir(), "built")
	command := exec.CommandContext(t.Context(), "go", "build", "-buildvcs=false", "-o", binary)
	command.Args = append(append(command.Args, flags...), "../cmd/gpuwitness-probe")
	command.Env = append(os.Environ(), "CGO_ENABLED="+cgo)
	if output, err := command.CombinedOutput(); err != nil {
		t.Fatalf("go build: %v\n%s", err, output)
	}
	return binary
}

func execute(t *testing.T, env []string, binary string, args ...string) result {
	t.Helper()
	var stdout, stderr strings.Builder
	command := exec.CommandContext(t.Context(), binary, args...)
	command.Env, command.Stdout, command.Stderr = append([]string{}, env...), &stdout, &stderr
	if err := command.Run(); err != nil && !errors.As(err, new(*exec.ExitError)) {
		t.Fatal(err)
	}
	return result{command.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

func TestTheStaticBinaryInstallsItselfAndProbes(t *testing.T) {
	binary, dir := build(t, "0"), t.TempDir()
	installed := filepath.Join(dir, "gpuwitness-probe")

	execute(t, nil, binary, "install", dir).want(t, exitOK, installed, "")
	execute(t, nil, installed, "install", dir).want(t, exitOK, installed, "") // over the running file
	entries, _ := os.ReadDir(dir)
	info, err := os.Stat(installed)
	if err != nil || info.Mode() != 0o755 || len(entries) != 1 || readFile(t, installed) != readFile(t, binary) {
		t.Fatalf("installed %v (%v, %v), want one exact copy with mode 0755", entries, info, err)
	}

	execute(t, nil, binary, "install", filepath.Join(dir, "missing")).want(t, exitFailed, "", "does not exist; mount an emptyDir")
	execute(t, nil, binary, "install", installed).want(t, exitFailed, "", "is not a directory")
	execute(t, nil, binary, "install").want(t, exitUsage, "", "takes one directory")
	execute(t, nil, binary).want(t, exitOK, "Usage:", "")

	agent := listen(t, Handler(model.Liveness, func(model.Query) model.Verdict { return hit }).ServeHTTP)
	execute(t, []string{hostVariable + "=" + agent}, installed, "live", "--timeout=1m", "--namespace=ml", "--pod=p", "--container=c").
		want(t, exitFailed, xid31, "")

	// Go uses no proxy for "localhost", but does for the same name in capitals.
	proxy := listen(t, func(http.ResponseWriter, *http.Request) { t.Error("the probe went through HTTP_PROXY") })
	agent = strings.Replace(agent, "127.0.0.1", "LOCALHOST", 1)
	execute(t, []string{"HTTP_PROXY=" + proxy}, installed, "live", "--timeout=1m", "--agent", agent, "--namespace=ml", "--pod=p", "--container=c").
		want(t, exitFailed, xid31, "")
}

func TestADynamicBinaryRefusesToInstall(t *testing.T) {
	dir := t.TempDir()
	execute(t, nil, build(t, "1", "-ldflags=-linkmode=external"), "install", dir).want(t, exitFailed, "", "CGO_ENABLED=0")
	if entries, _ := os.ReadDir(dir); len(entries) > 0 {
		t.Errorf("it left %v", entries)
	}
}

func TestInstallNamesTheCureForAVolumeItCannotWrite(t *testing.T) {
	for errno, cure := range map[syscall.Errno]string{
		syscall.EROFS:  "without readOnly",
		syscall.EACCES: "fsGroup",
		syscall.ENOSPC: "sizeLimit",
	} {
		err := explainInstallError("/tools", &os.PathError{Op: "open", Path: "/tools/.temp", Err: errno})
		if !strings.Contains(err.Error(), cure) || strings.Contains(err.Error(), ".temp") {
			t.Errorf("%v: got %q, want the cure %q", errno, err, cure)
		}
	}
}
