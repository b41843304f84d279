package blackbox

import (
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/prometheus/procfs"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

const moduleBanner = "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  " + simnode.DriverVersion + "  Fri May  2 12:00:00 UTC 2025"

// driverUsers lists the living children that were given one of this node's
// libraries, whoever their parent is by now.
func (n *node) driverUsers() (pids []int) {
	n.t.Helper()
	processes, err := procfs.AllProcs()
	n.must(err)
	for _, process := range processes {
		args, _ := process.CmdLine()
		if slices.Contains(args, n.Library()) || slices.Contains(args, n.DCGMLibrary()) {
			pids = append(pids, process.PID)
		}
	}
	return pids
}

func (n *node) wantDriverUsers(want int) {
	n.t.Helper()
	if pids := n.driverUsers(); len(pids) != want {
		n.t.Fatalf("the driver is held by %v, want %d processes", pids, want)
	}
}

// awaitHang waits until a child has loaded a library whose first call will hang.
func (n *node) awaitHang() {
	n.t.Helper()
	n.await("a call to hang", func() bool {
		pids := n.driverUsers()
		if len(pids) == 0 {
			return false
		}
		mapped, _ := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pids[0]))
		return strings.Contains(string(mapped), "/sim/bell")
	})
}

// delayExit keeps the agent from seeing a child end, as it would not see one
// that is stuck in the kernel: the child's pipe to it stays open until finish.
func (n *node) delayExit(pid int) (finish func()) {
	n.t.Helper()
	process, err := procfs.NewProc(pid)
	n.must(err)
	fds, err := process.FileDescriptors()
	n.must(err)
	for _, fd := range fds {
		path := fmt.Sprintf("/proc/%d/fd/%d", pid, fd)
		if target, _ := os.Readlink(path); fd > 2 && strings.HasPrefix(target, "pipe:") {
			pipe, err := os.OpenFile(path, os.O_WRONLY, 0)
			n.must(err)
			finish = func() { _ = pipe.Close() }
			n.t.Cleanup(finish)
			return finish
		}
	}
	n.t.Fatal("the child has no pipe to the agent")
	return nil
}

func (n *node) wantReady() {
	n.t.Helper()
	if got := n.get("/readyz"); got.status != http.StatusOK {
		n.t.Errorf("/readyz = %+v", got)
	}
}

func TestHungDriverIsKilledAndHidesNoLoggedFault(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 2})
	pid := n.addPod("chat", n.GPUs[0].UUID)
	n.startReady(bothSources)
	hung := n.driverUsers()

	n.must(n.Hang(simnode.EveryCall))
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 31, PID: pid}))
	n.awaitFailure("chat")
	wantContains(t, n.awaitSource("nvml", "down").Detail, "has hung", "reset it or reboot")

	n.must(n.Heal())
	n.awaitSource("nvml", "ok")
	if now := n.driverUsers(); len(now) != 1 || slices.Equal(now, hung) {
		t.Errorf("the children are %v, want one in place of %v", now, hung)
	}
}

func TestDriverThatDoesNotStartIsExplainedUntilItDoes(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 1})
	awaitDetail := func(cause, cure string) {
		n.await("nvml to say "+cause, func() bool { return strings.Contains(n.gpus().Sources["nvml"].Detail, cause) })
		wantContains(t, n.awaitSource("nvml", "down").Detail, cure)
	}
	n.must(n.Fail(simnode.InitCall, simnode.DriverNotLoaded))
	n.start()
	awaitDetail("driver is not loaded", "nvidia-smi")
	n.must(n.Fail(simnode.InitCall, simnode.VersionMismatch))
	awaitDetail("does not match the loaded kernel module", "--driver-root")
	n.must(n.Crash(simnode.InitCall))
	awaitDetail("crashed", "nvidia-smi")

	n.must(n.Heal())
	n.awaitSource("nvml", "ok")
	n.wantDriverUsers(1)
}

func TestHungChildDoesNotOutliveTheAgent(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 1})
	n.must(n.Hang(simnode.EveryCall))
	n.start()
	n.awaitHang()
	n.stop()
	n.wantDriverUsers(0)

	n.start()
	n.awaitHang()
	n.sigkill()
	n.await("the orphan to exit", func() bool { return len(n.driverUsers()) == 0 })
}

func TestChildThatIsSlowToDieIsWaitedFor(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 1})
	n.startReady(bothSources)
	stuck := n.driverUsers()[0]
	finish := n.delayExit(stuck)

	release := command(t.Context(), "gpuwitness", "release", "--state-dir", n.StateDir())
	n.must(release.Start())
	returned := make(chan error, 1)
	go func() { returned <- release.Wait() }()
	wantContains(t, n.awaitSource("nvml", "down").Detail, "stuck in the driver", "reboot")
	if len(returned) > 0 {
		t.Error("release returned while the child was there")
	}
	finish()
	n.must(<-returned)
	if syscall.Kill(stuck, 0) == nil {
		t.Error("the child was not reaped")
	}

	// Nor does a second child join one that is stuck, or the agent's end wait for it.
	n.order(0, "release", "--resume")
	n.awaitSource("nvml", "ok")
	n.delayExit(n.driverUsers()[0])
	short := command(t.Context(), "gpuwitness", "release", "--for=1s", "--state-dir", n.StateDir())
	n.must(short.Start())
	n.awaitSource("nvml", "down")
	n.wantDriverUsers(0)
	n.stop()
	if short.Wait() == nil {
		t.Error("a release that never took effect exited 0")
	}
}

