package why

import (
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// How many of a log's last lines count. A process that lives on, or ends well, has
// got over what it said earlier.
const (
	tailOfCrash   = 200
	tailOfSuccess = 10
)

var (
	// inPassing marks a line that tells of an error which the process survived.
	inPassing = regexp.MustCompile(`Warning\b|\bWARNING\b|(?:^|[ \[])W(?:\d{4})? |NCCL INFO|(?i:retrying|falling back|fall back|will retry)|failed call to cuInit`)
	// survivable marks the few warnings of NCCL's that it goes on after.
	survivable = anyOf(`async (\w+ )?event.*port error`, `aws-ofi-nccl initialization failed`)
	aboutGPU   = anyOf(`gpu`, `cuda`, `accelerator`)
	lostWorker = anyOf(`KilledWorker`, `ActorDied`, `RayActorError`, `WorkerCrashed`, `raylet`)
	stopped    = anyOf(`KeyboardInterrupt: terminated`, `(received|got|caught) (signal:? )?(SIGTERM|15\b)`, `SIGTERM (signal )?received`)
)

// logOfEnd returns what a container said in its last run that ended.
func (p *podAnalyzer) logOfEnd(c container, ended *corev1.ContainerStateTerminated) string {
	log := p.Logs[Log{p.pod.Namespace, p.pod.Name, c.Name, c.status.State.Terminated == nil}]
	if p.givenLog != "" && c.Name == p.containerOfGivenLog() {
		log = p.givenLog
	}
	if _, _, isFromProbe := hitIn(ended.Message); isFromProbe || strings.HasPrefix(ended.Message, agentsMark) {
		return log
	}
	// With FallbackToLogsOnError, the message is the end of the log.
	return strings.TrimSpace(log + "\n" + ended.Message)
}

// saysStopped reports whether a log ends with the process hearing SIGTERM.
func (p *podAnalyzer) saysStopped(c container, ended *corev1.ContainerStateTerminated) bool {
	const shutdownLines = 50
	return slices.ContainsFunc(lastLines(p.logOfEnd(c, ended), shutdownLines), stopped.isIn)
}

// containerOfGivenLog guesses whose log the user brought: that of a container
// which has failed, and among those of the one with the GPU.
func (p *podAnalyzer) containerOfGivenLog() string {
	hasFailed := func(c container) bool {
		return c.lastEnd() != nil && !p.isDone(c) && p.relevanceOf(c) == current
	}
	if i := slices.IndexFunc(p.containers, hasFailed); i >= 0 && !hasFailed(p.mainContainer()) {
		return p.containers[i].Name
	}
	return p.mainContainer().Name
}

// A logError is a known error, and the line that has it.
type logError struct {
	diagnosis
	line string
}

func wasSurvived(line string) bool {
	return survivable.isIn(line) || inPassing.MatchString(line) && !strings.Contains(line, "NCCL WARN")
}

// knownErrors returns the most serious known error that ended a process, if one did, and
// the more serious ones that it only warned of.
func knownErrors(lines []string, wentOn bool) (fatal logError, warnings []logError) {
	tail := strings.ToLower(strings.Join(lines, "\n"))
	for _, s := range logSignatures {
		if !s.pattern.isIn(tail) {
			continue
		}
		for i, line := range slices.Backward(lines) {
			if !s.pattern.isIn(line) {
				continue
			}
			if isLastWord := i == len(lines)-1 && !wentOn; isLastWord || !wasSurvived(line) {
				return logError{s.diagnosis, line}, warnings
			}
			warnings = append(warnings, logError{s.diagnosis, line})
		}
	}
	return logError{}, warnings
}

// explains reports whether a warning gives the cause of the error that a process then died
// of. A framework only warns that CUDA did not start, and fails later for want of a GPU.
func (warning logError) explains(last logError) bool {
	switch warning.cause {
	case gpuErrorInLog.cause, fabricNotReady.cause, driverMismatch.cause, driverTooOld.cause, noDevice.cause:
		return last.cause == noDevice.cause || last.cause == cudaError.cause && warning.cause != noDevice.cause ||
			last.cause == "" && aboutGPU.isIn(last.line) && !wasSurvived(last.line)
	case causePortDown:
		return last.layer == model.LayerNetwork || isNCCLSymptom(last.cause)
	case frameworkOOM.cause, causeShmTooSmall:
		return isNCCLSymptom(last.cause) || last.cause == "" && lostWorker.isIn(last.line)
	case ncclNetwork.cause:
		return last.cause == ncclError.cause
	}
	return false
}

// logFindings returns the most serious known error in a log. One that the process may
// have survived, such as a warning, is returned as passing.
func (p *podAnalyzer) logFindings(c container, log string, wentOn bool) (fatal, passing []rankedFinding) {
	count := tailOfCrash
	if wentOn {
		count = tailOfSuccess
	}
	lines := lastLines(log, count)
	last, warnings := knownErrors(lines, wentOn)
	if last.cause == "" && !wentOn {
		last.line = lastErrorLine(log)
	}
	if i := slices.IndexFunc(warnings, func(warning logError) bool { return warning.explains(last) }); i >= 0 {
		fatal = p.refineLogError(c, warnings[i])
		fatal[0].Evidence = append(fatal[0].Evidence, evidencef(time.Time{}, "Then its log says: %s", quote(last.line)))
		return fatal, nil
	}
	if last.cause == "" {
		if len(warnings) > 0 {
			passing = p.refineLogError(c, warnings[0])
		}
		return nil, passing
	}
	fatal = p.refineLogError(c, last)
	// The ranks in one container share its log, so the one that the others lost may be there too.
	if line, ok := ownException(lines); ok && fatal[0].mayFollow {
		fatal = slices.Insert(fatal, 0, p.refineLogError(c, logError{rankFailed, line})...)
	}
	return fatal, nil
}

// refineLogError narrows down a known error by what the pod and its node show.
func (p *podAnalyzer) refineLogError(c container, e logError) (findings []rankedFinding) {
	said := evidencef(time.Time{}, "Its log says: %s", quote(e.line))
	switch {
	case e.cause == noDevice.cause, e.cause == driverTooOld.cause:
		findings = p.whyNoGPU(c, e.diagnosis, said)
	case e.cause == cudaOOM.cause:
		findings = append(findings, p.whoseMemory(c, e.line, said))
	case e.layer == model.LayerNetwork, e.cause == ncclPeerLost.cause:
		findings = append(findings, p.transportError(c, e.diagnosis, e.line, said))
	default:
		rf := p.aboutContainer(c, e.diagnosis, said)
		rf.mayFollow = isNCCLSymptom(e.cause) || e.cause == peerMemory.cause
		findings = append(findings, rf)
	}
	for i := range findings {
		findings[i].isFromLog = true
	}
	return findings
}

// isNCCLSymptom reports whether a cause says only that a collective failed.
func isNCCLSymptom(cause string) bool {
	return cause == ncclPeerLost.cause || cause == ncclTimeout.cause || cause == ncclError.cause
}

// followsFromFault reports whether any GPU fault can cause this error.
func followsFromFault(cause string) bool {
	return slices.Contains([]string{
		cudaKernel.cause, cudaError.cause, gpuErrorInLog.cause, noDevice.cause, noRuntimeClass.cause, lostDevice.cause,
		deviceBusy.cause, nvlsFailed.cause, peerMemory.cause, notAnswering.cause, causeMPSUnavailable,
	}, cause)
}
