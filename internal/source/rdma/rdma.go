// Package rdma reads the ports of InfiniBand, RoCE and EFA devices, and finds who has them open.
//
// procfs's InfiniBandClass reads every counter of every device at each call, which
// some devices answer with a flood of kernel messages. That is why it is not used.
package rdma

import (
	"context"
	"errors"
	"io/fs"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/pace"
	"github.com/gpuwitness/gpuwitness/internal/source/sysfs"
)

// Each poll reads only the ports' states. The rest takes the firmware a command
// for each file, and is read when a state changes, or else every fullPeriod.
var periods = pace.Periods{Alert: 2 * time.Second, Calm: 4 * time.Second}

const (
	fullPeriod     = 15 * time.Second
	calmFullPeriod = time.Minute
	// usersPeriod is how often every process's files are searched while a NIC has a problem.
	usersPeriod = 30 * time.Second
)

// A Source reports a model.NICReading whenever one differs from the last.
type Source struct {
	SysRoot, ProcRoot string
	Pace              *pace.Pace
	// LookUp returns the process with a pid, or nil.
	LookUp func(pid int) *model.Process
	// HasProblem reports whether some NIC has one, which makes its users worth finding.
	HasProblem func() bool

	last   *model.NICReading
	status sysfs.Look
	readAt model.Uptime
	states []string // the names of the devices and the states of the ports, at readAt

	counters   counterReader
	verbs      map[string]string // the device behind each of /dev/infiniband/uverbsN
	searchedAt model.Uptime
	isDenied   bool // the last search could not see some process's files
}

// Watch polls until ctx ends. What it cannot read shows in its status.
func (s *Source) Watch(ctx context.Context, report func(model.Observation)) error {
	look := func() sysfs.Look { return s.look(clock.Uptime()) }
	sysfs.Poll(ctx, model.RDMA, look, func() { s.Pace.Wait(ctx, periods, nil) }, report)
	return nil
}

func (s *Source) classDir() string { return filepath.Join(s.SysRoot, "class/infiniband") }

func (s *Source) look(now model.Uptime) sysfs.Look {
	names, err := sysfs.List(s.classDir())
	hasNoRDMA := errors.Is(err, fs.ErrNotExist) && !sysfs.Exists(s.classDir()) && sysfs.Exists(s.SysRoot, "class")
	if err != nil && !hasNoRDMA { // a failed read is not a device that has vanished
		return sysfs.Unreadable(err, s.last != nil, "InfiniBand, RoCE and EFA ports")
	}
	var news []model.Observation
	hasChanged := s.last == nil || !slices.Equal(s.states, s.glance(names))
	needsUsers := hasChanged && s.last != nil || now-s.searchedAt >= usersPeriod && s.HasProblem()
	if needsUsers { // first, since a job does not outlive its port by much
		s.searchedAt, news = now, append(news, s.findUsers(now))
	}
	if age := now - s.readAt; hasChanged || age >= calmFullPeriod || age >= fullPeriod && !s.Pace.IsCalm() {
		reading := s.read(names, now)
		if s.last == nil || !sameReading(*s.last, reading) {
			news = append(news, reading)
		}
		s.last, s.readAt, s.status = &reading, now, s.describe(reading.NICs)
		s.states = statesOf(names, reading.NICs, func(_ model.NICDevice, port model.Port) string { return port.State })
	}
	return sysfs.Look{State: s.status.State, Detail: s.status.Detail, News: news}
}

func (s *Source) glance(names []string) []string {
	return statesOf(names, s.last.NICs, func(nic model.NICDevice, port model.Port) string {
		return stateName(sysfs.Text(s.portDir(nic.Name, port.Number), "state"))
	})
}

func statesOf(names []string, nics []model.NICDevice, stateOf func(model.NICDevice, model.Port) string) []string {
	states := slices.Clone(names)
	for _, nic := range nics {
		for _, port := range nic.Ports {
			states = append(states, stateOf(nic, port))
		}
	}
	return states
}

func sameReading(a, b model.NICReading) bool {
	a.At, a.Previous = b.At, b.Previous
	return reflect.DeepEqual(a, b)
}

// describe says what the source does not see.
func (s *Source) describe(nics []model.NICDevice) sysfs.Look {
	if len(nics) == 0 {
		return sysfs.Look{State: model.SourceOff, Detail: s.classDir() + " has no device, so no InfiniBand, RoCE or EFA port is watched"}
	}
	var notes []string
	note := func(what string, holds func(model.NICDevice) bool) {
		var names []string
		for _, nic := range nics {
			if holds(nic) {
				names = append(names, nic.Name)
			}
		}
		if len(names) > 0 {
			notes = append(notes, what+": "+strings.Join(names, ", "))
		}
	}
	note("not watched, for carrying the default route", func(nic model.NICDevice) bool { return nic.IsManagement })
	note("the state of a port cannot be read", func(nic model.NICDevice) bool { return !nic.IsReadable() })
	note("the device refuses to give its counters", func(nic model.NICDevice) bool { return s.counters.isRefusedBy(filepath.Join(s.classDir(), nic.Name)) })
	note("an error counter is stuck at its highest value until `perfquery -R` resets it", hasStuckCounter)
	if s.isDenied {
		notes = append(notes, "only a privileged agent can see which pods have a NIC open")
	}
	return sysfs.Look{State: model.SourceOK, Detail: strings.Join(notes, "; ")}
}
