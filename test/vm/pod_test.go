//go:build vm

package vm

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/url"
	"os"
	"strconv"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/gpuwitness/gpuwitness/test/await"
)

const (
	podNamespace  = "default"
	containerName = "server"
	// probeTimeout replaces the probe's own 2 s, after which it would pass unanswered.
	probeTimeout = "--timeout=2m"
)

// application is a container's first process. It has the kernel log each line
// that arrives on its descriptor 3, with its own pid, and ends at an empty one. It
// listens only once it is too old to be spared as a run that began after a fault.
const application = `
	trap 'exit 143' TERM
	sleep 3
	rm -f /dev/shm/orders && mkfifo /dev/shm/orders && exec 3<>/dev/shm/orders
	while read -r line <&3 && [ "$line" ]; do echo "$line" >/proc/fakenvrm; done
	exit 1`

// A pod is the shipped example with a share of the GPU.
type pod struct {
	*node
	name, uid string
}

// probing says whether the kubelet acts on a pod's liveness verdict. Where it does
// not, the guest is faster, and a run that failed stays to be looked at.
type probing bool

const (
	probed   probing = true
	unprobed probing = false
)

// startPods starts two pods, and returns once the agent knows that they share the GPU.
func (n *node) startPods(mode probing) (culprit, neighbour pod) {
	n.t.Helper()
	culprit, neighbour = n.createPod("culprit", mode), n.createPod("neighbour", mode)
	culprit.waitForRun(0)
	neighbour.waitForRun(0)
	n.agent.waitForHolders(culprit, neighbour)
	n.flushLog(n.agent)
	return culprit, neighbour
}

// createPod changes only what a user must supply, and the probes.
func (n *node) createPod(name string, mode probing) pod {
	n.t.Helper()
	text, err := os.ReadFile("../../deploy/examples/exec-probe.yaml")
	if err != nil {
		n.t.Fatal(err)
	}
	var example appsv1.Deployment
	if err := yaml.UnmarshalStrict(text, &example); err != nil {
		n.t.Fatal(err)
	}
	object := corev1.Pod{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"},
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       example.Spec.Template.Spec,
	}
	container := &object.Spec.Containers[0]
	container.Image = "busybox:e2e"
	container.Command = []string{"sh", "-c", application}
	container.ReadinessProbe = nil
	// Under emulation a probe takes seconds to start, and a timeout must restart nobody.
	container.LivenessProbe.TimeoutSeconds = int32(patience.Seconds())
	container.LivenessProbe.Exec.Command = append(container.LivenessProbe.Exec.Command, probeTimeout)
	if mode == unprobed {
		container.LivenessProbe = nil
	}

	if text, err = json.Marshal(object); err != nil {
		n.t.Fatal(err)
	}
	uid, err := run(bytes.NewReader(text), "kubectl", "create", "-n", podNamespace, "-f", "-", "-o", "jsonpath={.metadata.uid}")
	if err != nil {
		n.t.Fatal(err)
	}
	return pod{node: n, name: name, uid: uid}
}

func (p pod) status() corev1.ContainerStatus {
	p.t.Helper()
	statuses := decode[corev1.Pod](p.t, kubectl(p.t, "get", "pod", "-n", podNamespace, p.name, "-o", "json")).Status.ContainerStatuses
	if len(statuses) == 0 {
		return corev1.ContainerStatus{}
	}
	return statuses[0]
}

// pid returns the application's pid on the host, as containerd noted it.
func (p pod) pid() string {
	p.t.Helper()
	id := strings.TrimPrefix(p.status().ContainerID, "containerd://")
	return p.exec("cat", "/run/containerd/io.containerd.runtime.v2.task/k8s.io/"+id+"/init.pid")
}

// cgroup returns the directory of the application's cgroup.
func (p pod) cgroup() string {
	p.t.Helper()
	return "/sys/fs/cgroup" + strings.TrimPrefix(p.exec("cat", "/proc/"+p.pid()+"/cgroup"), "0::")
}

