package why

import (
	"regexp"
	"slices"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

const longestLine = 4 << 10

var (
	// pythonFrame starts after whatever a launcher puts before each line.
	pythonFrame = regexp.MustCompile(`  File "[^"]*", line \d+`)
	nativeFrame = regexp.MustCompile(`frame #\d+: `)

	exception = regexp.MustCompile(`(?i)\b\w*(error|exception)\b|\bfatal\b|^panic:`)
	// raised matches the line that ends a Python traceback.
	raised = regexp.MustCompile(`\b[A-Z]\w*(Error|Exception): \S`)
	// uncaught matches an exception that ended a rank: PyTorch's hook puts the rank before it.
	uncaught = regexp.MustCompile(`\[rank\d+\]: ([\w.]+\.)?[A-Z]\w*(Error|Exception)(:|$)`)
	// secondHand is what a launcher or a parent process says of a child's failure.
	secondHand = anyOf(`ChildFailedError`, `ProcessExitedException`, `ProcessRaisedException`, `CalledProcessError`, `SignalException`, `EngineDeadError`,
		`see (root cause|stack ?trace)`, `Engine process failed to start`, `error_file:`, `traceback : `, `failed \(exitcode`, `exits with return code`)
)

// lastLines returns the end of a log. It leaves out the frames of tracebacks, so that
// they neither push the cause out of sight nor pass off source code as an error.
func lastLines(log string, count int) (lines []string) {
	source := -1 // the column at which the lines under a frame are indented
	for line := range strings.FieldsFuncSeq(log, func(r rune) bool { return r == '\n' || r == '\r' }) {
		if line = line[:min(len(line), longestLine)]; strings.Contains(line, "\x1b") {
			line = show.WithoutColours(line)
		}
		if source >= 0 && source < len(line) && strings.HasPrefix(line[source:], "    ") {
			continue
		}
		source = -1
		if frame := pythonFrame.FindStringIndex(line); frame != nil {
			source = frame[0]
		} else if !nativeFrame.MatchString(line) {
			lines = append(lines, line)
		}
	}
	return lines[max(len(lines)-count, 0):]
}

// lastErrorLine returns the line that best says why a process ended: the first exception
// of a rank, or the last error that is not second-hand, or else the very last line.
func lastErrorLine(log string) string {
	lines := lastLines(strings.TrimSpace(log), tailOfCrash)
	if i := slices.IndexFunc(lines, uncaught.MatchString); i >= 0 {
		return lines[i]
	}
	last := lines[max(len(lines)-tailOfSuccess, 0):]
	if slices.ContainsFunc(last, secondHand.isIn) {
		for _, line := range slices.Backward(lines) {
			if raised.MatchString(line) && !secondHand.isIn(line) {
				return line
			}
		}
	}
	for _, line := range slices.Backward(last) {
		if exception.MatchString(line) {
			return line
		}
	}
	return strings.Join(last[max(len(last)-1, 0):], "")
}

// aboutPeers matches an exception that may only follow from another rank's.
var aboutPeers = anyOf(`nccl`, `nvlink`, `gloo`, `c10d`, `torch\.distributed`, `connection`, `broken ?pipe`, `time(d )?out`)

// ownException returns the first exception that ended a rank, unless that is about its peers.
func ownException(lines []string) (string, bool) {
	if i := slices.IndexFunc(lines, uncaught.MatchString); i >= 0 && !aboutPeers.isIn(lines[i]) {
		return lines[i], true
	}
	return "", false
}
