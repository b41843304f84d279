package report

import (
	"cmp"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A span has a zero end while it lasts.
type span struct{ start, end time.Time }

func (s span) lasts() bool { return s.end.IsZero() }

func (s span) reaches(at time.Time) bool { return s.lasts() || !s.end.Before(at) }

func (s span) overlaps(other span) bool { return s.reaches(other.start) && other.reaches(s.start) }

// An incident spans the time from its start until its device was back in service, or its node went.
type incident struct {
	*v1alpha1.GPUIncident
	span
	// isNodeGone says that its node went before it was over.
	isNodeGone bool
	// isEndUnknown says that the node is gone, and no controller has noted when.
	isEndUnknown bool
}

// incidentsOf returns them oldest first.
func incidentsOf(objects *cluster.Objects) []*incident {
	uids := map[string]types.UID{}
	for i := range objects.Nodes {
		uids[objects.Nodes[i].Name] = objects.Nodes[i].UID
	}
	incidents := make([]*incident, len(objects.Kept.Incidents))
	for i := range incidents {
		object := &objects.Kept.Incidents[i]
		uid, exists := uids[object.Spec.Node]
		isThere := exists && cmp.Or(object.Spec.NodeUID, uid) == uid || objects.CouldNotRead(cluster.Nodes)
		incidents[i] = newIncident(object, isThere)
	}
	slices.SortStableFunc(incidents, func(a, b *incident) int { return a.start.Compare(b.start) })
	return incidents
}

func newIncident(object *v1alpha1.GPUIncident, isNodeThere bool) *incident {
	i := &incident{GPUIncident: object, span: span{start: object.Spec.Since.UTC()}}
	repair := object.Status.Repair
	if until := object.Spec.Until; until != nil && !repair.Step.IsUnderWay() {
		i.end = until.UTC()
		if wasRepaired := repair.Step == v1alpha1.Done && repair.Tried != ""; wasRepaired { // it was kept from pods until it had been tested
			i.end = later(i.end, repair.Since.UTC())
		}
	}
	if gone := object.Status.NodeGone; gone != nil && (i.reaches(gone.Time) || repair.IsEscalated) {
		i.isNodeGone, i.end = true, gone.UTC()
	} else if i.lasts() && !isNodeThere {
		i.isNodeGone, i.isEndUnknown, i.end = true, true, later(i.start, repair.Since.UTC())
	}
	if !i.lasts() {
		i.end = later(i.start, i.end) // two clocks may disagree
	}
	return i
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}

func (i *incident) isOnGPU() bool { return i.Spec.Device.Kind == string(model.SubjectGPU) }

// A slot is a GPU's place in one node.
type slot struct {
	node    string
	nodeUID types.UID
	address string
}

func (i *incident) slot() slot {
	return slot{i.Spec.Node, i.Spec.NodeUID, cmp.Or(i.Spec.Device.PCI, i.Spec.Device.Name)}
}

// groupByGPU keeps the incidents' order. One that has only an address is of the GPU that
// was there at the same time, if another incident names it. At any other time it might be another board.
func groupByGPU(incidents []*incident) (groups [][]*incident) {
	named := map[slot][]*incident{}
	for _, i := range incidents {
		if i.Spec.Device.UUID != "" {
			named[i.slot()] = append(named[i.slot()], i)
		}
	}
	type identity struct {
		uuid string
		slot slot
	}
	places := map[identity]int{}
	for _, i := range incidents {
		if !i.isOnGPU() {
			continue
		}
		key := identity{slot: i.slot()}
		if i.Spec.Device.UUID != "" {
			key = identity{uuid: i.Spec.Device.UUID}
		} else if at := slices.IndexFunc(named[key.slot], func(other *incident) bool { return other.overlaps(i.span) }); at >= 0 {
			key = identity{uuid: named[key.slot][at].Spec.Device.UUID}
		}
		if _, isKnown := places[key]; !isKnown {
			places[key], groups = len(groups), append(groups, nil)
		}
		groups[places[key]] = append(groups[places[key]], i)
	}
	return groups
}

func boardOf(incidents []*incident) (b Board) {
	for _, i := range incidents {
		d := i.Spec.Device
		b = Board{
			Serial: cmp.Or(d.Serial, b.Serial), UUID: cmp.Or(d.UUID, b.UUID), Model: cmp.Or(d.Model, b.Model),
			Node: i.Spec.Node, Name: d.Name, PCI: d.PCI,
		}
	}
	return b
}

// gravest takes the first of equals.
func gravest(incidents []*incident) *incident {
	return slices.MaxFunc(incidents, func(a, b *incident) int {
		return cmp.Or(cmp.Compare(model.ParseState(a.Spec.State), model.ParseState(b.Spec.State)),
			cmp.Compare(model.ParseAction(a.Spec.Action), model.ParseAction(b.Spec.Action)))
	})
}

// An outage is an unbroken time for which one GPU was out of service.
type outage struct {
	span
	node         string
	hasRecovered bool
}

// outagesOf merges the failures of one GPU that overlap.
func outagesOf(incidents []*incident) (outages []outage) {
	for _, i := range incidents {
		if !i.Spec.IsGPUFailure() {
			continue
		}
		if len(outages) == 0 || !outages[len(outages)-1].reaches(i.start) {
			outages = append(outages, outage{i.span, i.Spec.Node, !i.isNodeGone})
		} else if last := &outages[len(outages)-1]; !last.lasts() && i.reaches(last.end) {
			last.end, last.hasRecovered = i.end, !i.isNodeGone
		}
	}
	return outages
}
