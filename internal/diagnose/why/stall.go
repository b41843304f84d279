package why

import (
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// stalled has for its cause the code of the agent's problem.
var stalled = diagnosis{model.LayerApplication, model.CodeStalled, "has GPUs that have long done nothing but wait, as when its job hangs.", slices.Concat([]string{
	getEvidence,
}, askTheWorkload)}

func (p *podAnalyzer) addStall() {
	evidence := p.stall()
	if evidence == nil || p.lead() != nil && !p.lead().isSlowdown {
		return
	}
	rf := p.about(stalled, evidence...)
	rf.mayFollow = true
	p.findings = slices.Insert(p.findings, 0, rf)
}

// stall returns the evidence that the pod's GPUs have only waited for a long time, or nil.
func (p *podAnalyzer) stall() []finding.Evidence {
	problems := p.problems[p.pod.Spec.NodeName]
	i := slices.IndexFunc(problems, func(pr *problem) bool {
		return pr.Code == stalled.cause && pr.lasts() && p.mainContainer().isRunning() && (p.isTouchedBy(pr) || pr.Subject.ID == string(p.pod.UID))
	})
	if i < 0 {
		return nil
	}
	return []finding.Evidence{evidencef(problems[i].Since, "According to %s: %s", problems[i].source, quote(problems[i].Message))}
}

func activityOf(gpu api.GPU) model.Activity {
	if gpu.Lost { // its readings are old
		return ""
	}
	return model.Activity(gpu.Utilization.Activity)
}
