package events

import (
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// oneDRAPod has the pod ml/train, which runs with a GPU from DRA.
type oneDRAPod struct{}

func (oneDRAPod) RunningWithDRA() map[string]bool { return map[string]bool{"train": true} }

func (oneDRAPod) Pods() map[string]watch.Pod {
	return map[string]watch.Pod{"train": {Namespace: "ml", Name: "train", UID: "train"}, "web": {Namespace: "ml", Name: "web", UID: "web"}}
}

func TestAPodIsWarnedOfOnlyIfItsGPUStaysUnlisted(t *testing.T) {
	ref := model.ContainerRef{Namespace: "ml", Pod: "train", Container: "main"}
	for name, test := range map[string]struct {
		snapshot model.Snapshot
		kubelet  model.SourceState
		want     int
	}{
		"unlisted":            {model.Snapshot{}, model.SourceOK, 2},
		"a holder":            {model.Snapshot{GPUs: []model.GPU{{Holders: []model.Holder{{ContainerRef: ref}}}}}, model.SourceOK, 0},
		"listed, unresolved":  {model.Snapshot{Unresolved: []model.Claim{{Container: ref}}}, model.SourceOK, 0},
		"the kubelet is down": {model.Snapshot{}, model.SourceDown, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			test.snapshot.Sources = map[model.SourceName]model.SourceStatus{model.PodResources: {State: test.kubelet}, model.Kubernetes: {State: model.SourceOK}}
			began, warnings := time.Now(), 0
			writer := UnlistedClaims{cluster: oneDRAPod{}, log: slog.New(slog.DiscardHandler), record: func(event Event) {
				warnings++
				if time.Since(began) < listingGrace || event.Reason != api.ReasonClaimUnlisted || event.Pod.Name != "train" {
					t.Errorf("%s: after %v, got %+v", name, time.Since(began), event)
				}
			}}
			for ; time.Since(began) < time.Hour; time.Sleep(10 * time.Second) {
				writer.Write(t.Context(), &test.snapshot)
			}
			if warnings != test.want {
				t.Errorf("%s: %d warnings in an hour, want %d", name, warnings, test.want)
			}
		})
	}
}
