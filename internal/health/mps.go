package health

import (
	"cmp"
	"slices"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// convictMPSClients fails the containers that go down with a channel's owner because
// they use one MPS server. It reports whether the owner is that server itself.
func (t *Tracker) convictMPSClients(a *attribution, owner model.ContainerRef) (isServer bool) {
	if a.cause.Reach >= model.ReachesHolders {
		return false
	}
	clients := t.mpsClients(a)
	ownerIsClient := slices.ContainsFunc(clients, func(client grant) bool { return sameContainer(client.ref, owner) })
	isServer = len(clients) > 0 && !ownerIsClient && t.isMPSServer(a, owner)
	if !ownerIsClient && !isServer {
		return false
	}
	for _, client := range sharingOneServer(clients, owner, a.instance) {
		if !sameContainer(client.ref, owner) && !a.isPartial && t.wasRunning(client.holder, a.window) {
			hit := a.on(client.ref, model.Victim, model.ByMPSServer)
			hit.after = a.began
			t.apply(hit)
		}
	}
	return isServer
}

// sharingOneServer narrows the clients to one MIG instance, since each has a server of
// its own: the one that the fault names, or else the owner's, or else the only one in use.
func sharingOneServer(clients []grant, owner model.ContainerRef, where instance) []grant {
	var candidates []instance
	ownerIsClient := slices.ContainsFunc(clients, func(client grant) bool { return sameContainer(client.ref, owner) })
	for _, client := range clients {
		if client.unplaced {
			return nil
		}
		if sameContainer(client.ref, owner) || !ownerIsClient {
			candidates = append(candidates, client.instances...)
		}
	}
	switch {
	case where.gpuInstance.Known, len(candidates) == 0:
		return clients
	case len(slices.Compact(candidates)) > 1:
		return nil
	default:
		return slices.DeleteFunc(clients, func(client grant) bool { return !client.covers(candidates[0]) })
	}
}

// mpsClients returns the holders that use the MPS server which the node provides.
func (t *Tracker) mpsClients(a *attribution) []grant {
	holders := slices.DeleteFunc(a.gpu.everyHolder(), func(held grant) bool { return !held.covers(a.instance) })
	if t.mpsNode {
		return holders // the device plugin gives no other way onto the GPU
	}
	var clients []grant
	for _, known := range a.gpu.users {
		if a.window.After-known.seen > longestPause || known.Started > a.window.By {
			continue
		}
		ref, _ := t.locate(known.Process, a.gpu)
		i := slices.IndexFunc(holders, func(held grant) bool { return sameContainer(held.ref, ref) })
		switch {
		case known.mpsClient && i >= 0:
			clients = append(clients, holders[i])
		case known.mpsClient:
		case known.unplaced, t.holdsGPU(cmp.Or(ref.UID, known.PodUID)):
			return nil // it may be a tenant's own server, and NVML does not say who uses which
		}
	}
	return clients
}

// mayBeMPSServer is enough to spare a channel's owner, which then only ran a client's work.
func (t *Tracker) mayBeMPSServer(a *attribution, owner model.ContainerRef) bool {
	return strings.HasPrefix(a.comm, "nvidia-cuda-mps") && !t.holdsGPU(cmp.Or(owner.UID, a.owner.PodUID))
}

// isMPSServer needs more than the name, which any tenant can take.
// The server belongs to the host or a DaemonSet, or, as with DRA, it is the one
// process that NVML lists beside the clients.
func (t *Tracker) isMPSServer(a *attribution, owner model.ContainerRef) bool {
	if !t.mayBeMPSServer(a, owner) {
		return false
	}
	if a.owner.PodUID == "" || t.ownerOf(owner).Kind == "DaemonSet" {
		return true
	}
	isListed, hasClients := false, false
	for _, listed := range a.gpu.Users {
		switch {
		case listed.MPSClient:
			hasClients = true
		case listed.PID != a.owner.PID:
			return false
		default:
			isListed = true
		}
	}
	return isListed && hasClients
}

func (t *Tracker) holdsGPU(podUID string) bool {
	return podUID != "" && slices.ContainsFunc(t.gpus, func(g *gpu) bool {
		return slices.ContainsFunc(g.everyHolder(), func(held grant) bool { return held.ref.UID == podUID })
	})
}
