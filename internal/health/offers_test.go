package health

import (
	"fmt"
	"regexp"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

var devicesTold = regexp.MustCompile(` \d+ of its \d+`)

// wantMismatches checks each as "GPU kind", and then its count of devices if that is not all of them.
func (n *pluginNode) wantMismatches(want ...string) {
	n.t.Helper()
	var got []string
	snapshot := n.snapshot()
	for _, g := range snapshot.GPUs {
		for _, p := range snapshot.Problems {
			if p.Subject.ID == g.UUID && p.Layer == model.LayerDevicePlugin {
				got = append(got, fmt.Sprint(g.Index.Value, " ", g.Mismatch, devicesTold.FindString(p.Message)))
			}
		}
	}
	if fmt.Sprint(got) != fmt.Sprint(want) {
		n.t.Fatalf("the mismatches are %q, want %q", got, want)
	}
}

func TestFailedGPUIsStillOfferedUntilWithheldOrCordoned(t *testing.T) {
	n := newPluginNode(t)
	n.xid(1, 79, nil)
	n.xid(2, 79, nil)
	n.run(10 * time.Second)
	n.wantMismatches()
	n.offer(whole(0), whole(1), whole(3))
	n.run(30 * time.Second)
	n.wantMismatches("1 still-offered")

	n.observe(model.Node{Scheduling: model.Scheduling{Closed: true}})
	n.wantMismatches()
	n.observe(model.Node{})
	n.startPlugin() // which has forgotten both faults
	n.run(40 * time.Second)
	n.wantMismatches("1 still-offered", "2 still-offered")
}

func TestHealthyGPUIsWithheldUntilThePluginRestarts(t *testing.T) {
	n := newPluginNode(t)
	n.offer(whole(0), whole(1), whole(3))
	n.run(20 * time.Second)
	n.wantMismatches()
	n.run(20 * time.Second)
	n.wantMismatches("2 withheld")
	since := n.snapshot().Problems[0].Since

	n.restartAgent(func() {})
	n.set(model.NVML, model.SourceDown)
	n.read()
	n.run(time.Minute)
	n.wantMismatches()
	n.set(model.NVML, model.SourceOK)
	if got := n.snapshot().Problems[0]; !got.Since.Equal(since) {
		t.Errorf("got %+v, want the one from %v", got, since)
	}

	n.startPlugin()
	n.run(pollPeriod)
	n.wantMismatches()
}

func TestNothingIsWithheldByAPluginThatIsDownOrWasToldToLeaveItOut(t *testing.T) {
	n := newPluginNode(t)
	n.killPlugin()
	n.run(5 * time.Minute)
	n.wantMismatches()
	n.listen()
	n.offer(whole(0), whole(1), whole(2))
	n.run(5 * time.Minute)
	n.wantMismatches()

	n.restartAgent(func() {
		n.listen()
		n.offer(whole(0), whole(1))
	})
	n.run(5 * time.Minute)
	n.wantMismatches()
}

func TestGPUWithheldBeforeTheAgentCameNeedsAWitness(t *testing.T) {
	for name, witness := range map[string]func(*pluginNode){
		"the node's capacity": func(n *pluginNode) { n.observe(model.Node{Scheduling: model.Scheduling{Unhealthy: 2}}) },
		"a holder":            func(n *pluginNode) { n.startNow("old", whole(3, 0)) },
	} {
		t.Run(name, func(t *testing.T) {
			n := newBareNode(t)
			n.offer(whole(0, 0), whole(0, 1), whole(1, 0), whole(1, 1), whole(2, 0), whole(2, 1))
			n.run(time.Minute)
			n.wantMismatches()
			witness(n)
			n.run(40 * time.Second)
			n.wantMismatches("3 withheld")
		})
	}
}

func TestSharesOfAGPUAreCounted(t *testing.T) {
	for name, share := range map[string]func(gpu, i int) model.DeviceID{
		"replicas": func(gpu, i int) model.DeviceID { return whole(gpu, i) },
		"MIG":      func(gpu, i int) model.DeviceID { return model.DeviceID{InstanceUUID: fmt.Sprint("MIG-", gpu, i)} },
		"HAMi": func(gpu, i int) model.DeviceID {
			return model.DeviceID{ID: fmt.Sprint(uuid(gpu), "-", i), Annotated: true}
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := newBareNode(t)
			for gpu := range 2 {
				n.devices[gpu].Instances = []model.Instance{{UUID: fmt.Sprint("MIG-", gpu, 0)}, {UUID: fmt.Sprint("MIG-", gpu, 1), GPUInstance: 1}}
			}
			n.read()
			n.offer(share(0, 0), share(0, 1), share(1, 0), share(1, 1))
			n.run(time.Minute)
			n.wantMismatches()
			n.xid(0, 79, nil)
			n.offer(share(0, 1), share(1, 1))
			n.run(40 * time.Second)
			n.wantMismatches("0 still-offered 1 of its 2", "1 withheld 1 of its 2")
		})
	}
}

func TestOfferedIsUnknownWhereTheKubeletCannotTell(t *testing.T) {
	for name, arrange := range map[string]func(*pluginNode){
		"an ID that matches no GPU": func(n *pluginNode) { n.offer(whole(0), model.DeviceID{InstanceUUID: "MIG-new"}) },
		"a DRA driver":              func(n *pluginNode) { n.shown.DRA = true },
	} {
		t.Run(name, func(t *testing.T) {
			n := newBareNode(t)
			arrange(n)
			n.run(time.Minute)
			if got := n.gpu(1).Offered; got.Known {
				t.Errorf("offered is %+v", got)
			}
			n.wantMismatches()
		})
	}
}
