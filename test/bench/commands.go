package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

// helper builds one of the small programs in this package's directory.
func (b *bench) helper(ctx context.Context, name string) (string, error) {
	path := filepath.Join(b.dir, name)
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}
	build := exec.CommandContext(ctx, "go", "build", "-o", path, "github.com/gpuwitness/gpuwitness/test/bench/"+name)
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if said, err := build.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build %s, from within the repository: %w: %s", name, err, said)
	}
	return path, nil
}

// timed runs a command that must succeed. Its output goes to a file, as a pipe
// would need the harness to read it meanwhile.
func (b *bench) timed(ctx context.Context, command ...string) (seconds float64, output []byte, err error) {
	file, err := os.Create(filepath.Join(b.dir, "output"))
	if err != nil {
		return 0, nil, err
	}
	defer file.Close()
	cmd := exec.CommandContext(ctx, command[0], command[1:]...)
	cmd.Stdout, cmd.Stderr = file, file
	began := time.Now()
	runErr := cmd.Run()
	seconds = time.Since(began).Seconds()
	if output, err = os.ReadFile(file.Name()); runErr != nil {
		err = fmt.Errorf("%s: %w: %.1000s", strings.Join(command, " "), runErr, output)
	}
	return seconds, output, err
}

// An outcome is what one run of a command took, and printed.
type outcome struct {
	seconds, peakRSS float64
	output           []byte
}

// weighed is timed, with the peak RSS. That adds a millisecond or so.
func (b *bench) weighed(ctx context.Context, command ...string) (o outcome, err error) {
	peak, err := b.helper(ctx, "peak")
	if err != nil {
		return o, err
	}
	if o.seconds, o.output, err = b.timed(ctx, append([]string{peak, peak + ".txt"}, command...)...); err != nil {
		return o, err
	}
	text, readErr := os.ReadFile(peak + ".txt")
	kibibytes, err := strconv.ParseFloat(string(text), 64)
	o.peakRSS = kibibytes * 1024
	return o, errors.Join(readErr, err)
}
