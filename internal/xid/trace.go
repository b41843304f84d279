package xid

import (
	"bytes"
	"regexp"
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// longestTrace is more lines than the kernel prints from a report's heading to the end of its stack.
const longestTrace = 150

// A traceParser follows the kernel's report of a task that hangs or crashes, to see
// whether that happened inside NVIDIA's modules.
type traceParser struct {
	kind    model.FaultKind // empty outside a report
	heading string
	left    int // of the lines that may still belong to it
}

var (
	hangHeading = regexp.MustCompile(`^(?:INFO: task .{0,60}:\d+ blocked (?:in I/O wait )?for more than \d+ seconds` +
		`|(?:NMI )?(?:watchdog: )?BUG: soft lockup - CPU#\d+ stuck|(?:rcu: )?INFO: rcu_\w+ self-detected stall on CPU)`)
	// An excerpt may start at this line. SysRq prints it too, of a task that waits only for a moment.
	blockedTask  = regexp.MustCompile(`^task:.{15,60} state:D +stack:`)
	crashHeading = regexp.MustCompile(`^(?:BUG: (?:kernel NULL pointer dereference|unable to handle (?:page fault|kernel))` +
		`|(?:Oops: )?general protection fault[,:] |kernel BUG at [\w/.+-]+:\d+!` +
		`|Unable to handle kernel (?:NULL pointer dereference|paging request))`) // as on Arm
	// headingStarts spare the patterns most of a log.
	headingStarts = []string{"INFO: ", "rcu: ", "BUG: ", "watchdog: ", "NMI ", "Oops: ", "general ", "kernel ", "Unable "}

	// A frame that starts with "? " is a leftover on the stack, and does not match.
	frame = regexp.MustCompile(`^\s*(RIP: \d+:|pc : )?(?:\[<[[:xdigit:]]+>\] +)*([\w.]+)\+0x[[:xdigit:]]+/0x[[:xdigit:]]+(?: \[(\w+)(?: [[:xdigit:]]+)?\])?\s*$`)
	// stackBottom is where a task entered the kernel.
	stackBottom = regexp.MustCompile(`^(?:entry_SYSCALL|ret_from_fork|system_call_fastpath|el0t?_(?:64_)?sync)`)
	// A task that waits for a page waits for a disk or a file server, whoever asked for that page.
	pageWait = regexp.MustCompile(`^(?:io_schedule|_*handle_mm_fault|_*(?:get|pin)_user_pages)`)

	nvidiaModule = regexp.MustCompile(`^nvidia(?:_uvm|_modeset|_drm|_peermem)?$`)
)

func (t *traceParser) parse(message []byte, isSaved bool) (model.Fault, bool) {
	if t.begin(message) {
		return model.Fault{}, false
	}
	if t.kind == "" {
		if isSaved && blockedTask.Match(message) {
			*t = traceParser{kind: model.DriverHung, heading: string(bytes.TrimSpace(message)), left: longestTrace}
		}
		return model.Fault{}, false
	}
	if t.left--; t.left == 0 {
		*t = traceParser{}
		return model.Fault{}, false
	}
	match := frame.FindSubmatch(message)
	if match == nil {
		return model.Fault{}, false
	}
	isCounter, symbol, module := len(match[1]) > 0, match[2], match[3]
	if nvidiaModule.Match(module) {
		fault := indirect(t.kind)
		fault.Line = t.heading + " In " + string(bytes.TrimSpace(message))
		*t = traceParser{}
		return fault, true
	}
	// The innermost module is the one that waits, and a crash is where the program counter was.
	if len(module) > 0 || pageWait.Match(symbol) || stackBottom.Match(symbol) || isCounter && t.kind == model.DriverCrashed {
		*t = traceParser{}
	}
	return model.Fault{}, false
}

// begin reports whether a message is the heading of a report, and follows that one if it is.
func (t *traceParser) begin(message []byte) bool {
	var kind model.FaultKind
	switch {
	case !slices.ContainsFunc(headingStarts, func(start string) bool { return bytes.HasPrefix(message, []byte(start)) }):
		return false
	case hangHeading.Match(message):
		kind = model.DriverHung
	case crashHeading.Match(message):
		kind = model.DriverCrashed
	default:
		return false
	}
	*t = traceParser{kind: kind, heading: string(bytes.TrimSpace(message)), left: longestTrace}
	return true
}
