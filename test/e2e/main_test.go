//go:build e2e

// Package e2e tests the shipped image and manifests on a real kubelet.
//
// The tests run on the node that cluster.sh starts, so localhost, pids and
// paths mean here what they mean to the agent. Run them with `make e2e`.
package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/test/await"
	"github.com/gpuwitness/gpuwitness/test/command"
)

const (
	nodeName = "gpu-node"

	// patience is how long anything may take on a loaded machine.
	patience   = 2 * time.Minute
	pollPeriod = 500 * time.Millisecond
)

var (
	waitFor = await.Poller{Patience: patience, Period: pollPeriod}.WaitFor

	runner                = command.Runner{Timeout: patience}
	run, mustRun, kubectl = runner.Run, runner.MustRun, runner.Kubectl
)

func TestMain(m *testing.M) {
	// Anywhere else, the tests would act on somebody's own cluster and files.
	if host, _ := os.Hostname(); host != nodeName || os.Getenv("E2E_STATE") == "" {
		fmt.Fprintln(os.Stderr, "these tests run only on the test cluster's node: use `make e2e`")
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

func listPods(t *testing.T, namespace string, flags ...string) []corev1.Pod {
	t.Helper()
	args := append([]string{"get", "pods", "-n", namespace, "-o", "json"}, flags...)
	return decode[corev1.PodList](t, kubectl(t, args...)).Items
}

func waitForNoPods(t *testing.T, namespace string) {
	t.Helper()
	waitFor(t, "the pods of "+namespace+" to go", func() error {
		if pods := listPods(t, namespace); len(pods) > 0 {
			return fmt.Errorf("%s is still there", pods[0].Name)
		}
		return nil
	})
}

// hostPID returns the pid that the driver would print for a container's first
// process.
func hostPID(t *testing.T, container corev1.ContainerStatus) (pid int) {
	t.Helper()
	waitFor(t, "the pid of "+container.Name, func() error {
		tasks, err := run(nil, "ctr", "tasks", "list")
		if err != nil {
			return err
		}
		for line := range strings.Lines(tasks) {
			var id string
			// A task whose shim is slow to answer is listed with the pid 0.
			if _, err := fmt.Sscan(line, &id, &pid); err == nil && "containerd://"+id == container.ContainerID && pid > 0 {
				return nil
			}
		}
		return fmt.Errorf("%s has none among containerd's tasks:\n%s", container.ContainerID, tasks)
	})
	return pid
}

// hasLine reports whether one line of text holds all the words.
func hasLine(text string, words ...string) bool {
	for line := range strings.Lines(text) {
		found := true
		for _, word := range words {
			found = found && strings.Contains(line, word)
		}
		if found {
			return true
		}
	}
	return false
}

// wantDescribed waits until `kubectl describe` prints a line with all the words.
func wantDescribed(t *testing.T, namespace, object string, words ...string) {
	t.Helper()
	waitFor(t, "kubectl describe "+object, func() error {
		if !hasLine(kubectl(t, "describe", "-n", namespace, object), words...) {
			return fmt.Errorf("no line has all of %q", words)
		}
		return nil
	})
}
