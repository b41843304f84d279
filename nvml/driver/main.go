// Package driver is the program gpuwitness-driver, and holds the only cgo.
//
// A call into NVIDIA's libraries can hang or end the process, and cannot be
// cancelled. So the agent leaves them to a child, which writes what it sees to
// standard output and exits when standard input closes.
package driver

import (
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuwitness/gpuwitness/internal/pace"
	"github.com/gpuwitness/gpuwitness/nvml/internal/wire"
)

const usage = "usage: gpuwitness-driver nvml [--sys-root DIR] [--patience DURATION] | dcgm --engine HOST:PORT, with [--library PATH] [--period DURATION] " +
	"(gpuwitness agent starts it; there is no need to run it yourself)"

// calmRounds is how many periods pass between inventories while the node is calm.
const calmRounds = 10

type options struct {
	library  string
	period   time.Duration
	pace     *pace.Pace
	sysRoot  string        // for NVML
	patience time.Duration // for NVML: how long a GPU may leave calls unanswered
	address  string        // for DCGM
}

// parse returns a function that sends what one library says, and returns only when that is of no more use.
func parse(args []string) (watch func(options, func(wire.Message)) error, opts options, ok bool) {
	flags := flag.NewFlagSet("gpuwitness-driver", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.DurationVar(&opts.period, "period", 2*time.Second, "")
	switch {
	case len(args) > 0 && args[0] == "nvml":
		watch = watchNVML
		flags.StringVar(&opts.library, "library", "libnvidia-ml.so.1", "")
		flags.StringVar(&opts.sysRoot, "sys-root", "/sys", "")
		flags.DurationVar(&opts.patience, "patience", 10*time.Second, "")
	case len(args) > 0 && args[0] == "dcgm":
		watch = watchDCGM
		flags.StringVar(&opts.library, "library", "libdcgm.so.4", "")
		flags.StringVar(&opts.address, "engine", "", "")
	default:
		return nil, opts, false
	}
	if flags.Parse(args[1:]) != nil || flags.NArg() > 0 {
		return nil, opts, false
	}
	// Each mode has only one of these flags.
	isComplete := opts.patience >= time.Millisecond || opts.address != ""
	return watch, opts, isComplete && opts.period > 0
}

// Main runs the program and returns its exit status. The caller must exit then,
// since only that ends the calls that are still in the library.
func Main(args []string) int {
	watch, opts, ok := parse(args)
	if !ok {
		fmt.Fprintln(os.Stderr, usage)
		return 2
	}
	send, err := takeStdout()
	if err != nil {
		fmt.Fprintln(os.Stderr, "gpuwitness-driver: set up standard output:", err)
		return 1
	}

	status := make(chan int, 2)
	opts.pace = new(pace.Pace)
	go func() {
		var order wire.Order
		for orders := json.NewDecoder(os.Stdin); orders.Decode(&order) == nil; { // however that ends, the agent is gone
			opts.pace.Set(order.IsCalm)
		}
		status <- 0
	}()
	go func() {
		err := watch(opts, send)
		send(wire.Message{Failure: err.Error()})
		status <- 1
	}()
	return <-status
}

// takeStdout keeps standard output for messages, which send writes whole from any
// goroutine. Whatever a library prints goes to standard error instead.
func takeStdout() (send func(wire.Message), err error) {
	fd, err := unix.FcntlInt(uintptr(unix.Stdout), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	if err := unix.Dup2(unix.Stderr, unix.Stdout); err != nil {
		return nil, err
	}
	var mu sync.Mutex
	encoder := json.NewEncoder(os.NewFile(uintptr(fd), "messages"))
	return func(message wire.Message) {
		mu.Lock()
		defer mu.Unlock()
		// A write fails only once the agent is gone, and then standard input closes.
		_ = encoder.Encode(message)
	}, nil
}
