//go:build vm

// Package vm tests the shipped image and manifest on a real kernel, in the guest
// that guest.sh boots.
//
// The tests run beside the guest, one at a time and in any order. They share its
// one GPU and its agent, so each counts from what it finds. Run them with
// `make test-vm`.
package vm

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"
)

const (
	// patience is how long anything may take in an emulated guest on a loaded machine.
	patience   = 5 * time.Minute
	pollPeriod = time.Second
)

func TestMain(m *testing.M) {
	// Anywhere else, kubectl would act on somebody's own cluster.
	if state := os.Getenv("VM_STATE"); state == "" || os.Getenv("KUBECONFIG") != state+"/conf/admin.kubeconfig" {
		fmt.Fprintln(os.Stderr, "these tests run only beside the test guest: use `make test-vm`")
		os.Exit(1)
	}
	os.Exit(m.Run())
}

// hopelessError marks a failed check that waiting cannot cure.
type hopelessError struct{ error }

// waitFor polls until check passes, or fails the test with check's last error.
func waitFor(t *testing.T, what string, check func() error) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for {
		err := check()
		if err == nil {
			return
		}
		if errors.As(err, &hopelessError{}) || time.Now().After(deadline) {
			t.Fatalf("waiting for %s: %v", what, err)
		}
		time.Sleep(pollPeriod)
	}
}

// run returns a command's output. It does not use the test's context, which has
// ended by the time that cleanups run.
func run(stdin io.Reader, command ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*patience) // a reboot is one command
	defer cancel()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, command[0], command[1:]...)
	cmd.Stdin, cmd.Stderr = stdin, &stderr
	cmd.WaitDelay = time.Minute // a killed script's ssh may hold the output open
	output, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s%s", strings.Join(command, " "), err, output, &stderr)
	}
	return string(output), nil
}

func mustRun(t *testing.T, command ...string) string {
	t.Helper()
	output, err := run(nil, command...)
	if err != nil {
		t.Fatal(err)
	}
	return output
}

func kubectl(t *testing.T, args ...string) string {
	t.Helper()
	return mustRun(t, append([]string{"kubectl"}, args...)...)
}

func decode[T any](t *testing.T, text string) T {
	t.Helper()
	var value T
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("%v in:\n%s", err, text)
	}
	return value
}
