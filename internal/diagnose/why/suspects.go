package why

import (
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/ranks"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

const causeRanksWaiting = "ranks-waiting"

// ofSuspect completes a sentence about the suspect.
var ofSuspect = map[ranks.Kind]diagnosis{
	ranks.NeverJoined: {model.LayerApplication, "rank-never-joined", "never joined the collective in which the other ranks wait. Their errors only follow from that.", []string{
		"{logs}",
		"# Most such ranks are stuck on the CPU: in a data loader, a checkpoint or a branch of their own. While the pod runs, `py-spy dump` in it shows where.",
		askTheNode,
	}},
	ranks.Died: {model.LayerApplication, "rank-died", "ended first, and the other ranks' errors only follow from that.", []string{"{logs}", askTheNode}},
	ranks.Mismatched: {model.LayerApplication, "collective-mismatch", "called another collective than most ranks did, or one of another size. That is a bug in the application.", []string{
		"{logs}", findTheCall,
	}},
	ranks.Unreachable: {model.LayerNetwork, "rank-unreachable", "stopped answering its peers: its link is dead, or it froze.", []string{
		askTheNode, "# On the node, ibstat gives each port's state.", "{logs}",
	}},
}

const (
	findTheCall = "# Find where the ranks' code paths or shapes differ. With TORCH_DISTRIBUTED_DEBUG=DETAIL, PyTorch checks each collective before it runs."
	getEvidence = "# While it hangs, `why --ask-nccl` compares the ranks. For next time, set NCCL_DEBUG=WARN and TORCH_NCCL_TRACE_BUFFER_SIZE=2000."
)

// withSuspects says which rank the others of a distributed job waited for, or that none can be named.
func (az *analyzer) withSuspects(findings []rankedFinding, pods []*corev1.Pod) []rankedFinding {
	for _, g := range slices.Backward(az.gangsOf(pods)) {
		isOfGang := func(rf rankedFinding) bool {
			isGone := az.pods[podNamed(rf.Pods[0])] == nil
			return rf.relevance == current && (isGone || slices.ContainsFunc(g.pods, func(p *podAnalyzer) bool { return slices.Contains(rf.Pods, fullName(p.pod)) }))
		}
		// A degraded GPU comes before a timeout that nothing explains, but is not what the ranks logged.
		var lead, slowdown *rankedFinding
		if i := slices.IndexFunc(findings, func(rf rankedFinding) bool { return isOfGang(rf) && !rf.isSlowdown }); i >= 0 {
			lead = &findings[i]
		}
		if i := slices.IndexFunc(findings, func(rf rankedFinding) bool { return isOfGang(rf) && rf.isSlowdown }); i >= 0 {
			slowdown = &findings[i]
		}
		job, outcome := az.outcomeOf(g, lead != nil)
		switch {
		case lead != nil && (lead.Cause == causeStoppedWithGang || blameHardware(lead, job)):
		case lead != nil && (isOwnFailure(*lead) || isAbout(*lead, outcome) && outcome.Kind == ranks.Died && !isSymptom(*lead)):
			agreeWith(lead, outcome)
		case len(outcome.Suspects) > 0:
			findings = slices.Insert(findings, 0, g.onSuspects(outcome))
		case outcome.Kind == ranks.NoTrouble:
			g.blameSlowGPU(slowdown, job)
			findings = append(findings, g.onNCCLsWord(outcome)...)
		case lead != nil && outcome.Kind != ranks.Mismatched:
			lead.Summary += " " + nobody(outcome)
			lead.Suspects, lead.Evidence = []finding.Suspect{}, append(slices.Clip(lead.Evidence), asEvidence(outcome)...)
		default:
			findings = slices.Insert(findings, 0, g.onNobody(outcome))
		}
	}
	return findings
}

func podNamed(fullName string) Target {
	namespace, name, _ := strings.Cut(fullName, "/")
	return Target{kindPod, namespace, name}
}

// outcomeOf looks at the latest attempt, and at the one that failed if the job has not got over that.
func (az *analyzer) outcomeOf(g gang, isTroubled bool) (ranks.Job, ranks.Outcome) {
	latest, failed := g.latestAttempt(), g.failedAttempt()
	job := az.jobOf(g, latest)
	outcome := ranks.Find(job)
	if len(outcome.Suspects) > 0 || !isTroubled || failed == nil || slices.Equal(latest, failed) {
		return job, outcome
	}
	earlier := az.jobOf(g, failed)
	earlier.Reports = nil
	if found := ranks.Find(earlier); len(found.Suspects) > 0 || outcome.Kind == ranks.NoTrouble {
		return earlier, found
	}
	return job, outcome
}

// isOwnFailure reports whether a finding gives a cause that no other rank can have brought about.
func isOwnFailure(rf rankedFinding) bool {
	return !rf.mayFollow && !isSymptom(rf) && !isVague(rf.Cause)
}

func isAbout(rf rankedFinding, outcome ranks.Outcome) bool {
	return len(outcome.Suspects) == 1 && podNamed(rf.Pods[0]).Name == outcome.Suspects[0].Pod
}

// agreeWith adds the suspect to a finding that already has the cause, if both point to one pod.
func agreeWith(lead *rankedFinding, outcome ranks.Outcome) {
	switch {
	case isAbout(*lead, outcome):
		lead.Suspects, lead.Evidence = outcome.Suspects, append(slices.Clip(lead.Evidence), asEvidence(outcome)...)
		lead.Summary += " The suspect is " + nameSuspect(outcome.Suspects[0]) + "."
	case outcome.Kind != ranks.NoTrouble:
		lead.Suspects = []finding.Suspect{}
	}
}

// blameHardware names the rank whose GPU or NIC is known to have failed. That takes no log.
func blameHardware(lead *rankedFinding, job ranks.Job) bool {
	isBroken := lead.fault != nil && lead.fault.lostWork() || slices.Contains([]string{causeGPUFailed, causeNICDown, causePortDown}, lead.Cause)
	if !isBroken || max(len(job.Pods), job.Size) < 2 {
		return false
	}
	for _, name := range lead.Pods {
		uuid := ""
		if lead.fault != nil && len(lead.Pods) == 1 {
			uuid = cluster.NameOfGPU(lead.fault.GPU, nil).UUID
		}
		suspect, isThere := ranks.Locate(job, podNamed(name).Name, uuid)
		if lead.fault != nil && len(lead.Pods) == 1 && (!isThere || suspect.Node != lead.fault.Node) {
			suspect, isThere = finding.Suspect{Pod: podNamed(name).Name, Node: lead.fault.Node, GPU: uuid}, true
		}
		if isThere {
			lead.Suspects = append(lead.Suspects, suspect)
		}
	}
	if len(lead.Suspects) == 1 && lead.Suspects[0].Rank != nil {
		lead.Summary += fmt.Sprintf(" That is rank %d.", *lead.Suspects[0].Rank)
	}
	return len(lead.Suspects) > 0
}

// blameSlowGPU names the one rank of a running job whose GPU has had to slow down.
func (g gang) blameSlowGPU(slowdown *rankedFinding, job ranks.Job) {
	var slow []finding.Suspect
	for _, p := range g.latestAttempt() {
		for _, gpu := range p.heldGPUs() {
			isSlow := func(pr *problem) bool {
				return pr.Subject.ID == gpu.UUID && pr.lasts() && slices.Contains([]string{"too-hot", "power-brake", "pcie-slow", "pcie-narrow"}, pr.Code)
			}
			if slices.ContainsFunc(p.problems[p.pod.Spec.NodeName], isSlow) {
				slow = append(slow, finding.Suspect{Pod: p.pod.Name, GPU: gpu.UUID})
			}
		}
	}
	if slowdown == nil || len(slow) != 1 || len(job.Pods) < 2 || podNamed(slowdown.Pods[0]).Name != slow[0].Pod {
		return
	}
	if suspect, ok := ranks.Locate(job, slow[0].Pod, slow[0].GPU); ok {
		slowdown.Suspects = []finding.Suspect{suspect}
		slowdown.Summary += " Ranks work in step, so " + nameSuspect(suspect) + " probably holds back the rest."
	}
}

func nameSuspect(suspect finding.Suspect) string {
	place := "pod " + suspect.Pod + " on node " + suspect.Node
	if suspect.Rank == nil {
		return "a rank in " + place
	}
	return fmt.Sprintf("rank %d in %s", *suspect.Rank, place)
}

func asEvidence(outcome ranks.Outcome) (evidence []finding.Evidence) {
	for _, text := range outcome.Evidence {
		evidence = append(evidence, evidencef(time.Time{}, "%s", quote(text)))
	}
	for _, suspect := range outcome.Suspects {
		if suspect.GPU != "" && len(outcome.Suspects) == 1 {
			evidence = append(evidence, evidencef(time.Time{}, "Its GPU is %s.", suspect.GPU))
		}
	}
	return evidence
}

func (g gang) pod(name string) *podAnalyzer {
	return g.pods[slices.IndexFunc(g.pods, func(p *podAnalyzer) bool { return p.pod.Name == name })]
}

func (g gang) onSuspects(outcome ranks.Outcome) rankedFinding {
	p := g.pod(outcome.Suspects[0].Pod)
	subject := show.Some(show.Each(outcome.Suspects, nameSuspect), 3)
	rf := p.fill(strings.ToUpper(subject[:1])+subject[1:], p.mainContainer(), ofSuspect[outcome.Kind], asEvidence(outcome))
	rf.Suspects = outcome.Suspects
	rf.Pods = distinct(show.Each(outcome.Suspects, func(suspect finding.Suspect) string { return p.pod.Namespace + "/" + suspect.Pod }))
	for _, pr := range p.problems[p.pod.Spec.NodeName] {
		if pr.wasDuring(p.troubledRun()) && (pr.isOfNetwork() || pr.isOfDriver() || p.isTouchedBy(pr)) {
			rf.Evidence = append(rf.Evidence, pr.evidence()...)
		}
	}
	return rf
}

func nobody(outcome ranks.Outcome) string {
	switch outcome.Kind {
	case ranks.AllJoined:
		return "Every rank joined the same collective, so no rank can be named: suspect a link, a GPU or NCCL itself."
	case ranks.Mismatched:
		return "They called different collectives, which is a bug in the application. No rank can be named, since no call is that of most."
	default:
		return "No rank can be named from the evidence."
	}
}

// onNobody is for ranks that wait, when no pod's own finding says so.
func (g gang) onNobody(outcome ranks.Outcome) rankedFinding {
	found := finding.Finding{
		Layer: model.LayerApplication, Cause: causeRanksWaiting, Summary: "The ranks of " + g.name + " wait for one another. " + nobody(outcome),
		Evidence: asEvidence(outcome), Fix: []string{getEvidence}, Suspects: []finding.Suspect{},
		Pods: show.Each(g.pods, func(p *podAnalyzer) string { return fullName(p.pod) }),
	}
	if outcome.Kind == ranks.Mismatched {
		found.Cause, found.Fix = ofSuspect[ranks.Mismatched].cause, []string{findTheCall}
	}
	return rankedFinding{Finding: found}
}

// onNCCLsWord passes on a report of NCCL's that shows no trouble, since the user asked for it.
func (g gang) onNCCLsWord(outcome ranks.Outcome) []rankedFinding {
	if len(outcome.Evidence) == 0 {
		return nil
	}
	rf := g.onNobody(outcome)
	rf.Cause, rf.Summary = "nccl-names-nobody", outcome.Evidence[0]+" No rank can be named."
	rf.Fix = []string{"# NCCL counts launches, and no sends or receives. If the job does hang, a dead link or a frozen GPU is still possible."}
	rf.relevance, rf.isSideNote = advice, true
	return []rankedFinding{rf}
}
