package podresources

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	api "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/pace"
)

func TestACalmKubeletIsLeftAloneUntilSomethingSaysToAsk(t *testing.T) {
	write := func(t *testing.T, k *Kubelet, at time.Time) {
		t.Helper()
		if err := os.WriteFile(k.checkpoint, nil, 0o600); err != nil {
			t.Fatal(err)
		}
		if err := os.Chtimes(k.checkpoint, at, at); err != nil {
			t.Fatal(err)
		}
	}
	share := model.Claim{Device: model.DeviceID{Resource: model.DRADriver, ID: "gpu-0", Replica: true}}
	for name, test := range map[string]struct {
		happen      func(*testing.T, *Kubelet)
		claims      []model.Claim
		mayVouchFor bool
	}{
		"a nudge":          {happen: func(_ *testing.T, k *Kubelet) { k.Nudge() }, mayVouchFor: true},
		"the calm ends":    {happen: func(_ *testing.T, k *Kubelet) { k.Pace.Set(false) }, mayVouchFor: true},
		"a new checkpoint": {happen: func(t *testing.T, k *Kubelet) { t.Helper(); write(t, k, time.Now()) }, mayVouchFor: true},
		"DRA, which the checkpoint does not show": {happen: func(_ *testing.T, k *Kubelet) { k.Nudge() }, claims: []model.Claim{share}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				dir := t.TempDir()
				k := NewKubelet(filepath.Join(dir, "pod-resources"), dir)
				k.Pace = new(pace.Pace)
				k.Pace.Set(true)
				k.previous = model.Allocations{Asked: clock.Uptime() + time.Hour, Claims: test.claims} // so that time alone ends nothing
				write(t, k, time.Now())
				ended := make(chan model.Uptime, 1)
				go func(before writeTimes) { ended <- k.rest(t.Context(), before, true) }(k.writeTimes())

				if time.Sleep(time.Minute); len(ended) > 0 {
					t.Fatal("the kubelet is asked for no reason")
				}
				test.happen(t, k)
				if sameUntil := <-ended; (sameUntil != 0) != test.mayVouchFor {
					t.Errorf("the last answer is said to stand until %v", sameUntil)
				}
			})
		})
	}
}

// A busyKubelet refuses the second question, and has each next one asked at once.
type busyKubelet struct {
	api.UnimplementedPodResourcesListerServer
	asker *Kubelet
	asked atomic.Int32
}

func (b *busyKubelet) List(context.Context, *api.ListPodResourcesRequest) (*api.ListPodResourcesResponse, error) {
	if b.asker.Nudge(); b.asked.Add(1) == 2 {
		return nil, status.Error(codes.ResourceExhausted, "rejected by rate limit")
	}
	return &api.ListPodResourcesResponse{}, nil
}

func TestABusyKubeletLeavesNoGapInTheWatch(t *testing.T) {
	t.Chdir(t.TempDir()) // a socket's path must be short
	k := NewKubelet(".", "plugins")
	if err := errors.Join(os.Mkdir(k.pluginsDir, 0o700), os.WriteFile(k.checkpoint, nil, 0o600)); err != nil {
		t.Fatal(err)
	}
	listener, err := new(net.ListenConfig).Listen(t.Context(), "unix", k.socket)
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer()
	api.RegisterPodResourcesListerServer(server, &busyKubelet{asker: k})
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()

	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var answers []model.Allocations
	err = k.Watch(ctx, func(seen model.Observation) {
		if answer, ok := seen.(model.Allocations); ok {
			if answers = append(answers, answer); len(answers) == 2 {
				stop()
			}
		}
	})
	if err != nil || answers[1].SameUntil < answers[0].Asked {
		t.Errorf("Watch = %v, with answers %+v", err, answers)
	}
}
