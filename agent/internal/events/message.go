package events

import (
	"fmt"
	"strings"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// An xidMessage words an incident within the grammar that Flyte parses:
//
//	[gpu-health] [SEVERITY] Xid N (name) on GPU I. Sentences. xid=N severity=S key=value…
//
// Its ParseEventMessage (flyteplugins/go/tasks/pluginmachinery/gpufault) reads only the
// prefix and the fields, and skips keys that it does not know.
type xidMessage struct {
	node     string
	incident *model.Incident
}

// A verdict is the part of a message that differs between the node and each container.
type verdict struct {
	severity, role, evidence string
	who                      string // whom it hit, as a sentence
	withProcess              bool
}

func (m xidMessage) forNode() string {
	cause := m.incident.Cause
	var hit []string
	for _, involved := range m.incident.Containers {
		if involved.Role != model.Bystander {
			hit = append(hit, fmt.Sprintf("%s (%s)", involved.ContainerRef, involved.Role))
		}
	}
	who := m.incident.Note()
	if len(hit) > 0 {
		who = "It hit " + plain.Cut(strings.Join(hit, ", "), kube.MaxMessage/3) + "."
	}
	var evidence []string
	for _, kind := range m.incident.Evidence() {
		evidence = append(evidence, string(kind))
	}
	return m.render(cause, verdict{
		severity: severity(cause, cause.Reach == model.ReachesCulprit), evidence: strings.Join(evidence, ","), who: who, withProcess: true,
	})
}

// forContainer names no other pod, and no process but the culprit's own.
func (m xidMessage) forContainer(hit model.Involvement, name string) string {
	culprits := 0
	for _, involved := range m.incident.Containers {
		if involved.Role == model.Culprit {
			culprits++
		}
	}
	isCulprit := hit.Role == model.Culprit
	ownsProcess := isCulprit && culprits == 1 && hit.Cause.Reach == m.incident.Cause.Reach
	who := "It hit " + name + ". " + hit.Role.Explain(hit.Cause)
	if isCulprit {
		who = "It came from " + name + "."
	}
	return m.render(hit.Cause, verdict{
		severity: severity(hit.Cause, isCulprit), role: hit.Role.String(), evidence: string(hit.Evidence), who: who, withProcess: ownsProcess,
	})
}

// advice names the incident's other faults if they ask for more than cause does.
func (m xidMessage) advice(cause model.Diagnosis) string {
	const mostNamed = 4
	var others []string
	for _, tally := range m.incident.Tallies {
		if tally.Signal != cause.Signal && len(others) < mostNamed {
			others = append(others, tally.String())
		}
	}
	if m.incident.Action == cause.Action || len(others) == 0 {
		return m.incident.Action.Advice()
	}
	return "The GPU also reported " + strings.Join(others, ", ") + ". " + m.incident.Action.Advice()
}

func severity(cause model.Diagnosis, isOwnBug bool) string {
	switch {
	case isOwnBug:
		return "user"
	case cause.Reach != model.ReachesNobody || cause.State == model.Failed:
		return "critical"
	default:
		return "warn"
	}
}

func (m xidMessage) render(cause model.Diagnosis, v verdict) string {
	gpu, name := m.incident.GPU, m.incident.GPU
	if name.Index.Known || name.PCI != "" {
		name.UUID = "" // it has a field
	}
	headline, pci := fmt.Sprintf("%s on %s.", cause.Title(), name), gpu.PCI
	if cause.Kind == model.SXid {
		headline, pci = fmt.Sprintf("%s on NVSwitch %s.", cause.Signal, cause.Switch.BusID()), cause.Switch
		if !gpu.Switch {
			headline += fmt.Sprintf(" Its link leads to %s.", name)
		}
	}
	fields := fmt.Sprintf(" %s=%d severity=%s", cause.Kind, cause.Code, v.severity)
	add := func(key, value string) {
		if value != "" {
			fields += " " + key + "=" + strings.NewReplacer(" ", "_", "=", "_").Replace(value)
		}
	}
	add("role", v.role)
	add("evidence", v.evidence)
	add("action", m.incident.Action.String())
	add("gpu_uuid", gpu.UUID)
	if gpu.Index.Known {
		add("gpu_index", fmt.Sprint(gpu.Index.Value))
	}
	add("pci", pci.BusID())
	add("node", m.node)
	if v.withProcess && m.incident.PID != 0 {
		add("pid", fmt.Sprint(m.incident.PID))
		add("process", m.incident.Comm)
	}
	words := strings.Join(strings.Fields(headline+" "+cause.Meaning+" "+v.who+" "+m.advice(cause)), " ")
	return plain.Cut(fmt.Sprintf("[gpu-health] [%s] %s", strings.ToUpper(v.severity), words), kube.MaxMessage-len(fields)) + fields
}
