package nvml

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/pace"
	"github.com/gpuwitness/gpuwitness/nvml/internal/wire"
)

const (
	defaultPeriod  = 2 * time.Second
	defaultSilence = 30 * time.Second
	// silencesToStart is how many times longer NVML may take over its first inventory.
	// Without persistence mode the driver then starts each GPU in turn, in about 4 s.
	silencesToStart = 6
)

// A relay turns a child's messages into observations.
type relay struct {
	source  model.SourceName
	report  func(model.Observation)
	pace    *pace.Pace
	silence time.Duration      // how long the child may hang
	samples *sampleLog         // for DCGM
	roster  *roster            // for NVML
	status  model.SourceStatus // as last reported

	hasRead bool // whether an inventory has come
	fragile bool // see model.Attachment
	hung    bool // and is left running, since it is fragile
}

// run starts a child, relays until it fails or ctx ends, and then stops it.
func (r *relay) run(ctx context.Context, program string, args ...string) error {
	c, err := startChild(program, args...)
	if err != nil {
		return err
	}
	go c.keepPace(r.pace)
	err = r.follow(ctx, c)
	if ctx.Err() == nil {
		// A child that is stuck in the driver may take minutes to die.
		r.setStatus(model.SourceDown, err.Error())
	}
	c.stop(r.forwardFaults)
	r.setFragile(false)
	return err
}

// follow relays the child's messages, and decides which hangs to wait out.
func (r *relay) follow(ctx context.Context, c *child) error {
	for silences := 1; ; silences++ {
		err := c.follow(ctx, r.silence, r.forward)
		isStarting := r.source == model.NVML && !r.hasRead
		switch {
		case !errors.Is(err, errHung):
			return err
		case r.fragile:
			r.hung = true
			r.setStatus(model.SourceDown, "a call to the driver has hung, and is waited for, since confidential GPUs without "+
				"persistence mode need a reset once their last client has gone: look for Xids in the kernel log")
		case !isStarting:
			return r.explainHang(r.silence)
		case silences == silencesToStart:
			return r.explainHang(silencesToStart * r.silence)
		}
	}
}

func (r *relay) explainHang(silence time.Duration) error {
	if r.source == model.DCGM {
		return fmt.Errorf("a call to DCGM's host engine has hung for %s, so %s was killed: "+
			"look for Xids in the kernel log, and restart the engine once nvidia-smi answers", silence, childName)
	}
	return fmt.Errorf("a call to the driver has hung for %s, so %s was killed: "+
		"a GPU is probably stuck; look for Xids in the kernel log, and reset it or reboot", silence, childName)
}

func (r *relay) forward(message wire.Message) error {
	if message.Failure != "" {
		return errors.New(oneLine(message.Failure))
	}
	if message.Inventory != nil {
		r.forwardInventory(message.Inventory)
	}
	if message.SameUsers != nil {
		r.report(*message.SameUsers)
	}
	r.forwardFaults(message)
	return nil
}

func (r *relay) forwardInventory(inventory *wire.Inventory) {
	if r.roster != nil {
		r.roster.complete(inventory.Devices)
	}
	r.hasRead, r.hung = true, r.hung && inventory.Stalled
	r.setFragile(inventory.Fragile)
	named := model.Inventory{Source: r.source, Began: inventory.Began, DriverVersion: inventory.DriverVersion}
	for _, device := range inventory.Devices {
		// An index alone names no GPU: the numbering shifts when one drops out.
		if device.PCI != "" {
			named.Devices = append(named.Devices, device.Device)
		}
	}
	r.report(named)
	if !r.hung {
		r.setStatus(r.stateOf(inventory))
	}
}

func (r *relay) setFragile(fragile bool) {
	if fragile != r.fragile {
		r.fragile = fragile
		r.report(model.Attachment{Fragile: fragile})
	}
}

func (r *relay) forwardFaults(message wire.Message) {
	if message.Samples != nil && r.samples != nil {
		for _, fault := range r.samples.add(*message.Samples) {
			r.report(fault)
		}
	}
	if message.Event != nil {
		r.report(*message.Event)
	}
	if message.NoAnswer != nil {
		r.report(*message.NoAnswer)
	}
}

func (r *relay) setStatus(state model.SourceState, detail string) {
	if status := (model.SourceStatus{Source: r.source, State: state, Detail: detail}); status != r.status {
		r.status = status
		r.report(status)
	}
}

// stateOf says whether Xids would arrive, and for which GPUs they would not. A
// GPU that is reported as lost is that GPU's trouble, and not the source's.
func (r *relay) stateOf(inventory *wire.Inventory) (model.SourceState, string) {
	var unheard, reasons []string
	heard := 0
	for _, device := range inventory.Devices {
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
		return model.SourceOK, oneLine(inventory.Lacking)
	case heard == 0:
		return model.SourceDown, fmt.Sprintf("%s lists the GPUs but reports no Xids (%s): "+
			"keep --kmsg readable, since only the kernel log shows them", strings.ToUpper(string(r.source)), why)
	default:
		return model.SourceOK, fmt.Sprintf("only the kernel log shows the Xids of GPU %s (%s)", strings.Join(unheard, ", "), why)
	}
}
