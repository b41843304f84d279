package podresources

import (
	"context"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestEmptyAnswerIsBelievedOnlyIfItLasts(t *testing.T) {
	node := simnode.ForTest(t, simnode.Options{})
	pod := simnode.Pod{Namespace: "ml", Name: "chat", Containers: []simnode.Container{{Name: "main", Devices: []string{node.GPUs[0].UUID}}}}
	if err := node.Kubelet.AddPod(pod); err != nil {
		t.Fatal(err)
	}
	kubelet := NewKubelet(node.PodResourcesDir(), node.DevicePluginsDir())
	ctx, stop := context.WithCancel(t.Context())
	var answers []model.Allocations
	err := kubelet.Watch(ctx, func(seen model.Observation) {
		if answer, ok := seen.(model.Allocations); ok {
			answers = append(answers, answer)
			node.Kubelet.AnswerEmpty(true)
			if len(answer.Claims) == 0 {
				stop()
			}
		}
	})
	stop()
	if err != nil || len(answers) < 3 {
		t.Fatalf("got %+v, %v", answers, err)
	}

	want := model.ContainerRef{Namespace: "ml", Pod: "chat", UID: simnode.PodUID("ml", "chat"), Container: "main"}
	first, doubted, last := answers[0], answers[1], answers[len(answers)-1]
	if first.Claims[0].Container != want || len(first.Offered) != len(node.GPUs) {
		t.Errorf("the first answer is %+v", first)
	}
	if doubted.Claims[0].Container != want || doubted.Offered != nil {
		t.Errorf("the first empty answer became %+v", doubted)
	}
	if last.Asked-doubted.Asked < settleTime || last.Offered == nil {
		t.Errorf("the answer %+v was believed %v after the first empty one", last, last.Asked-doubted.Asked)
	}
}

func TestAnAnswerPastTheLimitIsNotTakenForABusyKubelet(t *testing.T) {
	node := simnode.ForTest(t, simnode.Options{GPUs: 1})
	kubelet := NewKubelet(node.PodResourcesDir(), node.DevicePluginsDir())
	err := kubelet.Watch(t.Context(), func(seen model.Observation) {
		if _, isUp := seen.(model.SourceStatus); isUp {
			if err := node.Kubelet.AddPod(simnode.Pod{Name: strings.Repeat("x", largestAnswer)}); err != nil {
				t.Fatal(err)
			}
			kubelet.Nudge()
		}
	})
	if err == nil || !strings.Contains(err.Error(), "over the limit of 16 MiB") {
		t.Errorf("Watch = %v, want the limit named", err)
	}
}
