package why

import (
	"cmp"
	"path"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/inject/wiring"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// addLiveFindings adds what is wrong with a pod that lives on: its GPU, its current runs
// and its probe.
func (p *podAnalyzer) addLiveFindings() {
	if capacity.IsFinished(p.pod) {
		if p.pod.Status.Phase == corev1.PodFailed {
			p.addGPUStates()
		}
		return
	}
	var hit, logged, advised []rankedFinding
	for _, c := range p.containers {
		if !c.isRunning() && (p.pod.Status.Phase != corev1.PodRunning || c.status.Name != "" || c.isInit) {
			continue
		}
		r := run{container: c, start: cmp.Or(c.status.State.Running, &corev1.ContainerStateRunning{}).StartedAt.Time}
		if faults := p.faultsOf(r); len(faults) > 0 && faults[0].lostWork() {
			hit = append(hit, p.hitWhileRunning(r, faults)...)
		} else {
			logged = append(logged, p.runningLogFindings(c)...)
		}
		advised = append(advised, p.probeAdvice(c)...)
	}
	p.findings = slices.Concat(hit, p.findings, logged)
	p.addGPUStates()
	if p.lead() == nil {
		p.findings = append(p.findings, p.unready()...)
	}
	// Advice on the probe matters where it would have restarted a run that was hit,
	// or where nothing else is wrong.
	if len(hit) > 0 || p.lead() == nil {
		p.findings = append(p.findings, advised...)
	}
}

// hitWhileRunning explains a run that a fault has hit, and that has not ended.
func (p *podAnalyzer) hitWhileRunning(r run, faults []*fault) []rankedFinding {
	rf := p.blame(r.container, faults)
	rf.Summary += " It is still running, but the process that was hit cannot use the GPU any more."
	rf.Evidence = slices.Concat(p.startOf(r), rf.Evidence, p.whyNotStopped(r))
	if !slices.ContainsFunc(rf.Fix, isAboutMoving) {
		rf.Fix = append(rf.Fix, p.about(diagnosis{fix: []string{"# Unless it has replaced that process itself, restart it:", "{replace}"}}).Fix...)
	}
	return p.withPattern(rf)
}

// runningLogFindings returns the known errors at the end of a running container's log.
func (p *podAnalyzer) runningLogFindings(c container) []rankedFinding {
	log := p.Logs[Log{p.pod.Namespace, p.pod.Name, c.Name, false}]
	isGivenLogUsed := c.lastEnd() != nil && len(p.findings) > 0
	if c.Name == p.containerOfGivenLog() && p.givenLog != "" && !isGivenLogUsed {
		log = p.givenLog
	}
	fatal, passing := p.logFindings(c, log, c.status.Ready && p.givenLog == "")
	// A framework that finds no GPU only warns, and carries on with the CPU.
	foundNoGPU := []string{misplaced.cause, noRuntimeClass.cause, noDevice.cause, gpuHidden.cause}
	if wantsGPU := p.usesGPU() || p.gpuToleration() != ""; wantsGPU && len(passing) > 0 && slices.Contains(foundNoGPU, passing[0].Cause) {
		return passing
	}
	return fatal
}

func (p *podAnalyzer) unready() []rankedFinding {
	for _, c := range p.containers {
		if !c.isRunning() || c.status.Ready || c.isInit {
			continue
		}
		latest := run{start: c.status.State.Running.StartedAt.Time}
		for _, event := range slices.Backward(p.podEvents) {
			isThisRun := cmp.Or(containerOf(event), c.Name) == c.Name && latest.covers(cluster.LastSeen(event))
			if event.Reason == "Unhealthy" && isThisRun {
				return []rankedFinding{p.aboutContainer(c, diagnosis{model.LayerApplication, "not-ready", "is running, but does not pass its probe yet.", []string{"{logs}"}}, eventEvidence(event))}
			}
		}
	}
	return nil
}

func (p *podAnalyzer) probeAdvice(c container) (findings []rankedFinding) {
	if c.isInit || !capacity.GetsGPU(p.pod, c.Container) {
		return nil
	}
	check := "kubectl -n {ns} exec {pod} -c {container} -- " + show.Quote(c.probeProgram()) + " check"
	wired := wiring.Of(c.Container)
	silent := cluster.Newest(p.podEvents, api.ReasonProbeSilent)
	switch {
	case !wired.Liveness && silent == nil:
		findings = p.unprotected(c)
	case len(wired.Flaws) > 0:
		flaw := wired.Flaws[0]
		rf := p.aboutContainer(c, diagnosis{model.LayerApplication, "probe-miswired", "has the gpuwitness probe, but", nil})
		rf.Summary += " " + flaw.Problem + "."
		for _, flaw := range wired.Flaws {
			rf.Evidence, rf.Fix = append(rf.Evidence, evidencef(time.Time{}, "In container %s, %s.", c.Name, flaw.Problem)), append(rf.Fix, "# "+quote(flaw.Fix))
		}
		findings = append(findings, rf)
	}
	mayBeMeant := wired.Liveness || wired.Readiness || c.Name == p.mainContainer().Name
	if silent != nil && (containerOf(silent) == c.Name || containerOf(silent) == "" && mayBeMeant) {
		findings = slices.Insert(findings, 0, p.aboutContainer(c, diagnosis{model.LayerApplication, "probe-silent", "has the gpuwitness probe, but that never reaches the agent, so a GPU fault will not restart it.", []string{
			check, "# A NetworkPolicy or a service mesh may block the way to port 9479 of the node.",
		}}, eventEvidence(silent)))
	}
	findings = append(p.unlistedClaim(c), findings...)
	for i := range findings {
		findings[i].relevance, findings[i].isSideNote = advice, true
	}
	return findings
}

var claimUnlisted = diagnosis{
	model.LayerKubelet, "dra-not-listed", "has a DRA claim that the kubelet of node {node} may not list to the agent. A failed GPU can then leave it ready.",
	[]string{"# Upgrade the node to Kubernetes 1.34, or turn on the kubelet's feature gate KubeletPodResourcesDynamicResources.", "kubectl get node {node}"},
}

// unlistedClaim goes by the agent's Event, or else by the kubelet's version.
func (p *podAnalyzer) unlistedClaim(c container) []rankedFinding {
	switch event := cluster.Newest(p.podEvents, api.ReasonClaimUnlisted); {
	case len(p.heldGPUs()) > 0:
	case event != nil:
		return []rankedFinding{p.aboutContainer(c, claimUnlisted, eventEvidence(event))}
	case p.node != nil && !capacity.IsNodeService(p.pod) && capacity.MayHideGPUsOf(p.node, c.Container):
		kubelet := evidencef(time.Time{}, "Node %s runs kubelet %s, which by default lists no DRA devices.", p.node.Name, p.node.Status.NodeInfo.KubeletVersion)
		return []rankedFinding{p.aboutContainer(c, claimUnlisted, kubelet)}
	}
	return nil
}

func (c container) probeProgram() string {
	probe := cmp.Or(c.LivenessProbe, &corev1.Probe{})
	if probe.Exec != nil && len(probe.Exec.Command) > 0 && path.Base(probe.Exec.Command[0]) == wiring.Program {
		return probe.Exec.Command[0]
	}
	return wiring.Directory + "/" + wiring.Program
}
