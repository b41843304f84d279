package health

import (
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A Hit is the real fault behind a failed verdict.
type Hit struct {
	model.HitFields
	// After is a time that the fault was not earlier than.
	After model.Uptime
}

// HitOf returns the fault for which Judge fails a query. A drill has none. Given an age, it also
// answers for a holder that left within the last minute, whose pod may have died of that fault.
func (s *Snapshot) HitOf(query model.Query, now model.Uptime) (Hit, bool) {
	targets, _ := s.targetsOf(query)
	for _, former := range s.formerHolders {
		if sameContainer(former.ref, query.Who) && query.Age.Known {
			targets = append(targets, former)
		}
	}
	for _, asker := range targets {
		if worst, ok := s.worstImpact(asker, query, s.failOnOf(query), now); ok {
			return Hit{worst.fields(), worst.after}, true
		}
	}
	return Hit{}, false
}

// describeFormerHolders returns those that a fault had reached before they left.
func (t *Tracker) describeFormerHolders() (targets []*probeTarget) {
	for _, g := range t.gpus {
		if len(g.impacts) == 0 {
			continue
		}
		for _, held := range g.former {
			former := &probeTarget{ref: held.ref}
			t.addGrant(former, g)
			former.impacts = slices.DeleteFunc(former.impacts, func(s probeImpact) bool { return s.after >= held.left })
			if len(former.impacts) > 0 {
				targets = append(targets, former)
			}
		}
	}
	return targets
}
