package why

import (
	"cmp"
	"regexp"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

// A fault is one witness's account of one container's part in an incident. With
// no pod in who, it is of an incident that is not known to have hit any.
type fault struct {
	cluster.Incident
	who api.Involved
	// witness says where the account is from.
	witness string
}

// The witnesses that are told apart.
const (
	byAgent       = "the agent"
	byTermination = "the termination message"
	byProbe       = "the probe"
)

func (f *fault) is(role model.Role) bool { return f.who.Role == role.String() }

// isHarm says whether the container lost its work to a real fault.
func (f *fault) isHarm() bool {
	return !f.Drill && !f.Historic && (f.is(model.Culprit) || f.is(model.Victim))
}

func (f *fault) isApplications() bool { return f.Reach == model.ReachesCulprit.String() }

func (f *fault) gpuName() string {
	if f.Switch {
		return "NVSwitch " + f.GPU
	}
	return gpuName(f.GPUIndex, f.GPU)
}

func gpuName(index *int, id string) string {
	switch {
	case index != nil:
		return "GPU " + strconv.Itoa(*index)
	case id != "":
		return "GPU " + id
	default:
		return "a GPU"
	}
}

// place names the GPU across the cluster.
func (f *fault) place() string {
	if f.Node == "" {
		return f.gpuName()
	}
	return f.gpuName() + " of node " + f.Node
}

// faultsIn returns the accounts of the agents, and then those of their Events.
func faultsIn(facts *Facts) (faults []*fault) {
	add := func(incident cluster.Incident, witness string) {
		if len(incident.Containers) == 0 {
			faults = append(faults, &fault{Incident: incident, witness: witness})
		}
		for _, who := range incident.Containers {
			faults = append(faults, &fault{incident, who, witness})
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
			fillFromMessage(&incident, event)
		}
		if lastSeen(event).After(incident.LastSeen) {
			incident.LastSeen = lastSeen(event)
		}
		add(incident, "Event "+event.Reason)
	}
	return faults
}

var (
	namedOnNode = regexp.MustCompile(`([a-z0-9-]+)/([a-z0-9.-]+)/([a-z0-9-]*) \((culprit|victim)\)`)
	severity    = regexp.MustCompile(` severity=(\w+)`)
)

// fillFromMessage adds what the catalog and an Event's sentences say.
func fillFromMessage(incident *cluster.Incident, event *corev1.Event) {
	message, on := event.Message, about(event)
	fillFromCatalog(&incident.Incident, message)
	if on.Kind == "Node" {
		incident.Node, incident.Containers = cmp.Or(incident.Node, on.Name), nil
		for _, name := range namedOnNode.FindAllStringSubmatch(message, -1) {
			incident.Containers = append(incident.Containers, api.Involved{Container: api.Container{Namespace: name[1], Pod: name[2], Container: name[3]}, Role: name[4]})
		}
		return
	}
	if len(incident.Containers) == 0 {
		if on.Kind != kindPod {
			return
		}
		incident.Containers = []api.Involved{{Container: api.Container{Pod: on.Name, UID: string(event.InvolvedObject.UID)}}}
	}
	who := &incident.Containers[0]
	who.Namespace, who.Role = on.Namespace, roleIn(&incident.Incident, message).String()
}

// fillFromCatalog explains an incident by its code. The agent's own advice, if
// words have it, allows for its policy and for the fault's details.
func fillFromCatalog(incident *api.Incident, words string) {
	known := model.Diagnosis{Reach: model.ReachesHolders, State: model.Failed, Action: model.RebootNode} // a GPU that is lost
	code, _, _ := strings.Cut(incident.Cause, " (")
	if signal, ok := xid.ParseSignal(code, model.Xid); ok {
		known = xid.Policy{}.Diagnose(model.Fault{Signal: signal}, "")
		incident.Codes = []int{signal.Code}
		if code == incident.Cause {
			incident.Cause = known.Title()
		}
	}
	for action := model.NoAction; action <= model.ReplaceGPU; action++ {
		if strings.Contains(words, action.Advice()) {
			known.Action = action
		}
	}
	incident.Meaning, incident.Reach, incident.State = known.Meaning, known.Reach.String(), known.State.String()
	incident.Action, incident.Advice = known.Action.String(), known.Action.Advice()
}

// roleIn reads a container's part from the agent's sentence about it. Another
// writer of the same Events gives only a severity.
func roleIn(incident *api.Incident, words string) model.Role {
	ofApplication := model.Diagnosis{Reach: model.ReachesCulprit}
	said := ""
	if match := severity.FindStringSubmatch(words); match != nil {
		said = match[1]
	}
	switch {
	case strings.Contains(words, model.Culprit.Explain(ofApplication)):
		incident.Reach = model.ReachesCulprit.String()
		return model.Culprit
	case strings.Contains(words, model.Victim.Explain(ofApplication)):
		incident.Reach = model.ReachesCulprit.String()
		return model.Victim
	case strings.Contains(words, model.Victim.Explain(model.Diagnosis{})):
		if incident.Reach == model.ReachesCulprit.String() { // by the catalog, which a policy has overridden
			incident.Reach = model.ReachesHolders.String()
		}
		return model.Victim
	case strings.Contains(words, model.Bystander.Explain(ofApplication)), said == "warn", incident.Reach == model.ReachesNobody.String():
		return model.Bystander
	case incident.Reach == model.ReachesCulprit.String() && said != "critical":
		return model.Culprit
	default:
		return model.Victim
	}
}
