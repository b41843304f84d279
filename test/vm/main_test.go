//go:build vm

// Package vm tests the shipped image and manifest on a real kernel, in the guest
// that guest.sh boots.
//
// The tests run beside the guest, one at a time and in any order. They share its
// one GPU and its agent, so each counts from what it finds. Run them with
// `make test-vm`.
package vm

import (
	"encoding/json"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/test/await"
	"github.com/gpuwitness/gpuwitness/test/command"
)

const (
	// patience is how long anything may take in an emulated guest on a loaded machine.
	patience   = 5 * time.Minute
	pollPeriod = time.Second
)

var (
	waitFor = await.Poller{Patience: patience, Period: pollPeriod}.WaitFor

	runner                = command.Runner{Timeout: 2 * patience} // a reboot is one command
	run, mustRun, kubectl = runner.Run, runner.MustRun, runner.Kubectl
)

func TestMain(m *testing.M) {
	// Anywhere else, kubectl would act on somebody's own cluster.
	if state := os.Getenv("VM_STATE"); state == "" || os.Getenv("KUBECONFIG") != state+"/conf/admin.kubeconfig" {
		fmt.Fprintln(os.Stderr, "these tests run only beside the test guest: use `make test-vm`")
		os.Exit(1)
	}
	os.Exit(m.Run())
}

func decode[T any](t *testing.T, text string) T {
	t.Helper()
	var value T
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("%v in:\n%s", err, text)
	}
	return value
}
