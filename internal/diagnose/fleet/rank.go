package fleet

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A Record counts the incidents of one GPU, or NVSwitch.
type Record struct {
	// Node is where it was last seen.
	Node     string `json:"node"`
	GPU      string `json:"gpu"`
	GPUIndex *int   `json:"gpuIndex,omitempty"`
	Serial   string `json:"serial,omitempty"`
	// Failures are those of Hardware that failed the GPU, or cost work.
	Failures    int `json:"failures"`
	Hardware    int `json:"hardware"`
	Application int `json:"application"`
	// LastSeen is that of the newest hardware incident. Cause and Action are the worst one's.
	LastSeen time.Time `json:"lastSeen"`
	Cause    string    `json:"cause"`
	Action   string    `json:"action"`

	name model.GPUName
}

// rank takes incidents newest first. Applications' own bugs are counted, and
// make no GPU worse: one bad job would condemn every GPU that it ran on.
func rank(incidents []Incident) []Record {
	records := []Record{}
	places := map[[2]string]int{}
	for i := range incidents {
		incident := &incidents[i].Incident
		name := incident.GPUName()
		key := [2]string{name.UUID}
		if name.UUID == "" { // every node has the same addresses
			key = [2]string{incident.GPU, incident.Node}
		}
		if _, ok := places[key]; !ok {
			places[key] = len(records)
			records = append(records, Record{Node: incident.Node, GPU: incident.GPU, GPUIndex: incident.GPUIndex, name: name})
		}
		record := &records[places[key]]
		record.Serial = cmp.Or(record.Serial, incidents[i].Serial)
		record.add(&incident.Incident)
	}
	records = slices.DeleteFunc(records, func(r Record) bool { return r.Hardware == 0 })
	slices.SortStableFunc(records, func(a, b Record) int {
		return cmp.Or(b.Failures-a.Failures, b.Hardware-a.Hardware, cmp.Compare(model.ParseAction(b.Action), model.ParseAction(a.Action)))
	})
	return records
}

func (r *Record) add(incident *api.Incident) {
	switch classOf(incident) {
	case applicationBug:
		r.Application++
		return
	case harmless, drill:
		return
	case failure:
		r.Failures++
	}
	if r.Hardware++; r.Hardware == 1 || model.ParseAction(incident.Action) > model.ParseAction(r.Action) {
		r.Cause, r.Action = incident.Cause, incident.Action
	}
	if incident.LastSeen.After(r.LastSeen) {
		r.LastSeen = incident.LastSeen
	}
}

// A class is what an incident says of its GPU.
type class int

const (
	drill class = iota
	harmless
	applicationBug
	warning
	failure
)

// xidRecoveryAction is printed by a node's healthy GPUs too, when one needs a reboot.
const xidRecoveryAction = 154

func classOf(incident *api.Incident) class {
	// An Event without the annotation gives only the reach.
	isUnharmed := incident.State == "" || incident.State == model.Healthy.String()
	isOwnBug := incident.Reach == model.ReachesCulprit.String()
	costWork := !isOwnBug && incident.Reach != model.ReachesNobody.String()
	if incident.Reach == "" { // a GPUIncident does not say
		costWork = len(incident.Containers) > 0 || isUnharmed
	}
	switch {
	case incident.Drill:
		return drill
	case slices.Equal(incident.Codes, []int{xidRecoveryAction}):
		return harmless
	case incident.State == model.Failed.String(), costWork:
		return failure
	case !isUnharmed, incident.Action != "" && model.ParseAction(incident.Action) >= model.Inspect:
		return warning
	case isOwnBug:
		return applicationBug
	default:
		return harmless
	}
}
