//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/gpuwitness/gpuwitness/test/await"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

const (
	execExample    = "exec-probe.yaml"
	httpGetExample = "httpget-probe.yaml"

	// enoughProbes is more than any example's failureThreshold, so a probe
	// that was failing would have restarted its container by then.
	enoughProbes = 5
	// probesPastBlame, a second apart, outlast the 10 s for which the agent
	// holds an application fault that names no process.
	probesPastBlame = 10 + enoughProbes
)

// A workload is one of the shipped examples, running as one pod.
type workload struct {
	t         *testing.T
	namespace string
	name      string
	pod       string
	gpus      []simnode.GPU
	restarts  int32 // how many the test has called for so far
}

// deploy applies the exec example. probeFlags go to its liveness probe.
func (n *node) deploy(name string, probeFlags ...string) *workload {
	n.t.Helper()
	return n.apply(n.example(execExample, name, probeFlags...))
}

// example changes only what a user must supply, and the probes' period, to save time.
func (n *node) example(example, name string, probeFlags ...string) *appsv1.Deployment {
	n.t.Helper()
	text, err := os.ReadFile(filepath.Join("../../deploy/examples", example))
	if err != nil {
		n.t.Fatal(err)
	}
	var deployment appsv1.Deployment
	if err := yaml.UnmarshalStrict(text, &deployment); err != nil {
		n.t.Fatalf("%s: %v", example, err)
	}
	deployment.Name = name
	deployment.Spec.Selector.MatchLabels["app"] = name
	deployment.Spec.Template.Labels["app"] = name

	container := &deployment.Spec.Template.Spec.Containers[0]
	container.Image = "busybox:e2e"
	container.Command = []string{"sh", "-c", "trap 'exit 143' TERM; sleep 3600 & wait"}
	container.LivenessProbe.PeriodSeconds = 1
	if container.ReadinessProbe != nil {
		container.ReadinessProbe.PeriodSeconds = 1
	}
	if exec := container.LivenessProbe.Exec; exec != nil {
		exec.Command = append(exec.Command, probeFlags...)
	}
	return &deployment
}

func (n *node) apply(deployment *appsv1.Deployment) *workload {
	n.t.Helper()
	if err := submitObjects([]*appsv1.Deployment{deployment}, "apply", "-n", n.namespace); err != nil {
		n.t.Fatal(err)
	}
	return &workload{t: n.t, namespace: n.namespace, name: deployment.Name}
}

// settle waits until the workloads are ready, known to the agent, and too old
// to be spared as runs that may have started after a fault.
func (n *node) settle(workloads ...*workload) {
	n.t.Helper()
	for _, w := range workloads {
		w.waitForPod()
		w.wantReady(true)
		for uuid := range strings.SplitSeq(strings.TrimSpace(w.exec("sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES")), ",") {
			gpu, err := n.sim.FindGPU(uuid)
			if err != nil {
				n.t.Fatal(err)
			}
			w.gpus = append(w.gpus, gpu)
		}
		n.wantHolder(w)
	}
	wantUndisturbed(n.t, enoughProbes, workloads...)
}

// wantHolder waits until /gpus names the workload on each of its GPUs.
func (n *node) wantHolder(w *workload) {
	n.t.Helper()
	pod := w.getPod()
	want := holderReply{Namespace: w.namespace, Pod: w.pod, UID: string(pod.UID), Container: pod.Spec.Containers[0].Name}
	for _, gpu := range w.gpus {
		n.waitForGPU(gpu, func(shown gpuReply) error {
			if !slices.Contains(shown.Holders, want) {
				return fmt.Errorf("its holders are %+v, want %+v", shown.Holders, want)
			}
			return nil
		})
	}
}

func (w *workload) waitForPod() {
	w.t.Helper()
	waitFor(w.t, w.name+" to run", func() error {
		pods := listPods(w.t, w.namespace, "-l", "app="+w.name, "--field-selector=status.phase=Running")
		if len(pods) == 0 {
			return errors.New("it has no running pod")
		}
		w.pod = pods[0].Name
		return nil
	})
}

func (w *workload) getPod() corev1.Pod {
	w.t.Helper()
	return decode[corev1.Pod](w.t, kubectl(w.t, "get", "pod", "-n", w.namespace, w.pod, "-o", "json"))
}

func (w *workload) status() corev1.ContainerStatus {
	w.t.Helper()
	return w.getPod().Status.ContainerStatuses[0]
}

func (w *workload) gpu() simnode.GPU { return w.gpus[0] }

func (w *workload) pid() int {
	w.t.Helper()
	return hostPID(w.t, w.status())
}

