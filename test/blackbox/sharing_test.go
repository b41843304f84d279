package blackbox

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

// wantOnlyMIGInstanceHit raises a fault with no pid in the instance that pod "a" holds.
func (n *node) wantOnlyMIGInstanceHit(gpu int, instance simnode.Instance) {
	n.t.Helper()
	n.await("both holders", func() bool { return len(n.gpu(gpu).Holders) == 2 })
	n.raiseUnnamed("a", simnode.Xid{GPU: gpu, Code: 31, MIG: &instance})
	n.want("ok", "live", "b", oldRun)

	n.must(n.Raise(simnode.Xid{GPU: gpu, Code: 175}))
	n.awaitFailure("b")
}

func TestMIGInstancesAreToldApartUnderEveryName(t *testing.T) {
	for name, spell := range map[string]func(simnode.GPU, simnode.MIGDevice) string{
		"UUID":    func(_ simnode.GPU, mig simnode.MIGDevice) string { return mig.UUID },
		"replica": func(_ simnode.GPU, mig simnode.MIGDevice) string { return mig.UUID + "::1" },
		"old": func(gpu simnode.GPU, mig simnode.MIGDevice) string {
			return fmt.Sprintf("MIG-%s/%d/%d", gpu.UUID, mig.GPUInstance, mig.ComputeInstance)
		},
		"GKE": func(gpu simnode.GPU, mig simnode.MIGDevice) string {
			return fmt.Sprintf("nvidia%d/gi%d", gpu.Minor, mig.GPUInstance)
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, simnode.Options{})
			layout, err := n.SplitMIG(1, 3)
			n.must(err)
			n.addPod("a", spell(n.GPUs[1], layout[2]))
			n.addPod("b", spell(n.GPUs[1], layout[0]))
			n.startReady([]string{"nvml"}, "--kmsg=off")
			n.wantOnlyMIGInstanceHit(1, layout[2].Instance)
		})
	}
}

func (n *node) addDRAPod(name, device string) {
	n.t.Helper()
	claim := &podresources.DynamicResource{ClaimResources: []*podresources.ClaimResource{{DriverName: "gpu.nvidia.com", DeviceName: device}}}
	n.must(n.Kubelet.AddRawPod("", &podresources.PodResources{
		Namespace: namespace, Name: name,
		Containers: []*podresources.ContainerResources{{Name: container, DynamicResources: []*podresources.DynamicResource{claim}}},
	}))
}

func TestDRAClaimsGoByMinorNumberAndPlacement(t *testing.T) {
	n := newNode(t, simnode.Options{})
	layout, err := n.SplitMIG(1, 2)
	n.must(err)
	for i, pod := range []string{"a", "b"} {
		n.addDRAPod(pod, fmt.Sprintf("gpu-%d-mig-1g10gb-%d-%d", n.GPUs[1].Minor, layout[i].ProfileID, layout[i].Start))
	}
	n.addDRAPod("whole", fmt.Sprint("gpu-", n.GPUs[4].Minor))
	n.startReady([]string{"nvml"}, "--kmsg=off")

	n.wantOnlyMIGInstanceHit(1, layout[0].Instance)
	n.want("ok", "live", "whole", oldRun)
	n.must(n.Raise(simnode.Xid{GPU: 4, Code: 48}))
	n.awaitFailure("whole")
}

func TestGKEsNumberIsTheMinorAndNotTheIndex(t *testing.T) {
	n := newNode(t, simnode.Options{})
	n.addPod("by-minor", fmt.Sprintf("nvidia%d/vgpu0", n.GPUs[2].Minor))
	n.addPod("by-index", "nvidia2")
	n.startReady(bothSources)
	n.must(n.Raise(simnode.Xid{GPU: 2, Code: 48}))
	n.awaitFailure("by-minor")
	n.want("ok", "live", "by-index", oldRun)
}

func TestHAMisAnnotationOutranksItsDeviceID(t *testing.T) {
	n := newNode(t, simnode.Options{})
	n.addPod("granted", n.GPUs[0].UUID+"-3")
	n.addPod("unannotated", n.GPUs[0].UUID+"-4")
	cluster := n.startAPIServer(nil, runningPod("unannotated", nil),
		runningPod("granted", map[string]string{"hami.io/vgpu-devices-allocated": n.GPUs[5].UUID + ",NVIDIA,8000,25:;"}))
	n.startReady(allSources, cluster.flags...)
	n.await("the granted GPU's holder", func() bool { return len(n.gpu(5).Holders) == 1 })

	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 48}))
	n.awaitXids(0, 48, 1)
	n.want("ok", "live", "granted", oldRun)
	n.want("unknown", "live", "unannotated", oldRun)
	if unresolved := n.gpus().Unresolved; len(unresolved) != 1 || unresolved[0].Pod != "unannotated" {
		t.Errorf("unresolved: %+v", unresolved)
	}

	n.must(n.Raise(simnode.Xid{GPU: 5, Code: 48}))
	n.awaitFailure("granted")
}

func TestMPSNeighbourIsAVictim(t *testing.T) {
	for _, evidence := range []string{"the node's label", "NVML's clients"} {
		t.Run(evidence, func(t *testing.T) {
			n := newNode(t, simnode.Options{})
			a, b := n.addPod("a", n.GPUs[0].UUID+"::0"), n.addPod("b", n.GPUs[0].UUID+"::1")
			n.addPod("elsewhere", n.GPUs[1].UUID+"::0")
			if evidence == "NVML's clients" {
				n.must(n.SetUsers(0, simnode.User{PID: a, Context: simnode.MPSClient}, simnode.User{PID: b, Context: simnode.MPSClient, MemoryBytes: 1 << 30}))
				n.startReady(bothSources)
				n.await("b's memory", func() bool { return n.gpu(0).Holders[0].MemoryBytes != nil || n.gpu(0).Holders[1].MemoryBytes != nil })
			} else {
				labels := map[string]string{"nvidia.com/gpu.sharing-strategy": "mps"}
				n.startReady(allSources, n.startAPIServer(labels, runningPod("a", nil), runningPod("b", nil)).flags...)
			}

			n.must(n.Raise(simnode.Xid{GPU: 0, Code: 31, PID: a}))
			wantContains(t, n.awaitFailure("a"), "own code")
			wantContains(t, n.awaitFailure("b"), "MPS")
			n.want("ok", "live", "elsewhere", oldRun)
		})
	}
}

func TestPolicyOverridesACode(t *testing.T) {
	n := newNode(t, simnode.Options{})
	n.addPod("chat", n.GPUs[0].UUID)
	policy := filepath.Join(t.TempDir(), "policy.yaml")
	start := func(text string) []string {
		n.must(os.WriteFile(policy, []byte(text), 0o600))
		return append(n.AgentFlags(), "--policy="+policy)
	}
	_, stderr, code := output(t, command(t.Context(), "gpuwitness", append([]string{"agent", "--listen=127.0.0.1:0"}, start("xids:\n  48: shrug\n")...)...))
	if wantContains(t, stderr, "policy.yaml:2", "shrug"); code != 1 {
		t.Errorf("a bad policy gives exit %d", code)
	}

	n.startReady(bothSources, start("xids:\n  48: watch\n  92: reset-gpu\n")...)
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 48}))
	n.awaitXids(0, 48, 1)
	n.want("ok", "ready", "chat", oldRun)
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 92}))
	n.awaitFailure("chat")
}
