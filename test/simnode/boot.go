package simnode

import (
	"errors"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/clock"
)

// logClockKey holds how far the kernel log's clock is ahead of the boot clock.
const logClockKey = "clock.ahead"

// SetLogClock makes the kernel log's clock jump to a reading, and run on from
// there. Until then it agrees with the boot clock.
func (n *Node) SetLogClock(reading time.Duration) error {
	return n.update(kernelState, func(kernel state) error {
		kernel[logClockKey] = (reading - clock.Uptime()).String()
		return nil
	})
}

func (s state) logClock() time.Duration { return clock.Uptime() + s.logClockAhead() }

func (s state) logClockAhead() time.Duration {
	ahead, _ := time.ParseDuration(s[logClockKey]) // a clock that was never set is right
	return ahead
}

// Reboot gives the node a new boot ID and an empty kernel log, whose sequence
// numbers and clock start from zero, and resets its GPUs. Stop the agent first.
// Pods and processes stay, and the boot clock, which is the machine's, runs on.
func (n *Node) Reboot() error {
	bootID := n.path("proc", "sys", "kernel", "random", "boot_id")
	before, err := os.ReadFile(bootID)
	if err != nil {
		return err
	}
	errs := []error{replaceFile(bootID, []byte(uuidOf(string(before))+"\n"))}
	errs = append(errs, n.update(kernelState, func(kernel state) error {
		for key := range kernel {
			if strings.HasPrefix(key, "xids.") { // the driver announces each GPU again
				delete(kernel, key)
			}
		}
		kernel["seq"] = "-1"
		if info, err := os.Stat(n.Kmsg()); err != nil || !info.Mode().IsRegular() {
			return err
		}
		return replaceFile(n.Kmsg(), nil)
	}), n.SetLogClock(0))
	for _, gpu := range n.GPUs {
		errs = append(errs, n.ResetGPU(gpu.Index))
	}
	if n.hasEngine() {
		errs = append(errs, replaceFile(n.path("sim", loggedStore), nil), n.RestartEngine(0))
	}
	return errors.Join(errs...)
}

// HideLastGPU takes the GPU with the highest index out of the driver's library
// and files, as if it had not come up at boot. It stays in GPUs.
func (n *Node) HideLastGPU() error {
	last := n.GPUs[len(n.GPUs)-1]
	return errors.Join(
		os.RemoveAll(n.path("proc", "driver", "nvidia", "gpus", last.BusID())),
		n.set(driverState, "count", strconv.Itoa(last.Index)),
	)
}
