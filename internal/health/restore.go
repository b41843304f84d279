package health

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/record"
)

// Restore gives a new Tracker what an earlier one saved, and returns where to go
// on in the kernel log. After a reboot only the devices, the incidents and the episodes carry over.
func (t *Tracker) Restore(state record.State, incidents []record.Incident) model.LogPosition {
	isSameBoot := state.BootID == t.config.BootID && state.Saved.Boot <= t.now.Boot
	t.driverVersion, t.incidents.opened = state.DriverVersion, state.LastIncident
	for _, saved := range state.GPUs {
		t.restoreGPU(saved, isSameBoot)
		if saved.PCI != "" {
			t.remembered++
		}
	}
	for _, saved := range incidents {
		t.restoreIncident(saved, isSameBoot && saved.Progress.BootID == state.BootID)
	}
	t.plugin.Restore(state.Plugin, t.now, isSameBoot)
	t.problems.restore(state.Conditions, state.Saved.Wall, isSameBoot)
	t.restoreNetwork(state, t.now.Boot, isSameBoot)
	t.episodes = record.Each(state.Episodes, record.Episode.Model)
	t.changed = true
	if !isSameBoot {
		return model.LogPosition{}
	}

	now := t.now
	t.now, t.wallSteady = model.Moment(state.Saved), state.Steady
	t.advance(now) // which notices a step of the wall clock in between
	t.resumed, t.mpsNode, t.newestRun = model.Some(state.Saved.Boot), state.MPS, state.NewestRun
	for _, saved := range state.Pods {
		t.restorePod(saved)
	}
	t.restoreHolders(state.Holders)
	for i, saved := range state.GPUs {
		t.gpus[i].impacts = record.Each(saved.Impacts, t.restoreImpact)
	}
	t.nodeImpacts = record.Each(state.NodeImpacts, t.restoreImpact)
	t.attributions = record.Each(state.Attributions, t.restoreAttribution)
	t.escalations = record.Each(state.Escalations, t.restoreEscalation)
	t.logGap, t.rejudging = restoreInstant(state.LogGap), state.Rejudging
	if state.Log != nil {
		t.log = model.Some(state.Log.Model())
	}
	return t.log.Value
}

// NoteLostState tells a new Tracker that what an earlier one saved cannot be read.
func (t *Tracker) NoteLostState() { t.rejudging = true }

// Rejudging reports whether what the kernel log holds is to be judged again, and is not history.
func (t *Tracker) Rejudging() bool { return t.rejudging && t.log.Value.Empty == 0 }

func (t *Tracker) restoreGPU(saved record.GPU, isSameBoot bool) {
	g := t.addGPU(saved.Device())
	g.readAt, g.recoveries, g.replaces = saved.ReadAt, saved.Recoveries, saved.Replaces
	g.health, g.was, g.since = model.ParseState(saved.State), model.ParseState(saved.Was), saved.Since
	g.widestLink, g.mostLinks, g.isAccepted = saved.WidestLink, max(saved.MostLinks, len(saved.Links)), saved.Accepted
	if c := saved.Comeback; c != nil {
		g.comeback = &comeback{failedAt: c.FailedAt, lanes: c.Lanes}
	} else if g.health == model.Failed { // release 0.1.0 stored it
		g.comeback = &comeback{failedAt: saved.Since, lanes: saved.WidestLink}
	}
	maps.Copy(g.faulted, saved.Faulted)
	g.damage = record.Each(saved.Problems, func(p record.Damage) damage {
		return damage{p.Cause.Model(), p.Historic, p.At, model.OptionalOf(p.CuredIfAnswers)}
	})
	g.problems.restore(slices.Concat(saved.Conditions, saved.Checks), saved.Since, isSameBoot)
	if !isSameBoot {
		g.unconfirmed, g.Lost, g.Minor, g.Instances = true, false, model.Optional[int]{}, nil
		g.Readings.Recovery = model.Optional[model.Recovery]{}
		for i := range g.damage {
			g.damage[i].at = 0 // before anything in this boot
		}
		g.damage.wereReset(0)
		g.expectComeback()
		return
	}
	for _, known := range g.damage {
		if saved.Struck == 0 && known.cause.Reach >= model.ReachesHolders { // it was stored without that time
			saved.Struck = known.at
		}
	}
	g.unconfirmed, g.answered = saved.Unconfirmed, model.OptionalOf(saved.Answered)
	g.offer.most, g.worked, g.lastHit = saved.Offer.Most, saved.Worked, saved.Struck
	if check, ok := releasedChecks[saved.Offer.Mismatch]; ok && saved.Offer.Raised {
		g.problems[keyOf(check)] = &problem{Problem: model.Problem{Check: check, Since: saved.Offer.Since.Wall}, isRaised: true}
	}
	maps.Copy(g.xids, saved.Xids)
	for _, link := range saved.Links {
		g.linksSeen[link.Index] = model.NVLink{
			Index: link.Index, Up: true, RemotePCI: model.PCI(link.RemotePCI), RemotePort: model.OptionalOf(link.RemotePort),
		}
	}
	for _, known := range saved.Users {
		process := model.Process(known.Process)
		g.users[idOf(process)] = user{process, known.Seen, known.Named, known.MPSClient, known.Unplaced, known.Culprit}
	}
}

