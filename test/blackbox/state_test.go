package blackbox

import (
	"testing"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

func TestReadingsShowAndSetTheState(t *testing.T) {
	const powerCap, hardwareThermal = 0x4, 0x40
	n := newNode(t, simnode.Options{})
	n.addPod("trainer", n.GPUs[1].UUID)
	n.must(n.SetReadings(0, simnode.Readings{simnode.Throttle: powerCap, simnode.PCIeGeneration: 1, simnode.Utilization: 0, simnode.PerformanceState: 8}))
	n.must(n.SetReadings(1, simnode.Readings{simnode.RemapFailed: 1, simnode.AggregateUncorrected: 9}))
	n.must(n.SetReadings(2, simnode.Readings{simnode.Throttle: hardwareThermal, simnode.Temperature: 91}))
	n.startReady(bothSources)

	n.await("the hot GPU to degrade", func() bool { return n.gpu(2).State == "degraded" })
	if gpu := n.gpu(0); gpu.State != "healthy" || len(gpu.Throttling) != 1 {
		t.Errorf("idle and power-capped: %+v", gpu)
	}
	n.want("ok", "live", "trainer", oldRun)
	n.want("fail", "ready", "trainer", oldRun)

	n.must(n.LoseGPU(1))
	n.await("the GPU to be lost", func() bool { return n.gpu(1).Lost })
	if gpu := n.gpu(1); gpu.Action != "replace-gpu" || gpu.ECC.AggregateUncorrected == nil || *gpu.ECC.AggregateUncorrected != 9 {
		t.Errorf("a lost GPU's last readings: %+v", gpu)
	}
}

func TestGeForceIsHealthyWithLittleToRead(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 1, GeForce: true})
	n.startReady(bothSources)
	if gpu := n.gpu(0); gpu.State != "healthy" || gpu.ECC.VolatileCorrected != nil || gpu.TemperatureCelsius == nil {
		t.Errorf("got %+v", gpu)
	}
}

func TestFatalSXidFailsTheGPUOnThatLink(t *testing.T) {
	n := newNode(t, simnode.Options{})
	n.addPod("on-link", n.GPUs[3].UUID)
	n.addPod("neighbour", n.GPUs[4].UUID)
	n.startReady(bothSources)

	n.must(n.RaiseSXid(simnode.SXid{Port: simnode.PortOf(3, 5), Code: 20034, Fatal: true}))

	wantContains(t, n.awaitFailure("on-link"), "SXid 20034 on GPU 3")
	n.want("ok", "ready", "neighbour", oldRun)
}