// log has the kernel log a line for the application.
func (p pod) log(line string) {
	p.t.Helper()
	p.write("/proc/"+p.pid()+"/fd/3", line)
}

// crash ends the application, as CUDA's error would.
func (p pod) crash() {
	p.t.Helper()
	p.log("")
}

// waitForRun waits until the application listens, after exactly so many restarts.
func (p pod) waitForRun(restarts int32) {
	p.t.Helper()
	waitFor(p.t, fmt.Sprintf("%s to run after %d restarts", p.name, restarts), func() error {
		switch status := p.status(); {
		case status.RestartCount > restarts:
			return await.Hopeless(fmt.Errorf("it has restarted %d times: %v", status.RestartCount, status.LastTerminationState.Terminated))
		case status.RestartCount < restarts || status.State.Running == nil:
			return fmt.Errorf("after %d restarts its state is %v", status.RestartCount, &status.State)
		}
		return nil
	})
	orders := "/proc/" + p.pid() + "/fd/3"
	waitFor(p.t, p.name+" to listen", func() error {
		_, err := run(nil, "./guest.sh", "exec", "test", "-p", orders)
		return err
	})
}

// wantVerdict asks in both ways that a run is dated: with no age, so that the
// agent goes by the pod's status, and by the real probe in the container.
func (p pod) wantVerdict(want string) {
	p.t.Helper()
	waitFor(p.t, p.name+"'s verdict to be "+want, func() error {
		if got := p.agent.verdict(url.Values{"uid": {p.uid}, "container": {containerName}}); got != want {
			return fmt.Errorf("it is %s", got)
		}
		return nil
	})
	_, err := run(nil, "kubectl", "exec", "-n", podNamespace, p.name, "-c", containerName, "--", "/gpuwitness/gpuwitness-probe", "live", probeTimeout)
	switch {
	case want == "ok" && err != nil:
		p.t.Fatalf("%s's probe failed: %v", p.name, err)
	case want == "fail" && (err == nil || !strings.Contains(err.Error(), "Xid")):
		p.t.Fatalf("%s's probe should fail and name an Xid, and gave: %v", p.name, err)
	}
}

// wantNeverBlamed checks that no incident has the pod as a culprit or a victim.
func (p pod) wantNeverBlamed(a agent) {
	p.t.Helper()
	for _, incident := range a.incidents() {
		for _, container := range incident.Containers {
			if container.UID == p.uid && container.Role != "bystander" {
				p.t.Errorf("%s is a %s in %+v", p.name, container.Role, incident)
			}
		}
	}
}

// countProbes returns how many of the pod's liveness probes had a result, by the kubelet's own tally.
func (p pod) countProbes(result string) int {
	p.t.Helper()
	for line := range strings.Lines(kubectl(p.t, "get", "--raw", "/api/v1/nodes/"+nodeName+"/proxy/metrics/probes")) {
		series, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		isOurs := strings.Contains(series, `pod_uid="`+p.uid+`"`) && strings.Contains(series, `result="`+result+`"`)
		if isOurs && strings.HasPrefix(series, "prober_probe_total{") {
			count, err := strconv.Atoi(value)
			if err != nil {
				p.t.Fatalf("the kubelet's metric %q: %v", line, err)
			}
			return count
		}
	}
	return 0
}

// waitForPassedProbes waits for more passes than it would take failures to restart
// each pod. This is what "nothing happens" means.
func (n *node) waitForPassedProbes(pods ...pod) {
	n.t.Helper()
	const enough = 3
	before := map[string]int{}
	for _, p := range pods {
		before[p.uid] = p.countProbes("successful")
	}
	for _, p := range pods {
		waitFor(n.t, p.name+" to pass its probes", func() error {
			if passed := p.countProbes("successful") - before[p.uid]; passed < enough {
				return fmt.Errorf("it has passed %d", passed)
			}
			return nil
		})
	}
}
