package health

import (
	"fmt"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

func (n *node) tell(code string, layer model.Layer, subject model.Subject, isFailing bool) {
	n.wait(time.Second)
	problem := model.Problem{Check: model.Check{Code: code, Layer: layer, State: model.Degraded}, Subject: subject}
	n.observe(model.Results{At: n.now.Boot, Results: []model.Result{{Problem: problem, Failing: isFailing}}})
}

func TestAProblemThatComesAndGoesErasesNoOtherFromTheHistory(t *testing.T) {
	n := newNode(t)
	gpu := model.Subject{Kind: model.SubjectGPU, ID: uuid(2)}
	n.tell("rare", model.LayerHardware, gpu, true)
	whileItLasted := n.snapshot()
	n.tell("rare", model.LayerHardware, gpu, false)
	n.tell("not-a-degradation", model.LayerMonitoring, gpu, true)
	for i := range 4 * mostEpisodes {
		n.tell("restless", model.LayerHardware, gpu, i%2 == 0)
	}
	n.reboot()
	episodes := n.snapshot().Episodes
	if rare := episodes[0]; len(episodes) != mostEpisodes || rare.Code != "rare" || !rare.GPU.Matches("2") || rare.Until.Sub(rare.Since) != time.Second {
		t.Errorf("of %d, the first is %+v", len(episodes), rare)
	}
	if episodes[1].Code != "restless" || !whileItLasted.Episodes[0].Lasts() {
		t.Errorf("the second is %s, and an old snapshot has %+v", episodes[1].Code, whileItLasted.Episodes)
	}
}

func TestAPodsProblemEndsWithThePodAndThereAreOnlySoMany(t *testing.T) {
	n := newNode(t)
	p := n.start("stuck", whole(0))
	n.tell("restart-stuck", model.LayerMonitoring, model.Subject{Kind: model.SubjectPod, ID: p.UID}, true)
	if got := n.snapshot().Problems; len(got) != 1 || got[0].Pod.Pod != "stuck" {
		t.Fatalf("got %+v", got)
	}
	n.remove(p)
	n.wantProblems()

	n.set(model.Kubernetes, model.SourceDown)
	for i := range mostProblems + 1 {
		n.tell("restart-stuck", model.LayerMonitoring, model.Subject{Kind: model.SubjectPod, ID: fmt.Sprint(i)}, true)
	}
	if got := len(n.snapshot().Problems); got != mostProblems {
		t.Errorf("there are %d", got)
	}
}
