package nvml

import (
	"cmp"
	"context"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// Library is the source that asks NVML, through a child process, for the node's
// GPUs and their Xids. The zero value searches for the library. It remembers
// from one Watch to the next which GPU is which, so calls must not overlap.
type Library struct {
	// Path is the path of libnvidia-ml.so.1. If it is empty, the library is
	// searched for under DriverRoot, or with none, wherever drivers are installed.
	Path, DriverRoot string
	// SysRoot is the node's /sys, which shows how wide each GPU's slot is.
	SysRoot string

	// Program is the child, by default gpuwitness-driver beside this executable.
	Program string
	// Period is the time between inventories, by default 2 s.
	Period time.Duration
	// Silence is how long the child may hang before it is killed, by default 30 s.
	// It has six times that to start. A GPU that does not answer for a third of it is reported.
	Silence time.Duration

	roster roster
}

// Watch runs one child until it fails or ctx ends. It does not return before
// the child is gone, which takes long if that is stuck in the driver: so stuck
// children cannot pile up, and the caller knows when the driver is free.
func (l *Library) Watch(ctx context.Context, report func(model.Observation)) error {
	path, err := findLibrary(l.Path, l.DriverRoot)
	if err != nil {
		return err
	}
	c, err := startChild(l.Program, "nvml", "--library", path, "--sys-root", l.SysRoot,
		"--period", cmp.Or(l.Period, defaultPeriod).String(), "--patience", (cmp.Or(l.Silence, defaultSilence) / 3).String())
	if err != nil {
		return err
	}
	r := &relay{source: model.NVML, report: report, roster: &l.roster}
	return r.run(ctx, c, l.Silence)
}
