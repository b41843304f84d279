package health

import (
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// formerHolderMemory is how long a GPU remembers a holder that left: long
// enough for any fault from its time to have been charged.
const formerHolderMemory = time.Minute

// mostGPUs bounds the GPUs that are made up from the kubelet's IDs alone.
const mostGPUs = 64

// A grant is one holder's share of one GPU.
type grant struct {
	*holder
	ids       []string
	instances []instance // none for a whole GPU or a replica of one
	// unplaced marks a MIG device that is known to be on this GPU, but not where.
	unplaced bool
}

// An instance is a MIG device. A part that is unknown matches any.
type instance struct {
	gpuInstance, computeInstance model.Optional[int]
}

func (i instance) overlaps(other instance) bool {
	agree := func(a, b model.Optional[int]) bool { return !a.Known || !b.Known || a == b }
	return agree(i.gpuInstance, other.gpuInstance) && agree(i.computeInstance, other.computeInstance)
}

func (g grant) covers(where instance) bool {
	return len(g.instances) == 0 || g.unplaced || slices.ContainsFunc(g.instances, where.overlaps)
}

// grantDevices matches the kubelet's device IDs with the GPUs, if either changed.
func (t *Tracker) grantDevices() {
	if !t.grantsStale {
		return
	}
	t.removeGPUs(func(g *gpu) bool { return g.placeholder })
	for _, g := range t.gpus {
		g.former = slices.DeleteFunc(append(g.former, g.holders...), func(held grant) bool {
			return held.left == never || t.now.Boot-held.left > formerHolderMemory
		})
		g.holders, g.contested = nil, false
	}
	t.unresolved = nil
	for _, h := range t.holders {
		if known := t.pods[h.ref.UID]; known != nil {
			h.owner = known.Owner
		}
		for _, id := range t.grantedIDs(h) {
			g, where := t.resolve(id)
			switch standing := t.standingOf(h, id, g); {
			case standing == notHeld:
			case g == nil:
				t.unresolved = append(t.unresolved, model.Claim{Container: h.ref, Device: id})
			case standing == perhapsHeld:
				g.contested = true
			default:
				g.grant(h, id, where)
			}
		}
	}
	t.matchOffers()
	t.grantsStale = false
}

// grantedIDs swaps IDs that say nothing of the GPU for those on the pod.
func (t *Tracker) grantedIDs(h *holder) []model.DeviceID {
	var ids, annotated []model.DeviceID
	for _, id := range h.devices {
		if id.Annotated {
			annotated = append(annotated, id)
		} else {
			ids = append(ids, id)
		}
	}
	if len(annotated) == 0 {
		return ids
	}
	var granted []string
	if known := t.pods[h.ref.UID]; known != nil {
		granted = known.Granted[h.ref.Container]
	}
	for _, uuid := range granted {
		ids = append(ids, model.DeviceID{Resource: annotated[0].Resource, ID: uuid, UUID: uuid})
	}
	if len(granted) == 0 {
		for _, id := range annotated {
			ids = append(ids, model.DeviceID{Resource: id.Resource, ID: id.ID}) // unresolved
		}
	}
	return ids
}

// resolve returns the GPU that an ID names, or nil. It never guesses.
func (t *Tracker) resolve(id model.DeviceID) (*gpu, instance) {
	g := t.findGPU(func(g *gpu) bool {
		return id.UUID != "" && g.UUID == id.UUID ||
			id.Minor.Known && g.Minor == id.Minor ||
			slices.ContainsFunc(g.Instances, func(mig model.Instance) bool { return id.InstanceUUID != "" && mig.UUID == id.InstanceUUID })
	})
	if mayAddGPU := !t.enumerated && len(t.gpus) < mostGPUs; g == nil && id.UUID != "" && mayAddGPU {
		// The kernel log will give its address, just before its first Xid.
		g = t.addGPU(model.Device{UUID: id.UUID})
		g.placeholder = true
	}
	if g == nil {
		return nil, instance{}
	}
	for _, mig := range g.Instances {
		if id.InstanceUUID != "" && mig.UUID == id.InstanceUUID {
			return g, instance{model.Some(mig.GPUInstance), model.Some(mig.ComputeInstance)}
		}
		if id.Start.Known && mig.Start == id.Start && mig.ProfileID == id.ProfileID {
			return g, instance{gpuInstance: model.Some(mig.GPUInstance)}
		}
	}
	return g, instance{id.GPUInstance, id.ComputeInstance}
}

func (g *gpu) grant(h *holder, id model.DeviceID, where instance) {
	if len(g.holders) == 0 || g.holders[len(g.holders)-1].holder != h {
		g.holders = append(g.holders, grant{holder: h})
	}
	held := &g.holders[len(g.holders)-1]
	held.ids = append(held.ids, id.ID)
	held.unplaced = held.unplaced || id.Start.Known && where == instance{}
	if where != (instance{}) {
		held.instances = append(held.instances, where)
	}
}

// everyHolder returns the GPU's holders, and those that have only just left.
func (g *gpu) everyHolder() []grant { return slices.Concat(g.holders, g.former) }

func (g *gpu) isHeldBy(ref model.ContainerRef) bool {
	return slices.ContainsFunc(g.everyHolder(), func(held grant) bool { return sameContainer(held.ref, ref) })
}
