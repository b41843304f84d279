package simnode

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/clock"
)

const (
	defaultComm = "python3"
	tick        = time.Second / 100 // USER_HZ
)

// A Process is a process to show in the node's /proc. Nothing runs.
type Process struct {
	PID     int           // by default, the next free one
	Comm    string        // by default python3
	Started time.Duration // on the boot clock; by default, now

	PodUID      string // empty for a process of the host
	ContainerID string // 64 hex digits; by default, derived from PodUID
}

// ContainerID returns a container ID that is the same for the same seed.
func ContainerID(seed string) string {
	return strings.ReplaceAll(uuidOf("container "+seed)+uuidOf("id "+seed), "-", "")
}

// StartProcess shows a process, and returns its pid.
func (n *Node) StartProcess(p Process) (int, error) {
	err := n.update(kernelState, func(kernel state) error {
		if p.PID == 0 {
			p.PID = kernel.next("pid")
		}
		p.Comm = cmp.Or(p.Comm, defaultComm)
		p.Started = cmp.Or(p.Started, clock.Uptime())
		return errors.Join(
			replaceFile(n.procFile(p.PID, "comm"), []byte(p.Comm+"\n")),
			replaceFile(n.procFile(p.PID, "cgroup"), []byte(p.cgroup())),
			replaceFile(n.procFile(p.PID, "stat"), []byte(p.stat())),
		)
	})
	return p.PID, err
}

// EndProcess removes a process.
func (n *Node) EndProcess(pid int) error { return os.RemoveAll(n.procFile(pid, "")) }

func (n *Node) procFile(pid int, name string) string {
	return n.path("proc", strconv.Itoa(pid), name)
}

func (n *Node) commOf(pid int) string {
	comm, err := os.ReadFile(n.procFile(pid, "comm"))
	if err != nil {
		return defaultComm
	}
	return strings.TrimSuffix(string(comm), "\n")
}

// cgroup is as containerd lays it out under systemd and cgroup v2.
func (p Process) cgroup() string {
	if p.PodUID == "" {
		return "0::/user.slice/user-1000.slice/session-4.scope\n"
	}
	return fmt.Sprintf("0::/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod%s.slice/cri-containerd-%s.scope\n",
		strings.ReplaceAll(p.PodUID, "-", "_"), cmp.Or(p.ContainerID, ContainerID(p.PodUID)))
}

// stat has the 52 fields of proc_pid_stat(5). The 22nd is the start time.
func (p Process) stat() string {
	return fmt.Sprintf("%[1]d (%[2]s) S 1 %[1]d %[1]d 0 -1 4194560 91842 0 12 0 5210 733 0 0 20 0 34 0 %[3]d "+
		"48318382080 512000 18446744073709551615 4194304 7041024 140724603453440 0 0 0 0 16781312 2 0 0 0 17 1 0 0 0 0 0 "+
		"9502720 9797632 31256576 140724603458000 140724603458100 140724603458100 140724603461600 0\n",
		p.PID, p.Comm, int64(p.Started/tick))
}

// createProc borrows the machine's boot ID, since the node shares its boot clock.
func (n *Node) createProc() error {
	bootID, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return err
	}
	return replaceFile(n.path("proc", "sys", "kernel", "random", "boot_id"), bootID)
}

func (n *Node) createDriverFiles(version string) error {
	errs := []error{replaceFile(n.path("sys", "module", "nvidia", "version"), []byte(version+"\n"))}
	for _, gpu := range n.GPUs {
		information := fmt.Appendf(nil, "Model: \t\t %s\nIRQ:   \t\t %d\nGPU UUID: \t %s\nVideo BIOS: \t %s\n"+
			"Bus Type: \t PCIe\nDMA Size: \t 52 bits\nDMA Mask: \t 0xfffffffffffff\nBus Location: \t %s\n"+
			"Device Minor: \t %d\nGPU Firmware: \t %s\nGPU Excluded:\t No\n",
			gpu.Model, 16+gpu.Index, gpu.UUID, gpu.VBIOS, gpu.BusID(), gpu.Minor, version)
		errs = append(errs, replaceFile(n.path("proc", "driver", "nvidia", "gpus", gpu.BusID(), "information"), information))
	}
	return errors.Join(errs...)
}
