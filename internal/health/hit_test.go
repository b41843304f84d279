package health

import (
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

func TestAHolderThatDiedOfAFaultIsStillKnownToHaveBeenHit(t *testing.T) {
	n := newNode(t)
	died, leftEarlier := n.start("died", whole(0, 0)), n.start("left", whole(0, 1))
	finish := func(p *testPod) {
		p.Finished = true
		n.observe(p.Pod)
		n.list()
	}
	finish(leftEarlier)
	n.watch(2 * time.Second)
	n.xid(0, 79, nil, "GPU has fallen off the bus.")
	finish(died)

	for p, want := range map[*testPod]bool{died: true, leftEarlier: false} {
		query := model.Query{Check: model.Liveness, Who: p.ref(), Age: model.Some(n.now.Boot - p.process.Started)}
		if hit, isHit := n.snapshot().HitOf(query, n.now.Boot); isHit != want {
			t.Errorf("%s was hit: %t, %+v", p.Name, isHit, hit)
		}
	}
}
