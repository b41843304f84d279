package blackbox

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

// A claimingPod is a running pod with one ResourceClaim of the same name.
type claimingPod struct {
	object corev1.Pod
	claim  resourcev1.ResourceClaim
}

// newClaimingPod gives the first GPU to the container "main", and a second to "other".
// Each has a request of its own in the claim.
func (n *node) newClaimingPod(name string, gpus ...int) *claimingPod {
	p := &claimingPod{object: runningPod(name, nil)}
	spec, status := &p.object.Spec, &p.object.Status
	running := status.ContainerStatuses[0]
	spec.ResourceClaims = []corev1.PodResourceClaim{{Name: "gpus", ResourceClaimName: &name}}
	spec.Containers, status.ContainerStatuses = nil, nil
	p.claim.Status.Allocation = &resourcev1.AllocationResult{}
	p.claim.Status.ReservedFor = []resourcev1.ResourceClaimConsumerReference{{Resource: "pods", Name: name, UID: p.object.UID}}
	for i, gpu := range gpus {
		running.Name = []string{container, "other"}[i]
		running.ContainerID = "containerd://" + simnode.ContainerID(name+running.Name)
		claims := []corev1.ResourceClaim{{Name: "gpus", Request: running.Name}}
		spec.Containers = append(spec.Containers, corev1.Container{Name: running.Name, Resources: corev1.ResourceRequirements{Claims: claims}})
		status.ContainerStatuses = append(status.ContainerStatuses, running)
		p.claim.Status.Allocation.Devices.Results = append(p.claim.Status.Allocation.Devices.Results, resourcev1.DeviceRequestAllocationResult{
			Request: running.Name, Driver: "gpu.nvidia.com", Pool: simnode.Name, Device: fmt.Sprint("gpu-", n.GPUs[gpu].Minor),
		})
	}
	return p
}

// admit has the kubelet list the claim's every device for each container, as
// GetDynamicResources does in Kubernetes's pkg/kubelet/cm/container_manager_linux.go.
func (n *node) admit(p *claimingPod) {
	n.t.Helper()
	claim := &podresources.DynamicResource{ClaimName: p.object.Name, ClaimNamespace: namespace}
	for _, result := range p.claim.Status.Allocation.Devices.Results {
		claim.ClaimResources = append(claim.ClaimResources, &podresources.ClaimResource{DriverName: result.Driver, PoolName: result.Pool, DeviceName: result.Device})
	}
	listed := &podresources.PodResources{Namespace: namespace, Name: p.object.Name}
	for _, c := range p.object.Spec.Containers {
		listed.Containers = append(listed.Containers, &podresources.ContainerResources{Name: c.Name, DynamicResources: []*podresources.DynamicResource{claim}})
	}
	n.must(n.Kubelet.AddRawPod("", listed))
}

// startWithClaims starts the agent beside an API server that has the pods and their
// claims, and answers a request for a claim with status.
func (n *node) startWithClaims(status int, pods ...*claimingPod) *apiServer {
	n.t.Helper()
	mux := http.NewServeMux()
	var objects []corev1.Pod
	for _, p := range pods {
		objects = append(objects, p.object)
		mux.HandleFunc("GET /apis/resource.k8s.io/v1/namespaces/ml/resourceclaims/"+p.object.Name, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "application/json")
			if w.WriteHeader(status); status == http.StatusOK {
				_ = json.NewEncoder(w).Encode(p.claim)
			}
		})
	}
	cluster := n.startAPIServer(nil, objects...)
	mux.Handle("/", cluster.routes)
	server := httptest.NewServer(mux)
	n.t.Cleanup(server.Close)
	n.startReady(allSources, n.kubeFlags(server.URL)...)
	return cluster
}

// awaitHoldersOf waits until a GPU's holders are exactly these, each as "pod/container".
func (n *node) awaitHoldersOf(gpu int, want ...string) {
	n.t.Helper()
	n.await(fmt.Sprintf("GPU %d to be held by %v", gpu, want), func() bool {
		var got []string
		for _, holder := range n.gpu(gpu).Holders {
			got = append(got, holder.Pod+"/"+holder.Container.Container)
		}
		slices.Sort(got)
		return slices.Equal(got, want)
	})
}

func (n *node) verdictOfOther(pod string) string {
	n.t.Helper()
	return n.get(fmt.Sprintf("/probe/live?namespace=%s&pod=%s&container=other&%s", namespace, pod, oldRun)).verdict
}

func TestAContainerIsNotRestartedForItsSiblingsGPU(t *testing.T) {
	n := newNode(t, simnode.Options{})
	pair := n.newClaimingPod("pair", 0, 1)
	n.admit(pair)
	n.startWithClaims(http.StatusOK, pair)
	n.awaitHoldersOf(0, "pair/main")
	n.awaitHoldersOf(1, "pair/other")

	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 48}))
	n.awaitFailure("pair")
	if got := n.verdictOfOther("pair"); got != "ok" {
		t.Errorf("the sibling's verdict is %s", got)
	}
}

func TestASiblingIsSparedWhileClaimsMayNotBeRead(t *testing.T) {
	n := newNode(t, simnode.Options{})
	pair := n.newClaimingPod("pair", 0, 1)
	n.admit(pair)
	pid, err := n.StartProcess(simnode.Process{PodUID: string(pair.object.UID), ContainerID: simnode.ContainerID("pair" + container), Started: clock.Uptime() - 5*time.Second})
	n.must(err)
	n.must(n.SetUsers(0, simnode.User{PID: pid}))
	n.startWithClaims(http.StatusForbidden, pair)
	n.await("the cure", func() bool { return strings.Contains(n.awaitSource("kubernetes", "ok").Detail, "ClusterRole") })

	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 48}))
	n.awaitFailure("pair")
	if got := n.verdictOfOther("pair"); got == "fail" {
		t.Error("the sibling fails too")
	}
}

