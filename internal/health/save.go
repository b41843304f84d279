package health

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/record"
)

// Unsaved reports whether anything that matters has changed since the last Save.
func (t *Tracker) Unsaved() bool {
	return t.unsaved || len(t.incidents.evicted) > 0 || slices.ContainsFunc(t.incidents.all, func(i *incident) bool { return i.unsaved })
}

// IsSaveDue reports whether to Save now. Even with no change, a later save tells the next
// agent of more runs that they are older than the lines which it finds unread.
func (t *Tracker) IsSaveDue() bool {
	period, settled := 30*time.Second, t.lastChange+calmAfter
	if t.IsCalm() {
		period = 5 * time.Minute
	}
	return t.Unsaved() || t.now.Boot-t.lastSave >= period || t.lastSave < settled && settled <= t.now.Boot
}

// Save returns what the journal needs to restore the last Snapshot.
func (t *Tracker) Save() record.Changes {
	changes := record.Changes{State: t.saveState()}
	for _, i := range slices.Concat(t.incidents.evicted, t.incidents.all) {
		if i.freeze(); i.unsaved {
			changes.Incidents = append(changes.Incidents, i.save())
			i.unsaved = false
		}
	}
	t.incidents.evicted, t.unsaved, t.lastSave = nil, false, t.now.Boot
	return changes
}

func (t *Tracker) saveState() record.State {
	state := record.State{
		BootID: t.config.BootID, Saved: record.Moment(t.now), Steady: t.wallSteady,
		DriverVersion: t.driverVersion, MPS: t.mpsNode, NewestRun: t.newestRun, LastIncident: t.incidents.opened,
		NodeImpacts:  record.Each(t.nodeImpacts, impact.save),
		Plugin:       t.plugin.Save(),
		Conditions:   t.problems.save(),
		Attributions: record.Each(t.attributions, (*attribution).save),
		Escalations:  record.Each(t.escalations, (*escalation).save),
		Rejudging:    t.Rejudging(),
		LogGap:       saveInstant(t.logGap),
	}
	t.saveNetwork(&state)
	state.Episodes = record.Each(t.episodes, record.EpisodeOf)
	if t.log.Known {
		state.Log = new(record.PositionOf(t.log.Value))
	}
	holders := slices.Clone(t.holders)
	uids := map[string]bool{}
	for _, g := range t.gpus {
		if g.placeholder {
			continue
		}
		state.GPUs = append(state.GPUs, g.save())
		for _, held := range g.former {
			if !slices.Contains(holders, held.holder) {
				holders = append(holders, held.holder)
			}
		}
		for _, s := range g.impacts {
			uids[s.target.UID] = true
		}
	}
	for _, h := range holders {
		state.Holders = append(state.Holders, h.save())
		uids[h.ref.UID] = true
	}
	for _, uid := range slices.Sorted(maps.Keys(uids)) {
		if known := t.pods[uid]; known != nil {
			state.Pods = append(state.Pods, known.save())
		}
	}
	return state
}

func (g *gpu) save() record.GPU {
	saved := record.GPUOf(g.Device)
	saved.Unconfirmed, saved.Answered, saved.ReadAt = g.unconfirmed, g.answered.Pointer(), g.readAt
	saved.State, saved.Was, saved.Since, saved.Replaces = g.health.String(), g.was.String(), g.since, g.replaces
	saved.Xids, saved.Faulted, saved.Recoveries = maps.Clone(g.xids), maps.Clone(g.faulted), slices.Clone(g.recoveries)
	saved.Offer, saved.WidestLink = record.Offer{Most: g.offer.most}, g.widestLink
	saved.MostLinks, saved.Accepted = g.mostLinks, g.isAccepted
	if c := g.comeback; c != nil {
		saved.Comeback = &record.Comeback{FailedAt: c.failedAt, Lanes: c.lanes}
	}
	saved.Worked, saved.Struck = g.worked, g.lastHit
	saved.Impacts = record.Each(g.impacts, impact.save)
	saved.Problems = record.Each(g.damage, func(p damage) record.Damage {
		return record.Damage{Cause: record.DiagnosisOf(p.cause), Historic: p.historic, At: p.at, CuredIfAnswers: p.curedIfAnswers.Pointer()}
	})
	for _, problem := range g.problems.save() {
		if _, isReleased := releasedChecks[problem.Name]; isReleased || strings.HasPrefix(problem.Name, dcgmPrefix) {
			saved.Conditions = append(saved.Conditions, problem)
		} else {
			saved.Checks = append(saved.Checks, problem)
		}
	}
	for _, index := range slices.Sorted(maps.Keys(g.linksSeen)) {
		link := g.linksSeen[index]
		saved.Links = append(saved.Links, record.Link{Index: index, RemotePCI: string(link.RemotePCI), RemotePort: link.RemotePort.Pointer()})
	}
	for _, known := range g.users {
		saved.Users = append(saved.Users, record.User{
			Process: record.Process(known.Process), Seen: known.seen, Named: known.named,
			MPSClient: known.mpsClient, Unplaced: known.unplaced, Culprit: known.culprit,
		})
	}
	slices.SortFunc(saved.Users, func(a, b record.User) int {
		return cmp.Or(cmp.Compare(a.PID, b.PID), cmp.Compare(a.Started, b.Started))
	})
	return saved
}

