package health

import (
	"math"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// mostRises bounds a history. It is more than a counter that is polled can fill in an hour.
const mostRises = 512

// rises is when a count went up lately, and by how much.
type rises []rise

type rise struct {
	when model.Window
	by   uint64
}

// add notes a rise, and returns the sum of those within the window that ends with it.
func (r *rises) add(at model.Uptime, by uint64, window time.Duration) (sum uint64) {
	return r.addSpread(model.Window{After: at, By: at}, by, window)
}

// addSpread is add for a rise between two readings, which may be as far apart as the window is long.
func (r *rises) addSpread(when model.Window, by uint64, window time.Duration) (sum uint64) {
	start := when.By - window
	*r = slices.DeleteFunc(*r, func(old rise) bool { return old.when.By <= start })
	*r = append((*r)[max(len(*r)-mostRises+1, 0):], rise{when, min(by, 1<<32)}) // so that the sum cannot overflow
	for _, one := range *r {
		sum += one.shareAfter(start)
	}
	return sum
}

// shareAfter takes a rise to have been even, and rounds up.
func (r rise) shareAfter(start model.Uptime) uint64 {
	if start <= r.when.After {
		return r.by
	}
	return uint64(math.Ceil(float64(r.by) * float64(r.when.By-start) / float64(r.when.By-r.when.After)))
}

// growth is how far a counter has risen. One that has fallen was reset, and a first reading says nothing of when.
func growth(before, now model.Optional[uint64]) uint64 {
	if !before.Known || !now.Known || now.Value < before.Value {
		return 0
	}
	return now.Value - before.Value
}
