package probe

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// buildAsReleased builds the probe with its guard, where any user may run it.
func buildAsReleased(t *testing.T, arch string) string {
	t.Helper()
	dir := t.TempDir()
	if output, err := exec.CommandContext(t.Context(), "make", "-C", "..", "build-probe", "ARCH="+arch, "BIN="+dir).CombinedOutput(); err != nil {
		t.Fatalf("make: %v\n%s", err, output)
	}
	for _, dir := range []string{dir, filepath.Dir(dir)} {
		if err := os.Chmod(dir, 0o755); err != nil {
			t.Fatal(err)
		}
	}
	return filepath.Join(dir, installedName)
}

func agentThatSays(t *testing.T, verdict model.Verdict) []string {
	t.Helper()
	agent := listen(t, func(w http.ResponseWriter, r *http.Request) {
		Handler(model.ProbeKind(filepath.Base(r.URL.Path)), func(model.Query) model.Verdict { return verdict }).ServeHTTP(w, r)
	})
	return []string{"--agent", agent, "--timeout=1m", "--namespace=ml", "--pod=p", "--container=c"}
}

func TestTheWorkloadsGoSettingsChangeNoVerdict(t *testing.T) {
	commands := [][]string{{buildAsReleased(t, runtime.GOARCH)}}
	if emulator, err := exec.LookPath("qemu-aarch64"); err == nil {
		commands = append(commands, []string{emulator, buildAsReleased(t, "arm64")})
	}
	well, faulted := agentThatSays(t, healthy), agentThatSays(t, hit)
	for _, command := range commands {
		run := func(setting, verb string, args ...string) result {
			return execute(t, []string{"A=b", setting}, command[0], append(append(command[1:len(command):len(command)], verb), args...)...)
		}
		for _, setting := range []string{"GOMEMLIMIT=4Gi", "GOMEMLIMIT=4G", "GODEBUG=fips140=1", "GODEBUG=fips140=only", "GOMAXPROCS=99999999"} {
			run(setting, "live", well...).want(t, exitOK, healthy.Reason, "")
			run(setting, "ready", faulted...).want(t, exitFailed, xid31, "")
			run(setting, "live", "--", "/bin/sh", "-c", "env; exit 1").want(t, exitFailed, setting, "")
		}
		run("GOMEMLIMIT=4Gi", "install").want(t, exitUsage, "", "takes one directory")
		// The application's check ends the probe, as the OOM killer might.
		run("", "live", "--", "/bin/sh", "-c", "kill -9 $PPID").want(t, exitOK, "", "cannot run in this container")
		run("", "check", "--", "/bin/sh", "-c", "kill -9 $PPID").want(t, exitFailed, "", "cannot run in this container")
	}
}

func TestTheWorkloadsLimitsPassTheProbeAndFailTheCheck(t *testing.T) {
	binary, well := buildAsReleased(t, runtime.GOARCH), agentThatSays(t, healthy)
	limited := func(limit string, args ...string) result {
		var stdout, stderr strings.Builder
		command := exec.CommandContext(t.Context(), "bash", append([]string{"-c", limit + `; exec "$@"`, "bash", binary}, args...)...)
		command.Stdout, command.Stderr = &stdout, &stderr
		if os.Getuid() == 0 { // whom no limit on processes binds
			command.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 54321, Gid: 54321}}
		}
		_ = command.Run() // the status tells
		return result{command.ProcessState.ExitCode(), stdout.String(), stderr.String()}
	}
	for _, limit := range []string{"ulimit -v 524288", "ulimit -u 1", "ulimit -u 2", "ulimit -u 3"} {
		t.Run(limit, func(t *testing.T) {
			limited(limit, append([]string{"live"}, well...)...).want(t, exitOK, "", "raise the limit")
			limited(limit, append([]string{"ready"}, well...)...).want(t, exitOK, "", "raise the limit")
			limited(limit, append([]string{"check"}, well...)...).want(t, exitFailed, "", "raise the limit")
			limited(limit, "install", "/nowhere").want(t, exitFailed, "", "raise the limit")
		})
	}
	for threads := 4; threads < 12; threads++ {
		limited(fmt.Sprint("ulimit -u ", threads), append([]string{"live"}, well...)...).want(t, exitOK, "", "")
	}
	limited("trap '' CHLD", append([]string{"live"}, agentThatSays(t, hit)...)...).want(t, exitFailed, xid31, "")
}

func TestAProbeThatIsKilledLeavesNoProcess(t *testing.T) {
	asked := make(chan struct{})
	agent := listen(t, func(w http.ResponseWriter, r *http.Request) {
		close(asked)
		hang(w, r)
	})
	command := exec.CommandContext(t.Context(), buildAsReleased(t, runtime.GOARCH), "live", "--agent", agent, "--timeout=1h", "--namespace=ml", "--pod=p", "--container=c")
	output, _ := command.StdoutPipe()
	if err := command.Start(); err != nil {
		t.Fatal(err)
	}
	<-asked
	_ = command.Process.Kill()
	if _, err := bufio.NewReader(output).ReadByte(); err != io.EOF { // which comes once no process holds the pipe
		t.Error(err)
	}
	_ = command.Wait()
}

func TestInstallRefusesAVolumeThatRunsNothing(t *testing.T) {
	binary, dir := buildAsReleased(t, runtime.GOARCH), t.TempDir()
	if exec.CommandContext(t.Context(), "unshare", "-rm", "true").Run() != nil {
		t.Skip("this needs a mount namespace")
	}
	installOn := func(options string) result {
		return execute(t, []string{"PATH=" + os.Getenv("PATH")}, "unshare", "-rm", "sh", "-c", `mount -t tmpfs -o $0 tmpfs "$2" && "$1" install "$2"`, options, binary, dir)
	}
	installOn("exec").want(t, exitOK, "installed", "")
	installOn("noexec").want(t, exitFailed, "", "is mounted noexec")
}

func TestAStallOfTheProbeIsNotHeldAgainstTheApplication(t *testing.T) {
	ticks, spent := make(chan time.Time), make(chan struct{})
	go func() {
		spend(context.Background(), 3*patienceStep, ticks)
		close(spent)
	}()
	for hours := range 3 {
		select {
		case ticks <- time.Now().Add(time.Duration(hours) * time.Hour):
		case <-spent:
			t.Fatalf("the time was up after %d ticks", hours)
		}
	}
	<-spent
}