func (w *workload) exec(command ...string) string {
	w.t.Helper()
	return kubectl(w.t, append([]string{"exec", "-n", w.namespace, w.pod, "--"}, command...)...)
}

func (w *workload) wantReady(want bool) {
	w.t.Helper()
	waitFor(w.t, w.name+"'s readiness", func() error {
		if got := w.status().Ready; got != want {
			return fmt.Errorf("ready is %t, want %t", got, want)
		}
		return nil
	})
}

// wantRestart waits for exactly one more restart, and returns the termination
// message of the run that ended.
func (w *workload) wantRestart() string {
	w.t.Helper()
	w.restarts++
	var status corev1.ContainerStatus
	waitFor(w.t, w.name+" to restart", func() error {
		status = w.status()
		if err := w.checkRestarts(status); err != nil {
			return err
		}
		if status.RestartCount < w.restarts || status.State.Running == nil || status.LastTerminationState.Terminated == nil {
			return fmt.Errorf("after %d restarts its state is %v", status.RestartCount, &status.State)
		}
		return nil
	})
	return status.LastTerminationState.Terminated.Message
}

// checkRestarts objects to a restart that the test has not called for.
func (w *workload) checkRestarts(status corev1.ContainerStatus) error {
	if status.RestartCount > w.restarts {
		return await.Hopeless(fmt.Errorf("%s has restarted %d times, want %d; its last run: %v",
			w.name, status.RestartCount, w.restarts, status.LastTerminationState.Terminated))
	}
	return nil
}

func (w *workload) wantDescribed(words ...string) {
	w.t.Helper()
	wantDescribed(w.t, w.namespace, "pod/"+w.pod, words...)
}

// wantNeverBlamed checks that neither the agent nor a failed liveness probe
// has tied the pod to an Xid.
func (w *workload) wantNeverBlamed() {
	w.t.Helper()
	events := kubectl(w.t, "events", "-n", w.namespace, "--for", "pod/"+w.pod)
	if hasLine(events, "GPUXidError") || hasLine(events, "Liveness probe failed", "Xid") {
		w.t.Errorf("%s was blamed for a fault:\n%s", w.name, events)
	}
}

// wantUndisturbed waits until the kubelet has seen each workload pass so many
// more liveness probes, with no restart. This is what "nothing happens" means.
func wantUndisturbed(t *testing.T, probes int, workloads ...*workload) {
	t.Helper()
	before := readProbeCounts(t)
	for _, w := range workloads {
		waitFor(t, fmt.Sprintf("%s to pass %d liveness probes", w.name, probes), func() error {
			passed := readProbeCounts(t).of(w, "Liveness", "successful") - before.of(w, "Liveness", "successful")
			status := w.status()
			if err := w.checkRestarts(status); err != nil {
				return err
			}
			if passed < probes || status.State.Running == nil {
				return fmt.Errorf("it has passed %d, and its state is %v", passed, &status.State)
			}
			return nil
		})
	}
}

// wantStaysUnready waits for several more readiness probes, none of which may pass.
func (w *workload) wantStaysUnready() {
	w.t.Helper()
	w.wantReady(false)
	before := readProbeCounts(w.t)
	waitFor(w.t, w.name+" to keep failing its readiness probe", func() error {
		now := readProbeCounts(w.t)
		if now.of(w, "Readiness", "successful") > before.of(w, "Readiness", "successful") {
			return await.Hopeless(errors.New("one passed"))
		}
		if failed := now.of(w, "Readiness", "failed") - before.of(w, "Readiness", "failed"); failed < enoughProbes {
			return fmt.Errorf("it has failed %d", failed)
		}
		return nil
	})
}

// probeCounts is the kubelet's own tally of probes, in Prometheus's text format.
type probeCounts string

func readProbeCounts(t *testing.T) probeCounts {
	t.Helper()
	return probeCounts(kubectl(t, "get", "--raw", "/api/v1/nodes/"+nodeName+"/proxy/metrics/probes"))
}

func (c probeCounts) of(w *workload, probe, result string) int {
	w.t.Helper()
	for line := range strings.Lines(string(c)) {
		if hasLine(line, "prober_probe_total{", `pod="`+w.pod+`"`, `probe_type="`+probe+`"`, `result="`+result+`"`) {
			_, value, _ := strings.Cut(line, "} ")
			count, err := strconv.Atoi(strings.TrimSpace(value))
			if err != nil {
				w.t.Fatalf("the kubelet's metric %q: %v", line, err)
			}
			return count
		}
	}
	return 0
}
