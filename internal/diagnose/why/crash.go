package why

import (
	"cmp"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	// stableAfter is how long a new run must last before the last one's end is in the past.
	// The kubelet forgets its back-off after as long.
	stableAfter = 10 * time.Minute
	// forgetAfter is when a restart stops being worth a finding, unless a GPU fault caused it.
	forgetAfter = 24 * time.Hour
)

// crashes explains the last end of each container that has had one.
func (p *podAnalyzer) crashes() []rankedFinding {
	var all [][]rankedFinding
	for _, c := range p.containers {
		if findings := p.crash(c); len(findings) > 0 {
			all = append(all, findings)
		}
	}
	// A container that merely followed comes after the one that it followed.
	slices.SortStableFunc(all, func(a, b []rankedFinding) int {
		return cmp.Or(
			finding.FalseFirst(a[0].fault == nil, b[0].fault == nil),
			finding.FalseFirst(a[0].mayFollow, b[0].mayFollow),
			finding.FalseFirst(a[0].Cause == restartedWithPod.cause, b[0].Cause == restartedWithPod.cause),
		)
	})
	return slices.Concat(all...)
}

func (p *podAnalyzer) crash(c container) []rankedFinding {
	ended := c.lastEnd()
	if ended == nil {
		return p.crashWithoutStatus(c)
	}
	if isStartError(ended) {
		return nil // startFailures has it
	}
	r := run{c, ended.StartedAt.Time, ended.FinishedAt.Time, true}
	findings := p.causesOfEnd(r, ended)
	relevance := p.relevanceOf(c)
	if relevance == past && p.now.Sub(r.end) > forgetAfter && !r.end.IsZero() && len(findings) > 0 && findings[0].fault == nil {
		p.ruleOutf(otherTopic, "The last restart of container %s: that was long ago,%s.", c.Name, when(r.end))
		return nil
	}
	for i := range findings {
		rf := &findings[i]
		rf.Evidence = slices.Concat(p.startOf(r), rf.Evidence, p.endOf(r, ended))
		rf.at, rf.relevance = cmp.Or(rf.at, r.end), max(rf.relevance, relevance)
		switch {
		case c.isRunning() && (c.status.Ready || c.isInit):
			rf.Summary += " It has been restarted, and is running again."
		case c.isRunning():
			rf.Summary += " It has been restarted, but is not ready."
		}
	}
	return findings
}

// relevanceOf says whether a container has recovered from its last exit.
func (p *podAnalyzer) relevanceOf(c container) relevance {
	hasSucceeded := c.status.State.Terminated != nil && c.status.State.Terminated.ExitCode == 0
	isSettled := c.isRunning() && c.status.Ready && p.now.Sub(c.status.State.Running.StartedAt.Time) > stableAfter
	if isSettled || hasSucceeded && c.isInit {
		return past
	}
	return current
}

// causesOfEnd ranks the sources: the kernel, the agent, the kubelet, the log,
// and last the exit code, which alone says little.
func (p *podAnalyzer) causesOfEnd(r run, ended *corev1.ContainerStateTerminated) []rankedFinding {
	c := r.container
	faults := p.faultsOf(r)
	var blamed, certain []rankedFinding
	if len(faults) > 0 && faults[0].lostWork() {
		blamed = p.withPattern(p.blame(c, faults))
	}
	if stop := p.agentStop(r, ended); stop != nil || p.isFailedByAgent() {
		return p.causesOfStop(r, faults, blamed, stop)
	}
	if ended.Reason == "OOMKilled" {
		certain = append(certain, p.hostOOM(c))
	} else if killed, ok := p.probeKill(r, ended, faults); ok {
		certain = append(certain, killed)
	}
	isDone := p.isDone(c)
	logged, passing := p.logFindings(c, p.logOfEnd(c, ended), isDone)
	switch {
	case blamed != nil && isDone && !c.isInit && p.pod.Status.Phase != corev1.PodFailed:
		return []rankedFinding{p.falselyComplete(c, blamed[0])}
	case blamed != nil:
		return rankFault(r, blamed, certain, logged)
	case p.wasEndedFromOutside(r), isDone && certain == nil && logged == nil, p.isSidecarAtEnd(c):
		return nil
	case ended.Reason == reasonRestartingAll:
		return []rankedFinding{p.restartedWithOthers(c)}
	}
	if certain == nil {
		p.ruleOutKills(c, ended)
	}
	findings := slices.Concat(certain, logged)
	if len(findings) == 0 || findings[0].mayFollow && ended.ExitCode == exitSegfault {
		findings = slices.Insert(findings, 0, p.byExitCode(r, ended))
	}
	return append(findings, passing...)
}

// isDone reports whether a container has exited 0, and is meant to stay so.
func (p *podAnalyzer) isDone(c container) bool {
	if ended := c.status.State.Terminated; ended == nil || ended.ExitCode != 0 {
		return false
	}
	return c.isInit || capacity.IsFinished(p.pod) || cmp.Or(p.pod.Spec.RestartPolicy, corev1.RestartPolicyAlways) != corev1.RestartPolicyAlways
}

