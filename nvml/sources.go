// Package nvml reads the GPUs through the driver's files under /proc, and through
// NVML and DCGM, which run in child processes.
//
// It serves package agent, and its sources report that package's internal types.
package nvml

import (
	"cmp"
	"context"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/pace"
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
	// Period is the time between inventories, by default 2 s. While Pace is calm, nine
	// in ten only list the processes.
	Period time.Duration
	Pace   *pace.Pace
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
	silence := cmp.Or(l.Silence, defaultSilence)
	r := &relay{source: model.NVML, report: report, pace: l.Pace, silence: silence, roster: &l.roster}
	return r.run(ctx, l.Program, "nvml", "--library", path, "--sys-root", l.SysRoot,
		"--period", cmp.Or(l.Period, defaultPeriod).String(), "--patience", (silence / 3).String())
}

// DCGM is the source that asks this node's DCGM host engine, through a child
// process, for the GPUs, their Xids and their health. It remembers from one
// Watch to the next which Xids it has reported, so calls must not overlap.
type DCGM struct {
	// Engine is the host engine's HOST:PORT.
	Engine string
	// Path is the path of libdcgm.so.4. If it is empty, the library is searched for.
	Path string

	// These are as for Library.
	Program         string
	Period, Silence time.Duration
	Pace            *pace.Pace

	samples sampleLog
}

// Watch runs one child, as Library's does.
func (d *DCGM) Watch(ctx context.Context, report func(model.Observation)) error {
	path, err := findDCGM(d.Path)
	if err != nil {
		return err
	}
	d.samples.reconnect()
	r := &relay{source: model.DCGM, report: report, pace: d.Pace, silence: cmp.Or(d.Silence, defaultSilence), samples: &d.samples}
	return r.run(ctx, d.Program, "dcgm", "--library", path, "--engine", d.Engine, "--period", cmp.Or(d.Period, defaultPeriod).String())
}

// IsEngineAddress reports whether address has the form of DCGM.Engine.
func IsEngineAddress(address string) bool {
	host, port, err := net.SplitHostPort(address)
	if err != nil || host == "" || strings.ContainsAny(host, "/$ \t\r\n") {
		return false
	}
	number, err := strconv.ParseUint(port, 10, 16)
	return err == nil && number > 0
}
