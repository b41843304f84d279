//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// An explanation is what the tests read of `why -o json`.
type explanation struct {
	Summary, Verdict string
	Findings         []struct {
		Layer, Cause, Summary string
		Pods                  []string
	}
	Unread []string
}

// first returns "LAYER CAUSE" of the first finding, or else the verdict.
func (e explanation) first() string {
	if len(e.Findings) == 0 {
		return e.Verdict
	}
	return e.Findings[0].Layer + " " + e.Findings[0].Cause
}

// wantExplained waits until why puts a layer and cause first, with all the words in its summary.
func (n *node) wantExplained(args, want string, words ...string) (answer explanation) {
	n.t.Helper()
	waitFor(n.t, "why "+args, func() (err error) {
		answer, err = n.checkExplained(args, want, words...)
		return err
	})
	return answer
}

func (n *node) checkExplained(args, want string, words ...string) (answer explanation, err error) {
	n.t.Helper()
	command := append([]string{"kubectl", "gpuwitness", "why", "-n", n.namespace}, strings.Fields(args)...)
	output, err := run(nil, append(command, "-o", "json")...)
	if err != nil {
		return answer, err
	}
	if answer = decode[explanation](n.t, output); answer.first() != want || !hasLine(answer.Summary, words...) {
		return answer, fmt.Errorf("want %s and the words %q in:\n%s", want, words, output)
	}
	if os.Getenv("E2E_EXPLAIN") != "" {
		n.t.Logf("$ why %s\n%s", args, mustRun(n.t, command...))
	}
	return answer, nil
}

func (n *node) applyText(manifest string) {
	n.t.Helper()
	if _, err := run(strings.NewReader(manifest), "kubectl", "apply", "-n", n.namespace, "-f", "-"); err != nil {
		n.t.Fatal(err)
	}
}

// refusingRegistry answers each pull as the repository's name says.
func refusingRegistry(t *testing.T) (host string) {
	t.Helper()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case strings.Contains(r.URL.Path, "/private/"):
			w.Header().Set("WWW-Authenticate", `Basic realm="registry"`)
			w.WriteHeader(http.StatusUnauthorized)
		case strings.Contains(r.URL.Path, "/popular/"):
			w.WriteHeader(http.StatusTooManyRequests)
		default:
			w.WriteHeader(http.StatusNotFound)
		}
	}))
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

const withOneGPU = "resources: {limits: {nvidia.com/gpu: 1}},"

// A brokenPod has one container. Its fields are members of YAML flow mappings.
type brokenPod struct {
	name, want            string
	script, image         string
	meta, spec, container string
}

func (b brokenPod) manifest() string {
	if b.image == "" {
		b.image = "busybox:e2e"
	}
	if b.script != "" {
		b.container += fmt.Sprintf("command: [sh, -c, %q],", b.script)
	}
	return fmt.Sprintf("---\n{apiVersion: v1, kind: Pod, metadata: {%s name: %s}, spec: {%s terminationGracePeriodSeconds: 1, automountServiceAccountToken: false, containers: [{%s name: main, image: %q}]}}\n",
		b.meta, b.name, b.spec, b.container, b.image)
}