// save leaves out the problems of pods, which whoever reported them must find again.
func (s problemSet) save() []record.Problem {
	lasting := slices.DeleteFunc(s.raised(), func(p *problem) bool { return p.Subject.Kind == model.SubjectPod })
	return record.Each(lasting, func(p *problem) record.Problem {
		name := p.Code
		for released, check := range releasedChecks {
			if check.Code == p.Code {
				name = released // so that it still ends after a rollback
			}
		}
		return record.Problem{
			Name: name, State: p.State.String(), Action: p.Action.String(), Reason: p.Message, LastSeen: p.lastFailed,
			Check: &record.Check{
				Layer: string(p.Layer), Since: p.Since, ClearAfter: p.ClearAfter, SurvivesReboot: p.SurvivesReboot,
				Event: p.Event, EventOnce: p.EventOnce, NodeCondition: p.Condition, Cause: p.Reason, Headline: p.Headline,
				SubjectKind: string(p.Subject.Kind), SubjectID: p.Subject.ID,
			},
		}
	})
}

func (s impact) save() record.Impact {
	return record.Impact{
		Target: record.Container(s.target), Role: s.role.String(), Evidence: string(s.evidence), Cause: record.DiagnosisOf(s.cause),
		After: s.after, Window: record.Window(s.window), Incident: s.incident.Serial, PCI: string(s.gpu.PCI),
	}
}

func (a *attribution) save() record.Attribution {
	return record.Attribution{
		Impact: a.impact.save(), GPUInstance: a.instance.gpuInstance.Pointer(), ComputeInstance: a.instance.computeInstance.Pointer(),
		Process: (*record.Process)(a.owner), Certain: a.owner != nil, Doubt: (*record.Process)(a.samePID), Alive: a.alive, Comm: a.comm,
		Read: a.read, Began: a.began, Partial: a.isPartial, Watched: a.watched, Due: a.due,
	}
}

func (e *escalation) save() record.Escalation {
	return record.Escalation{Impact: e.impact.save(), Mild: record.DiagnosisOf(e.mild), At: e.at.save(), Historic: e.historic, Answered: e.answered}
}

func (i instant) save() record.Instant {
	return record.Instant{Window: record.Window(i.window), Stamp: i.stamp.Pointer()}
}

func saveInstant(at model.Optional[instant]) *record.Instant {
	if !at.Known {
		return nil
	}
	return new(at.Value.save())
}

func (h *holder) save() record.Holder {
	return record.Holder{
		Container: record.Container(h.ref), Owner: record.Owner(h.owner), Devices: record.Each(h.devices, record.DeviceOf),
		Since: record.Moment(h.since), Left: model.Optional[model.Uptime]{Value: h.left, Known: h.left != never}.Pointer(),
		SeenOn: slices.Clone(h.seenOn),
	}
}

func (p *pod) save() record.Pod {
	saved := record.Pod{
		Namespace: p.Namespace, Name: p.Name, UID: p.UID, Owner: record.Owner(p.Owner), Finished: p.Finished,
		FirstSeen: p.firstSeen, Runs: map[string][]record.Run{}, Granted: p.Granted,
		Claimed: p.claimed, Fractional: p.Fractional, Addresses: p.Addresses,
	}
	for container, runs := range p.runs {
		saved.Runs[container] = record.Each(runs, func(r run) record.Run {
			return record.Run{
				ContainerID: r.ContainerID, Started: r.Started, Finished: r.Finished,
				Start: record.Window(r.start), End: record.Window(r.end),
			}
		})
	}
	return saved
}

func (i *incident) save() record.Incident {
	saved := record.IncidentOf(&i.Incident)
	saved.Progress = record.Progress{
		BootID: i.bootID, Span: record.Window{After: i.first, By: i.last},
		LastLoss: i.lastLoss.Pointer(), Containment: saveInstant(i.containment), LastTimeout: saveInstant(i.timeout), Timeouts: i.timeouts,
	}
	if at := i.exception.Value; i.exception.Known {
		saved.Progress.LastException, saved.Progress.ExceptionStamp = &at.window.By, at.stamp.Pointer()
	}
	if first := i.origin.Value; i.origin.Known {
		saved.Progress.Origin = &record.Origin{At: first.last.save(), After: first.after, Named: first.named, Partial: first.isPartial}
	}
	if last := i.upset.Value; i.upset.Known {
		saved.Progress.Upset, saved.Progress.LinkDown = &record.Upset{Kind: string(last.kind), At: last.at.save()}, saveInstant(i.linkDown)
	}
	if i.logged.Kind != "" {
		saved.Progress.Logged = new(record.SignalOf(i.logged))
	}
	for key, seen := range i.reports {
		bySource := map[string]int{}
		for source, count := range seen.bySource {
			bySource[string(source)] = count
		}
		saved.Progress.Reports = append(saved.Progress.Reports, record.Reports{
			Signal: record.SignalOf(key.signal), PCI: string(key.pci),
			BySource: bySource, Leader: string(seen.leader), Highest: seen.highest, Lines: seen.lines,
		})
	}
	return saved
}
