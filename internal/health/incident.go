package health

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

const (
	incidentQuiet   = time.Minute
	incidentLongest = time.Hour
	incidentLines   = 20
	// linesPerSignal leaves room for a fault that comes late in a flood.
	linesPerSignal = 5
	longestLine    = 512
	// newsDelay lets a burst of lines show its root cause before it is logged.
	newsDelay = time.Second
)

// An incident is a model.Incident that may still grow.
type incident struct {
	model.Incident
	recentFaults
	gpu         *gpu // nil for a switch, or a fault without an address
	first, last model.Uptime
	lastLoss    model.Optional[model.Uptime] // Xid 79, or its twin
	reports     map[reportKey]*reports
	published   *model.Incident // nil after a change

	// mayLast marks one whose latest fault may have left its GPU worse off.
	mayLast bool

	bootID  string
	unsaved bool
	dropped bool         // from the list, to make room
	logged  model.Signal // the root cause that has been news
	newsDue model.Uptime
}

type reportKey struct {
	pci    model.PCI
	signal model.Signal
}

// reports is how often each source made one report. The highest count stands.
type reports struct {
	bySource map[model.SourceName]int
	highest  int
	leader   model.SourceName
	lines    int
}

// freeze returns a copy that never changes. It is the same one until the incident does.
func (i *incident) freeze() *model.Incident {
	if i.gpu != nil && i.gpu.PCI == i.GPU.PCI {
		name := i.gpu.Name()
		name.Index = cmp.Or(name.Index, i.GPU.Index)
		if name != i.GPU || i.gpu.board() != i.Board {
			i.GPU, i.Board, i.published = name, i.gpu.board(), nil
		}
	}
	if i.published == nil {
		frozen := i.Incident
		frozen.Tallies = slices.Clone(i.Tallies)
		frozen.Containers = slices.Clone(i.Containers)
		frozen.Lines = slices.Clone(i.Lines)
		i.published, i.unsaved = &frozen, true
	}
	return i.published
}

// newID is unique across nodes and journals too, which a serial number is not.
func (i *incident) newID() string {
	hash := fnv.New64a()
	fmt.Fprint(hash, i.GPU.PCI, i.First.UnixNano(), i.Serial)
	return fmt.Sprintf("%016x", hash.Sum64())[4:]
}

func (i *incident) isActive(fault model.Fault) bool {
	return i != nil && i.Historic == fault.Historic && fault.Window.By-i.last <= incidentQuiet
}

func (i *incident) accepts(fault model.Fault) bool {
	return i.isActive(fault) && fault.Window.By-i.first <= incidentLongest
}

// isOvertakenBy reports whether the hardware fails too long after an application's fault to belong with it.
func (i *incident) isOvertakenBy(fault model.Fault, cause model.Diagnosis) bool {
	const together = 5 * time.Second
	isHardware := cause.Reach >= model.ReachesHolders && fault.Signal != xidOf(xid.ContextSwitchTimeout)
	return isHardware && i.Cause.Reach == model.ReachesCulprit && fault.Window.By-i.last > together
}

// endedBefore reports whether the GPU was well again before a fault took it anew, which is a second failure.
func (i *incident) endedBefore(fault model.Fault, cause model.Diagnosis) bool {
	seen := i.reports[reportKey{fault.PCI, fault.Signal}]
	isEcho := seen != nil && seen.bySource[fault.Source] < seen.highest
	return i.State == model.Failed && !i.Until.IsZero() && cause.Reach >= model.ReachesHolders && !isEcho
}

// inheritLags carries over how far each source was behind when an incident grew
// too old, so that an echo which crosses the line is still not counted twice.
func (i *incident) inheritLags(previous *incident) {
	for key, before := range previous.reports {
		lags := &reports{bySource: map[model.SourceName]int{}, leader: before.leader}
		for _, source := range [...]model.SourceName{model.KernelLog, model.NVML, model.DCGM} {
			lags.bySource[source] = before.bySource[source] - before.highest
		}
		i.reports[key] = lags
	}
}

