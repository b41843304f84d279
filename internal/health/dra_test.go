package health

import (
	"fmt"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// claimed names a GPU as DRA does.
func claimed(gpu int) model.DeviceID {
	return model.DeviceID{Resource: model.DRADriver, ID: fmt.Sprint("gpu-", 3-gpu), Minor: model.Some(3 - gpu), Replica: true}
}

func TestContainerIsNotFailedForItsSiblingsGPU(t *testing.T) {
	for name, tell := range map[string]func(n *node, p *testPod){
		"by its claim": func(n *node, p *testPod) {
			n.observe(model.DRAGrants{PodUID: p.UID, Devices: map[string][]string{"main": {claimed(0).ID}, "sibling": {claimed(1).ID}}})
		},
		"by NVML": func(n *node, p *testPod) { n.use(&p.process); n.use() },
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			p := n.start("pod", claimed(0), claimed(1))
			sibling := p.ref()
			sibling.Container = "sibling"
			n.observe(model.Allocations{Asked: n.now.Boot, Claims: []model.Claim{
				{Container: p.ref(), Device: claimed(0)},
				{Container: p.ref(), Device: claimed(1)},
				{Container: sibling, Device: claimed(0)},
				{Container: sibling, Device: claimed(1)},
			}})
			tell(n, p)
			n.restartAgent(func() { n.wait(time.Minute) })
			n.xid(1, 79, nil)
			n.want(model.OK, n.query(p, model.Readiness))
			n.xid(0, 79, nil)
			n.wantFailed(p)
		})
	}
}

func TestMonitorWithAdminAccessHoldsNothing(t *testing.T) {
	for name, tell := range map[string]func(n *node, p *testPod){
		"by its claim": func(n *node, p *testPod) {
			n.observe(model.DRAGrants{PodUID: p.UID, Devices: map[string][]string{"main": nil}})
		},
		"by its owner": func(n *node, p *testPod) { p.Owner.Kind = "DaemonSet"; n.observe(p.Pod) },
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			tell(n, n.start("exporter", claimed(0), claimed(1)))
			trainer := n.start("trainer", claimed(0))
			n.xid(0, 13, nil, warpException)
			n.watch(time.Minute)
			n.wantFailed(trainer)
			if holders := n.gpu(1).Holders; len(holders) != 0 {
				t.Errorf("the idle GPU has the holders %+v", holders)
			}
		})
	}
}

func TestFractionStaysWithItsGPUOnceSeenThere(t *testing.T) {
	n := newNode(t)
	reservation, worker := n.start("reservation", whole(0)), n.start("worker")
	worker.Fractional = true
	n.observe(worker.Pod)
	n.use(&worker.process)
	n.xid(0, 79, nil)
	n.wantFailed(reservation, worker)

	n.use()
	n.watch(10 * time.Second)
	n.restart(worker)
	n.restartAgent(func() {})
	n.watch(time.Hour)
	n.want(model.OK, n.query(worker, model.Liveness))
	n.want(model.Fail, n.query(worker, model.Readiness))

	n.remove(worker)
	if holders := n.gpu(0).Holders; len(holders) != 1 {
		t.Errorf("the holders are %+v", holders)
	}
}
