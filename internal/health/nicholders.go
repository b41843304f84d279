package health

import (
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// nicUsersMemory is how long a list of who has a NIC open is believed. It is made afresh only while a NIC has a problem.
const nicUsersMemory = time.Minute

// holdersOf returns the containers that were given a NIC or one of its virtual functions, or have one open.
func (t *Tracker) holdersOf(n *nic) (holders []model.ContainerRef) {
	add := func(ref model.ContainerRef) {
		isListed := slices.ContainsFunc(holders, func(other model.ContainerRef) bool { return sameContainer(other, ref) })
		if known := t.pods[ref.UID]; !isListed && (known == nil || !known.Finished) {
			holders = append(holders, ref)
		}
	}
	names := append([]string{n.Name, string(n.PCI)}, n.Aliases...)
	for _, claim := range t.nicClaims {
		if claim.Device == "" && n.wasEverUp() || claim.Device != "" && slices.Contains(names, claim.Device) {
			add(t.withUID(claim.Container))
		}
	}
	if len(n.problems) == 0 || t.now.Boot-t.nicUsers.At > nicUsersMemory {
		return holders
	}
	for _, name := range names {
		for _, process := range t.nicUsers.ByName[name] {
			if ref := t.containerOf(process); ref.Pod != "" || !t.works(model.Kubernetes) { // or else its pod has been deleted since
				add(ref)
			}
		}
	}
	return holders
}

// withUID completes the kubelet's name for a container.
func (t *Tracker) withUID(ref model.ContainerRef) model.ContainerRef {
	if known := t.byName[podName{ref.Namespace, ref.Pod}]; known != nil {
		ref.UID = known.UID
	} else if i := slices.IndexFunc(t.holders, func(h *holder) bool { return samePod(h.ref, ref) }); i >= 0 {
		ref.UID = t.holders[i].ref.UID
	}
	return ref
}

// containerOf names a process's container as well as it can. Without the API server, only a GPU's holder has a name.
func (t *Tracker) containerOf(process model.Process) model.ContainerRef {
	if ref, _, ok := t.findRun(process); ok {
		return ref
	}
	if i := slices.IndexFunc(t.holders, func(h *holder) bool { return h.ref.UID == process.PodUID }); i >= 0 {
		return t.holders[i].ref
	}
	if known := t.pods[process.PodUID]; known != nil {
		return known.ref("")
	}
	return model.ContainerRef{UID: process.PodUID}
}
