// Package blackbox tests the built programs on a simulated node, through what
// users see of them: flags, HTTP and output.
package blackbox

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"testing"
)

// bin is the directory of the programs under test.
var bin string

func TestMain(m *testing.M) {
	if filepath.Base(os.Args[0]) == watchedAgent {
		os.Exit(runWatchedAgent(os.Args[2:]))
	}
	// These tests mostly wait, so more can run at once than there are processors.
	if err := flag.Set("test.parallel", "8"); err != nil {
		panic(err)
	}
	os.Exit(run(m))
}

func run(m *testing.M) int {
	var err error
	if bin, err = os.MkdirTemp("", "gpuwitness-bin"); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	defer os.RemoveAll(bin)
	build := exec.CommandContext(context.Background(), "go", "build", fmt.Sprint("-race=", hasRaceDetector()), "-o", bin,
		"../../cmd/gpuwitness", "../../cmd/gpuwitness-driver", "../../cmd/gpuwitness-probe")
	if output, err := build.CombinedOutput(); err != nil {
		fmt.Fprintf(os.Stderr, "build the programs: %v\n%s", err, output)
		return 1
	}
	return m.Run()
}

func hasRaceDetector() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}
