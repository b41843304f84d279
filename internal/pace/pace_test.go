package pace

import (
	"testing"
	"testing/synctest"
	"time"
)

// never is a period that no test outlasts, whenever the machine was booted.
const never = 100 * 365 * 24 * time.Hour

func TestAWaitEndsAtOnceWhenThePaceChanges(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var p Pace
		p.Set(true)
		isWaiting := true
		go func() {
			p.Wait(t.Context(), Periods{Alert: never, Calm: never}, nil)
			isWaiting = false
		}()
		synctest.Wait()
		p.Set(true)
		if synctest.Wait(); !isWaiting {
			t.Fatal("the wait ended though nothing changed")
		}
		p.Set(false)
		if synctest.Wait(); isWaiting {
			t.Error("the wait goes on")
		}
	})
}

func TestAWaitTakesThePeriodOfItsPace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		calm := new(Pace)
		calm.Set(true)
		began := time.Now()
		(*Pace)(nil).Wait(t.Context(), Periods{Alert: time.Second, Calm: never}, nil)
		calm.Wait(t.Context(), Periods{Alert: never, Calm: time.Second}, nil)
		if waited := time.Since(began); waited == 0 || waited > 2*time.Second {
			t.Errorf("two waits of up to a second took %v", waited)
		}
	})
}
