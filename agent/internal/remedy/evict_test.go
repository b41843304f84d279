package remedy

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

var (
	errDisruption = apierrors.NewTooManyRequests("a disruption budget", 0)
	errTimeout    = errors.New("timeout")
)

// startWithHitJobs starts a node on which a fault has hit these pods. Each has its own Job, and asks to be evicted.
func (f *fleet) startWithHitJobs(node, pods string) *member {
	m := f.start(node, onlyEvict, twoGPUs(model.Healthy))
	m.change(func() {
		for _, letter := range pods {
			pod := m.pods[string(letter)]
			pod.Owner, pod.Policy.OnFault = model.Owner{APIVersion: "batch/v1", Kind: "Job", Name: "train-" + pod.Name}, api.OnFaultEvict
			m.pods[pod.UID] = pod
		}
		m.hit = pods
	})
	return m
}

// allowing is a disruption budget. As in pkg/registry/core/pod/storage/eviction.go, a dry run takes nothing from it.
func allowing(disruptions int) func(isDryRun bool) error {
	return func(isDryRun bool) error {
		if disruptions == 0 {
			return errDisruption
		}
		if !isDryRun {
			disruptions--
		}
		return nil
	}
}

func TestAJobsPodExpiresOnlyWhenItsEvictionWouldPassAndBeforeIt(t *testing.T) {
	forbidden := apierrors.NewForbidden(corev1.Resource("pods"), "a", errors.New("no"))
	for name, test := range map[string]struct {
		expireError error
		soon, later []string
	}{
		"it may":             {nil, []string{"expire a", "evict n0 a"}, []string{"expire a", "evict n0 a"}},
		"it has no right":    {forbidden, []string{"evict n0 a"}, []string{"evict n0 a"}},
		"the patch is stuck": {errTimeout, nil, []string{"evict n0 a"}},
	} {
		inFleet(t, 1, func(f *fleet) {
			f.evictError, f.expireError = errDisruption, test.expireError
			f.startWithHitJobs("n0", "a")
			wantWrites := func(wait time.Duration, want []string) {
				f.wantLater(wait)
				f.locked(func() {
					got := slices.DeleteFunc(slices.Clone(f.writes), func(write string) bool { return write == "lease" || write == "release" })
					if !slices.Equal(got, want) {
						f.t.Errorf("%s: after %s more it has written %q, want %q", name, wait, got, want)
					}
					f.evictError = nil
				})
			}
			wantWrites(2*time.Second, nil)
			wantWrites(watch.ExpiryWait-time.Second, test.soon)
			wantWrites(ages, test.later)
			if warned := f.told(api.ReasonRemedyRefused, "Job/train-a counts it as a success") > 0; warned != (test.expireError != nil) {
				f.t.Errorf("%s: warned is %t", name, warned)
			}
		})
	}
}

func TestRacingAgentsExpireNoMorePodsThanADisruptionBudgetAllows(t *testing.T) {
	const nodes = 8
	for seed := range uint64(4) {
		for _, allowed := range []int{1, 3, nodes} {
			synctest.Test(t, func(t *testing.T) {
				f := newFleet(t, seed, nodes)
				f.admit = allowing(allowed)
				for i := range nodes {
					f.startWithHitJobs(fmt.Sprint("n", i), "a")
				}
				// Jitter can cost an agent its turn so often that it says so, but never this soon.
				time.Sleep(15 * time.Second)
				early := f.told(api.ReasonRemedyRefused, "")
				time.Sleep(5 * time.Minute)
				f.want(fmt.Sprint("deadlines with seed ", seed), f.wrote("expire"), allowed)
				f.want("evictions", f.wrote("evict"), allowed)
				if allowed == nodes {
					f.want("early refusals", early, 0)
					f.want("refusals", f.told(api.ReasonRemedyRefused, ""), f.told(api.ReasonRemedyRefused, "another's turn"))
					f.locked(func() { f.want("Leases left", len(f.leases), 0) })
				}
			})
		}
	}
}

func TestAPodWhoseEvictionFailsAfterItsDeadlineStillCountsAgainstItsBudget(t *testing.T) {
	inFleet(t, 1, func(f *fleet) {
		budget, back := allowing(1), time.Now().Add(10*time.Second)
		f.admit = func(isDryRun bool) error {
			if !isDryRun && time.Now().Before(back) {
				return errTimeout
			}
			return budget(isDryRun)
		}
		f.startWithHitJobs("n0", "ab")
		time.Sleep(ages)
		f.want("evictions of the first", f.wrote("evict n0 a"), 1)
		f.want("deadlines of the second", f.wrote("expire b"), 0)
	})
}

func TestAnAgentThatDiesInItsTurnHoldsUpOthersOnlyForAWhile(t *testing.T) {
	inFleet(t, 2, func(f *fleet) {
		f.expireError = errTimeout
		first := f.startWithHitJobs("n0", "a")
		time.Sleep(time.Second)
		first.stop()
		f.locked(func() { f.expireError = nil })
		f.startWithHitJobs("n1", "a")
		time.Sleep(10 * time.Second)
		f.want("Events of a short wait", f.told(api.ReasonRemedyRefused, "another's turn"), 0)
		time.Sleep(30 * time.Second)
		f.want("Events of a long wait", min(f.told(api.ReasonRemedyRefused, "another's turn"), 1), 1)
		f.want("early evictions", f.wrote("evict"), 0)
		time.Sleep(2 * time.Minute)
		f.want("evictions", f.wrote("evict n1 a"), 1)
	})
}

func TestAPodThatGetsNeitherADeadlineNorAnEvictionHoldsUpNoOther(t *testing.T) {
	inFleet(t, 2, func(f *fleet) {
		f.expireError = apierrors.NewForbidden(corev1.Resource("pods"), "a", errors.New("no"))
		f.admit = func(isDryRun bool) error { // as a webhook that lets dry runs by
			if isDryRun {
				return nil
			}
			return errors.New("denied")
		}
		f.startWithHitJobs("n0", "a")
		time.Sleep(time.Second)
		f.startWithHitJobs("n1", "b")
		time.Sleep(ages)
		f.want("attempts at the second", min(f.told(api.ReasonRemedyRefused, "evict pod team/b: denied"), 1), 1)
	})
}

func TestAJobsPodThatAsksIsEvictedEvenWithNoRightToLeases(t *testing.T) {
	inFleet(t, 1, func(f *fleet) {
		f.leaseError = apierrors.NewForbidden(corev1.Resource("leases"), "", errors.New("no"))
		f.startWithHitJobs("n0", "a")
		time.Sleep(time.Second)
		f.want("deadlines", f.wrote("expire a"), 1)
		f.want("evictions", f.wrote("evict n0 a"), 1)
	})
}

func TestTimeSpentOnADisruptionBudgetIsNotTakenFromTheWaitForTheDeadline(t *testing.T) {
	inFleet(t, 1, func(f *fleet) {
		f.expireError = errTimeout
		f.startWithHitJobs("n0", "a")
		time.Sleep(time.Second)
		f.locked(func() { f.evictError = errDisruption })
		time.Sleep(ages)
		var lifted time.Time
		f.locked(func() {
			f.admit = func(isDryRun bool) error {
				if lifted.IsZero() {
					lifted = time.Now()
				}
				if waited := time.Since(lifted); !isDryRun && waited < watch.ExpiryWait {
					f.t.Errorf("it was evicted with no deadline after %s", waited)
				}
				return nil
			}
		})
		time.Sleep(ages)
		f.want("evictions", f.wrote("evict n0 a"), 1)
	})
}
