package health

import (
	"cmp"
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// mostEvicted is reached only when the disk has stopped answering.
const mostEvicted = 10_000

// incidents holds the node's incidents, oldest first.
type incidents struct {
	all      []*incident
	limit    int
	bootID   string
	opened   uint64
	latest   map[model.PCI]*incident // by the address of the GPU or switch
	bySwitch map[model.PCI]*incident // where each switch's last error went

	unlogged []*incident // whose root cause has yet to be news
	evicted  []*incident // dropped before they were saved
}

func newIncidents(limit int, bootID string) incidents {
	return incidents{limit: limit, bootID: bootID, latest: map[model.PCI]*incident{}, bySwitch: map[model.PCI]*incident{}}
}

// on returns the open incident of g, or with none that of the fault's address.
func (list *incidents) on(g *gpu, fault model.Fault, cause model.Diagnosis, now model.Moment) *incident {
	name := model.GPUName{PCI: fault.PCI, Switch: fault.Kind == model.SXid || fault.Part == model.PCISwitch}
	if g != nil {
		name = g.Name()
	}
	previous := list.latest[name.PCI]
	if previous.accepts(fault) && previous.gpu == g && !previous.isOvertakenBy(fault, cause) && !previous.endedBefore(fault, cause) {
		return previous
	}
	opened := list.open(name, fault.Window.By, now)
	opened.gpu, opened.Historic = g, fault.Historic
	if previous.isActive(fault) && previous.gpu == g {
		opened.inheritLags(previous)
	}
	if previous != nil && previous.gpu == g {
		opened.recentFaults = previous.recentFaults // it may be in the history
	}
	list.latest[name.PCI] = opened
	return opened
}

func (list *incidents) open(name model.GPUName, at model.Uptime, now model.Moment) *incident {
	list.opened++
	opened := &incident{bootID: list.bootID, first: at, last: at, reports: map[reportKey]*reports{}}
	opened.Serial, opened.GPU = list.opened, name
	opened.First, opened.Last = now.WallAt(at), now.WallAt(at)
	opened.ID = opened.newID()
	list.all = append(list.all, opened)
	list.trim()
	return opened
}

// trim drops the oldest incident that left no GPU worse off, if there is one in
// the older half, and else the oldest. It spares the first that lasts, which a repair goes by.
func (list *incidents) trim() {
	if list.limit == 0 || len(list.all) <= list.limit {
		return
	}
	noise := slices.IndexFunc(list.all[:len(list.all)/2], func(i *incident) bool { return i.State == model.Healthy })
	drop := max(noise, 0)
	if noise < 0 && list.all[0].Lasts {
		drop = 1
	}
	dropped := list.all[drop]
	dropped.dropped = true
	list.keepUntilSaved(dropped)
	list.all = slices.Delete(list.all, drop, drop+1)
}

// keepUntilSaved holds on to a dropped incident that the journal still needs.
func (list *incidents) keepUntilSaved(i *incident) {
	if hasChanged := i.unsaved || i.published == nil; i.dropped && hasChanged && len(list.evicted) < mostEvicted {
		list.evicted = append(list.evicted, i)
	}
}

// Backlogged reports whether the journal should catch up before more faults are taken in.
func (t *Tracker) Backlogged() bool { return len(t.incidents.evicted) >= mostEvicted/10 }

// awaiting returns the open incident in which another source has already made a report.
func (list *incidents) awaiting(fault model.Fault) (first *incident) {
	for _, candidate := range list.latest {
		seen := candidate.reports[reportKey{fault.PCI, fault.Signal}]
		isBehind := seen != nil && seen.bySource[fault.Source] < seen.highest
		if isBehind && candidate.accepts(fault) && (first == nil || candidate.ID < first.ID) {
			first = candidate
		}
	}
	return first
}

// lossBefore returns the incident of another GPU that has just left the bus.
func (list *incidents) lossBefore(fault model.Fault) (latest *incident) {
	for pci, candidate := range list.latest {
		loss := candidate.lastLoss
		isJustLost := loss.Known && fault.Window.After-loss.Value <= incidentQuiet
		if pci == fault.PCI || !isJustLost || !candidate.accepts(fault) {
			continue
		}
		if latest == nil || cmp.Or(cmp.Compare(loss.Value, latest.lastLoss.Value), cmp.Compare(pci, latest.GPU.PCI)) > 0 {
			latest = candidate
		}
	}
	return latest
}

func (list *incidents) publish() {
	for _, i := range list.all {
		i.freeze()
	}
}

// explain gives an incident a fault, and makes news of a new root cause.
func (list *incidents) explain(i *incident, cause model.Diagnosis, fault model.Fault, now model.Uptime) {
	wasNews := i.Cause.Signal != i.logged
	i.explain(cause, fault)
	if !wasNews && i.Cause.Signal != i.logged {
		i.newsDue, list.unlogged = now+newsDelay, append(list.unlogged, i)
	}
}

// takeNews returns the incidents whose root cause and culprit are settled.
func (t *Tracker) takeNews() (news []*model.Incident) {
	t.incidents.unlogged = slices.DeleteFunc(t.incidents.unlogged, func(i *incident) bool {
		if t.now.Boot < i.newsDue || t.isUnsettled(i) {
			return false
		}
		i.logged, i.unsaved = i.Cause.Signal, true
		news = append(news, i.freeze())
		return true
	})
	return news
}

// isUnsettled reports whether an incident's verdict is only moments away.
func (t *Tracker) isUnsettled(i *incident) bool {
	return slices.ContainsFunc(t.attributions, func(a *attribution) bool { return a.incident == i && a.due <= i.newsDue+channelWait }) ||
		t.mayTakeWholeGPU(i)
}