// releasedChecks holds the checks by the names under which release 0.1.0 stored them. DCGM's have kept theirs.
var releasedChecks = map[string]model.Check{
	"repair-failed": remapFailed, "sram": sramWornOut, "repair-pending": remapPending, "recovery": recoveryAsked,
	"heat": tooHot, "power-brake": powerBrake, "pcie": pcieSlow, "nvlink": nvlinkDown, "fabric": fabricFailed,
	"fabric-joining": fabricNotReady, "fabric-health": fabricTrouble, "unlisted": gpuUnlisted, "missing": gpuMissing, "suspect": gpuSuspect,
	string(model.StillOffered): stillOffered, string(model.Withheld): withheld,
}

// restore dates a problem that was stored without a time by since.
func (s problemSet) restore(saved []record.Problem, since time.Time, isSameBoot bool) {
	for _, c := range saved {
		p := model.Problem{Check: cmp.Or(releasedChecks[c.Name], degrading(c.Name, secondReading)), Since: since}
		if rest := c.Check; rest != nil {
			p = model.Problem{
				Check: model.Check{
					Code: p.Code, Layer: model.Layer(rest.Layer), ClearAfter: rest.ClearAfter, SurvivesReboot: rest.SurvivesReboot,
					Event: rest.Event, EventOnce: rest.EventOnce, Condition: rest.NodeCondition,
				},
				Subject: model.Subject{Kind: model.SubjectKind(rest.SubjectKind), ID: rest.SubjectID},
				Since:   rest.Since, Reason: rest.Cause, Headline: rest.Headline,
			}
		}
		p.State, p.Action, p.Message = model.ParseState(c.State), model.ParseAction(c.Action), c.Reason
		if !isSameBoot {
			c.LastSeen = 0 // before anything in this boot
		}
		if isSameBoot || p.SurvivesReboot {
			s[problemKey{p.Code, p.Subject}] = &problem{Problem: p, lastFailed: c.LastSeen, isRaised: true}
		}
	}
}

func (t *Tracker) restoreIncident(saved record.Incident, mayGoOn bool) {
	progress := saved.Progress
	i := &incident{Incident: *saved.Model(), bootID: progress.BootID, reports: map[reportKey]*reports{}}
	i.freeze()
	i.unsaved = false
	t.incidents.all = append(t.incidents.all, i)
	t.incidents.opened = max(t.incidents.opened, saved.Serial)
	if progress.Logged != nil {
		i.logged = progress.Logged.Model()
	}
	if i.logged != i.Cause.Signal {
		t.incidents.unlogged = append(t.incidents.unlogged, i)
	}
	if !mayGoOn || i.Drill {
		return
	}
	i.gpu = t.findGPU(func(g *gpu) bool { return g.PCI == i.GPU.PCI && g.UUID == cmp.Or(i.GPU.UUID, g.UUID) })
	i.first, i.last = progress.Span.After, progress.Span.By
	i.lastLoss, i.recentFaults = model.OptionalOf(progress.LastLoss), restoreRecentFaults(progress)
	for _, seen := range progress.Reports {
		restored := &reports{bySource: map[model.SourceName]int{}, highest: seen.Highest, leader: model.SourceName(seen.Leader), lines: seen.Lines}
		for source, count := range seen.BySource {
			restored.bySource[model.SourceName(source)] = count
		}
		i.reports[reportKey{model.PCI(seen.PCI), seen.Model()}] = restored
	}
	t.incidents.latest[i.GPU.PCI] = i
}

