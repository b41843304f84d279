package sysfs

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

func TestALookThatHangsMakesTheSourceDownAndStartsNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, stop := context.WithCancel(t.Context())
		looks, firmware, states := 0, make(chan struct{}), make(chan model.SourceState, 10)
		look := func() Look {
			if looks++; looks == 3 {
				<-firmware
			}
			return Look{State: model.SourceOK}
		}
		go Poll(ctx, model.RDMA, look, func() { time.Sleep(time.Second) }, func(seen model.Observation) { states <- seen.(model.SourceStatus).State })
		time.Sleep(time.Hour)
		close(firmware)
		synctest.Wait()
		stop()
		time.Sleep(time.Second)
		synctest.Wait()
		close(states)
		var got []model.SourceState
		for state := range states {
			got = append(got, state)
		}
		if want := []model.SourceState{model.SourceOK, model.SourceDown, model.SourceOK}; !slices.Equal(got, want) || looks != 3 {
			t.Errorf("%d looks gave %v, want 3 and %v", looks, got, want)
		}
	})
}
