// Package clock reads the node's clocks.
package clock

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// Uptime reads the boot clock, which every process of a node shares.
func Uptime() model.Uptime {
	var now unix.Timespec
	// It fails only for a clock that does not exist, and this one is older than
	// any kernel that Go runs on.
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now)
	return time.Duration(now.Nano())
}

// Now reads the boot clock and the wall clock together.
func Now() model.Moment {
	return model.Moment{Boot: Uptime(), Wall: time.Now().Round(0)}
}