// count adds a report. It returns how many faults that makes new, and the source
// with the highest count. A surplus report only lets its source catch up.
func (i *incident) count(fault model.Fault, isSurplus bool) (added int, leader model.SourceName) {
	key := reportKey{fault.PCI, fault.Signal}
	seen := i.reports[key]
	if seen == nil {
		seen = &reports{bySource: map[model.SourceName]int{}}
		i.reports[key] = seen
	}
	seen.bySource[fault.Source] += 1 + fault.Repeats
	if isSurplus {
		seen.bySource[fault.Source] = min(seen.bySource[fault.Source], seen.highest)
	}
	if added = max(seen.bySource[fault.Source]-seen.highest, 0); added > 0 {
		seen.highest += added
		seen.leader = fault.Source
		i.AddTally(fault.Signal, added, i.First.Add(fault.Window.By-i.first))
	}
	if fault.Line != "" && seen.lines < linesPerSignal && len(i.Lines) < incidentLines {
		seen.lines++
		i.Lines = append(i.Lines, plain.Cut(plain.Line(fault.Line), longestLine))
	}
	i.last = max(i.last, fault.Window.By)
	i.Last = i.First.Add(i.last - i.first)
	i.published = nil
	return added, seen.leader
}

// explain weighs a fault as the incident's root cause.
func (i *incident) explain(cause model.Diagnosis, fault model.Fault) {
	if cause.Kind == model.OffBus || cause.Signal == fellOffBus {
		i.lastLoss = model.Some(fault.Window.By)
	}
	isFuller := cause.Signal == i.Cause.Signal && cause.Weight == i.Cause.Weight && cause.Action > i.Cause.Action
	if i.Cause.Kind == "" || cause.Weight > i.Cause.Weight || isFuller {
		i.Cause, i.PID, i.Comm = cause, 0, ""
	}
	namesOwner := hitsOneProcess(cause) && xid.NamesChannel(fault)
	if namesOwner && cause.Reach == i.Cause.Reach && i.PID == 0 {
		i.PID, i.Comm = fault.PID, plain.Cut(plain.Line(fault.Comm), 64)
	}
	i.State, i.Action = max(i.State, cause.State), max(i.Action, cause.Action)
	i.mayLast = i.mayLast || cause.State == i.State && cause.State != model.Healthy
	i.published = nil
}

// involve gives a container the role that an impact implies, unless a graver
// fault has given it another.
func (i *incident) involve(ref model.ContainerRef, owner model.Owner, s impact) {
	part := model.Involvement{ContainerRef: ref, Owner: owner, Role: s.role, Cause: s.cause, Evidence: s.evidence}
	n := slices.IndexFunc(i.Containers, func(known model.Involvement) bool { return sameContainer(known.ContainerRef, ref) })
	if n < 0 {
		i.Containers, i.published = append(i.Containers, part), nil
		return
	}
	known := i.Containers[n]
	part.UID, part.Owner = cmp.Or(part.UID, known.UID), cmp.Or(part.Owner, known.Owner)
	if !outranks(s.role, s.cause, known.Role, known.Cause) {
		part.Role, part.Cause, part.Evidence = known.Role, known.Cause, cmp.Or(known.Evidence, s.evidence)
	}
	if part != known {
		i.Containers[n], i.published = part, nil
	}
}

// outranks reports whether one fault explains a run's fate better than another:
// harm before none, then the weightier cause, then the greater role.
func outranks(role model.Role, cause model.Diagnosis, otherRole model.Role, other model.Diagnosis) bool {
	return cmp.Or(
		cmp.Compare(min(role, model.Victim), min(otherRole, model.Victim)),
		cmp.Compare(cause.Weight, other.Weight),
		cmp.Compare(role, otherRole),
	) > 0
}

// doubt says why a fault has failed no run. What is known of the process that
// faulted says more than a doubt about another of its lines.
func (i *incident) doubt(why model.Doubt) {
	knowsProcess := i.Doubt == model.DoubtHostProcess || i.Doubt == model.DoubtUnplaced
	if i.Doubt != why && !knowsProcess {
		i.Doubt, i.Unassigned, i.published = why, why.Explain(), nil
	}
}
