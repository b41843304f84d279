package why

import (
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/inject/wiring"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// agentsMark begins the termination message of a container that the agent stopped.
const agentsMark = "gpuwitness: "

// stoppedForFault is for when the fault itself is no longer on record.
var stoppedForFault = diagnosis{model.LayerKubelet, "stopped-for-gpu-fault", "was stopped by gpuwitness because a GPU fault hit it. It did not crash, finish or run out of time.", []string{
	"# The agent remembers which fault it was:", seeHistory,
}}

// agentStop returns the evidence that the agent ended a run, as on-fault=restart asks.
// The exit code is then whatever the process makes of SIGTERM, and means nothing.
func (p *podAnalyzer) agentStop(r run, ended *corev1.ContainerStateTerminated) (evidence []finding.Evidence) {
	if event := p.eventNearEnd(r, api.ReasonRestarted, ""); event != nil {
		if hit, _ := model.ParseHitFields(event.Message); hit.Container == "" || hit.Container == r.container.Name {
			return append(evidence, eventEvidence(event))
		}
	}
	if strings.HasPrefix(ended.Message, agentsMark) {
		evidence = append(evidence, evidencef(r.end, "Its termination message says: %s", quote(ended.Message)))
	}
	return evidence
}

// causesOfStop explains the end of a run that the agent stopped, or whose pod it made fail.
func (p *podAnalyzer) causesOfStop(r run, faults []*fault, blamed []rankedFinding, stop []finding.Evidence) []rankedFinding {
	c := r.container
	if blamed == nil {
		if rf, ok := p.harmlessKill(r, faults); ok {
			return []rankedFinding{rf}
		}
		if stop == nil {
			return nil // another container was hit, or addFailureByAgent has it
		}
		return []rankedFinding{p.aboutContainer(c, stoppedForFault, stop...)}
	}
	blamed[0].Evidence = append(blamed[0].Evidence, stop...)
	if p.isDone(c) && !c.isInit && p.pod.Status.Phase != corev1.PodFailed && !p.isFailedByAgent() {
		return []rankedFinding{p.falselyComplete(c, blamed[0])}
	}
	blamed[0].Summary += " gpuwitness stopped it for that."
	logged, _ := p.logFindings(c, p.logOfEnd(c, c.lastEnd()), false)
	r.end = blamed[0].fault.LastSeen // however long it ran on, the fault is what ended it
	return rankFault(r, blamed, nil, logged)
}

// isFailedByAgent reports whether the agent made a Job's pod fail, so that an exit code of 0
// does not complete the Job. It does so with a deadline of one second, which no GPU job could meet.
func (p *podAnalyzer) isFailedByAgent() bool {
	if cluster.Newest(p.podEvents, api.ReasonJobPodFailed) != nil {
		return true
	}
	owner := parent(&p.pod.ObjectMeta)
	if ptr.Deref(p.pod.Spec.ActiveDeadlineSeconds, 0) != 1 || owner == nil || owner.Kind != "Job" || !p.usesGPU() {
		return false
	}
	job := p.job(Target{owner.Kind, p.pod.Namespace, owner.Name})
	return job == nil || ptr.Deref(job.Spec.Template.Spec.ActiveDeadlineSeconds, 0) != 1
}

// addFailureByAgent explains the deadline beside the fault, or in its place if no fault is known.
func (p *podAnalyzer) addFailureByAgent() {
	if !p.isFailedByAgent() {
		return
	}
	said := evidencef(time.Time{}, "gpuwitness set the pod's activeDeadlineSeconds to 1, so that its Job counts it as failed whatever its exit code.")
	i := slices.IndexFunc(p.findings, func(rf rankedFinding) bool {
		return rf.fault != nil || slices.Contains([]string{causeGPUFailed, drillKill.cause, bystanderKill.cause, stoppedForFault.cause}, rf.Cause)
	})
	if i >= 0 {
		p.findings[i].Evidence = append(p.findings[i].Evidence, said)
		return
	}
	rf := p.about(stoppedForFault, said)
	rf.at = p.endedAt()
	p.findings = slices.Insert(p.findings, 0, rf)
}

// policy is the protection that the pod or its namespace asks for, or else its agent gives.
func (p *podAnalyzer) policy() api.Policy {
	var labels map[string]string
	if namespace := cluster.Find(p.Namespaces, "", p.pod.Namespace); namespace != nil {
		labels = namespace.Labels
	}
	return api.PolicyOf(p.pod.Annotations, labels, p.Defaults[p.pod.Spec.NodeName])
}

// reliesOnLabel reports whether a running container has only its namespace's label, if anything, to protect it.
func (p *podAnalyzer) reliesOnLabel() bool {
	return p.pod.Annotations[api.KeyOnFault] == "" && slices.ContainsFunc(p.containers, func(c container) bool {
		return c.isRunning() && capacity.GetsGPU(p.pod, c.Container) && !wiring.Of(c.Container).Liveness
	})
}

// whyNotStopped returns what the agent has said of a restart that it did not carry out.
func (p *podAnalyzer) whyNotStopped(r run) (evidence []finding.Evidence) {
	event := cluster.Newest(p.podEvents, api.ReasonRestartFailed, api.ReasonRestartLimited, api.ReasonSettingInvalid)
	if event != nil && r.covers(cluster.LastSeen(event)) {
		evidence = append(evidence, eventEvidence(event))
	}
	return evidence
}

const askForRestart = "kubectl label --overwrite namespace {ns} " + api.KeyOnFault + "=" + string(api.OnFaultRestart)

// unprotected advises a container with no probe, unless its pod has said what a fault should do to it.
func (p *podAnalyzer) unprotected(c container) []rankedFinding {
	policy := p.policy()
	if policy.Mistake != "" {
		rf := p.aboutContainer(c, diagnosis{model.LayerApplication, "setting-invalid", "will not be restarted after a GPU fault, because a setting is mistyped.", []string{
			"# Correct or remove that value. It takes effect at once.",
		}}, evidencef(time.Time{}, "The pod has no protection, since %s.", policy.Mistake))
		return []rankedFinding{rf}
	}
	isAsked := policy.OnFault != "" && policy.OnFault != api.OnFaultNone
	if wasRestarted := cluster.Newest(p.podEvents, api.ReasonRestarted) != nil; isAsked || policy.OnFault == "" && wasRestarted {
		return nil
	}
	if cluster.Find(p.Namespaces, "", p.pod.Namespace) == nil && p.Now.IsZero() {
		p.unread = append(p.unread, "namespace "+p.pod.Namespace+", whose label may protect the pod: not in the file")
	}
	fix := []string{"# Have the agent restart each container of the namespace that a fault hits. Running pods need no change:", askForRestart}
	if p.pod.Annotations[api.KeyOnFault] != "" { // which outranks the label
		fix = []string{"kubectl -n {ns} annotate --overwrite pod {pod} " + api.KeyOnFault + "=" + string(api.OnFaultRestart)}
	}
	d := diagnosis{
		model.LayerApplication, "no-probe", "has neither " + api.KeyOnFault + "=restart nor the gpuwitness liveness probe, so a GPU fault will not restart it.",
		append(fix, "# Or add the probe to its manifest:", "kubectl gpuwitness add-probe < MANIFEST"),
	}
	return []rankedFinding{p.aboutContainer(c, d, evidencef(time.Time{}, "Container %s has a GPU, and no livenessProbe that asks the agent.", c.Name))}
}
