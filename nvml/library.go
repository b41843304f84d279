package nvml

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/nvml/internal/wire"
)

// Library is the source that asks NVML, through a child process, for the node's
// GPUs and their Xids. The zero value searches for the library.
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
	Silence time.Duration
}

// Watch runs one child until it fails or ctx ends. While ctx lasts, it does not
// return before the child is gone, so that stuck children cannot pile up.
func (l Library) Watch(ctx context.Context, report func(model.Observation)) error {
	path, err := findLibrary(l.Path, l.DriverRoot)
	if err != nil {
		return err
	}
	c, err := startChild(l.Program, "nvml", "--library", path, "--sys-root", l.SysRoot, "--period", cmp.Or(l.Period, 2*time.Second).String())
	if err != nil {
		return err
	}
	r := &relay{report: report}
	err = c.follow(ctx, cmp.Or(l.Silence, 30*time.Second), r.forward)
	if ctx.Err() == nil {
		// A child that is stuck in the driver may take minutes to die.
		r.setStatus(model.SourceDown, err.Error())
	}
	c.stop(ctx, r.forwardXid)
	return err
}

// A relay turns a child's messages into observations.
type relay struct {
	report func(model.Observation)
	status model.SourceStatus // as last reported
}

func (r *relay) forward(message wire.Message) error {
	if message.Failure != "" {
		return errors.New(oneLine(message.Failure))
	}
	if message.Inventory != nil {
		r.report(inventoryOf(message.Inventory))
		r.setStatus(stateOf(message.Inventory.Devices))
	}
	r.forwardXid(message)
	return nil
}

func (r *relay) forwardXid(message wire.Message) {
	xid := message.Xid
	if xid == nil {
		return
	}
	r.report(model.Fault{
		Signal:          model.Signal{Kind: model.Xid, Code: xid.Code},
		Source:          model.NVML,
		PCI:             xid.PCI,
		Window:          model.Window{After: xid.After, By: xid.By},
		GPUInstance:     xid.GPUInstance,
		ComputeInstance: xid.ComputeInstance,
	})
}

func (r *relay) setStatus(state model.SourceState, detail string) {
	if status := (model.SourceStatus{Source: model.NVML, State: state, Detail: detail}); status != r.status {
		r.status = status
		r.report(status)
	}
}

func inventoryOf(sent *wire.Inventory) model.Inventory {
	inventory := model.Inventory{Source: model.NVML, Began: sent.Began, DriverVersion: sent.DriverVersion}
	for _, device := range sent.Devices {
		// An index alone names no GPU: the numbering shifts when one drops out.
		if device.PCI != "" {
			inventory.Devices = append(inventory.Devices, device.Device)
		}
	}
	return inventory
}

// stateOf says whether Xids would arrive, and for which GPUs they would not. A
// GPU that is reported as lost is that GPU's trouble, and not the source's.
func stateOf(devices []wire.Device) (model.SourceState, string) {
	var unheard, reasons []string
	heard := 0
	for _, device := range devices {
		switch {
		case device.Unheard == "":
			heard++
		case !device.Lost || device.PCI == "":
			unheard = append(unheard, strconv.Itoa(device.Index.Value))
			if !slices.Contains(reasons, device.Unheard) {
				reasons = append(reasons, device.Unheard)
			}
		}
	}
	why := oneLine(strings.Join(reasons, "; "))
	switch {
	case len(unheard) == 0:
		return model.SourceOK, ""
	case heard == 0:
		return model.SourceDown, fmt.Sprintf("NVML lists the GPUs but reports no Xids (%s): keep --kmsg readable, since only the kernel log shows them", why)
	default:
		return model.SourceOK, fmt.Sprintf("only the kernel log shows the Xids of GPU %s (%s)", strings.Join(unheard, ", "), why)
	}
}
