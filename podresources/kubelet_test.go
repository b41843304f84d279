package podresources

import (
	"context"
	"os"
	"strings"
	"testing"
	"time"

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
	if doubted.Claims[0].Container != want || doubted.Offered != nil || !doubted.MayBeShort {
		t.Errorf("the first empty answer became %+v", doubted)
	}
	if last.Asked-doubted.Asked < settleTime || last.Offered == nil || last.MayBeShort {
		t.Errorf("the answer %+v was believed %v after the first empty one", last, last.Asked-doubted.Asked)
	}
}

func TestAnAnswerPastTheLimitIsNotTakenForABusyKubelet(t *testing.T) {
	node := simnode.ForTest(t, simnode.Options{GPUs: 1})
	kubelet := NewKubelet(node.PodResourcesDir(), node.DevicePluginsDir())
	halves := 0
	addHalf := func(letter string) {
		halves++
		if err := node.Kubelet.AddPod(simnode.Pod{Name: strings.Repeat(letter, largestAnswer/2)}); err != nil {
			t.Fatal(err)
		}
	}
	addHalf("x") // which is already past gRPC's own limit, as Volcano's devices are
	err := kubelet.Watch(t.Context(), func(seen model.Observation) {
		if _, isUp := seen.(model.SourceStatus); isUp {
			addHalf("y")
			kubelet.Nudge()
		}
	})
	if halves != 2 || err == nil || !strings.Contains(err.Error(), "over the limit of 16 MiB") {
		t.Errorf("Watch = %v at %d halves of the limit, want it named at 2", err, halves)
	}
}

func TestOnlyANewKubeletsAnswerMayBeShort(t *testing.T) {
	node := simnode.ForTest(t, simnode.Options{GPUs: 1})
	if err := node.Kubelet.AddPod(simnode.Pod{Namespace: "ml", Name: "chat"}); err != nil {
		t.Fatal(err)
	}
	newAgent := func() *Kubelet { return NewKubelet(node.PodResourcesDir(), node.DevicePluginsDir()) }
	kubelet := newAgent()
	startedIn := func(d time.Duration) {
		if err := os.Chtimes(kubelet.socket, time.Time{}, time.Now().Add(d)); err != nil {
			t.Fatal(err)
		}
	}
	want := func(when string, kubelet *Kubelet, mayBeShort bool) {
		t.Helper()
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		var answer model.Allocations
		err := kubelet.Watch(ctx, func(seen model.Observation) {
			if first, ok := seen.(model.Allocations); ok {
				answer = first
				stop()
			}
		})
		if err != nil || answer.MayBeShort != mayBeShort {
			t.Errorf("%s: got %+v, %v", when, answer, err)
		}
	}

	startedIn(-time.Hour)
	want("a new agent beside an old kubelet", kubelet, false)
	want("a new connection to the same kubelet", kubelet, false)
	if err := node.Kubelet.Restart(); err != nil {
		t.Fatal(err)
	}
	want("a kubelet that restarted", kubelet, true)
	startedIn(time.Hour) // which stays recent however slow the test is
	want("a new agent beside a new kubelet", newAgent(), true)
}
