package blackbox

import (
	"encoding/json"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

func (n *node) awaitProblem(code string) {
	n.t.Helper()
	n.await("the problem "+code, func() bool {
		return slices.ContainsFunc(n.gpus().Problems, func(p api.Problem) bool { return p.Code == code })
	})
}

func TestAPortThatWentDownWhileTheAgentWasAwayIsToldToThePodsThatUseIt(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 2})
	sys := n.Sysfs()
	n.must(sys.AddNIC(simnode.NIC{Name: "mlx5_0", Path: []string{"0000:80:01.0", "0000:81:00.0"}}))
	n.must(sys.AddNIC(simnode.NIC{Name: "mlx5_1", Path: []string{"0000:90:01.0", "0000:91:00.0"}}))
	n.must(n.OpenNIC(n.addPod("opener", n.GPUs[0].UUID), "mlx5_0"))
	n.must(n.OpenNIC(n.addPod("bystander", n.GPUs[1].UUID), "mlx5_1"))
	n.must(n.Kubelet.AddPod(simnode.Pod{Namespace: namespace, Name: "given", Containers: []simnode.Container{
		{Name: container, Resource: "nvidia.com/hostdev", Devices: []string{"0000:81:00.0"}},
	}}))
	cluster := n.startAPIServer(nil, runningPod("opener", nil), runningPod("bystander", nil), runningPod("given", nil))
	awaitEvents := func(reason string, status corev1.ConditionStatus) {
		for _, name := range []string{simnode.Name, "opener", "given"} {
			n.await(reason+" on "+name, func() bool { return len(cluster.eventsOn(name, reason)) == 1 })
		}
		n.await("the condition", func() bool { return cluster.conditions.get(simnode.Name, "GPUNetworkProblem").Status == status })
	}
	n.startReady([]string{"rdma", "pcie"}, cluster.flags...)
	n.stop()

	n.must(sys.Set(simnode.PortDir("mlx5_0"), simnode.PortDown))
	n.startReady(allSources, cluster.flags...)
	awaitEvents("GPUNetworkDown", "True")
	n.want("ok", "live", "opener", oldRun)
	n.want("ok", "ready", "opener", oldRun)
	wantContains(t, n.get("/gpus?format=table").body, "mlx5_0  0000:81:00.0  failed   down", "ml/opener/main", "has port 1 down (physical state: polling)")
	wantContains(t, n.get("/metrics").body, `code="nic-port-down"`, `gpuwitness_nic_port_up{hostname="simnode",nic="mlx5_0",pci="0000:81:00.0",port="1"} 0`)

	stdout, _, _ := output(t, command(t.Context(), "gpuwitness", "clear", "mlx5_0", "--state-dir", n.StateDir()))
	wantContains(t, stdout, "NIC mlx5_0 (PCI 0000:81:00.0) was failed, and is now healthy.")
	awaitEvents("GPUNetworkRecovered", "False")
	if got := cluster.eventsOn("bystander", "GPUNetworkDown"); len(got) > 0 {
		t.Errorf("the other NIC's pod got %+v", got)
	}
	for query, want := range map[string]int{"": 1, "pod=opener": 1, "pod=bystander": 0, "gpu=0": 0, "since=2999-01-01T00:00:00Z": 0} {
		var answer api.Incidents
		n.must(json.Unmarshal([]byte(n.get("/incidents?"+query).body), &answer))
		if len(answer.Problems) != want || want > 0 && answer.Problems[0].Until.IsZero() {
			t.Errorf("/incidents?%s has %+v, want %d that has ended", query, answer.Problems, want)
		}
	}
}

func TestAFatalPCIeErrorDegradesTheGPUAndItsNode(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 2})
	const port = "0000:18:00.0"
	n.must(n.Sysfs().AddPCI(simnode.AsGPU, port, n.GPUs[0].BusID()))
	n.addPod("holder", n.GPUs[0].UUID)
	cluster := n.startAPIServer(nil, runningPod("holder", nil))
	n.startReady([]string{"nvml", "pcie"}, cluster.flags...)
	wantContains(t, n.awaitSource("rdma", "off").Detail, "class/infiniband")

	n.must(n.Sysfs().Set(simnode.PCIDir(port), simnode.AER(0, 0, 1)))
	n.awaitProblem("pcie-fatal-error")
	n.await("the Event and the condition", func() bool {
		return len(cluster.eventsOn("holder", "GPUDegraded")) == 1 && cluster.conditions.get(simnode.Name, "GPUDegraded").Status == "True"
	})
	n.want("ok", "live", "holder", oldRun)
	if other := n.gpu(1); other.State != "healthy" {
		t.Errorf("the other GPU is %+v", other)
	}
}
