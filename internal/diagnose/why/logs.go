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
func (p *podCase) logOfEnd(c container, ended *corev1.ContainerStateTerminated) string {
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
func (p *podCase) saysStopped(c container, ended *corev1.ContainerStateTerminated) bool {
	const shutdownLines = 50
	return slices.ContainsFunc(lastLines(p.logOfEnd(c, ended), shutdownLines), stopped.isIn)
}

// containerOfGivenLog guesses whose log the user brought: that of a container
// which has failed, and among those of the one with the GPU.
func (p *podCase) containerOfGivenLog() string {
	hasFailed := func(c container) bool {
		return c.lastEnd() != nil && !p.isDone(c) && p.standingOf(c) == current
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

// lastWords returns the last line that looks like an error, or else the very last.
func lastWords(log string) string {
	lines := lastLines(strings.TrimSpace(log), tailOfSuccess)
	for _, line := range slices.Backward(lines) {
		if exception.MatchString(line) {
			return line
		}
	}
	return lines[len(lines)-1]
}

// logLeads returns the weightiest known error in a log. One that the process only
// mentioned, and may have survived, is in passing.
func (p *podCase) logLeads(c container, log string, wentOn bool) (fatal, passing []lead) {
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
				return p.readClosely(c, s.diagnosis, line), nil
			}
			if passing == nil {
				passing = p.readClosely(c, s.diagnosis, line)
			}
		}
	}
	return nil, passing
}

// readClosely sets a known error against the pod and its node.
func (p *podCase) readClosely(c container, d diagnosis, line string) []lead {
	said := fact(time.Time{}, "Its log says: %s", quote(line))
	switch d.cause {
	case noDevice.cause, driverTooOld.cause:
		return p.whyNoGPU(c, d, said)
	case cudaOOM.cause:
		return []lead{p.whoseMemory(c, line, said)}
	case ncclPeerLost.cause, ncclTimeout.cause, ncclError.cause:
		l := p.aboutContainer(c, d, said)
		l.mayFollow = true
		return []lead{l}
	default:
		return []lead{p.aboutContainer(c, d, said)}
	}
}

// isEcho tells the errors that any GPU fault can bring about.
func isEcho(cause string) bool {
	return slices.Contains([]string{cudaKernel.cause, cudaError.cause, gpuErrorInLog.cause, noDevice.cause, noRuntimeClass.cause, lostDevice.cause, deviceBusy.cause}, cause)
}
