// Package model holds the words that the rest of gpuwitness thinks in: faults,
// GPUs, holders, incidents, and the snapshot that ties them together.
//
// It imports nothing else of ours. Its types are not stored, and are sent only
// between programs of one build, so they are free to change.
package model

import "time"

// Uptime is a reading of the boot clock. Every verdict is made on it, because
// the wall clock steps and the kernel log's own clock drifts.
type Uptime = time.Duration

// A Moment is one instant on both clocks: Boot to decide with, Wall to show.
type Moment struct {
	Boot Uptime
	Wall time.Time
}

// WallAt returns the time of day at which the boot clock read t.
func (m Moment) WallAt(t Uptime) time.Time { return m.Wall.Add(t - m.Boot) }

// A Window bounds when something happened. A reader that was frozen or behind
// knows only that a fault came after it last found its source empty, and by
// the time it read it.
type Window struct {
	After, By Uptime
}