func restoreRecentFaults(saved record.Progress) recentFaults {
	recent := recentFaults{containment: restoreInstant(saved.Containment), timeout: restoreInstant(saved.LastTimeout), timeouts: saved.Timeouts}
	if at := saved.LastException; at != nil {
		recent.exception = model.Some(instant{model.Window{By: *at}, model.OptionalOf(saved.ExceptionStamp)})
	}
	if first := saved.Origin; first != nil {
		recent.origin = model.Some(origin{restoreInstant(&first.At).Value, first.After, first.Named, first.Partial})
	}
	if last := saved.Upset; last != nil {
		recent.upset, recent.linkDown = model.Some(upset{model.FaultKind(last.Kind), restoreInstant(&last.At).Value}), restoreInstant(saved.LinkDown)
	}
	return recent
}

func restoreInstant(saved *record.Instant) model.Optional[instant] {
	if saved == nil {
		return model.Optional[instant]{}
	}
	return model.Some(instant{model.Window(saved.Window), model.OptionalOf(saved.Stamp)})
}

func (t *Tracker) restorePod(saved record.Pod) {
	restored := &pod{firstSeen: saved.FirstSeen, runs: map[string][]run{}, claimed: saved.Claimed, Pod: model.Pod{
		Namespace: saved.Namespace, Name: saved.Name, UID: saved.UID, Owner: model.Owner(saved.Owner), Finished: saved.Finished,
		Granted: saved.Granted, Fractional: saved.Fractional, Addresses: saved.Addresses,
	}}
	for container, runs := range saved.Runs {
		restored.runs[container] = record.Each(runs, func(r record.Run) run {
			return run{model.Run{ContainerID: r.ContainerID, Started: r.Started, Finished: r.Finished}, model.Window(r.Start), model.Window(r.End)}
		})
	}
	t.pods[saved.UID], t.byName[podName{saved.Namespace, saved.Name}] = restored, restored
}

// restoreHolders grants devices to the former holders too, and then lets those go.
func (t *Tracker) restoreHolders(saved []record.Holder) {
	t.holders = record.Each(saved, func(h record.Holder) *holder {
		return &holder{
			ref: model.ContainerRef(h.Container), owner: model.Owner(h.Owner), devices: record.Each(h.Devices, record.Device.Model),
			since: model.Moment(h.Since), left: cmp.Or(model.OptionalOf(h.Left).Value, never), seenOn: h.SeenOn,
		}
	})
	t.grantsStale = true
	t.grantDevices()
	t.holders = slices.DeleteFunc(t.holders, func(h *holder) bool { return h.left != never })
	t.grantsStale = true
}

// restoreImpact makes do without an incident or a GPU that has been dropped:
// the verdict needs neither.
func (t *Tracker) restoreImpact(saved record.Impact) impact {
	restored := impact{
		target: model.ContainerRef(saved.Target), role: model.ParseRole(saved.Role), evidence: model.Evidence(saved.Evidence),
		cause: saved.Cause.Model(), after: saved.After, window: model.Window(saved.Window),
		incident: &incident{Incident: model.Incident{Serial: saved.Incident}},
		gpu:      cmp.Or(t.findGPU(func(g *gpu) bool { return string(g.PCI) == saved.PCI }), newGPU(model.Device{PCI: model.PCI(saved.PCI)})),
	}
	if n := slices.IndexFunc(t.incidents.all, func(i *incident) bool { return i.Serial == saved.Incident }); n >= 0 {
		restored.incident = t.incidents.all[n]
	}
	return restored
}

func (t *Tracker) restoreAttribution(saved record.Attribution) *attribution {
	restored := &attribution{
		impact:   t.restoreImpact(saved.Impact),
		instance: instance{model.OptionalOf(saved.GPUInstance), model.OptionalOf(saved.ComputeInstance)},
		samePID:  (*model.Process)(saved.Doubt), alive: saved.Alive, comm: saved.Comm,
		read: saved.Read, began: saved.Began, isPartial: saved.Partial, watched: saved.Watched,
		due: max(saved.Due, t.now.Boot+promptly), // the pod's status has yet to come
	}
	if saved.Certain {
		restored.owner = (*model.Process)(saved.Process)
	}
	return restored
}

// restoreEscalation waits afresh, since no evidence was being gathered meanwhile.
func (t *Tracker) restoreEscalation(saved record.Escalation) *escalation {
	return &escalation{
		impact: t.restoreImpact(saved.Impact), mild: saved.Mild.Model(), at: restoreInstant(&saved.At).Value,
		read: t.now.Boot, historic: saved.Historic, answered: saved.Answered,
	}
}