func brokenPods(registry string) []brokenPod {
	const (
		idle, never  = "sleep 3600", "restartPolicy: Never,"
		gpu          = withOneGPU
		failingProbe = "Probe: {tcpSocket: {port: 9}, periodSeconds: 1, failureThreshold: 2},"
		noDevice     = "echo 'cudaGetDeviceCount: no CUDA-capable device is detected'; exit 1"
	)
	return []brokenPod{
		{name: "exits-0", want: "application exited-zero", script: "true"},
		{name: "exits-1", want: "application exit-error", script: "echo 'KeyError: lr'; exit 1", spec: never},
		{name: "exits-126", want: "application not-executable", script: "/dev/null", spec: never},
		{name: "exits-127", want: "application command-not-found", script: "torchrun", spec: never},
		{name: "exits-137", want: "kubelet killed", script: "sh -c 'kill -KILL $$$$'; exit $?", spec: never},
		{name: "exits-139", want: "application segfault", script: "sh -c 'kill -SEGV $$$$'; exit $?", spec: never},
		{name: "exits-143", want: "kubelet terminated", script: "sh -c 'kill -TERM $$$$'; exit $?", spec: never},
		{name: "host-oom", want: "application host-out-of-memory", script: "sleep 2; exec dd if=/dev/zero of=/dev/null bs=2G", container: "resources: {limits: {memory: 32Mi}},"},
		{name: "cuda-oom", want: "application cuda-out-of-memory", script: "echo 'torch.OutOfMemoryError: CUDA out of memory.' >&2; exit 1", container: gpu},
		{name: "slow-start", want: "kubelet startup-probe-kill", script: idle, container: "startup" + failingProbe, spec: never},
		{name: "hangs", want: "kubelet liveness-probe-kill", script: "trap 'exit 0' TERM; sleep 3600 & wait", container: "liveness" + failingProbe},
		{name: "bad-init", want: "application init-container-failed", script: idle, spec: `initContainers: [{name: fetch, image: "busybox:e2e", command: [sh, -c, "exit 3"]}],`},
		{name: "no-command", want: "application command-not-found", container: "command: [/opt/serve],"},
		{name: "no-runtime-class", want: "kubelet runtime-class-missing", script: noDevice, container: gpu, spec: never},
		{name: "no-request", want: "application no-gpu-request", script: noDevice, spec: never},
		{name: "no-handler", want: "kubelet runtime-not-configured", script: idle, spec: "runtimeClassName: why-nvidia,"},
		{name: "no-image", want: "kubelet image-not-found", image: registry + "/absent:1"},
		{name: "private-image", want: "kubelet image-unauthorized", image: registry + "/private:1"},
		{name: "popular-image", want: "kubelet image-rate-limited", image: registry + "/popular:1"},
		{name: "no-secret", want: "kubelet container-config", script: idle, container: "envFrom: [{secretRef: {name: absent}}],"},
		{name: "no-volume", want: "kubelet volume-mount-failed", script: idle, container: "volumeMounts: [{name: v, mountPath: /v}],", spec: "volumes: [{name: v, configMap: {name: absent}}],"},
		{name: "too-many-gpus", want: "device-plugin no-free-gpu", script: idle, container: "resources: {limits: {nvidia.com/gpu: 9}},", spec: "nodeName: " + nodeName + ","},
		{name: "too-many-cpus", want: "kubelet rejected", script: idle, container: "resources: {requests: {cpu: 9000}},", spec: "nodeName: " + nodeName + ","},
		{name: "late", want: "kubelet deadline-exceeded", script: idle, spec: "activeDeadlineSeconds: 5,"},
		{name: "unready", want: "application not-ready", script: idle, container: "readiness" + failingProbe},
		{name: "unwatched", want: "application no-probe", script: idle, container: gpu},
		{name: "fine", want: "healthy", script: idle},
		{name: "held", want: "healthy", script: idle, meta: "finalizers: [example.com/backup],"},
		{name: "fills-disk", want: "kubelet evicted-storage-limit", script: "dd if=/dev/zero of=/model bs=1M count=4; sleep 3600", container: "resources: {limits: {ephemeral-storage: 1Mi}},"},
	}
}

// brokenSurroundings has what the pods refer to, and workloads whose pods fail.
const brokenSurroundings = `{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: why-nvidia}, handler: nvidia}
---
{apiVersion: v1, kind: Node, metadata: {name: why-lost}, spec: {unschedulable: true}}
---
{apiVersion: apps/v1, kind: StatefulSet, metadata: {name: shard}, spec: {selector: {matchLabels: {app: shard}}, template: {metadata: {labels: {app: shard}},
  spec: {containers: [{name: main, image: "busybox:e2e", command: [sh, -c, torchrun]}]}}}}
---
{apiVersion: batch/v1, kind: CronJob, metadata: {name: nightly}, spec: {schedule: "@daily", suspend: true, jobTemplate: {spec: {backoffLimit: 0, template: {
  spec: {restartPolicy: Never, containers: [{name: main, image: "busybox:e2e", command: [sh, -c, "echo 'CUDA out of memory'; exit 1"]}]}}}}}}
`

