// Package report sums up what failed GPUs have cost a fleet, from its GPUIncident objects.
// Its JSON is promised: fields may be added, and never changed.
package report

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
)

// A Report is what `report` says.
type Report struct {
	Since time.Time `json:"since"`
	Until time.Time `json:"until"`
	Loss
	TimeToRecover Recovery `json:"timeToRecover"`
	// Nodes and GPUs are those that had an incident, worst first.
	Nodes []Node `json:"nodes"`
	GPUs  []GPU  `json:"gpus"`
	// Replace has the GPUs that are due now, however long ago they failed, oldest first.
	Replace []Replacement `json:"replace"`
	// Notes say what could not be seen.
	Notes []string `json:"notes"`
}

// A Loss is what a GPU, a node or the fleet suffered between Since and Until.
type Loss struct {
	GPUHoursLost float64 `json:"gpuHoursLost"`
	// Outages counts the times that a GPU was out of service. Incidents also counts lesser trouble.
	Outages   int `json:"outages"`
	Incidents int `json:"incidents"`
}

func (l *Loss) add(other Loss) {
	l.GPUHoursLost += other.GPUHoursLost
	l.Outages += other.Outages
	l.Incidents += other.Incidents
}

func worstFirst(a, b Loss) int {
	return cmp.Or(cmp.Compare(b.GPUHoursLost, a.GPUHoursLost), b.Outages-a.Outages, b.Incidents-a.Incidents)
}

// Recovery measures the whole length of the outages that ended with a GPU back in service.
type Recovery struct {
	Recovered int `json:"recovered"`
	// The two times are null if none did.
	MedianSeconds  *float64 `json:"medianSeconds"`
	LongestSeconds *float64 `json:"longestSeconds"`
	// StillOut counts the outages that go on.
	StillOut int `json:"stillOut"`
}

// A Node also counts the incidents of its NICs and NVSwitches.
type Node struct {
	Node string `json:"node"`
	Loss
}

// A Board says which GPU is meant, and where it was last seen. What the agent never learned is empty.
type Board struct {
	Serial string `json:"serial"`
	UUID   string `json:"uuid"`
	Node   string `json:"node"`
	Name   string `json:"name"`
	PCI    string `json:"pci"`
	Model  string `json:"model"`
}

// A GPU is followed by its UUID from node to node.
type GPU struct {
	Board
	Loss
	// Cause is that of its gravest incident.
	Cause string `json:"cause"`
}

// Read reports on the time from since to now.
func Read(ctx context.Context, client *cluster.Client, since, now time.Time) (*Report, error) {
	var objects cluster.Objects
	if err := client.Read(ctx, &objects, cluster.GPUIncidents, cluster.Nodes, cluster.AgentPods); err != nil {
		return nil, err
	}
	if err := objects.Kept.Unread; err != nil { // a report of no loss would be false
		return nil, fmt.Errorf("%w, and a report is made of those: `kubectl gpuwitness history` lists what the agents remember", err)
	}
	r := &Report{
		Since: since.UTC().Truncate(time.Second), Until: now.UTC().Truncate(time.Second),
		Nodes: []Node{}, GPUs: []GPU{}, Replace: []Replacement{},
	}
	incidents := incidentsOf(&objects)
	r.addUp(incidents)
	r.Notes = r.gaps(&objects, incidents)
	return r, nil
}

// addUp takes incidents oldest first.
func (r *Report) addUp(incidents []*incident) {
	byNode := map[string]*Loss{}
	lossOf := func(node string) *Loss {
		byNode[node] = cmp.Or(byNode[node], &Loss{})
		return byNode[node]
	}
	for _, i := range incidents {
		if r.covers(i.span) {
			lossOf(i.Spec.Node).Incidents++
		}
	}
	var recoveries []time.Duration
	for _, ofGPU := range groupByGPU(incidents) {
		if due, isDue := replacementOf(ofGPU); isDue {
			r.Replace = append(r.Replace, due)
		}
		recent := slices.DeleteFunc(slices.Clone(ofGPU), func(i *incident) bool { return !r.covers(i.span) })
		if len(recent) == 0 {
			continue
		}
		gpu := GPU{Board: boardOf(ofGPU), Loss: Loss{Incidents: len(recent)}, Cause: gravest(recent).Spec.Cause}
		for _, o := range outagesOf(ofGPU) {
			if !r.covers(o.span) {
				continue
			}
			loss := Loss{GPUHoursLost: r.within(o.span).Hours(), Outages: 1}
			gpu.add(loss)
			lossOf(o.node).add(loss)
			if o.lasts() {
				r.TimeToRecover.StillOut++
			} else if o.hasRecovered {
				recoveries = append(recoveries, o.end.Sub(o.start))
			}
		}
		r.GPUs = append(r.GPUs, gpu)
	}
	for _, name := range slices.Sorted(maps.Keys(byNode)) {
		r.Nodes = append(r.Nodes, Node{name, *byNode[name]})
		r.add(*byNode[name])
	}
	r.TimeToRecover.measure(recoveries)
	slices.SortStableFunc(r.Nodes, func(a, b Node) int { return worstFirst(a.Loss, b.Loss) })
	slices.SortStableFunc(r.GPUs, func(a, b GPU) int { return worstFirst(a.Loss, b.Loss) })
	slices.SortStableFunc(r.Replace, func(a, b Replacement) int { return a.Since.Compare(b.Since) })
}

func (r *Report) covers(s span) bool { return s.reaches(r.Since) }

// within is never negative, though a node's clock may be ahead.
func (r *Report) within(s span) time.Duration {
	if s.start.Before(r.Since) {
		s.start = r.Since
	}
	if s.lasts() || s.end.After(r.Until) {
		s.end = r.Until
	}
	return max(s.end.Sub(s.start), 0)
}

func (r *Recovery) measure(lengths []time.Duration) {
	if r.Recovered = len(lengths); r.Recovered == 0 {
		return
	}
	slices.Sort(lengths)
	median := (lengths[(len(lengths)-1)/2] + lengths[len(lengths)/2]) / 2
	r.MedianSeconds, r.LongestSeconds = new(median.Seconds()), new(lengths[len(lengths)-1].Seconds())
}
