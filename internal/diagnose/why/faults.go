package why

import (
	"cmp"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

// A fault is one container's part in an incident, as one source reports it. With no
// pod in who, it is an incident that is not known to have hit any.
type fault struct {
	cluster.Incident
	who api.Involved
	// source says where the report is from.
	source string
	// isRoleAssumed says that the source gave no role, so who has the usual one for the Xid.
	isRoleAssumed bool
}

// The sources that are told apart.
const (
	byAgent       = "the agent"
	byTermination = "the termination message"
	byProbe       = "the probe"
	byRestart     = "Event " + api.ReasonRestarted
	byJobFailure  = "Event " + api.ReasonJobPodFailed
	byCondition   = "the pod's condition " + api.PodGPUFault
	byGangSignal  = "the pod's condition " + api.PodGangFault
)

func (f *fault) is(role model.Role) bool { return f.who.Role == role.String() }

// lostWork says whether the container lost its work to a real fault.
func (f *fault) lostWork() bool {
	return !f.Drill && !f.Historic && (f.is(model.Culprit) || f.is(model.Victim))
}

func (f *fault) isApplicationBug() bool { return f.Reach == model.ReachesCulprit.String() }

func (f *fault) gpuName() string { return nameGPU(f.GPUName()) }

func nameGPU(name model.GPUName) string {
	if name == (model.GPUName{}) {
		return "a GPU"
	}
	return name.Short()
}

// place names the GPU across the cluster.
func (f *fault) place() string {
	if f.Node == "" {
		return f.gpuName()
	}
	return f.gpuName() + " of node " + f.Node
}

// faultsIn returns the faults that the agents report, and then those in Events.
func faultsIn(facts *Facts) (faults []*fault) {
	add := func(incident cluster.Incident, source string) {
		if len(incident.Containers) == 0 {
			faults = append(faults, &fault{Incident: incident, source: source})
		}
		for _, who := range incident.Containers {
			faults = append(faults, &fault{Incident: incident, who: who, source: source})
		}
	}
	for _, incident := range facts.Incidents {
		add(incident, byAgent)
	}
	for i := range facts.Events {
		event := &facts.Events[i]
		incident, ok := cluster.IncidentOf(event)
		if !ok {
			continue
		}
		if incident.Action == "" { // it had no annotation
			completeFromCatalog(&incident, event)
		}
		if cluster.LastSeen(event).After(incident.LastSeen) {
			incident.LastSeen = cluster.LastSeen(event)
		}
		add(incident, "Event "+event.Reason)
	}
	return faults
}

// completeFromCatalog adds what an Event of another writer lacks.
func completeFromCatalog(incident *cluster.Incident, event *corev1.Event) {
	signal := model.Signal{Kind: model.Xid, Code: incident.Codes[0]}
	if event.Reason == api.ReasonSXid {
		signal.Kind = model.SXid
	}
	known := lookUp(signal)
	setDiagnosis(&incident.Incident, known)
	if on := about(event); on.Kind == kindNode {
		incident.Node = cmp.Or(incident.Node, on.Name)
	}
	severity := cluster.MessageFields(event.Message)["severity"]
	for i := range incident.Containers {
		role := usualRole(known)
		switch {
		case severity == "warn":
			role = model.Bystander
		case severity == "critical" && role == model.Culprit:
			role = model.Victim
		}
		incident.Containers[i].Role = role.String()
	}
}

// lookUp returns what a signal means under the default policy.
func lookUp(signal model.Signal) model.Diagnosis {
	return xid.Policy{}.Diagnose(model.Fault{Signal: signal}, "")
}

func setDiagnosis(incident *api.Incident, d model.Diagnosis) {
	incident.Cause, incident.Meaning, incident.Codes = d.Title(), d.Meaning, []int{d.Code}
	incident.Reach, incident.State, incident.Action = d.Reach.String(), d.State.String(), d.Action.String()
}

// usualRole is the most likely role of a container that is told of a fault.
func usualRole(d model.Diagnosis) model.Role {
	switch d.Reach {
	case model.ReachesNobody:
		return model.Bystander
	case model.ReachesCulprit:
		return model.Culprit
	default:
		return model.Victim
	}
}
