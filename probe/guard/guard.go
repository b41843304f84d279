// Package guard keeps the container that the probe runs in from failing the probe.
//
// Go's runtime ends a program with status 2, before any of its code runs, if it
// dislikes GOMEMLIMIT or GODEBUG, or is refused a thread or address space. Those are
// the workload's, and the kubelet would restart it. So the probe is linked with
//
//	-E gpuwitness_guard
//
// and starts in this package's assembly, which needs no runtime. That code
//
//  1. hides each variable whose name starts with GO, by turning its G into a ~;
//  2. runs the program in a child process, and waits for it;
//  3. exits with the status that the child gave to [Exit], if it got that far;
//  4. or else prints the likely cause, and exits 0, or 1 for check and install.
//
// A program that is linked without the flag starts as usual.
package guard

import (
	"os"
	"strings"
)

// statusOffset tells the program's own exit statuses from the runtime's.
const statusOffset = 100

// isGuarded is set by the assembly.
var isGuarded bool

//nolint:unused // the assembly prints it
var complaint = "gpuwitness-probe: cannot run in this container, so live and ready pass whatever happens. " +
	"It needs about 10 free threads, 1 GiB of address space and 10 MiB of memory: raise the limit on pids, ulimit -u, ulimit -v or memory.\n"

// Exit ends the program with a status from 0 to 2.
func Exit(status int) {
	if isGuarded {
		status += statusOffset
	}
	os.Exit(status)
}

// Environ returns the environment as the container has it, for a command of the application's.
func Environ() []string {
	variables := os.Environ()
	for i, variable := range variables {
		if rest, isHidden := strings.CutPrefix(variable, "~O"); isHidden && isGuarded {
			variables[i] = "GO" + rest
		}
	}
	return variables
}
