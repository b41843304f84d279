package why

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/cmd/kubectl-gpuwitness/internal/finding"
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
	if probeReason.MatchString(ended.Message) {
		return log
	}
	// With FallbackToLogsOnError, the message is the end of the log.
	return strings.TrimSpace(log + "\n" + ended.Message)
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
	for _, s := range logSignatures {
		for i, line := range slices.Backward(lines) {
			if !s.pattern.MatchString(line) {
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

const amount = `([\d.]+) (bytes|[KMG]iB)`

// What PyTorch says of the GPU's memory, in its older and newer words.
var (
	totalMemory = regexp.MustCompile(`total capac\w+ of ` + amount + `|` + amount + ` total capacity`)
	freeMemory  = regexp.MustCompile(amount + ` (?:is )?free`)
	ownMemory   = []*regexp.Regexp{
		regexp.MustCompile(`this process has ` + amount),
		regexp.MustCompile(amount + ` reserved in total`),
		regexp.MustCompile(amount + ` is allocated by PyTorch`),
	}
	idleMemory = regexp.MustCompile(amount + ` is reserved by PyTorch but unallocated`)
)

func gibibytes(pattern *regexp.Regexp, line string) (float64, bool) {
	match := slices.DeleteFunc(pattern.FindStringSubmatch(line), func(part string) bool { return part == "" })
	if len(match) != 3 {
		return 0, false
	}
	number, err := strconv.ParseFloat(match[1], 64)
	return number / map[string]float64{"bytes": 1 << 30, "KiB": 1 << 20, "MiB": 1 << 10, "GiB": 1}[match[2]], err == nil
}

// heldByOthers returns the GiB that are neither free nor the process's own.
func heldByOthers(line string) (others, total float64) {
	total, hasTotal := gibibytes(totalMemory, line)
	free, hasFree := gibibytes(freeMemory, line)
	for i, pattern := range ownMemory {
		own, hasOwn := gibibytes(pattern, line)
		if i == len(ownMemory)-1 {
			idle, _ := gibibytes(idleMemory, line)
			own += idle
		}
		if hasTotal && hasFree && hasOwn {
			return total - free - own, total
		}
	}
	return 0, total
}

// whoseMemory tells a process that filled the GPU from one that found it full.
func (p *podCase) whoseMemory(c container, line string, said finding.Evidence) lead {
	// A process's own context and libraries take memory that PyTorch does not count.
	const overhead, share = 2, 0.25
	others, total := heldByOthers(line)
	if others < overhead || others < total*share {
		return p.aboutContainer(c, cudaOOM, said)
	}
	evidence := []finding.Evidence{said}
	who := "another pod that shares the GPU, or another process of this one"
	if p.sharesGPUs() {
		who = "most likely a neighbour, since node {node} shares its GPUs between pods"
	}
	for _, gpu := range p.heldGPUs() {
		for _, holder := range gpu.Holders {
			if holder.MemoryBytes != nil && !p.isNamedIn(holder.Container, time.Time{}) {
				evidence = append(evidence, fact(time.Time{}, "Pod %s/%s holds %.1f GiB of the same GPU now.", holder.Namespace, holder.Pod, float64(*holder.MemoryBytes)/(1<<30)))
			}
		}
	}
	return p.aboutContainer(c, diagnosis{
		finding.Application, "gpu-memory-taken",
		fmt.Sprintf("ran out of GPU memory because something else held about %.1f GiB of the GPU's %.1f GiB: %s.", others, total, who),
		[]string{
			"# See what else holds memory; on node {node}: nvidia-smi",
			"# Time-slicing does not divide memory. Cap each sharer's use, or give this pod a whole GPU or a MIG instance.",
		},
	}, evidence...)
}

func (p *podCase) sharesGPUs() bool {
	if p.node == nil {
		return false
	}
	labels := p.node.Labels
	replicas, _ := strconv.Atoi(labels["nvidia.com/gpu.replicas"])
	strategy := labels["nvidia.com/gpu.sharing-strategy"] + labels["cloud.google.com/gke-gpu-sharing-strategy"]
	return replicas > 1 || strategy != "" && strategy != "none" || strings.HasSuffix(labels["nvidia.com/gpu.product"], "-SHARED")
}
