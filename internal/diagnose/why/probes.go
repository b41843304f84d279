package why

import (
	"cmp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/inject/wiring"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

var (
	startupKill = diagnosis{model.LayerKubelet, "startup-probe-kill", "was killed by its startup probe before it had come up. It did not crash.", []string{
		"# If it is only slow, as in loading a model, raise the startupProbe's failureThreshold. If not, check the probe's port and path.",
		"{logs}",
	}}
	livenessKill = diagnosis{model.LayerKubelet, "liveness-probe-kill", "was killed by its liveness probe. It did not crash.", []string{
		"# If it was still starting, add a startupProbe. If it was busy, raise timeoutSeconds or failureThreshold.",
		"{logs}",
	}}
	drillKill = diagnosis{model.LayerKubelet, "drill", "was stopped by a drill that an operator ran. No real fault was behind it.", []string{
		"# Nothing needs to be done.",
	}}
	bystanderKill = diagnosis{model.LayerKubelet, "probe-fails-on-any", "was stopped for a GPU fault that did it no known harm, because it asks to fail on any Xid.", []string{
		"# Remove fail-on=any from the probe, the pod or the namespace. On a shared GPU, neighbours restart each other with it.",
	}}
	outageKill = diagnosis{model.LayerKubelet, "agent-unreachable-kill", "was killed because its httpGet probe could not reach the gpuwitness agent. No GPU fault was reported.", []string{
		"kubectl gpuwitness status",
		"# Remove the probe and have the agent restart what a fault hits, which does nothing while the agent is away:", askForRestart,
		"# Or use the exec probe, which passes then: `kubectl gpuwitness add-probe` adds it.",
	}}
)

// harmlessKill says whether a run was stopped for a drill, or for a fault that did it no harm.
func (p *podAnalyzer) harmlessKill(r run, faults []*fault) (rankedFinding, bool) {
	c := r.container
	for _, f := range faults {
		isVerdict := slices.Contains([]string{byTermination, byProbe, byRestart, byJobFailure}, f.source)
		switch {
		case f.Drill && (isVerdict || wiring.Asks(c.LivenessProbe) && r.end.Sub(f.FirstSeen) < p.gracePeriod()+2*time.Minute):
			return p.aboutContainer(c, drillKill, evidencef(f.FirstSeen, "A drill hit it, according to %s.", f.source)), true
		case !f.lostWork() && isVerdict:
			return p.aboutContainer(c, bystanderKill, f.evidence()), true
		}
	}
	return rankedFinding{}, false
}

// probeKill says whether a probe ended a run. A failed probe alone does not show
// that: it also fails while a process crashes.
func (p *podAnalyzer) probeKill(r run, ended *corev1.ContainerStateTerminated, faults []*fault) (rankedFinding, bool) {
	c := r.container
	if rf, ok := p.harmlessKill(r, faults); ok {
		return rf, true
	}
	wasStopped := ended.ExitCode == exitKilled || ended.ExitCode == exitTerminated || p.saysStopped(c, ended)
	for _, kind := range []struct {
		name  string
		probe *corev1.Probe
		diagnosis
	}{{"startup", c.StartupProbe, startupKill}, {"liveness", c.LivenessProbe, livenessKill}} {
		failure := p.eventNearEnd(r, "Unhealthy", kind.name+" probe failed")
		kill := p.eventNearEnd(r, "Killing", "failed "+kind.name+" probe")
		if kill == nil && (failure == nil || !wasStopped) {
			continue
		}
		d, evidence := kind.diagnosis, []finding.Evidence{}
		if failure != nil {
			d, evidence = probeFailure(kind.probe, failure.Message, d), append(evidence, eventEvidence(failure))
		}
		if kill != nil {
			evidence = append(evidence, eventEvidence(kill))
		}
		return p.aboutContainer(c, d, evidence...), true
	}
	if lostDevice.pattern.isIn(ended.Message) {
		return rankedFinding{}, false // the log's signature says more
	}
	wasKilledBefore := slices.ContainsFunc(p.podEvents, func(event *corev1.Event) bool {
		return event.Reason == "Killing" && strings.HasPrefix(event.Message, "Container "+c.Name+" failed ")
	})
	return p.likelyProbeKill(r, wasStopped || wasKilledBefore && ended.ExitCode == 0)
}

// probeFailure looks closer at what the probe said.
func probeFailure(probe *corev1.Probe, message string, usual diagnosis) diagnosis {
	switch {
	case lostDevice.pattern.isIn(message):
		return lostDevice.diagnosis
	case wiring.Asks(probe) && probe.HTTPGet != nil && !strings.Contains(message, "statuscode"):
		return outageKill
	default:
		return usual
	}
}

// eventNearEnd returns the newest Event with a reason and words that came as a run ended.
func (p *podAnalyzer) eventNearEnd(r run, reason, words string) *corev1.Event {
	if closing := r.end.Add(-p.gracePeriod() - time.Minute); closing.After(r.start) {
		r.start = closing
	}
	for _, event := range slices.Backward(p.podEvents) {
		message, named := strings.ToLower(event.Message), containerOf(event)
		if name, ok := strings.CutPrefix(message, "container "); ok && named == "" {
			named, _, _ = strings.Cut(name, " ")
		}
		isThisRun := (named == "" || named == r.container.Name) && r.overlaps(firstSeen(event), cluster.LastSeen(event))
		if event.Reason == reason && strings.Contains(message, words) && isThisRun {
			return event
		}
	}
	return nil
}

func (p *podAnalyzer) gracePeriod() time.Duration {
	return time.Duration(ptr.Deref(p.pod.Spec.TerminationGracePeriodSeconds, corev1.DefaultTerminationGracePeriodSeconds)) * time.Second
}

// likelyProbeKill knows a probe that never passed by the length of the run. The
// Events may have expired, and the kubelet drops those of a long crash loop.
func (p *podAnalyzer) likelyProbeKill(r run, wasStopped bool) (rankedFinding, bool) {
	c := r.container
	probe, d := c.StartupProbe, startupKill
	if probe == nil {
		probe, d = c.LivenessProbe, livenessKill
	}
	if probe == nil || !wasStopped || wiring.Asks(probe) && probe.Exec != nil {
		return rankedFinding{}, false
	}
	const usualPeriod, usualThreshold = 10, 3
	period := time.Duration(cmp.Or(probe.PeriodSeconds, usualPeriod)) * time.Second
	allowed := time.Duration(probe.InitialDelaySeconds)*time.Second + time.Duration(cmp.Or(probe.FailureThreshold, usualThreshold))*period
	d.says = "was probably" + strings.TrimPrefix(d.says, "was")
	if r.start.IsZero() || r.end.IsZero() {
		return p.aboutContainer(c, d, evidencef(time.Time{}, "It was told to stop, and the probe allows it %s to pass.", allowed)), c.StartupProbe != nil
	}
	lasted := r.end.Sub(r.start)
	if lasted < allowed-period-time.Second || lasted > allowed+period+p.gracePeriod()+reportLag {
		return rankedFinding{}, false
	}
	return p.aboutContainer(c, d, evidencef(r.end, "It was stopped after %s, and the probe allows it %s to pass.", lasted, allowed)), true
}
