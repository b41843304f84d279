//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/test/await"
)

// alarmPromise is how soon after the plugin's death the cluster must know.
const alarmPromise = 15 * time.Second

// One node serves both halves, since the second also shows that the agent was
// still watching after the first.
func TestPluginAlarmIgnoresKubeletRestartsAndCatchesSIGKILL(t *testing.T) {
	var kill func()
	n := newNode(t, nodeOptions{gpus: 2, ownPlugin: func(n *node) {
		t.Cleanup(func() { n.waitForAllocatable(0) })
		kill = n.startPluginProcess()
		n.waitForAllocatable(len(n.sim.GPUs))
	}})
	registered := n.waitForRegistrationAfter(time.Time{})

	for range 5 {
		mustRun(t, "./cluster.sh", "restart-kubelet")
		registered = n.waitForRegistrationAfter(registered)
	}

	kill()
	killed := time.Now()
	down := waitForOnlyNodeEvent(t, "GPUDevicePluginDown")
	// The API server's own stamp, which a slow kubectl does not move.
	t.Logf("the Event came %v after SIGKILL: %s", down.CreationTimestamp.Sub(killed), down.Message)
	if down.CreationTimestamp.Sub(killed) > alarmPromise || down.FirstTimestamp.Time.Before(killed.Truncate(time.Second)) {
		t.Errorf("killed at %v, and got %+v", killed, down)
	}
	wantDescribed(t, "default", "node/"+nodeName, "Warning", "GPUDevicePluginDown", "(Died)", "nvidia-gpu.sock")
	if problem := waitForPluginProblem(t, corev1.ConditionTrue); problem.Reason != "Died" || problem.LastTransitionTime.Sub(killed) > alarmPromise {
		t.Errorf("killed at %v, and got %+v", killed, problem)
	}

	// The gap begins at the agent's first look after the kill, which a loaded machine delays.
	away := time.Since(down.FirstTimestamp.Time)
	n.startPluginProcess()
	back := waitForOnlyNodeEvent(t, "GPUDevicePluginRecovered")
	t.Log(back.Message)
	const rounding = 2 * time.Second
	if gap := gapIn(t, back.Message); back.Type != corev1.EventTypeNormal || gap < away-rounding || gap > time.Since(killed)+time.Second {
		t.Errorf("the plugin was away for %v, and got %+v", away, back)
	}
	waitForPluginProblem(t, corev1.ConditionFalse)
	waitForOnlyNodeEvent(t, "GPUDevicePluginDown")
}

func waitForPluginProblem(t *testing.T, want corev1.ConditionStatus) (found corev1.NodeCondition) {
	t.Helper()
	waitFor(t, "GPUDevicePluginProblem to be "+string(want), func() error {
		conditions := decode[corev1.Node](t, kubectl(t, "get", "node", nodeName, "-o", "json")).Status.Conditions
		for _, found = range conditions {
			if found.Type == "GPUDevicePluginProblem" && found.Status == want {
				return nil
			}
		}
		return fmt.Errorf("the conditions are %+v", conditions)
	})
	return found
}

// startPluginProcess runs the simnode program that run.sh put beside the tests.
func (n *node) startPluginProcess() (sigkill func()) {
	n.t.Helper()
	plugin := exec.CommandContext(n.t.Context(), filepath.Join(filepath.Dir(os.Args[0]), "simnode"), "plugin", "--dir", n.sim.Dir)
	if err := plugin.Start(); err != nil {
		n.t.Fatal(err)
	}
	sigkill = sync.OnceFunc(func() {
		_ = plugin.Process.Kill()
		_ = plugin.Wait()
	})
	n.t.Cleanup(sigkill)
	return sigkill
}

// waitForRegistrationAfter returns when /gpus says that the plugin registered.
func (n *node) waitForRegistrationAfter(last time.Time) (since time.Time) {
	n.t.Helper()
	waitFor(n.t, "the plugin to register", func() error {
		reply, err := n.gpus()
		if err != nil {
			return err
		}
		plugin := reply.DevicePlugin
		if since = plugin.Since; plugin.State == "down" {
			return await.Hopeless(fmt.Errorf("a false alarm: %+v", plugin))
		} else if plugin.State != "registered" || !since.After(last) {
			return fmt.Errorf("it is %+v", plugin)
		}
		return nil
	})
	return since
}

func waitForOnlyNodeEvent(t *testing.T, reason string) corev1.Event {
	t.Helper()
	var events []corev1.Event
	waitFor(t, reason, func() error {
		events = slices.DeleteFunc(decode[corev1.EventList](t, kubectl(t, "get", "events", "-n", "default", "-o", "json")).Items,
			func(event corev1.Event) bool { return event.Reason != reason })
		if len(events) == 0 {
			return errors.New("there is none")
		}
		return nil
	})
	if len(events) > 1 {
		t.Fatalf("want one %s, got %+v", reason, events)
	}
	return events[0]
}

func gapIn(t *testing.T, message string) time.Duration {
	t.Helper()
	match := regexp.MustCompile(`a gap of (\w+),`).FindStringSubmatch(message)
	if match == nil {
		t.Fatalf("no length in %q", message)
	}
	gap, err := time.ParseDuration(match[1])
	if err != nil {
		t.Fatal(err)
	}
	return gap
}