func TestReleaseFreesTheDriverAndOutlastsARestart(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 2, DCGM: true, LogFile: true})
	pid := n.addPod("chat", n.GPUs[0].UUID)
	n.startReady([]string{"kmsg", "nvml", "dcgm"}, n.DCGMFlags()...)
	n.wantDriverUsers(2)

	wantContains(t, n.order(0, "release"), "released until", "DCGM's host engine holds the driver too")
	n.wantDriverUsers(0)
	released := n.gpus().Sources
	if released["nvml"].State != "off" || released["dcgm"] != released["nvml"] || !strings.Contains(released["nvml"].Detail, "released until") {
		t.Errorf("sources = %+v", released)
	}

	n.sigkill()
	n.startReady([]string{"kmsg"}, n.DCGMFlags()...)
	if got := n.awaitSource("nvml", "off"); got != released["nvml"] {
		t.Errorf("after a restart nvml is %+v, want %+v", got, released["nvml"])
	}
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 31, PID: pid, Via: simnode.ViaAll}))
	n.awaitFailure("chat")
	n.wantDriverUsers(0)

	wantContains(t, n.order(0, "release", "--resume"), "reading the driver again")
	n.awaitSource("nvml", "ok")
	n.awaitSource("dcgm", "ok")
	if count := n.gpu(0).Xids[31]; count != 1 {
		t.Errorf("the Xid of the release was counted %d times", count)
	}
}

func TestReleaseOfTheOnlySourceIsQuietAndEndsByItself(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 1})
	n.addPod("chat", n.GPUs[0].UUID)
	n.startReady([]string{"nvml"}, "--kmsg=off")

	wantContains(t, n.order(0, "release"), "sees no Xids")
	n.wantReady()
	n.want("unknown", "live", "chat", oldRun)

	n.order(0, "release", "--for=2s")
	n.await("the agent to come back", func() bool {
		n.wantReady()
		return n.gpus().Sources["nvml"].State == "ok"
	})
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 48}))
	n.awaitFailure("chat")
}

func TestOperatorsPauseIsHonouredFromTheStart(t *testing.T) {
	const label = "nvidia.com/gpu.deploy.device-plugin"
	n := newNode(t, simnode.Options{GPUs: 1})
	cluster := n.startAPIServer(map[string]string{label: "paused-for-driver-upgrade"})
	n.startReady([]string{"kubernetes"}, cluster.flags...)
	wantContains(t, n.awaitSource("nvml", "off").Detail, label+"=paused-for-driver-upgrade")
	wantContains(t, n.order(0, "release", "--resume"), "keeps off the driver", label)
	n.wantDriverUsers(0)
	if n.gpu(0).TemperatureCelsius != nil {
		t.Error("the agent read the driver during the pause")
	}

	cluster.labelNode(map[string]string{label: "true"})
	n.awaitSource("nvml", "ok")

	cluster.labelNode(map[string]string{label: "paused-for-mig-change"})
	wantContains(t, n.awaitSource("nvml", "off").Detail, "paused-for-mig-change")
	n.wantDriverUsers(0)
	n.wantReady()
}

func TestResetIsMadeRoomForAndFoundByAPoll(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 2})
	n.startReady(bothSources)
	n.must(n.Raise(simnode.Xid{GPU: 1, Code: 48}))
	n.must(n.SetReadings(1, simnode.Readings{simnode.Recovery: 1}))
	wantContains(t, n.awaitSource("nvml", "off").Detail, "until GPU 1 has been reset")
	n.await("the driver to be free", func() bool { return len(n.driverUsers()) == 0 })

	n.must(n.SetReadings(1, simnode.Readings{simnode.Recovery: 0}))
	n.awaitState(1, "healthy")
	n.awaitSource("nvml", "ok")
}

func TestReloadEndsAFailureOnlyOnceTheGPUAnswers(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 2})
	n.startReady(bothSources)
	n.must(n.Raise(simnode.Xid{GPU: 1, Code: 48}))
	n.awaitSource("nvml", "off")

	n.must(n.FailGPU(1, simnode.EveryCall, simnode.UnknownError))
	for _, celsius := range []int{61, 62} {
		n.must(n.SetReadings(0, simnode.Readings{simnode.Temperature: uint64(celsius)}))
		n.must(n.Log(moduleBanner))
		n.await("a poll", func() bool { return *n.gpu(0).TemperatureCelsius == celsius })
	}
	if gpu := n.gpu(1); gpu.State != "failed" || gpu.Index == nil {
		t.Errorf("a GPU that gives only errors: %+v", gpu)
	}
	if lines := strings.Count(n.logged(), `"source":"nvml"`); lines != 2 {
		t.Errorf("%d log lines about nvml, want one for ok and one for off", lines)
	}

	n.must(n.HealGPU(1))
	n.must(n.Log(moduleBanner))
	n.awaitState(1, "healthy")
}

func TestConfidentialGPUsWithoutPersistenceAreNotReleased(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 2})
	n.must(n.SetConfidential())
	n.must(n.SetReadings(0, simnode.Readings{simnode.Persistence: 0}))
	n.startReady(bothSources)
	wantContains(t, n.order(1, "release"), "confidential", "nvidia-persistenced")
	n.wantDriverUsers(1)

	n.must(n.SetReadings(0, simnode.Readings{simnode.Persistence: 1}))
	n.await("a release to be granted", func() bool {
		return command(t.Context(), "gpuwitness", "release", "--state-dir", n.StateDir()).Run() == nil
	})
	n.wantDriverUsers(0)
}

func TestResetIsSeenToBeOverOnADriverWithNoRecoveryAction(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 2, Driver: "550.163.01"})
	n.startReady([]string{"nvml"}, "--kmsg=off")
	n.must(n.FailGPU(1, simnode.EveryCall, simnode.ResetRequired))
	n.await("a reset to be due", func() bool { return n.gpu(1).Action == "reset-gpu" })
	n.must(n.ResetGPU(1))
	n.awaitState(1, "healthy")
}
