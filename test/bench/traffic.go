package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"
)

const (
	projectedNodes = 5000
	// stillness is how long the agents must ask nothing for a phase to be over.
	stillness = 3 * time.Second
)

// A phase is something that happens to a fleet, and how to tell that it has coped.
type phase struct {
	name  string
	cause func() error
	done  func(*auditTrail) error
}

// traffic is what the API server saw of a phase.
type traffic struct {
	phase             string
	seconds           float64 // from the first request to the last answer
	requests, refused int
	peak              int // in any one second
	byKind            map[string]int
	up, down          int64
}

func (f *fleet) observe(ctx context.Context, p phase) (traffic, error) {
	trail, err := f.cluster.followAudit()
	if err != nil {
		return traffic{}, err
	}
	up, down := f.relay.up.Load(), f.relay.down.Load()
	if err := p.cause(); err != nil {
		return traffic{}, err
	}
	err = poll(ctx, 500*time.Millisecond, func() error {
		if err := errors.Join(trail.update(), p.done(trail)); err != nil {
			return err
		}
		if time.Since(trail.entries[len(trail.entries)-1].StageTimestamp) < stillness {
			return errors.New("the agents go on making requests")
		}
		return nil
	})
	seen := summarize(trail.entries)
	seen.phase, seen.up, seen.down = p.name, f.relay.up.Load()-up, f.relay.down.Load()-down
	return seen, err
}

func summarize(entries []auditEntry) traffic {
	seen := traffic{byKind: map[string]int{}}
	entries = slices.SortedFunc(slices.Values(entries), func(a, b auditEntry) int { return a.StageTimestamp.Compare(b.StageTimestamp) })
	var lastSecond []time.Time
	for _, e := range entries {
		seen.seconds = e.StageTimestamp.Sub(entries[0].StageTimestamp).Seconds()
		if e.Stage == answered && e.ResponseStatus.Code == http.StatusTooManyRequests {
			seen.refused++
		}
		if !isRequest(e) {
			continue
		}
		lastSecond = append(lastSecond, e.StageTimestamp)
		for e.StageTimestamp.Sub(lastSecond[0]) >= time.Second {
			lastSecond = lastSecond[1:]
		}
		seen.requests, seen.peak = seen.requests+1, max(seen.peak, len(lastSecond))
		seen.byKind[e.Verb+" "+e.ObjectRef.Resource]++
	}
	return seen
}

// cells words the traffic of a fleet that is so many times as large.
func (t traffic) cells(scale float64) []string {
	requests := float64(t.requests) * scale
	return []string{
		t.phase, number(requests), duration(t.seconds), perSecond(requests / t.seconds), perSecond(float64(t.peak) * scale),
		byteSize(float64(t.up) * scale), byteSize(float64(t.down) * scale),
	}
}

func trafficTables(phases []traffic, agents int) []table {
	headings := []string{"Phase", "Requests", "Over", "Mean", "Peak", "To the server", "From it"}
	measured := table{fmt.Sprintf("A fleet of %s agents", number(float64(agents))), [][]string{slices.Concat(headings, []string{"Refused (429)", "Requests of one agent"})}}
	projected := table{fmt.Sprintf("Projection to %s agents, not measured", number(projectedNodes)), [][]string{headings}}
	for _, t := range phases {
		var kinds []string
		for _, kind := range slices.Sorted(maps.Keys(t.byKind)) {
			kinds = append(kinds, number(float64(t.byKind[kind])/float64(agents))+" "+kind)
		}
		measured.lines = append(measured.lines, append(t.cells(1), number(float64(t.refused)), strings.Join(kinds, ", ")))
		projected.lines = append(projected.lines, t.cells(projectedNodes/float64(agents)))
	}
	return []table{measured, projected}
}
