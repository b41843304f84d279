package health

import (
	"slices"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// mpsNeighbours returns the containers that go down with a faulting client of
// an MPS server, and whether the process named is that server itself.
func (t *Tracker) mpsNeighbours(c *charge, named model.ContainerRef) (neighbours []model.ContainerRef, isServer bool) {
	namedIsClient := false
	for _, held := range c.gpu.everyHolder() {
		switch {
		case !held.covers(c.instance) || !t.isMPSClient(held.holder, c.gpu):
		case sameContainer(held.ref, named):
			namedIsClient = true
		case t.wasRunning(held.holder, c.window):
			neighbours = append(neighbours, held.ref)
		}
	}
	isServer = len(neighbours) > 0 && t.mayBeMPSServer(named, c.comm)
	if !namedIsClient && !isServer {
		return nil, false
	}
	return neighbours, isServer
}

// mayBeMPSServer needs more than the name, which any tenant can take: the
// server belongs to the host or to a DaemonSet, and holds no GPU.
func (t *Tracker) mayBeMPSServer(named model.ContainerRef, comm string) bool {
	isSystem := named == model.ContainerRef{} || t.ownerOf(named).Kind == "DaemonSet"
	return isSystem && strings.HasPrefix(comm, "nvidia-cuda-mps") &&
		!slices.ContainsFunc(t.holders, func(h *holder) bool { return samePod(h.ref, named) })
}

func (t *Tracker) isMPSClient(h *holder, g *gpu) bool {
	if t.mpsNode {
		return true
	}
	for _, known := range g.users {
		if !known.mpsClient {
			continue
		}
		if ref, _ := t.locate(known.Process, g); sameContainer(ref, h.ref) {
			return true
		}
	}
	return false
}