// forgetConditions takes off the node what the test's agent leaves on it. Called
// before newNode, it does so once that agent has gone.
func forgetConditions(t *testing.T) {
	t.Helper()
	t.Cleanup(func() {
		kubectl(t, "patch", "node", nodeName, "--subresource=status", "-p",
			`{"status": {"conditions": [{"type": "GPUProblem", "$patch": "delete"}, {"type": "GPUDevicePluginProblem", "$patch": "delete"}]}}`)
	})
}

// startMortalPlugin time-slices each GPU, until it is stopped.
func (n *node) startMortalPlugin(replicas int) (stop func()) {
	n.t.Helper()
	ctx, stop := context.WithCancel(n.t.Context())
	done := make(chan error)
	go func() { done <- n.sim.RunPlugin(ctx, "/var/lib/kubelet", replicas, slog.New(slog.DiscardHandler)) }()
	n.t.Cleanup(func() {
		if err := <-done; err != nil {
			n.t.Errorf("device plugin: %v", err)
		}
		n.waitForAllocatable(0)
	})
	n.waitForAllocatable(len(n.sim.GPUs) * replicas)
	return stop
}

func TestWhyNamesWhatBrokeEachPodOnTheKubelet(t *testing.T) {
	forgetConditions(t)
	var stopPlugin func()
	n := newNode(t, nodeOptions{gpus: 1, podSecurity: "privileged", ownPlugin: func(n *node) { stopPlugin = n.startMortalPlugin(8) }})
	manifests := []string{brokenSurroundings, brokenPod{name: "cut-off", spec: "nodeName: why-lost,"}.manifest()}
	pods := brokenPods(refusingRegistry(t))
	for _, pod := range pods {
		manifests = append(manifests, pod.manifest())
	}
	t.Cleanup(func() {
		_, _ = run(nil, "kubectl", "patch", "-n", n.namespace, "pod/held", "--type=merge", "-p", `{"metadata":{"finalizers":null}}`) // it may be gone
		kubectl(t, "delete", "-n", n.namespace, "pod/cut-off", "--force", "--ignore-not-found")
		kubectl(t, "delete", "-n", n.namespace, "statefulsets,cronjobs,jobs,pods", "--all", "--wait=false")
		kubectl(t, "delete", "runtimeclass/why-nvidia", "node/why-lost", "--ignore-not-found")
	})
	n.applyText(strings.Join(manifests, ""))
	kubectl(t, "create", "job", "-n", n.namespace, "nightly-1", "--from=cronjob/nightly")
	awaitSpeech, awaitVision, awaitSearch := n.startRanks("speech", 1), n.startRanks("vision", 1), n.startRanks("search", 1)
	for _, pod := range pods {
		n.wantExplained(pod.name, pod.want)
	}
	n.wantExplained("sts/shard", "application command-not-found", "shard-0")
	n.wantExplained("cronjob/nightly", "application cuda-out-of-memory", "nightly-1-")

	kubectl(t, "delete", "-n", n.namespace, "pod/held", "pod/cut-off", "--wait=false")
	n.wantExplained("held", "kubelet finalizers", "example.com/backup")
	kubectl(t, "patch", "node", "why-lost", "--subresource=status", "-p", `{"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}`)
	n.wantExplained("pod/cut-off", "kubelet node-unreachable")

	t.Log("saved objects give the same answers, with no cluster")
	for _, format := range []string{"yaml", "json"} {
		// Both pods keep changing, and the runtime may miss the OOM kill of any one run.
		waitFor(t, "why to read them as "+format, func() error {
			file := n.saveObjects(format)
			_, oomErr := n.checkExplained("host-oom --kubeconfig=/absent -f "+file, "application host-out-of-memory")
			_, imageErr := n.checkExplained("private-image --kubeconfig=/absent -f "+file, "kubelet image-unauthorized")
			return errors.Join(oomErr, imageErr)
		})
	}
	saved, log := n.saveObjects("json"), filepath.Join(t.TempDir(), "log")
	if err := os.WriteFile(log, []byte(kubectl(t, "logs", "-n", n.namespace, "job/nightly-1")), 0o600); err != nil {
		t.Fatal(err)
	}
	n.wantExplained("job/nightly-1 --kubeconfig=/absent -f "+saved, "application exit-error")
	n.wantExplained("job/nightly-1 --kubeconfig=/absent --logs "+log+" -f "+saved, "application cuda-out-of-memory")

	t.Log("three workloads that fault on one GPU turn the blame on it")
	sharers := slices.Concat(awaitSpeech(), awaitVision(), awaitSearch())
	stopPlugin() // early, so that the kubelet and the agent notice meanwhile
	for _, w := range sharers {
		n.raise(w.gpu(), 31, w.pid())
	}
	n.wantExplained("job/vision", "hardware gpu-faults-many-workloads", "3 workloads")

	t.Log("a dead plugin leaves one pod waiting, and gets one rejected that names its node")
	n.waitForAllocatable(0)
	n.applyText(brokenPod{name: "waits", container: withOneGPU}.manifest() + brokenPod{name: "insists", container: withOneGPU, spec: "nodeName: " + nodeName + ","}.manifest())
	n.wantExplained("waits", "device-plugin device-plugin-down", "is down on "+nodeName)
	n.wantExplained("insists", "device-plugin device-plugin-down")
}

