package health

import (
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

const (
	// burst is how far apart the lines of one hardware fault may be.
	burst = 2 * time.Second
	// readingWait is how long a fault waits for a reading, where the log cannot settle it.
	readingWait = 10 * time.Second
	// answerWait is how long a GPU has to answer after its firmware timed out.
	answerWait = 30 * time.Second
)

// An escalation is a fault that is taken to be mild until there is evidence that it
// took the whole GPU. Its impact is what then lands.
type escalation struct {
	impact
	mild     model.Diagnosis
	at       instant
	read     model.Uptime // when the agent had it, or got it back from the journal
	historic bool
	isLast   bool // the driver allows no more timeouts
	answered bool // the GPU has since, and asked for no reset
}

// An outcome is what the evidence so far says of an escalation.
type outcome int

const (
	unsettled outcome = iota
	staysMild
	takesWholeGPU
)

// mayEscalate keeps one escalation for each GPU and signal.
func (t *Tracker) mayEscalate(g *gpu, v assessment) {
	e := &escalation{impact: v.impact(g, model.Victim), mild: v.cause, at: instantOf(v.fault), read: t.now.Boot, historic: v.fault.Historic}
	e.cause = v.worst.Value
	i := slices.IndexFunc(t.escalations, func(open *escalation) bool { return open.gpu == g && open.cause.Signal == e.cause.Signal })
	switch {
	case i < 0:
		i, t.escalations = len(t.escalations), append(t.escalations, e)
	case !t.escalations[i].goesOnIn(e):
		t.escalations[i] = e
	}
	t.escalations[i].isLast = v.incident.timeouts >= fatalTimeouts
}

// goesOnIn reports whether a later fault is the same trouble, which then dates from the first.
func (e *escalation) goesOnIn(later *escalation) bool {
	if e.cause.Code == xid.FirmwareTimeout {
		return !e.answered && e.at.isNear(later.at, backToBack)
	}
	return e.isWithheld() || e.at.isNear(later.at, burst)
}

func (t *Tracker) settleEscalations() {
	t.escalations = slices.DeleteFunc(t.escalations, func(e *escalation) bool {
		result := t.outcomeOf(e)
		fault := model.Fault{Signal: e.cause.Signal, PCI: e.gpu.PCI, Window: e.window, Historic: e.historic}
		switch result {
		case unsettled:
			return false
		case staysMild:
			if e.isWithheld() {
				e.gpu.damage.add(e.mild, fault)
			}
		case takesWholeGPU:
			t.grantDevices()
			t.act(assessment{fault: fault, cause: e.cause, incident: e.incident, gpus: []*gpu{e.gpu}, bounds: model.Window{After: e.after, By: e.read}})
			t.incidents.keepUntilSaved(e.incident)
		}
		t.changed = true
		return true
	})
}

// isWithheld reports whether the GPU's state waits for the outcome, which is only
// seconds away. An Event would otherwise promise the holders that they are safe.
func (e *escalation) isWithheld() bool { return e.cause.Code == xid.DoubleBitECC }

func (t *Tracker) mayTakeWholeGPU(i *incident) bool {
	return slices.ContainsFunc(t.escalations, func(e *escalation) bool { return e.incident == i && e.isWithheld() })
}

// askedReset returns the driver's last request for a reset, unless an earlier fault accounts for that.
func (e *escalation) askedReset() model.Optional[instant] {
	if slices.ContainsFunc(e.gpu.damage, damage.isOutage) && e.gpu.lastHit < e.window.After {
		return model.Optional[instant]{}
	}
	return e.gpu.askedReset
}

func (t *Tracker) outcomeOf(e *escalation) outcome {
	switch e.cause.Code {
	case xid.FirmwareTimeout:
		return t.timeoutOutcome(e)
	case xid.DoubleBitECC:
		return t.doubleBitOutcome(e)
	}
	switch {
	case isNear(e.askedReset(), e.at, burst):
		return takesWholeGPU
	case t.now.Boot-e.read >= readingWait:
		return staysMild
	default:
		return unsettled
	}
}

// doubleBitOutcome takes a double-bit error to be uncontained only if the signs of
// containment were looked for, and are not there.
func (t *Tracker) doubleBitOutcome(e *escalation) outcome {
	isContained := isNear(e.incident.containment, e.at, burst)
	if next := t.incidents.latest[e.gpu.PCI]; next != nil {
		isContained = isContained || isNear(next.containment, e.at, burst)
	}
	hasLine, moreMayCome := e.at.stamp.Known, t.expectsLines() || t.now.Boot-e.read < burst
	switch {
	case isNear(e.askedReset(), e.at, burst):
		return takesWholeGPU
	case hasLine && !t.hasReadBurst(e) && moreMayCome:
		return unsettled
	case isContained:
		return staysMild
	case hasLine && t.hasReadBurst(e) && !t.lostLinesSince(e.at, burst):
		return takesWholeGPU
	default:
		return t.doubleBitOutcomeByReading(e)
	}
}

func (t *Tracker) hasReadBurst(e *escalation) bool {
	hasReadHistory := e.historic && t.works(model.KernelLog)
	return hasReadHistory || t.hasReadLogTo(e.read+burst) || t.log.Value.Last.Value.Stamp > e.at.stamp.Value+burst
}

func (t *Tracker) doubleBitOutcomeByReading(e *escalation) outcome {
	readings, isRead := e.gpu.Readings, e.gpu.answered.Value >= e.read+burst
	isEvent := !e.at.stamp.Known // which a GPU that contains errors does not send
	switch {
	case isRead && (readings.Repairs.Pending.Value || readings.Recovery.Value == model.RecoveryDrainAndReset):
		return staysMild
	case isRead && (readings.Repairs.Pending.Known || isEvent):
		return takesWholeGPU
	case t.now.Boot-e.read >= readingWait:
		return staysMild
	default:
		return unsettled
	}
}

func (t *Tracker) timeoutOutcome(e *escalation) outcome {
	g := e.gpu
	e.answered = e.answered || g.readBy == model.NVML && g.answered.Value > e.read
	// The log would tell if the driver had given up.
	logWillTell := xid.LogsFatalTimeouts(t.driverVersion) && e.at.stamp.Known
	isSilent := g.silent >= e.window.After && g.silent > g.answered.Value
	cannotAsk := t.isTurnedOff(model.NVML) || !t.works(model.NVML) && t.now.Boot-e.read >= answerWait
	if isSilent && e.answered { // it hung after this timeout, so it is dated by its last answer
		e.after, e.read, e.window = g.answered.Value, g.silent, model.Window{After: g.answered.Value, By: g.silent}
	}
	switch {
	case e.isLast, isSilent, follows(e.askedReset(), e.at, incidentQuiet), follows(g.askedReboot, e.at, answerWait):
		return takesWholeGPU
	case !e.answered && !logWillTell && cannotAsk:
		return takesWholeGPU // no evidence is to be had, and NVIDIA's catalog says to reset
	case (e.answered || logWillTell) && t.now.Boot-e.read >= incidentQuiet:
		return staysMild
	default:
		return unsettled
	}
}

// nextLook returns when an escalation should next be looked at, if no news comes.
func (e *escalation) nextLook(now model.Uptime) model.Uptime {
	if e.isWithheld() {
		return max(e.read+burst, now+logPoll)
	}
	for _, wait := range [...]time.Duration{readingWait, answerWait, incidentQuiet} {
		if e.read+wait > now {
			return e.read + wait
		}
	}
	return now + incidentQuiet
}

// noteRecovery takes the driver's word, from its log or NVML, for what a GPU now needs.
func (g *gpu) noteRecovery(asked model.Recovery, at instant) {
	switch xid.DiagnoseRecovery(asked).Action {
	case model.ResetGPU:
		g.askedReset = model.Some(at)
	case model.RebootNode: // which it asks of healthy neighbours too
		g.askedReboot = model.Some(at)
	}
}