// rankFault ranks a fault among the other explanations of a run's end. It comes first
// unless the run long outlived it. The CUDA errors that it caused become its evidence.
func rankFault(r run, blamed, certain, logged []rankedFinding) []rankedFinding {
	others := certain
	for _, rf := range logged {
		if rf.mayFollow || followsFromFault(rf.Cause) {
			blamed[0].Evidence = append(blamed[0].Evidence, rf.Evidence...)
		} else {
			others = append(others, rf)
		}
	}
	f, timeout := blamed[0].fault, longestHang
	if len(certain) > 0 && certain[0].Cause == causeHostOOM {
		timeout = time.Minute
	}
	if !f.LastSeen.IsZero() && r.end.Sub(f.LastSeen) > timeout {
		return append(others, blamed...)
	}
	others = slices.DeleteFunc(others, func(rf rankedFinding) bool {
		isProbe := rf.Cause == livenessKill.cause || rf.Cause == startupKill.cause
		if isProbe { // it did its job
			blamed[0].Evidence = append(blamed[0].Evidence, rf.Evidence...)
		}
		return isProbe
	})
	return append(blamed, others...)
}

func (p *podAnalyzer) falselyComplete(c container, blamed rankedFinding) rankedFinding {
	f := blamed.fault
	rf := p.aboutContainer(c, diagnosis{
		blamed.Layer, causeFalselyComplete,
		"exited 0 after " + f.Cause + " on " + f.place() + ", so it counts as completed, but its work is probably unfinished or wrong.",
		[]string{
			checkOutput,
			"{logs}",
			"# Make the process exit non-zero on a CUDA error, and 143 on SIGTERM, so that a Job retries it.",
		},
	}, blamed.Evidence...)
	if blamed.Layer == model.LayerHardware {
		rf.Fix = append(rf.Fix, slices.DeleteFunc(blamed.Fix, isAboutMoving)...)
	}
	rf.fault, rf.at = f, blamed.at
	return rf
}

const (
	causeFalselyComplete = "completed-after-fault"
	checkOutput          = "# Check its output before anything uses it, and run it again."
)

// wasEndedFromOutside reports whether the run ended because its pod was stopped.
func (p *podAnalyzer) wasEndedFromOutside(r run) bool {
	if r.container.status.State.Terminated == nil && p.pod.Status.Phase != corev1.PodFailed {
		return false
	}
	if p.pod.DeletionTimestamp != nil && (r.end.IsZero() || !r.end.Before(deletedAt(p.pod))) {
		return true
	}
	return len(p.podFailure()) > 0
}

// isSidecarAtEnd reports whether a container is one that the kubelet stopped
// because the others were done.
func (p *podAnalyzer) isSidecarAtEnd(c container) bool {
	isIt := func(spec corev1.Container) bool { return spec.Name == c.Name }
	return capacity.IsFinished(p.pod) && !c.isInit && slices.ContainsFunc(p.pod.Spec.InitContainers, isIt)
}

// crashWithoutStatus explains a container whose status has lost the end of its last run.
func (p *podAnalyzer) crashWithoutStatus(c container) []rankedFinding {
	isLooping := c.waiting().Reason == "CrashLoopBackOff"
	hasNoStatus := c.status.State == corev1.ContainerState{} && c.Name == p.mainContainer().Name && p.pod.Status.Phase != corev1.PodRunning
	if _, neverRan := p.startFailure(c); neverRan || !isLooping && !hasNoStatus {
		return nil
	}
	r, unseen := run{container: c, isOver: true}, &corev1.ContainerStateTerminated{}
	logged, passing := p.logFindings(c, p.logOfEnd(c, unseen), false)
	if faults := p.faultsOf(r); len(faults) > 0 && faults[0].lostWork() {
		return rankFault(r, p.withPattern(p.blame(c, faults)), nil, logged)
	}
	if killed, ok := p.probeKill(r, unseen, nil); ok {
		logged = slices.Insert(logged, 0, killed)
	}
	if logged == nil && p.saysStopped(c, unseen) {
		logged = []rankedFinding{p.aboutContainer(c, byCode[exitTerminated], evidencef(time.Time{}, "Its log says: %s", quote(lastErrorLine(p.logOfEnd(c, unseen)))))}
	}
	if isLooping && logged == nil {
		logged = []rankedFinding{p.aboutContainer(c, crashLoop, evidencef(time.Time{}, "It waits in CrashLoopBackOff. %s", quote(c.status.State.Waiting.Message)))}
	}
	return append(logged, passing...)
}

func (p *podAnalyzer) startOf(r run) []finding.Evidence {
	if r.start.Unix() <= 0 {
		return nil
	}
	return []finding.Evidence{evidencef(r.start, "Container %s started.", r.container.Name)}
}

func (p *podAnalyzer) endOf(r run, ended *corev1.ContainerStateTerminated) []finding.Evidence {
	c := r.container
	evidence := []finding.Evidence{evidencef(r.end, "Container %s exited with code %d (%s).", c.Name, ended.ExitCode, cmp.Or(ended.Reason, "no reason given"))}
	restarts := show.Count(c.status.RestartCount, "restart")
	switch {
	case c.isRunning():
		evidence = append(evidence, evidencef(c.status.State.Running.StartedAt.Time, "It started again, and has had %s.", restarts))
	case c.waiting().Reason == "CrashLoopBackOff":
		evidence = append(evidence, evidencef(time.Time{}, "It waits in CrashLoopBackOff, after %s.", restarts))
	}
	return evidence
}
