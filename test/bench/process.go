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

const mebibyte = 1 << 20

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
	if err == nil || errors.Is(ctx.Err(), context.Canceled) {
		return err
	}
	log, _ := os.ReadFile(p.log)
	return fmt.Errorf("%w\nThe end of %s:\n%s", err, filepath.Base(p.log), log[max(len(log)-2000, 0):])
}

// A final is an error that waiting will not cure.
type final struct{ error }

// poll calls check until it passes or ctx ends. Its last error says what was awaited.
func poll(ctx context.Context, every time.Duration, check func() error) error {
	for ; ; time.Sleep(every) {
		if err := check(); err == nil || errors.As(err, new(final)) || ctx.Err() != nil {
			return err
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
	pids                 []int
	anonymous, pss, peak float64 // bytes
	cpu                  time.Duration
	wakeUps              uint64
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
		woken, wokenErr := wakeUps(member.PID)
		if err := errors.Join(memoryErr, statusErr, cpuErr, wokenErr); err != nil {
			return total, err
		}
		total.pids = append(total.pids, member.PID)
		total.anonymous += float64(memory.Anonymous)
		total.pss += float64(memory.Pss)
		total.peak += float64(status.VmHWM)
		total.cpu += cpu
		total.wakeUps += woken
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

// cpuTime reads the scheduler's own count of nanoseconds, which is the one in schedstat.
// Unlike that file, it is of all threads, and keeps those that have ended.
func cpuTime(pid int) (time.Duration, error) {
	const schedulerClock = 2 // as clock_getcpuclockid(3) builds it
	var used unix.Timespec
	err := unix.ClockGettime(int32(^pid<<3|schedulerClock), &used)
	return time.Duration(used.Nano()), err
}

// wakeUps counts the times that a process's threads have gone to sleep. To be
// preempted is not among them, so the machine's load adds little.
func wakeUps(pid int) (count uint64, err error) {
	threads, err := procfs.AllThreads(pid)
	for _, thread := range threads {
		if status, err := thread.NewStatus(); err == nil { // or it has just ended
			count += status.VoluntaryCtxtSwitches
		}
	}
	return count, err
}

// checkSameProcesses says whether two readings can be compared.
func checkSameProcesses(before, after usage) error {
	if !slices.Equal(before.pids, after.pids) {
		return fmt.Errorf("the processes %v became %v, so what they used is not known", before.pids, after.pids)
	}
	return nil
}

// freeAddress returns an address on loopback that nothing listens on.
func freeAddress(ctx context.Context) (string, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	return listener.Addr().String(), listener.Close()
}

func portOf(address string) string {
	_, port, _ := net.SplitHostPort(address) // it came from a listener
	return port
}
