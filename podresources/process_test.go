package podresources

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	podUID = "5f3c9d1e-7a42-4b6c-9e01-23456789abcd"
	pid    = 5_000_000 // above any real one
)

var containerID = strings.Repeat("c0", 32)

// statTail is the fields of /proc/PID/stat after the start time, 23 to 52 in proc(5).
var statTail = strings.Repeat(" 0", 30)

func lookUpIn(t *testing.T, cgroup string, parent, flags int) *model.Process {
	t.Helper()
	root := t.TempDir()
	dir := filepath.Join(root, fmt.Sprint(pid))
	stat := fmt.Sprintf("%d (a) S 1 (b\n) R %d 1 1 0 -1 %d 0 0 0 0 0 0 0 0 20 0 1 0 12345%s\n", pid, parent, flags, statTail)
	if err := os.Mkdir(dir, 0o700); err != nil {
		t.Fatal(err)
	}
	for name, text := range map[string]string{"stat": stat, "cgroup": cgroup + "\n"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return LookUp(root, pid)
}

func TestEveryCgroupLayoutNamesTheContainer(t *testing.T) {
	spell := strings.NewReplacer("UID", podUID, "U_D", strings.ReplaceAll(podUID, "-", "_"), "CID", containerID, "OTHER", strings.Repeat("d1", 32))
	want := model.Process{PID: pid, Started: 123450 * time.Millisecond, PodUID: podUID, ContainerID: containerID}
	for _, cgroup := range []string{
		"12:rdma:/\n11:memory:/kubepods/burstable/podUID/CID\n0::/",
		"4:cpu,cpuacct:/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-podU_D.slice/crio-CID.scope",
		"0::/kubepods.slice/kubepods-podU_D.slice/cri-containerd-CID.scope",
		"0::/kubepods.slice/kubepods-podU_D.slice/crio-CID.scope/container",
		"0::/kubepods/podUID/crio-CID",
		"0::/kubepods.slice/kubepods-podU_D.slice/docker-CID.scope",
		"0::/system.slice/containerd.service/kubepods-burstable-podU_D.slice:cri-containerd:CID",
		"0::/../../podUID/CID", // from the agent's own cgroup namespace
		"0::/kubepods/podUID/CID/pod00000000-0000-4000-8000-000000000000/OTHER",
	} {
		if got := lookUpIn(t, spell.Replace(cgroup), 1, 0); got == nil || *got != want {
			t.Errorf("%s: got %+v", cgroup, got)
		}
	}
}

func TestProcessOutsideAnyPodIsTheHosts(t *testing.T) {
	for _, cgroup := range []string{"0::/user.slice/session-3.scope", "0::/machine.slice/libpod-" + containerID + ".scope"} {
		if got := lookUpIn(t, cgroup, 1, 0); got == nil || got.PodUID != "" {
			t.Errorf("%s: got %+v", cgroup, got)
		}
	}
}

func TestPidsThatProveNothingCountAsGone(t *testing.T) {
	for name, got := range map[string]*model.Process{
		"gone":      LookUp(t.TempDir(), pid),
		"ourselves": LookUp("/proc", os.Getpid()),
		"our child": lookUpIn(t, "0::/", os.Getpid(), 0),
		"exiting":   lookUpIn(t, "3:memory:/", 1, exiting),
	} {
		if got != nil {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

// fakeSentry makes the directory of a process with a name and a cgroup, and no command line.
func fakeSentry(t *testing.T, name, cgroup string) (root, cmdline string) {
	t.Helper()
	root = t.TempDir()
	dir := filepath.Join(root, fmt.Sprint(pid))
	stat := fmt.Appendf(nil, "%d (%s) S 1 1 1 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 12345%s\n", pid, name, statTail)
	if err := errors.Join(os.Mkdir(dir, 0o700), os.WriteFile(filepath.Join(dir, "stat"), stat, 0o600), os.WriteFile(filepath.Join(dir, "cgroup"), []byte(cgroup), 0o600)); err != nil {
		t.Fatal(err)
	}
	return root, filepath.Join(dir, "cmdline")
}

var systemdCgroup = "0::/kubepods.slice/kubepods-pod" + strings.ReplaceAll(podUID, "-", "_") + ".slice/cri-containerd-" + containerID + ".scope\n"

// The arguments are as in gVisor's runsc/sandbox/sandbox.go, and the cgroups as in
// setPodCgroup of its shim, which finds the pod's only under cgroupfs.
func TestOnlyAPodsOwnSandboxActsForTheWholePod(t *testing.T) {
	const boot = "runsc-sandbox --root=/run/containerd/runsc/k8s.io --nvproxy=true boot --bundle=/run/x "
	for name, test := range map[string]struct{ name, cgroup, args, want string }{
		"cgroupfs":                  {"exe", "0::/kubepods/pod" + podUID + "\n", boot + containerID, ""},
		"systemd":                   {"exe", systemdCgroup, boot + containerID, ""},
		"a sentry of its own":       {"gvisor_sentry", systemdCgroup, boot + containerID, ""},
		"a container's own sandbox": {"exe", systemdCgroup, boot + "cell-7", containerID},
		"a program that ran itself": {"exe", systemdCgroup, "/proc/self/exe worker " + containerID, containerID},
		"one that is ending":        {"exe", systemdCgroup, "", containerID},
	} {
		root, cmdline := fakeSentry(t, test.name, test.cgroup)
		if err := os.WriteFile(cmdline, []byte(strings.ReplaceAll(test.args+" ", " ", "\x00")), 0o600); err != nil {
			t.Fatal(err)
		}
		if got := LookUp(root, pid); got == nil || got.PodUID != podUID || got.ContainerID != test.want {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestACommandLineThatNeverComesHoldsUpNoFault(t *testing.T) {
	root, cmdline := fakeSentry(t, "exe", systemdCgroup)
	if err := syscall.Mkfifo(cmdline, 0o600); err != nil {
		t.Fatal(err)
	}
	if got := LookUp(root, pid); got == nil || got.ContainerID != containerID {
		t.Errorf("got %+v", got)
	}
	if err := os.WriteFile(cmdline, nil, 0o600); err != nil { // which ends the read
		t.Fatal(err)
	}
}
