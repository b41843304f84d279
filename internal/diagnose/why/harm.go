package why

import (
	"cmp"
	"path"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/inject/wiring"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// addHarm adds what is wrong with a pod that lives on: its GPU, its current runs
// and its probe.
func (p *podCase) addHarm() {
	if capacity.IsFinished(p.pod) {
		if p.pod.Status.Phase == corev1.PodFailed {
			p.addGPUStates()
		}
		return
	}
	var hit, logged, advised []lead
	for _, c := range p.containers {
		if !c.isRunning() && (p.pod.Status.Phase != corev1.PodRunning || c.status.Name != "" || c.isInit) {
			continue
		}
		r := run{container: c, start: cmp.Or(c.status.State.Running, &corev1.ContainerStateRunning{}).StartedAt.Time}
		if faults := p.faultsOf(r); len(faults) > 0 && faults[0].isHarm() {
			hit = append(hit, p.runningOn(r, faults)...)
		} else {
			logged = append(logged, p.complaints(c)...)
		}
		advised = append(advised, p.probeAdvice(c)...)
	}
	p.leads = slices.Concat(hit, p.leads, logged)
	p.addGPUStates()
	if !slices.ContainsFunc(p.leads, func(l lead) bool { return l.standing == current }) {
		p.leads = append(p.leads, p.unready()...)
	}
	// The probe that would have restarted a harmed run is part of its story. That of
	// a pod with other trouble is beside the point.
	if len(hit) > 0 || !slices.ContainsFunc(p.leads, func(l lead) bool { return l.standing == current }) {
		p.leads = append(p.leads, advised...)
	}
}

// runningOn explains a run that a fault has hit, and that has not ended.
func (p *podCase) runningOn(r run, faults []*fault) []lead {
	l := p.blame(r.container, faults)
	l.Summary += " It is still running, but the process that was hit cannot use the GPU any more."
	l.Evidence = append(p.startOf(r), l.Evidence...)
	if !slices.ContainsFunc(l.Fix, isAboutMoving) {
		l.Fix = append(l.Fix, p.about(diagnosis{fix: []string{"# Unless it has replaced that process itself, restart it:", "{replace}"}}).Fix...)
	}
	return p.withPattern(l)
}

// complaints returns the known errors at the end of a running container's log.
func (p *podCase) complaints(c container) []lead {
	log := p.Logs[Log{p.pod.Namespace, p.pod.Name, c.Name, false}]
	isGivenLogUsed := c.lastEnd() != nil && len(p.leads) > 0
	if c.Name == p.containerOfGivenLog() && p.GivenLog != "" && !isGivenLogUsed {
		log = p.GivenLog
	}
	fatal, passing := p.logLeads(c, log, c.status.Ready && p.GivenLog == "")
	// A framework that finds no GPU only warns, and carries on with the CPU.
	if len(passing) > 0 && slices.Contains([]string{misplaced.cause, noRuntimeClass.cause, noDevice.cause, gpuHidden.cause}, passing[0].Cause) && (p.usesGPU() || p.gpuToleration() != "") {
		return passing
	}
	return fatal
}

func (p *podCase) unready() []lead {
	for _, c := range p.containers {
		if !c.isRunning() || c.status.Ready || c.isInit {
			continue
		}
		for _, event := range slices.Backward(p.podEvents) {
			if named := containerOf(event); event.Reason == "Unhealthy" && (named == "" || named == c.Name) && (run{start: c.status.State.Running.StartedAt.Time}).covers(lastSeen(event)) {
				return []lead{p.aboutContainer(c, diagnosis{model.LayerApplication, "not-ready", "is running, but does not pass its probe yet.", []string{"{logs}"}}, told(event))}
			}
		}
	}
	return nil
}

func (p *podCase) probeAdvice(c container) (leads []lead) {
	if c.isInit || !capacity.GetsGPU(p.pod, c.Container) {
		return nil
	}
	check := "kubectl -n {ns} exec {pod} -c {container} -- " + show.Quote(c.probeProgram()) + " check"
	wired := wiring.Of(c.Container)
	silent := newest(p.podEvents, api.ReasonProbeSilent)
	switch {
	case !wired.Liveness && silent == nil:
		leads = append(leads, p.aboutContainer(c, diagnosis{model.LayerApplication, "no-probe", "has no gpuwitness liveness probe, so a GPU fault will not restart it.", []string{
			"# Add the probe to its manifest:", "kubectl gpuwitness add-probe < MANIFEST",
		}}, fact(time.Time{}, "Container %s has a GPU, and no livenessProbe that asks the agent.", c.Name)))
	case len(wired.Flaws) > 0:
		flaw := wired.Flaws[0]
		l := p.aboutContainer(c, diagnosis{model.LayerApplication, "probe-miswired", "has the gpuwitness probe, but", nil})
		l.Summary += " " + flaw.Problem + "."
		for _, flaw := range wired.Flaws {
			l.Evidence, l.Fix = append(l.Evidence, fact(time.Time{}, "In container %s, %s.", c.Name, flaw.Problem)), append(l.Fix, "# "+quote(flaw.Fix))
		}
		leads = append(leads, l)
	}
	if silent != nil && (containerOf(silent) == c.Name || containerOf(silent) == "" && (wired.Liveness || wired.Readiness || c.Name == p.mainContainer().Name)) {
		leads = slices.Insert(leads, 0, p.aboutContainer(c, diagnosis{model.LayerApplication, "probe-silent", "has the gpuwitness probe, but that never reaches the agent, so a GPU fault will not restart it.", []string{
			check, "# A NetworkPolicy or a service mesh may block the way to port 9479 of the node.",
		}}, told(silent)))
	}
	leads = append(p.unlistedClaim(c), leads...)
	for i := range leads {
		leads[i].standing, leads[i].isAside = advice, true
	}
	return leads
}

var claimUnlisted = diagnosis{
	model.LayerKubelet, "dra-not-listed", "has a DRA claim that the kubelet of node {node} may not list to the agent. A failed GPU can then leave it ready.",
	[]string{"# Upgrade the node to Kubernetes 1.34, or turn on the kubelet's feature gate KubeletPodResourcesDynamicResources.", "kubectl get node {node}"},
}

// unlistedClaim goes by the agent's word, and without it by the kubelet's version.
func (p *podCase) unlistedClaim(c container) []lead {
	switch event := newest(p.podEvents, api.ReasonClaimUnlisted); {
	case len(p.heldGPUs()) > 0:
	case event != nil:
		return []lead{p.aboutContainer(c, claimUnlisted, told(event))}
	case p.node != nil && !capacity.IsNodeService(p.pod) && capacity.MayHideGPUsOf(p.node, c.Container):
		kubelet := fact(time.Time{}, "Node %s runs kubelet %s, which by default lists no DRA devices.", p.node.Name, p.node.Status.NodeInfo.KubeletVersion)
		return []lead{p.aboutContainer(c, claimUnlisted, kubelet)}
	}
	return nil
}

func (c container) probeProgram() string {
	if probe := c.LivenessProbe; probe != nil && probe.Exec != nil && len(probe.Exec.Command) > 0 && path.Base(probe.Exec.Command[0]) == wiring.Program {
		return probe.Exec.Command[0]
	}
	return wiring.Directory + "/" + wiring.Program
}