func TestWhyNamesWhatAStrictKubeletRejectsAndEvicts(t *testing.T) {
	forgetConditions(t)
	t.Cleanup(func() {
		mustRun(t, "./cluster.sh", "restart-kubelet")
		waitFor(t, "the pressure to end", func() error {
			if taints := readNode(t).Spec.Taints; len(taints) > 0 {
				return fmt.Errorf("the node has %v", taints)
			}
			return nil
		})
	})
	mustRun(t, "./cluster.sh", "restart-kubelet", "--topology-manager-policy=single-numa-node")
	n := newNode(t, nodeOptions{gpus: 2, podSecurity: "privileged", ownPlugin: func(n *node) {
		n.sim.GPUs[1].NUMA = 1
		n.startPlugin(1)
	}})
	n.applyText(brokenPod{name: "wide", container: "resources: {limits: {nvidia.com/gpu: 2}},"}.manifest() +
		brokenPod{name: "greedy", script: "sleep 3600", container: "resources: {requests: {memory: 1Mi}},"}.manifest())
	t.Cleanup(func() { kubectl(t, "delete", "pods", "-n", n.namespace, "--all", "--wait=false") })
	n.wantExplained("wide", "kubelet topology-affinity")
	n.wantExplained("greedy", "healthy")

	// No machine has this much memory free. The agent's priority spares it.
	mustRun(t, "./cluster.sh", "restart-kubelet", "--eviction-soft=memory.available<1Pi", "--eviction-soft-grace-period=memory.available=0s")
	n.wantExplained("greedy", "kubelet evicted-node-pressure", "short of memory")
}

// saveObjects saves what a bug report would have, and returns the file's path.
func (n *node) saveObjects(format string) string {
	n.t.Helper()
	file, err := os.CreateTemp(n.t.TempDir(), "saved")
	if err == nil {
		_, err = file.WriteString(kubectl(n.t, "get", "-n", n.namespace, "pod,events,nodes", "-o", format))
		err = errors.Join(err, file.Close())
	}
	if err != nil {
		n.t.Fatal(err)
	}
	return file.Name()
}
