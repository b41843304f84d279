package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

const (
	probeRuns = 100
	// scanLinesPerXid makes a log of a node with some trouble, not of one storm.
	scanLinesPerXid = 1000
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

// probe times the exec probe from its start to its end, in turns with an empty program.
func (b *bench) probe(ctx context.Context) error {
	empty, err := b.helper(ctx, "empty")
	if err != nil {
		return err
	}
	return b.runFresh(ctx, witness, func(i *instance) error {
		live := []string{
			b.built("gpuwitness-probe"), "live", "--agent=http://" + i.address,
			"--namespace=" + podNamespace, "--pod=" + podName(i.rig.name, 0), "--container=" + containerName, "--age=30",
		}
		// It passes when it knows nothing too, so its words must be the agent's.
		passing, err := i.get(ctx, i.rig.probePath(0))
		if err := errors.Join(err, i.wantVerdict(ctx, 0, "ok")); err != nil {
			return err
		}
		ours, floor := make(samples, b.rounds), make(samples, b.rounds)
		var rss figure
		for round := range b.rounds {
			for range probeRuns {
				took, _, probeErr := b.timed(ctx, live...)
				least, _, err := b.timed(ctx, empty)
				if err := errors.Join(probeErr, err); err != nil {
					return err
				}
				ours[round], floor[round] = append(ours[round], took), append(floor[round], least)
			}
			run, err := b.weighed(ctx, live...)
			if err != nil {
				return err
			}
			if !bytes.Contains(run.output, bytes.TrimSpace(passing.body)) {
				return fmt.Errorf("the probe says %q, and the agent %q", run.output, passing.body)
			}
			rss = rss.with(run.peakRSS)
		}
		b.report.add(
			row{"`gpuwitness-probe live`, p50", duration, ours.percentile(50), "an empty Go program", floor.percentile(50), target{ratioAtMost: 3}},
			row{measure: "`gpuwitness-probe live`, peak RSS", unit: byteSize, ours: rss, target: target{atMost: new(8.0 * mebibyte)}},
		)
		return nil
	})
}

// A savedLog is a file in syslog's format.
type savedLog struct {
	path        string
	bytes, xids int
}

// scan races `gpuwitness scan` and grep through a log in the page cache.
func (b *bench) scan(ctx context.Context) error {
	r, err := simnode.Create(filepath.Join(b.dir, "scan"), simnode.Options{})
	if err != nil {
		return err
	}
	defer os.RemoveAll(r.Dir)
	large, largeErr := writeLog(filepath.Join(r.Dir, "large.log"), newScript(r.GPUs), b.scanMiB*mebibyte)
	small, err := writeLog(filepath.Join(r.Dir, "small.log"), newScript(r.GPUs), b.scanMiB*mebibyte/4)
	if err := errors.Join(largeErr, err); err != nil {
		return err
	}
	var ours, greps, largeRSS, smallRSS figure
	for round := range b.rounds {
		log.Printf("  round %d", round+1)
		took, counted, err := b.timed(ctx, "env", "LC_ALL=C", "grep", "-c", "NVRM", large.path)
		if err != nil || strings.TrimSpace(string(counted)) != strconv.Itoa(large.xids) {
			return errors.Join(fmt.Errorf("grep counted %q Xids, not %d", counted, large.xids), err)
		}
		whole, wholeErr := b.scanOnce(ctx, large)
		part, err := b.scanOnce(ctx, small)
		if err := errors.Join(wholeErr, err); err != nil {
			return err
		}
		ours, greps = ours.with(float64(large.bytes)/whole.seconds), greps.with(float64(large.bytes)/took)
		largeRSS, smallRSS = largeRSS.with(whole.peakRSS), smallRSS.with(part.peakRSS)
	}
	measure := fmt.Sprintf("`scan` of %s MiB", number(float64(b.scanMiB)))
	speed := func(bytes float64) string { return byteSize(bytes) + "/s" }
	b.report.add(
		row{measure, speed, ours, "`grep -c NVRM`", greps, target{}},
		row{measure + ", peak RSS", byteSize, largeRSS, "a quarter of the log", smallRSS, target{ratioAtMost: 1.25}},
	)
	return nil
}

func (b *bench) scanOnce(ctx context.Context, saved savedLog) (outcome, error) {
	run, err := b.weighed(ctx, b.built("gpuwitness"), "scan", "-o", "json", saved.path)
	if err != nil {
		return run, err
	}
	var found api.Scan
	if err := json.Unmarshal(run.output, &found); err != nil || len(found.Faults) != saved.xids {
		return run, errors.Join(fmt.Errorf("scan found %d faults, not %d", len(found.Faults), saved.xids), err)
	}
	return run, nil
}

func writeLog(path string, s *script, size int) (savedLog, error) {
	file, err := os.Create(path)
	if err != nil {
		return savedLog{}, err
	}
	defer file.Close()
	out, written := bufio.NewWriterSize(file, mebibyte), 0
	boot := time.Date(2026, time.January, 1, 0, 0, 0, 0, time.UTC)
	for uptime := time.Hour; written < size && err == nil; uptime += 10 * time.Millisecond {
		var n int
		n, err = fmt.Fprintf(out, "%s gpu-0001 kernel: [%d.%06d] %s\n",
			boot.Add(uptime).Format(time.RFC3339), uptime/time.Second, uptime%time.Second/time.Microsecond, s.line(scanLinesPerXid))
		written += n
	}
	// Writing it back would otherwise take a core from the first round.
	return savedLog{path, written, s.told.total()}, errors.Join(out.Flush(), file.Sync())
}
