// Package command runs programs for the suites that drive a real cluster.
package command

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os/exec"
	"strings"
	"testing"
	"time"
)

// A Runner gives each command until its Timeout.
type Runner struct{ Timeout time.Duration }

// Run returns a command's output. It does not use the test's context, which has
// ended by the time that cleanups run.
func (r Runner) Run(stdin io.Reader, command ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), r.Timeout)
	defer cancel()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, command[0], command[1:]...)
	cmd.Stdin, cmd.Stderr = stdin, &stderr
	cmd.WaitDelay = time.Minute // a killed script's child may hold the output open
	output, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s%s", strings.Join(command, " "), err, output, &stderr)
	}
	return string(output), nil
}

// MustRun is Run, but an error ends the test.
func (r Runner) MustRun(tb testing.TB, command ...string) string {
	tb.Helper()
	output, err := r.Run(nil, command...)
	if err != nil {
		tb.Fatal(err)
	}
	return output
}

// Kubectl is MustRun for kubectl.
func (r Runner) Kubectl(tb testing.TB, args ...string) string {
	tb.Helper()
	return r.MustRun(tb, append([]string{"kubectl"}, args...)...)
}

// Log adds each command and its output, or its error, to the test's log.
func (r Runner) Log(tb testing.TB, commands [][]string) {
	tb.Helper()
	for _, command := range commands {
		output, err := r.Run(nil, command...)
		if err != nil {
			output = err.Error()
		}
		tb.Logf("$ %s\n%s", strings.Join(command, " "), output)
	}
}
