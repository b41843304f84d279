package simulation

import (
	"encoding/json"
	"maps"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/health"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/record"
	"github.com/gpuwitness/gpuwitness/internal/source/kmsg"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

// writeTime is how long a write to the journal takes. A crash loses one that is under way.
const writeTime = 50 * time.Millisecond

// An agent is the real log decoder, parser, tracker and stored state, joined as package
// agent joins them but without goroutines, files or a clock.
type agent struct {
	now    model.Moment
	lookUp func(pid int) *model.Process

	tracker  *health.Tracker
	decoder  *kmsg.Decoder
	position model.LogPosition
	snapshot *health.Snapshot
	// As when the agent's loop is busy, routine answers wait for the next snapshot.
	isStale, hasNews bool
	due              model.Optional[model.Uptime]

	willRestart bool // or else nothing need be saved
	journal     []record.Changes
	isLost      bool // until the first write
	savedAt     model.Uptime
}

func (a *agent) Start(lookUp func(int) *model.Process, journalLost bool) {
	a.lookUp, a.position = lookUp, model.LogPosition{}
	a.tracker = health.NewTracker(health.Config{IsAlive: func(p model.Process) bool {
		found := lookUp(p.PID)
		return found != nil && *found == p
	}}, a.now)
	if a.isLost = a.isLost || journalLost; a.isLost {
		a.journal = nil
		a.tracker.NoteLostState()
	}
	if len(a.journal) > 0 {
		incidents := map[uint64]record.Incident{}
		for _, changes := range a.journal {
			for _, incident := range changes.Incidents {
				incidents[incident.Serial] = incident
			}
		}
		stored := record.Changes{State: a.journal[len(a.journal)-1].State}
		for _, serial := range slices.Sorted(maps.Keys(incidents)) {
			stored.Incidents = append(stored.Incidents, incidents[serial])
		}
		stored = throughJSON(stored)
		a.position = a.tracker.Restore(stored.State, stored.Incidents)
	}
	past := kmsg.History
	if a.tracker.Rejudging() {
		past = kmsg.Evidence
	}
	a.decoder = kmsg.NewDecoder(a.position, past, a.observeLog, new(xid.Parser))
}

func throughJSON(changes record.Changes) (read record.Changes) {
	text, err := json.Marshal(changes)
	if err == nil {
		err = json.Unmarshal(text, &read)
	}
	if err != nil {
		panic(err)
	}
	return read
}

func (a *agent) Stop(crashes bool) {
	a.publish()
	switch {
	case !crashes:
		a.save()
	case a.now.Boot-a.savedAt < writeTime && len(a.journal) > 0:
		a.journal = a.journal[:len(a.journal)-1]
	}
	a.isLost = a.isLost && len(a.journal) == 0
	a.tracker, a.due = nil, model.Optional[model.Uptime]{}
}

func (a *agent) save() { a.journal, a.savedAt = append(a.journal, a.tracker.Save()), a.now.Boot }

func (a *agent) Tick(now model.Moment) {
	a.publishNews()
	a.now = now
	if a.due.Known && a.due.Value <= now.Boot {
		a.isStale = true
		a.publish()
	}
}

func (a *agent) Due() (model.Uptime, bool) {
	a.publishNews()
	return a.due.Value, a.due.Known
}

func (a *agent) publishNews() {
	if a.hasNews {
		a.publish()
	}
}

func (a *agent) publish() {
	if !a.isStale || a.tracker == nil {
		return
	}
	a.tracker.Observe(a.now, a.position)
	a.tracker.Advance(a.now)
	a.snapshot, a.isStale, a.hasNews = a.tracker.Snapshot(), false, false
	a.due.Value, a.due.Known = a.tracker.NextDue()
	if a.due.Known && a.due.Value <= a.now.Boot {
		panic("the tracker asks to be woken at once, for ever")
	}
	if a.willRestart && a.tracker.IsSaveDue() {
		a.save()
	}
}

func (a *agent) ReadLog(records []string) {
	isFirstLook := a.position.Empty == 0
	for _, text := range records {
		if parsed, ok := xid.ParseRecord([]byte(text)); ok {
			a.decoder.Decode(parsed, a.now.Boot, isFirstLook)
		}
	}
	a.decoder.Emptied(a.now.Boot)
	a.position = a.decoder.Flush()
}

func (a *agent) observeLog(seen model.Observation) {
	if faults, ok := seen.(model.Faults); ok {
		for i, fault := range faults {
			if !fault.Historic && xid.NamesChannel(fault) {
				faults[i].Process = a.lookUp(fault.PID)
			}
		}
	}
	a.Observe(seen)
}

func (a *agent) Observe(seen model.Observation) {
	a.tracker.Observe(a.now, seen)
	a.isStale = true
	switch seen.(type) {
	case model.Inventory, model.Allocations, model.Pod, model.DRAGrants:
	default:
		a.hasNews = true
	}
}

func (a *agent) IsCalm() bool { return a.tracker.IsCalm() }

func (a *agent) Fails(query model.Query) bool {
	a.publish()
	return a.snapshot.Judge(query, a.now.Boot).Outcome == model.Fail
}
