package health

import (
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// An instant is when something happened. Two records of the kernel log are compared
// by their stamps, which stay close together however late they are read.
type instant struct {
	window model.Window
	stamp  model.Optional[time.Duration]
}

func instantOf(fault model.Fault) instant {
	return instant{fault.Window, model.Optional[time.Duration]{Value: fault.Record.Stamp, Known: fault.Source == model.KernelLog}}
}

// isNear reports whether two instants may be within a distance of each other.
func (i instant) isNear(other instant, distance time.Duration) bool {
	if i.stamp.Known && other.stamp.Known {
		return (i.stamp.Value - other.stamp.Value).Abs() <= distance
	}
	return i.window.After-other.window.By <= distance && other.window.After-i.window.By <= distance
}

func isNear(earlier model.Optional[instant], now instant, distance time.Duration) bool {
	return earlier.Known && earlier.Value.isNear(now, distance)
}

// follows reports whether something happened with an instant, or soon after it.
func follows(later model.Optional[instant], at instant, within time.Duration) bool {
	isLater := later.Value.window.By >= at.window.After
	if later.Value.stamp.Known && at.stamp.Known {
		isLater = later.Value.stamp.Value >= at.stamp.Value
	}
	return isNear(later, at, burst) || isLater && isNear(later, at, within)
}
