package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/gpuwitness/gpuwitness/internal/version"
)

const endToEnd = "test/e2e"

// signal times a log line's way to SIGTERM in a container. That takes a real kubelet
// and runtime, so the end-to-end tests take the samples.
func (b *bench) signal(ctx context.Context) error {
	if why, err := exec.CommandContext(ctx, filepath.Join(endToEnd, "cluster.sh"), "check").CombinedOutput(); err != nil {
		b.report.note("Skipped `signal`, which needs the cluster of `make e2e` (%v). %s", err, strings.TrimSpace(string(why)))
		return nil
	}
	b.cluster.stop() // it would only take memory
	path := filepath.Join(b.dir, "timings.json")
	cmd := exec.CommandContext(ctx, filepath.Join(endToEnd, "run.sh"), version.Version,
		"-test.run=^TestTimeFromLogLineToSIGTERM$", "-timings="+path, fmt.Sprint("-timing-rounds=", b.rounds))
	cmd.Stdout, cmd.Stderr = log.Writer(), log.Writer()
	// The script takes its cluster down, once its children have ended too.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGTERM) }
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("%s: %w", cmd.Path, err)
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var timings map[string]samples
	if err := json.Unmarshal(text, &timings); err != nil {
		return err
	}
	for _, code := range [...]string{"79", "31"} {
		byLabel, byProbe := timings[code+" label"], timings[code+" probe"]
		measure, against := "Log line of Xid "+code+" to SIGTERM, ", "by probe, as in the release"
		b.report.add(
			row{measure + "p50", duration, byLabel.percentile(50), against, byProbe.percentile(50), target{}},
			row{measure + "p99", duration, byLabel.percentile(99), against, byProbe.percentile(99), target{atMost: new(1.0)}},
		)
	}
	return nil
}
