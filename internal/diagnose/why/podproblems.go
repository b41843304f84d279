package why

import (
	"cmp"
	"regexp"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// addProblems joins the pod with the problems of its node's NICs, PCIe links and fabric.
func (p *podAnalyzer) addProblems() {
	if p.pod.Status.Phase == corev1.PodSucceeded {
		return
	}
	r := p.troubledRun()
	during := slices.DeleteFunc(slices.Clone(p.problems[p.pod.Spec.NodeName]), func(pr *problem) bool { return !pr.wasDuring(r) || pr.Code == stalled.cause })
	slices.SortStableFunc(during, func(a, b *problem) int {
		return cmp.Or(finding.FalseFirst(!a.isDown(), !b.isDown()), finding.FalseFirst(!a.canBreakRun(), !b.canBreakRun()), b.Since.Compare(a.Since))
	})
	for _, pr := range during {
		p.addProblem(pr, r)
	}
	if lead := p.lead(); lead != nil && isNetworkSymptom(*lead) && p.areNICsWatched() && !slices.ContainsFunc(during, (*problem).isOfNetwork) {
		lead.Evidence = append(lead.Evidence, evidencef(time.Time{}, "The agent on %s knows of no problem with that node's NICs in this run.", p.pod.Spec.NodeName))
	}
}

// lead returns the finding that best explains the pod's present trouble so far, or nil.
func (p *podAnalyzer) lead() *rankedFinding {
	if i := slices.IndexFunc(p.findings, func(rf rankedFinding) bool { return rf.relevance == current }); i >= 0 {
		return &p.findings[i]
	}
	return nil
}

// troubledRun returns the main container's last run if the pod has not got over its end, and else the one that goes on.
func (p *podAnalyzer) troubledRun() run {
	c := p.mainContainer()
	if ended := c.lastEnd(); ended != nil && p.relevanceOf(c) == current {
		return run{c, ended.StartedAt.Time, ended.FinishedAt.Time, true}
	}
	if c.isRunning() {
		return run{container: c, start: c.status.State.Running.StartedAt.Time}
	}
	return run{container: c, start: p.pod.CreationTimestamp.Time}
}

func (p *podAnalyzer) areNICsWatched() bool {
	node := p.pod.Spec.NodeName
	_, hasHistory := p.Episodes[node]
	return hasHistory && len(p.Reports[node].NICs) > 0 && p.Reports[node].Sources[model.RDMA].State == string(model.SourceOK)
}

func (p *podAnalyzer) isTouchedBy(pr *problem) bool {
	return slices.ContainsFunc(pr.Containers, func(who api.Container) bool { return p.isNamedIn(who, pr.Until) })
}

func isNetworkSymptom(rf rankedFinding) bool {
	return rf.isFromLog && (rf.Layer == model.LayerNetwork || isNCCLSymptom(rf.Cause))
}

// addProblem puts a problem in place of the errors that it explains, or else after them.
func (p *podAnalyzer) addProblem(pr *problem, r run) {
	lead := p.lead()
	if lead != nil && (pr.isOfFabric() || pr.isOfDriver()) && (lead.Cause == fabricNotReady.cause || lead.Cause == nvlsFailed.cause) {
		lead.Evidence = append(lead.Evidence, pr.evidence()...)
		return
	}
	hasSymptom := lead != nil && isNetworkSymptom(*lead)
	isUsed := p.isTouchedBy(pr) || hasSymptom && pr.isOfNetwork() && namesDevice(*lead, pr.Subject.ID)
	if pr.isOfDriver() { // it is under every GPU pod, and worth naming only to one that shows harm
		isUsed = lead != nil && p.usesGPU() && p.showsGPUTrouble(*lead, r)
	}
	if !isUsed && (!pr.isOfNetwork() || !hasSymptom) {
		return
	}
	rf := p.onProblem(pr, r, isUsed)
	if same := slices.IndexFunc(p.findings, func(other rankedFinding) bool { return other.detail == rf.detail }); same >= 0 {
		if pr.isOfNetwork() || pr.isOfDriver() { // a GPU's state has all its reasons already
			p.findings[same].Evidence = append(p.findings[same].Evidence, rf.Evidence...)
		}
		return
	}
	mayBeUsed := isUsed || !slices.ContainsFunc(pr.Containers, func(who api.Container) bool { return who.Pod != "" })
	switch {
	case lead != nil && mayBeUsed && p.isExplainedBy(*lead, pr, r):
		rf.Evidence, rf.isSlowdown = append(rf.Evidence, lead.Evidence...), false
		if !capacity.IsFinished(p.pod) && pr.lasts() {
			rf.Fix = append(rf.Fix, p.about(diagnosis{fix: []string{"# Only a new pod can get another node.", "{replace}"}}).Fix...)
		}
		*lead = rf
	case lead == nil && !pr.lasts() && p.now.Sub(pr.Until) > forgetAfter:
	case lead == nil && !pr.lasts():
		rf.relevance, rf.isSideNote = past, true
		p.findings = append(p.findings, rf)
	default:
		p.findings = append(p.findings, rf)
	}
}

// namesDevice reports whether a finding's log line has the name of a NIC, as NCCL's do from 2.22.
func namesDevice(rf rankedFinding, name string) bool {
	word, err := regexp.Compile(`\b` + regexp.QuoteMeta(name) + `\b`)
	return name != "" && err == nil && slices.ContainsFunc(rf.Evidence, func(said finding.Evidence) bool { return word.MatchString(said.Text) })
}

// isUnexplained reports whether all that is known of a run's end is its exit code.
func (p *podAnalyzer) isUnexplained(rf rankedFinding, r run) bool {
	return isVague(rf.Cause) && r.isOver && p.logOfEnd(r.container, r.container.lastEnd()) == ""
}

// showsGPUTrouble reports whether a sick GPU or driver could have brought a finding about.
func (p *podAnalyzer) showsGPUTrouble(rf rankedFinding, r run) bool {
	return followsFromFault(rf.Cause) || isNCCLSymptom(rf.Cause) || p.isUnexplained(rf, r) ||
		rf.Cause == "stuck-terminating" || slices.Contains(relayedCauses, rf.Cause)
}

// isExplainedBy reports whether a problem accounts for a finding.
func (p *podAnalyzer) isExplainedBy(rf rankedFinding, pr *problem, r run) bool {
	switch {
	case rf.fault != nil:
		return false
	case pr.isOfNetwork() && pr.isDown():
		return isNetworkSymptom(rf) || p.isUnexplained(rf, r)
	case pr.isOfNetwork():
		// Errors and flaps end transfers. A link that is only slow or narrow does not, and retries may be the peer's doing.
		isHarmless := slices.Contains([]string{"nic-slow", "nic-unlike-others", "nic-retries", "pcie-narrow", "pcie-corrected-errors"}, pr.Code)
		return isNetworkSymptom(rf) && !isHarmless
	default:
		return pr.canBreakRun() && p.showsGPUTrouble(rf, r)
	}
}

func (p *podAnalyzer) onProblem(pr *problem, r run, isUsed bool) rankedFinding {
	d := diagnosis{model.Layer(pr.Layer), pr.cause(), "has " + pr.device() + " of node {node}, which " + pr.state() + ".", pr.fix()}
	switch {
	case pr.isOfDriver():
		d.says = "is on node {node}, where " + pr.device() + " " + pr.state() + "."
	case !isUsed:
		d.says = "is on node {node}, where " + pr.device() + " " + pr.state() + ". It is not known whether the pod used that NIC."
	case r.isOver:
		d.says = "had " + pr.device() + " of node {node}, which " + pr.state() + "."
	}
	rf := p.about(d, pr.evidence()...)
	rf.Summary += " " + quote(pr.Message)
	rf.isSlowdown = rf.Cause != causeNICDown
	if rf.detail = pr.node + " " + pr.Subject.ID; pr.Subject.Kind == string(model.SubjectGPU) {
		rf.detail = pr.node + " " + pr.gpuName().String()
	}
	// A problem that is much older than the run's end does not say when the run broke.
	if rf.at = r.end; cmp.Or(r.end, p.now).Sub(pr.Since) < longestHang {
		rf.at = pr.Since
	}
	return rf
}

// lastOutage returns the latest problem that took a NIC from a pod that is gone, or nil.
func (p *podAnalyzer) lastOutage() (last *problem) {
	for _, problems := range p.problems {
		for _, pr := range problems {
			if pr.cause() == causeNICDown && p.isTouchedBy(pr) && (last == nil || pr.Since.After(last.Since)) {
				last = pr
			}
		}
	}
	return last
}