func TestAPodThatOnlyMonitorsAGPUDoesNotHoldIt(t *testing.T) {
	n := newNode(t, simnode.Options{})
	train, exporter := n.newClaimingPod("train", 0), n.newClaimingPod("exporter", 0)
	exporter.claim.Status.Allocation.Devices.Results[0].AdminAccess = new(true)
	n.admit(train)
	n.admit(exporter)
	n.startWithClaims(http.StatusOK, train, exporter)
	n.awaitHoldersOf(0, "train/main")

	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 48}))
	n.awaitFailure("train")
	if got := n.probe("live", "exporter", oldRun); got.verdict == "fail" {
		t.Errorf("the exporter got %+v", got)
	}
}

func TestAClaimThatTheKubeletDoesNotListIsAnEvent(t *testing.T) {
	n := newNode(t, simnode.Options{})
	listed, hidden := n.newClaimingPod("listed", 0), n.newClaimingPod("hidden", 1)
	n.admit(listed)
	n.addPod("hidden") // with no devices, as before 1.34
	cluster := n.startWithClaims(http.StatusOK, listed, hidden)

	n.await("the Events", func() bool {
		return len(cluster.eventsOn("hidden", api.ReasonClaimUnlisted)) > 0 && len(cluster.eventsOn(simnode.Name, api.ReasonClaimUnlisted)) > 0
	})
	wantContains(t, cluster.eventsOn("hidden", api.ReasonClaimUnlisted)[0].Message, "KubeletPodResourcesDynamicResources")
	if events := cluster.eventsOn("listed", ""); len(events) > 0 {
		t.Errorf("the listed pod has %+v", events)
	}
}

func TestAFractionOfAFailedGPUStaysUnready(t *testing.T) {
	n := newNode(t, simnode.Options{})
	n.addPod("gpu-reservation", n.GPUs[0].UUID)
	n.must(n.SetUsers(0, simnode.User{PID: n.addPod("half")}))
	n.must(n.SetUsers(1, simnode.User{PID: n.addPod("elsewhere")}))
	half := map[string]string{"gpu-fraction": "0.5"}
	n.startReady(allSources, n.startAPIServer(nil, runningPod("gpu-reservation", nil), runningPod("half", half), runningPod("elsewhere", half)).flags...)
	n.awaitHoldersOf(0, "gpu-reservation/main", "half/main")

	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 79}))
	n.awaitFailure("half")
	n.want("fail", "ready", "half", newRun)
	n.want("ok", "ready", "elsewhere", oldRun)
}

// The sentry is as runsc starts it under systemd: in the pause container's cgroup.
func TestASandboxsFaultIsItsPodsGPUContainers(t *testing.T) {
	n := newNode(t, simnode.Options{})
	n.addPod("sandboxed", n.GPUs[0].UUID+"::0")
	n.addPod("neighbour", n.GPUs[0].UUID+"::1")
	pause := simnode.ContainerID("pause")
	sentry, err := n.StartProcess(simnode.Process{Comm: "exe", PodUID: simnode.PodUID(namespace, "sandboxed"), ContainerID: pause, Started: clock.Uptime() - 5*time.Second})
	n.must(err)
	n.must(os.WriteFile(filepath.Join(n.ProcRoot(), strconv.Itoa(sentry), "cmdline"), []byte("runsc-sandbox\x00boot\x00"+pause+"\x00"), 0o600))
	n.startReady(allSources, n.startAPIServer(nil, runningPod("sandboxed", nil), runningPod("neighbour", nil)).flags...)

	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 31, PID: sentry}))
	n.awaitFailure("sandboxed")
	n.want("ok", "live", "neighbour", oldRun)
}

// The IDs are those of apiDevices, in volcano-vgpu-device-plugin's pkg/plugin/server.go.
func TestVolcanosIDsMakeNoGPUsWhileNVMLIsDown(t *testing.T) {
	n := newNode(t, simnode.Options{})
	var memory []string
	for _, gpu := range n.GPUs {
		for i := range 80 {
			memory = append(memory, fmt.Sprintf("%s-memory-%d", gpu.UUID, i))
		}
	}
	n.must(n.Kubelet.Offer("volcano.sh/vgpu-memory", memory...))
	n.must(n.Kubelet.AddPod(simnode.Pod{Namespace: namespace, Name: "chat", Containers: []simnode.Container{
		{Name: container, Resource: "volcano.sh/vgpu-number", Devices: []string{n.GPUs[0].UUID + "-3"}},
	}}))
	cluster := n.startAPIServer(nil, runningPod("chat", map[string]string{"volcano.sh/vgpu-ids-new": n.GPUs[5].UUID + ",NVIDIA,3000,0:"}))
	n.startReady([]string{"kmsg", "kubernetes"}, append(cluster.flags, "--nvml-library=off", "--proc-root="+t.TempDir())...)
	n.awaitHoldersOf(5, "chat/main")
	n.await("the kubelet's list of devices", func() bool { return len(n.gpus().GPUs) >= len(n.GPUs) })
	if got := len(n.gpus().GPUs); got != len(n.GPUs) {
		t.Errorf("it lists %d GPUs", got)
	}

	n.must(n.Raise(simnode.Xid{GPU: 5, Code: 48}))
	n.awaitFailure("chat")
}
