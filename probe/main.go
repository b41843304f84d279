// Package probe is both ends of /probe/live and /probe/ready: the agent's
// handler, and the program that a container runs to ask it.
//
// A probe that cannot get an answer passes. Only a verdict of "fail"
// from the agent, or one of the application's own checks, fails a probe.
package probe

import (
	"context"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/version"
)

const usage = `gpuwitness-probe asks this node's gpuwitness agent whether a GPU fault hit this container.

Usage:
  gpuwitness-probe live  [flags] [-- COMMAND]   fail if a fault hit this run of the container
  gpuwitness-probe ready [flags] [-- COMMAND]   as live, and also fail while its GPU is failed
  gpuwitness-probe check [flags] [-- COMMAND]   show what the probe finds; fail if it is not wired up
  gpuwitness-probe install DIR                  copy this program into DIR
  gpuwitness-probe version

Flags:
  --agent URL          the agent, as a URL or HOST[:PORT] (default $GPUWITNESS_HOST)
  --port NUMBER        the agent's port, if its address names none (default 9479)
  --fail-on WHICH      fatal, any, hardware or none (default: the pod's setting)
  --timeout DURATION   give up on the GPU check, and pass it, after this long (default 2s)
  --devices            also fail if the container has lost access to /dev/nvidiactl
  --also URL           the application's own HTTP check; 200-399 passes (repeatable)
                       with no host, as in http://:8000/health, it goes to $GPUWITNESS_POD_IP
  -- COMMAND           the application's own command; exit status 0 passes
  --also-timeout DURATION
                       fail the application's checks after this long (default 30s)
  --namespace NAME --pod NAME
                       the pod to ask about (default: this one)
  --container NAME     the container to ask about (default: this one)
  --age SECONDS        how long it has been running (default: measured, for this container)

When live or ready cannot get a verdict, even because of a bad flag, the GPU check
warns and passes. To see why, run check in the container:

  kubectl exec POD -c CONTAINER -- /path/to/gpuwitness-probe check
`

// Exit statuses.
const (
	exitOK     = 0
	exitFailed = 1
	exitUsage  = 2 // never from live or ready, where it would kill the container
)

// Main runs gpuwitness-probe with the arguments that follow the program's name,
// and returns its exit status.
func Main(args []string, stdout, stderr io.Writer) int {
	return program{
		stdout:   stdout,
		stderr:   stderr,
		getenv:   os.Getenv,
		hostname: os.Hostname,
		access:   unix.Access,
		procDir:  "/proc",
		shmDir:   "/dev/shm",
	}.main(context.Background(), args)
}

// A program holds what the probe uses of the operating system, so that tests can replace it.
type program struct {
	stdout, stderr io.Writer

	getenv   func(name string) string
	hostname func() (string, error)
	access   func(path string, mode uint32) error
	procDir  string
	shmDir   string
}

func (p program) main(ctx context.Context, args []string) int {
	opts := parseOptions(args)
	switch opts.verb {
	case "help":
		fmt.Fprint(p.stdout, usage)
		return exitOK
	case "version":
		fmt.Fprintln(p.stdout, "gpuwitness-probe", version.Version)
		return exitOK
	case "install", "check":
		if len(opts.mistakes) > 0 {
			p.complain(opts.mistakes[0].Error())
			return exitUsage
		}
		if opts.verb == "install" {
			return p.install(opts.dir)
		}
		return p.check(ctx, opts)
	default:
		// A misspelt verb lands here too, since the kubelet may be the caller.
		return p.probe(ctx, model.ProbeKind(opts.verb), opts)
	}
}

func (p program) complain(text string) {
	fmt.Fprintln(p.stderr, "gpuwitness-probe:", oneLine(text))
}
