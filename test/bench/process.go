package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

const (
	mebibyte = 1 << 20
	// patience bounds waits that end much sooner unless something is broken.
	patience = 5 * time.Minute
)

// A process is a running program and its children.
type process struct {
	cmd     *exec.Cmd
	log     string
	started time.Time
	exited  chan struct{}
}

func startProcess(cmd *exec.Cmd, logPath string) (*process, error) {
	log, err := os.OpenFile(logPath, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	cmd.SysProcAttr = cmp.Or(cmd.SysProcAttr, &syscall.SysProcAttr{})
	cmd.SysProcAttr.Setpgid, cmd.SysProcAttr.Pdeathsig = true, syscall.SIGKILL
	p := &process{cmd: cmd, log: logPath, started: time.Now(), exited: make(chan struct{})}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	go func() {
		_ = cmd.Wait() // its log says why
		close(p.exited)
	}()
	return p, nil
}

// end signals the process, unless it is gone already, and waits for it.
func (p *process) end(signal syscall.Signal) {
	if p != nil {
		_ = p.cmd.Process.Signal(signal)
		<-p.exited
	}
}

// await is poll for something that the process must do.
func (p *process) await(ctx context.Context, every time.Duration, check func() error) error {
	err := poll(ctx, every, func() error {
		select {
		case <-p.exited:
			return final{errors.New("it exited")}
		default:
			return check()
		}
	})
	if err == nil || ctx.Err() != nil {
		return err
	}
	log, _ := os.ReadFile(p.log)
	return fmt.Errorf("%w\nThe end of %s:\n%s", err, filepath.Base(p.log), log[max(len(log)-2000, 0):])
}

// A final is an error that waiting will not cure.
type final struct{ error }

// poll calls check until it passes. Its last error says what was awaited.
func poll(ctx context.Context, every time.Duration, check func() error) error {
	for deadline := time.Now().Add(patience); ; time.Sleep(every) {
		err := check()
		if err == nil || errors.As(err, new(final)) {
			return err
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("after %s: %w", patience, err)
		}
	}
}

func pause(ctx context.Context, period time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(period):
	}
}

// A usage is what a process and its children have taken, together.
type usage struct {
	pids                      []int
	rss, anonymous, pss, peak float64 // bytes
	cpu                       time.Duration

	// These leave out the children.
	ownRSS float64
	ownCPU time.Duration
}

func (p *process) usage() (usage, error) {
	family, err := p.family()
	if err != nil {
		return usage{}, err
	}
	var total usage
	for _, member := range family {
		memory, memoryErr := member.ProcSMapsRollup()
		status, statusErr := member.NewStatus()
		cpu, cpuErr := cpuTime(member.PID)
		if err := errors.Join(memoryErr, statusErr, cpuErr); err != nil {
			return total, err
		}
		total.pids = append(total.pids, member.PID)
		total.ownRSS, total.ownCPU = cmp.Or(total.ownRSS, float64(memory.Rss)), cmp.Or(total.ownCPU, cpu)
		total.rss += float64(memory.Rss)
		total.anonymous += float64(memory.Anonymous)
		total.pss += float64(memory.Pss)
		total.peak += float64(status.VmHWM)
		total.cpu += cpu
	}
	return total, nil
}

// family returns the process, and then its children and the rest of its group.
func (p *process) family() (procfs.Procs, error) {
	leader, err := procfs.NewProc(p.cmd.Process.Pid)
	if err != nil {
		return nil, fmt.Errorf("the process of %s is gone: %w", filepath.Base(p.log), err)
	}
	all, err := procfs.AllProcs()
	others := slices.DeleteFunc(all, func(other procfs.Proc) bool {
		group, err := unix.Getpgid(other.PID)
		if other.PID == leader.PID || err != nil {
			return true
		}
		stat, err := other.Stat()
		return err != nil || group != leader.PID && stat.PPID != leader.PID
	})
	return append(procfs.Procs{leader}, others...), err
}

// cpuTime reads the scheduler's own count of nanoseconds. Unlike the files in
// /proc, it is not in ticks and keeps the threads that have ended.
func cpuTime(pid int) (time.Duration, error) {
	const schedulerClock = 2 // as clock_getcpuclockid(3) builds it
	var used unix.Timespec
	err := unix.ClockGettime(int32(^pid<<3|schedulerClock), &used)
	return time.Duration(used.Nano()), err
}

// cpuSince returns the seconds of CPU used since an earlier reading.
func (u usage) cpuSince(before usage) (float64, error) {
	if !slices.Equal(u.pids, before.pids) {
		return 0, fmt.Errorf("the processes %v became %v, so their CPU time is not known", before.pids, u.pids)
	}
	return (u.cpu - before.cpu).Seconds(), nil
}

func listen(ctx context.Context, address string) (net.Listener, error) {
	return new(net.ListenConfig).Listen(ctx, "tcp", address)
}

// freeAddress returns an address on loopback that nothing listens on.
func freeAddress(ctx context.Context) (string, error) {
	listener, err := listen(ctx, "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	return listener.Addr().String(), listener.Close()
}

func portOf(address string) string {
	_, port, _ := net.SplitHostPort(address) // it came from a listener
	return port
}
