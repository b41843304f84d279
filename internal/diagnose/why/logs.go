package why

import (
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// How many of a log's last lines count. A process that lives on, or ends well, has
// got over what it said earlier.
const (
	tailOfCrash   = 200
	tailOfSuccess = 10
	longestLine   = 4 << 10
)

var (
	colour = regexp.MustCompile(`\x1b\[[0-9;]*[A-Za-z]`)
	// inPassing marks a line that tells of an error which the process survived.
	inPassing = regexp.MustCompile(`Warning\b|\bWARNING\b|(?:^|[ \[])W(?:\d{4})? |(?i:retrying|falling back|fall back|will retry)|failed call to cuInit`)
	exception = regexp.MustCompile(`(?i)\b\w*(error|exception)\b|\bfatal\b|^panic:`)
	stopped   = anyOf(`KeyboardInterrupt: terminated`, `(received|got|caught) (signal:? )?(SIGTERM|15\b)`, `SIGTERM (signal )?received`)
)

// logOfEnd returns what a container said in its last run that ended.
func (p *podAnalyzer) logOfEnd(c container, ended *corev1.ContainerStateTerminated) string {
	log := p.Logs[Log{p.pod.Namespace, p.pod.Name, c.Name, c.status.State.Terminated == nil}]
	if p.GivenLog != "" && c.Name == p.containerOfGivenLog() {
		log = p.GivenLog
	}
	if _, _, isFromProbe := hitIn(ended.Message); isFromProbe {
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

func lastLines(log string, count int) []string {
	lines := strings.FieldsFunc(log, func(r rune) bool { return r == '\n' || r == '\r' })
	lines = lines[max(len(lines)-count, 0):]
	for i, line := range lines {
		lines[i] = colour.ReplaceAllString(line[:min(len(line), longestLine)], "")
	}
	return lines
}

// lastErrorLine returns the last line that looks like an error, or else the very last.
func lastErrorLine(log string) string {
	lines := lastLines(strings.TrimSpace(log), tailOfSuccess)
	for _, line := range slices.Backward(lines) {
		if exception.MatchString(line) {
			return line
		}
	}
	return lines[len(lines)-1]
}

// logFindings returns the most serious known error in a log. One that the process may
// have survived, such as a warning, is returned as passing.
func (p *podAnalyzer) logFindings(c container, log string, wentOn bool) (fatal, passing []rankedFinding) {
	count := tailOfCrash
	if wentOn {
		count = tailOfSuccess
	}
	lines := lastLines(log, count)
	tail := strings.ToLower(strings.Join(lines, "\n"))
	for _, s := range logSignatures {
		if !s.pattern.isIn(tail) {
			continue
		}
		for i, line := range slices.Backward(lines) {
			if !s.pattern.isIn(line) {
				continue
			}
			if !inPassing.MatchString(line) || strings.Contains(line, "NCCL WARN") || i == len(lines)-1 && !wentOn {
				return p.refineLogError(c, s.diagnosis, line), nil
			}
			if passing == nil {
				passing = p.refineLogError(c, s.diagnosis, line)
			}
		}
	}
	return nil, passing
}

// refineLogError narrows down a known error by what the pod and its node show.
func (p *podAnalyzer) refineLogError(c container, d diagnosis, line string) []rankedFinding {
	said := evidencef(time.Time{}, "Its log says: %s", quote(line))
	switch d.cause {
	case noDevice.cause, driverTooOld.cause:
		return p.whyNoGPU(c, d, said)
	case cudaOOM.cause:
		return []rankedFinding{p.whoseMemory(c, line, said)}
	case ncclPeerLost.cause, ncclTimeout.cause, ncclError.cause:
		rf := p.aboutContainer(c, d, said)
		rf.mayFollow = true
		return []rankedFinding{rf}
	default:
		return []rankedFinding{p.aboutContainer(c, d, said)}
	}
}

// followsFromFault reports whether any GPU fault can cause this error.
func followsFromFault(cause string) bool {
	return slices.Contains([]string{cudaKernel.cause, cudaError.cause, gpuErrorInLog.cause, noDevice.cause, noRuntimeClass.cause, lostDevice.cause, deviceBusy.cause}, cause)
}
