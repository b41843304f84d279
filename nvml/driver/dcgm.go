//go:build cgo

package driver

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/NVIDIA/go-dcgm/pkg/dcgm"
	"github.com/NVIDIA/go-nvml/pkg/dl"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/pace"
	"github.com/gpuwitness/gpuwitness/nvml/internal/wire"
)

const pollsPerInventory = 4

// dcgmNeeded are the symbols behind the calls that there is no doing without, those
// that the binding makes unasked included.
var dcgmNeeded = []string{
	"errorString", "dcgmInit", "dcgmConnect_v2", "dcgmGetEntityGroupEntities",
	"dcgmGroupCreate", "dcgmGroupAddEntity", "dcgmGroupDestroy", "dcgmFieldGroupCreate", "dcgmFieldGroupDestroy",
	"dcgmWatchFields", "dcgmUpdateAllFields", "dcgmGetValuesSince_v2", "dcgmEntitiesGetLatestValues",
}

// errRearranged ends a session whose groups no longer hold all there is to watch.
var errRearranged = errors.New("the GPUs or MIG devices have changed")

// An engine is the connection to a host engine. However this process ends, the
// engine then drops the groups and watches that were made through it.
type engine struct {
	options
	lib  *dl.DynamicLibrary
	send func(wire.Message)

	driverVersion string
	names         map[uint]model.Device // by DCGM's GPU ID, since a lost GPU says nothing
	health        healthWatches
}

// watchDCGM sends an inventory every period, and Xid samples more often.
func watchDCGM(opts options, send func(wire.Message)) error {
	e := &engine{options: opts, send: send, names: map[uint]model.Device{}}
	if err := e.connect(); err != nil {
		return err
	}
	for {
		if err := e.watch(); !errors.Is(err, errRearranged) {
			return err
		}
		time.Sleep(e.period / pollsPerInventory)
	}
}

func (e *engine) connect() error {
	const cure = "add DCGM 4's libdcgm.so.4 to the image or mount it, and give its path as --dcgm-library"
	// The binding loads the library by its bare name, and so gets this one.
	e.lib = dl.New(e.library, dl.RTLD_LAZY|dl.RTLD_GLOBAL)
	if err := e.lib.Open(); err != nil {
		return fmt.Errorf("cannot load DCGM (%w): %s", err, cure)
	}
	if symbol := e.missing(dcgmNeeded...); symbol != "" {
		return fmt.Errorf("%s has no %s: %s", e.library, symbol, cure)
	}
	const rtldNoLoad = 4
	if dl.New("libdcgm.so.4", dl.RTLD_LAZY|rtldNoLoad).Open() != nil {
		return fmt.Errorf("%s is of another version of DCGM: %s", e.library, cure)
	}
	const notUnixSocket = "0"
	if _, err := dcgm.Init(dcgm.Standalone, e.address, notUnixSocket); err != nil {
		return fmt.Errorf("cannot reach DCGM's host engine at %s (%w): "+
			"start nv-hostengine on this node (the GPU Operator's dcgm.enabled), or correct --dcgm", e.address, err)
	}
	return nil
}

// missing returns the first of these symbols that the library lacks, if any.
func (e *engine) missing(symbols ...string) string {
	for _, symbol := range symbols {
		if e.lib.Lookup(symbol) != nil {
			return symbol
		}
	}
	return ""
}

// watch lasts for as long as one arrangement of GPUs and MIG devices does.
func (e *engine) watch() error {
	s := &session{engine: e}
	defer s.close()
	if err := s.open(); err != nil {
		return err
	}
	polls := pace.Periods{Alert: e.period / pollsPerInventory, Calm: e.period}
	for inventories, last := 0, model.Uptime(0); ; e.pace.Wait(context.Background(), polls, nil) {
		period, now := e.period, clock.Uptime()
		if e.pace.IsCalm() {
			period *= calmRounds
		}
		due := inventories == 0 || pace.HasTicked(period, last, now)
		// Xids go first, so that what is history is settled before the source is ok.
		if err := s.sendSamples(due && inventories%slowRounds == 0); err != nil {
			return err
		}
		if due {
			// The health watches look back for only a minute, so they go by the clock.
			checksHealth := inventories == 0 || pace.HasTicked(slowRounds*e.period, last, now)
			if err := s.sendInventory(checksHealth); err != nil {
				return err
			}
			inventories, last = inventories+1, now
		}
	}
}

// failed explains a call to the engine that there is no doing without.
func (e *engine) failed(what string, err error) error {
	return fmt.Errorf("DCGM's host engine at %s failed to %s (%w): check that nv-hostengine is running, and is DCGM 4", e.address, what, err)
}
