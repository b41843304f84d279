package api

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// Audience says how much a caller may be told.
type Audience bool

// Callers outside the node get no pod names, processes or log lines.
const (
	OnNode  Audience = true
	Outside Audience = false
)

// GPUsOf returns a snapshot as /gpus shows it.
func GPUsOf(node string, snapshot *model.Snapshot, audience Audience) GPUs {
	answer := GPUs{
		Node:          node,
		DriverVersion: snapshot.DriverVersion,
		Sources:       Sources{},
		DevicePlugin:  pluginOf(snapshot.Plugin, audience),
		Problems:      []Problem{},
		GPUs:          []GPU{},
		NICs:          []NIC{},
	}
	for name, status := range snapshot.Sources {
		source := Source{string(status.State), status.Detail, status.Released}
		if name == model.Journal {
			answer.Journal = source
		} else {
			answer.Sources[name] = source
		}
	}
	for _, problem := range snapshot.Problems {
		answer.Problems = append(answer.Problems, problemOf(problem, audience))
	}
	for _, gpu := range snapshot.GPUs {
		answer.GPUs = append(answer.GPUs, gpuOf(gpu, audience))
	}
	for _, nic := range snapshot.NICs {
		answer.NICs = append(answer.NICs, nicOf(nic, audience))
	}
	for _, claim := range snapshot.Unresolved {
		answer.Unresolved = append(answer.Unresolved,
			Unresolved{containerOf(claim.Container, model.Owner{}, audience), claim.Device.Resource, claim.Device.ID})
	}
	return answer
}

func problemOf(problem model.Problem, audience Audience) Problem {
	answer := Problem{
		Code: problem.Code, Layer: string(problem.Layer), Subject: Subject{string(problem.Subject.Kind), problem.Subject.ID},
		State: problem.State.String(), Action: problem.Action.String(), Message: problem.Message, Since: timestamp(problem.Since),
	}
	if audience == OnNode {
		answer.Message = problem.Explain()
	} else if problem.Subject.Kind == model.SubjectPod {
		answer.Subject.ID = ""
	}
	return answer
}

func pluginOf(plugin model.Plugin, audience Audience) DevicePlugin {
	answer := DevicePlugin{
		State: cmp.Or(string(plugin.State), "unknown"), Cause: plugin.Cause, Detail: plugin.Detail, Since: timestamp(plugin.Since),
	}
	if audience == OnNode {
		answer.Detail = plugin.Explain()
	}
	if len(plugin.Gaps) > 0 {
		last := plugin.Gaps[len(plugin.Gaps)-1]
		answer.LastGap = &PluginGap{timestamp(last.Began), last.Length.Round(time.Millisecond).Seconds(), last.Cause}
	}
	return answer
}

func gpuOf(gpu model.GPU, audience Audience) GPU {
	answer := GPU{
		Index: gpu.Index.Pointer(), UUID: gpu.UUID, PCI: string(gpu.PCI),
		Model: gpu.Model, Serial: gpu.Serial, VBIOS: gpu.VBIOS,
		State: gpu.State.String(), Action: gpu.Action.String(),
		Reasons: append([]string{}, gpu.Reasons...),
		Offered: gpu.Offered.Pointer(), Mismatch: string(gpu.Mismatch),
		Xids:    map[int]int{},
		Holders: []Holder{},
		Lost:    gpu.Lost, ReadAt: timestamp(gpu.ReadAt),
		Readings: readingsOf(gpu.Device, audience),
	}
	maps.Copy(answer.Xids, gpu.Xids)
	if gpu.Action != model.NoAction {
		answer.Advice = gpu.Action.Advice()
	}
	for _, holder := range gpu.Holders {
		answer.Holders = append(answer.Holders, Holder{
			Container:   containerOf(holder.ContainerRef, holder.Owner, audience),
			Since:       timestamp(holder.Since),
			Devices:     holder.Devices,
			MemoryBytes: holder.MemoryBytes.Pointer(),
		})
	}
	return answer
}

// IncidentOf returns an incident as /incidents shows it.
func IncidentOf(incident *model.Incident, audience Audience) Incident {
	answer := Incident{
		ID: incident.ID, FirstSeen: timestamp(incident.First), LastSeen: timestamp(incident.Last),
		GPU: incident.GPU.ID(), GPUIndex: incident.GPU.Index.Pointer(), PCI: string(incident.GPU.PCI), Switch: incident.GPU.Switch,
		Historic: incident.Historic, Drill: incident.Drill,
		Codes: []int{}, Count: incident.Count(), Faults: []Tally{},
		Cause: incident.Cause.Title(), Meaning: incident.Cause.Meaning, Reach: incident.Cause.Reach.String(),
		State: incident.State.String(), Action: incident.Action.String(), Advice: incident.Advice(),
		Note:       incident.Note(),
		Evidence:   []string{},
		Containers: []Involved{},
		Lines:      []string{},
	}
	for _, tally := range incident.Tallies {
		answer.Faults = append(answer.Faults,
			Tally{string(tally.Kind), tally.Code, tally.Count, timestamp(tally.First), timestamp(tally.Last)})
		isNumbered := tally.Kind == model.Xid || tally.Kind == model.SXid
		if isNumbered && !slices.Contains(answer.Codes, tally.Code) {
			answer.Codes = append(answer.Codes, tally.Code)
		}
	}
	for _, involved := range incident.Containers {
		answer.Containers = append(answer.Containers,
			Involved{containerOf(involved.ContainerRef, involved.Owner, audience), involved.Role.String(), string(involved.Evidence)})
	}
	for _, kind := range incident.Evidence() {
		answer.Evidence = append(answer.Evidence, string(kind))
	}
	if !incident.HitAnyone() {
		answer.Doubt = string(incident.Doubt)
	}
	if audience == OnNode {
		answer.Lines = append(answer.Lines, incident.Lines...)
	}
	return answer
}

func containerOf(ref model.ContainerRef, owner model.Owner, audience Audience) Container {
	if audience != OnNode {
		return Container{}
	}
	return Container{ref.Namespace, ref.Pod, ref.UID, ref.Container, owner.String()}
}

func timestamp(t time.Time) time.Time { return t.UTC().Truncate(time.Millisecond) }
