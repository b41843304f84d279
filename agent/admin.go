package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"

	"github.com/gpuwitness/gpuwitness/agent/internal/server"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// An admin carries out the commands that change something.
type admin struct {
	loop   *loop
	driver *driverManager
	log    *slog.Logger

	releasing sync.Mutex // keeps the note and the driverManager in step
	note      releaseNote
}

// start serves the admin socket until ctx ends. The agent can do without it.
func (a *admin) start(ctx context.Context, wg *sync.WaitGroup, stateDir string) {
	warn := func(err error) {
		a.log.Warn("no admin socket, so `gpuwitness clear` and `release` will not work: "+
			"give the agent a --state-dir that it can write to, and restart it",
			"dir", stateDir, "error", err)
	}
	listener, err := server.ListenAdmin(ctx, stateDir)
	if err != nil {
		warn(err)
		return
	}
	wg.Go(func() {
		if err := server.ServeAdmin(ctx, a, stateDir, listener); err != nil {
			warn(err)
		}
	})
}

// Clear takes an operator's word that GPUs or NICs are well. One unknown name clears none.
func (a *admin) Clear(ctx context.Context, caller string, request api.ClearRequest) (answer api.Cleared, err error) {
	gpus, nics, err := choose(a.loop.current.latest(), request)
	if err != nil {
		return answer, err
	}
	for _, before := range nics {
		if !a.loop.apply(ctx, model.Clear{NIC: before.Name}) {
			return answer, ctx.Err()
		}
		cleared := api.ClearedGPU{Name: before.String(), Was: before.State.String()}
		for _, nic := range a.loop.Snapshot().NICs {
			if nic.Name == before.Name {
				cleared.Now = nic.State.String()
			}
		}
		answer.NICs = append(answer.NICs, cleared)
		a.log.Warn("NIC cleared", "nic", cleared.Name, "by", caller, "was", cleared.Was, "reasons", strings.Join(before.Reasons, " "))
	}
	for _, before := range gpus {
		name := before.Name()
		if !a.loop.apply(ctx, model.Clear{GPU: name.ID()}) {
			return answer, ctx.Err()
		}
		cleared := api.ClearedGPU{Name: name.String(), Was: before.State.String()}
		gpus := a.loop.Snapshot().GPUs
		if i := slices.IndexFunc(gpus, func(gpu model.GPU) bool { return gpu.Name().ID() == name.ID() }); i >= 0 {
			cleared.Now = gpus[i].State.String()
			if symptoms := gpus[i].Symptoms; len(symptoms) > 0 {
				answer.Warnings = append(answer.Warnings,
					fmt.Sprintf("at the last reading of %s, %s. Unless that has ended, its state will come back.",
						name.Short(), strings.Join(symptoms, ", and ")))
			}
		}
		answer.GPUs = append(answer.GPUs, cleared)
		a.log.Warn("GPU cleared", "gpu", cleared.Name, "by", caller, "was", cleared.Was, "reasons", strings.Join(before.Reasons, " "))
	}
	if !a.loop.save(ctx) {
		answer.Warnings = append(answer.Warnings,
			"the journal could not be written, so a restart of the agent may undo this. `gpuwitness gpus` says why.")
	}
	return answer, nil
}

// choose takes "all" for the GPUs alone. To clear a NIC also accepts that a port is down, which must be asked for by name.
func choose(snapshot *model.Snapshot, request api.ClearRequest) (gpus []model.GPU, nics []model.NIC, err error) {
	var names []string
	for _, gpu := range snapshot.GPUs {
		if names = append(names, gpu.Name().String()); request.All || slices.ContainsFunc(request.GPUs, gpu.Name().Matches) {
			gpus = append(gpus, gpu)
		}
	}
	for _, nic := range snapshot.NICs {
		if names = append(names, nic.String()); slices.ContainsFunc(request.GPUs, nic.Matches) {
			nics = append(nics, nic)
		}
	}
	if len(snapshot.GPUs) == 0 && len(nics) == 0 {
		return nil, nil, errors.New("the agent knows of no GPU: `gpuwitness gpus` shows what its sources lack")
	}
	for _, text := range request.GPUs {
		isGPU := slices.ContainsFunc(gpus, func(gpu model.GPU) bool { return gpu.Name().Matches(text) })
		if !isGPU && !slices.ContainsFunc(nics, func(nic model.NIC) bool { return nic.Matches(text) }) {
			return nil, nil, fmt.Errorf("this node has no GPU %q: give the index, UUID or PCI address of one of these: %s",
				plain.Cut(text, 100), strings.Join(names, ", "))
		}
	}
	return gpus, nics, nil
}
