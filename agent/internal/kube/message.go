package kube

import (
	"fmt"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// An xidMessage words an incident within the grammar that Flyte parses:
//
//	[gpu-health] [SEVERITY] Xid N (name) on GPU I UUID. Sentences. xid=N severity=S key=value…
type xidMessage struct {
	node     string
	incident *model.Incident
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
		who = "It hit " + plain.Cut(strings.Join(hit, ", "), longestMessage/3) + "."
	}
	return m.render(cause, severity(cause, cause.Reach == model.ReachesCulprit), true, cause.Meaning, who, m.advice(cause))
}

// forContainer names no other pod, and no process but the culprit's own.
func (m xidMessage) forContainer(hit model.Involvement, who string) string {
	culprits := 0
	for _, involved := range m.incident.Containers {
		if involved.Role == model.Culprit {
			culprits++
		}
	}
	isCulprit := hit.Role == model.Culprit
	ownsProcess := isCulprit && culprits == 1 && hit.Cause.Reach == m.incident.Cause.Reach
	return m.render(hit.Cause, severity(hit.Cause, isCulprit), ownsProcess, hit.Cause.Meaning, "It hit "+who+".", hit.Role.Explain(hit.Cause), m.advice(hit.Cause))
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

func (m xidMessage) render(cause model.Diagnosis, severity string, withProcess bool, sentences ...string) string {
	gpu := m.incident.GPU
	headline, pci := fmt.Sprintf("%s on %s.", cause.Title(), gpu), gpu.PCI
	if cause.Kind == model.SXid {
		headline, pci = fmt.Sprintf("%s on NVSwitch %s.", cause.Signal, cause.Switch.BusID()), cause.Switch
		if !gpu.Switch {
			headline += fmt.Sprintf(" Its link leads to %s.", gpu)
		}
	}
	fields := fmt.Sprintf(" %s=%d severity=%s", cause.Kind, cause.Code, severity)
	add := func(key, value string) {
		if value != "" {
			fields += " " + key + "=" + strings.NewReplacer(" ", "_", "=", "_").Replace(value)
		}
	}
	add("gpu_uuid", gpu.UUID)
	if gpu.Index.Known {
		add("gpu_index", fmt.Sprint(gpu.Index.Value))
	}
	add("pci", pci.BusID())
	add("node", m.node)
	if withProcess && m.incident.PID != 0 {
		add("pid", fmt.Sprint(m.incident.PID))
		add("process", m.incident.Comm)
	}
	words := strings.Join(strings.Fields(headline+" "+strings.Join(sentences, " ")), " ")
	return plain.Cut(fmt.Sprintf("[gpu-health] [%s] %s", strings.ToUpper(severity), words), longestMessage-len(fields)) + fields
}
