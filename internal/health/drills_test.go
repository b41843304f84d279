package health

import (
	"strings"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

func TestDrillFailsOneRunAndLeavesNoMark(t *testing.T) {
	n := newNode(t)
	named := n.start("named", whole(0, 0))
	neighbour := n.start("neighbour", whole(0, 1))
	n.observe(model.Drill{Target: named.ref(), Lasts: time.Hour})

	n.wantFailed(named)
	if reason := n.judge(n.query(named, model.Liveness)).Reason; !strings.HasPrefix(reason, "Drill on GPU 0") {
		t.Errorf("the reason is %q", reason)
	}
	n.want(model.OK, model.Query{Who: named.ref(), RealOnly: true})
	n.want(model.OK, model.Query{Who: neighbour.ref(), FailOn: model.FailOnAny})
	n.want(model.OK, model.Query{WholeNode: true, FailOn: model.FailOnAny})
	if gpu := n.gpu(0); gpu.State != model.Healthy || len(gpu.Xids) != 0 {
		t.Errorf("the GPU is %s, with %v", gpu.State, gpu.Xids)
	}

	n.wait(5 * time.Second)
	n.restart(named)
	n.wantFailed()

	n.restartAgent(func() {})
	n.xid(0, 45, nil)
	n.wantIncidents("Drill x1 named:victim", "Xid 45 x1 named:bystander neighbour:bystander")
	if incidents := n.snapshot().Incidents; !incidents[0].Drill || incidents[1].Drill {
		t.Errorf("got %+v", incidents)
	}
}

func TestDrillEndsByItself(t *testing.T) {
	n := newNode(t)
	named := n.start("named", whole(0))
	n.observe(model.Drill{Target: named.ref(), Lasts: time.Minute})
	n.wait(59 * time.Second)
	n.wantFailed(named)
	n.wait(time.Second)
	n.wantFailed()
}
