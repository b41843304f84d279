package nvml

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"syscall"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/pace"
	"github.com/gpuwitness/gpuwitness/internal/plain"
	"github.com/gpuwitness/gpuwitness/nvml/internal/wire"
)

const (
	childName = "gpuwitness-driver"
	maxDetail = 600
)

var errHung = errors.New("the child has hung")

// A child is a running gpuwitness-driver.
type child struct {
	process *os.Process
	stdin   io.Writer
	// These two are closed once the child has been reaped, and err says why it ended.
	messages chan wire.Message
	ended    chan struct{}
	err      error
}

func startChild(program string, args ...string) (*child, error) {
	if program == "" {
		self, err := os.Executable()
		if err != nil {
			return nil, fmt.Errorf("cannot look for %s beside the agent (is /proc mounted?): %w", childName, err)
		}
		program = filepath.Join(filepath.Dir(self), childName)
	}
	stderr := &stderrTail{}
	cmd := exec.Command(program, args...) //nolint:noctx // stop kills it
	// A child mostly waits in C, and keeps next to nothing on its heap.
	cmd.Env = append(os.Environ(), "GOMAXPROCS=1", "GOGC=25")
	cmd.Stderr = stderr
	cmd.WaitDelay = time.Second                           // the library's own children may hold stderr open
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // Ctrl-C is for the agent alone

	stdin, stdinErr := cmd.StdinPipe() // it closes however the agent ends
	stdout, stdoutErr := cmd.StdoutPipe()
	if err := cmp.Or(stdinErr, stdoutErr); err != nil {
		return nil, fmt.Errorf("cannot start %s: %w", childName, err)
	}
	if err := cmd.Start(); err != nil {
		return nil, fmt.Errorf("cannot start %s (%w): install it beside gpuwitness, on a system with glibc", childName, err)
	}

	c := &child{process: cmd.Process, stdin: stdin, messages: make(chan wire.Message), ended: make(chan struct{})}
	go func() {
		defer close(c.ended)
		defer close(c.messages)
		if err := c.read(stdout); err != nil {
			c.err = fmt.Errorf("cannot read what %s sent (%w): install the one that was built with this gpuwitness", childName, err)
			c.kill()
		}
		_ = cmd.Wait() // any end is a failure, and ProcessState says which
		if c.err == nil {
			c.err = fmt.Errorf("%s crashed (%s%s): check that nvidia-smi works on the node", childName, cmd.ProcessState, stderr.suffix())
		}
	}()
	return c, nil
}

// keepPace tells the child of each change of pace, for as long as it runs.
func (c *child) keepPace(p *pace.Pace) {
	for {
		isCalm, changed := p.Now()
		_ = json.NewEncoder(c.stdin).Encode(wire.Order{IsCalm: isCalm}) // fails only if it is gone
		select {
		case <-changed:
		case <-c.ended:
			return
		}
	}
}

func (c *child) read(stdout io.Reader) error {
	lines := bufio.NewScanner(stdout)
	lines.Buffer(nil, wire.MaxLine)
	lines.Split(wholeLines)
	for lines.Scan() {
		var message wire.Message
		if err := json.Unmarshal(lines.Bytes(), &message); err != nil {
			return err
		}
		c.messages <- message
	}
	return lines.Err()
}

// wholeLines drops a last line that the child's death cut short.
func wholeLines(data []byte, _ bool) (int, []byte, error) { return bufio.ScanLines(data, false) }

// follow passes messages to handle until there is an error to return.
func (c *child) follow(ctx context.Context, silence time.Duration, handle func(wire.Message) error) error {
	// Silence is counted in ticks. A ticker drops those that pass while the agent
	// is frozen or busy, which are not the child's fault.
	const ticksAllowed = 10
	ticker := time.NewTicker(silence / ticksAllowed)
	defer ticker.Stop()
	for ticks := 0; ticks <= ticksAllowed; {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-ticker.C:
			ticks++
		case message, running := <-c.messages:
			if !running {
				return c.err
			}
			if err := handle(message); err != nil {
				return err
			}
			if message.IsHeartbeat() {
				ticks = 0
				ticker.Reset(silence / ticksAllowed) // so that it seldom has to fire
			}
		}
	}
	return errHung
}

// stop kills the child and waits until it is reaped. What the child had already
// sent still goes to handle.
func (c *child) stop(handle func(wire.Message)) {
	c.kill()
	for message := range c.messages {
		handle(message)
	}
}

func (c *child) kill() { _ = c.process.Kill() } // fails only if it is gone already

// stderrTail keeps the last line of a child's standard error. If the Go runtime
// starts a crash dump, that is the dump's first line instead.
type stderrTail struct {
	line, partial []byte
}

var dumpHeading = regexp.MustCompile(`^(SIG[A-Z]+|panic|fatal error): `)

func (w *stderrTail) Write(text []byte) (int, error) {
	for piece := range bytes.Lines(text) {
		w.partial = append(w.partial, piece[:min(len(piece), maxDetail-len(w.partial))]...)
		if bytes.HasSuffix(piece, []byte("\n")) {
			w.endLine()
		}
	}
	return len(text), nil
}

func (w *stderrTail) endLine() {
	if line := bytes.TrimSpace(w.partial); len(line) > 0 && !dumpHeading.Match(w.line) {
		w.line = append(w.line[:0], line...)
	}
	w.partial = w.partial[:0]
}

// suffix returns the line for the end of a message, once writing is over.
func (w *stderrTail) suffix() string {
	w.endLine()
	if len(w.line) == 0 {
		return ""
	}
	return "; " + oneLine(string(w.line))
}

func oneLine(text string) string { return plain.Cut(plain.Line(text), maxDetail) }
