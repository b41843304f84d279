package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	self = "/proc/self/exe"
	// isolatedVariable tells the harness that it is in its own network namespace.
	isolatedVariable = "GPUWITNESS_BENCH_ISOLATED"
	// withKmsgVerb is the harness's first argument when it only starts a peer.
	withKmsgVerb = "with-kmsg"
)

var errAlreadySaid = errors.New("the isolated run failed, and has said why")

func canIsolate(ctx context.Context) bool {
	cmd := exec.CommandContext(ctx, self, "--help")
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS}
	return cmd.Run() == nil
}

// runIsolated runs the harness again with no network but its own loopback, so
// that nothing which it starts can reach out, or be reached.
func runIsolated(ctx context.Context) error {
	cmd := exec.CommandContext(ctx, self, os.Args[1:]...)
	cmd.Env = append(os.Environ(), isolatedVariable+"=1")
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNET, Pdeathsig: syscall.SIGTERM}
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	err := cmd.Run()
	if cmd.ProcessState != nil && cmd.ProcessState.ExitCode() == 1 {
		return errAlreadySaid
	}
	return err
}

func raiseLoopback() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	loopback, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	loopback.SetUint16(unix.IFF_UP | unix.IFF_LOOPBACK | unix.IFF_RUNNING)
	return unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, loopback)
}

// withKmsg returns a command that finds a FIFO where /dev/kmsg would be.
func withKmsg(ctx context.Context, fifo string, command ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, self, append([]string{withKmsgVerb, fifo}, command...)...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS} // Go makes its mounts private too
	return cmd
}

// execWithKmsg is the other side of withKmsg.
func execWithKmsg(fifo string, command []string) error {
	ours, _ := os.Readlink("/proc/self/ns/mnt")
	parents, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/mnt", os.Getppid()))
	if ours == parents {
		return errors.New("not in a mount namespace of its own: the machine's /dev/kmsg stays as it is")
	}
	if err := unix.Mount(fifo, "/dev/kmsg", "", unix.MS_BIND, ""); err != nil {
		return fmt.Errorf("bind %s over /dev/kmsg: %w", fifo, err)
	}
	return unix.Exec(command[0], command, os.Environ())
}
