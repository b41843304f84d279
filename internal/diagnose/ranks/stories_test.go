package ranks

import (
	"flag"
	"testing"
)

var (
	stories   = flag.Uint64("stories", 1500, "how many generated jobs to try")
	firstSeed = flag.Uint64("seed", 1, "the seed of the first job")
)

func TestNoInnocentRankIsEverNamed(t *testing.T) {
	type kind struct {
		fault
		isDamaged bool
	}
	tried, named := map[kind]int{}, map[kind]int{}
	smallest, largest, wrong := 512, 0, 0
	for seed := *firstSeed; seed < *firstSeed+*stories && wrong < 3; seed++ {
		s := newStory(seed)
		job, culprit := s.job()
		outcome := Find(job)
		smallest, largest = min(smallest, s.size()), max(largest, s.size())
		tried[kind{s.fault, s.isDamaged}]++
		if len(outcome.Suspects) > 0 {
			named[kind{s.fault, s.isDamaged}]++
		}
		for _, suspect := range outcome.Suspects {
			// A dead link is the fault of no one rank of its pod.
			if suspect.Pod == culprit && (suspect.Rank == nil || *suspect.Rank == s.culprit || s.fault == losesLink) {
				continue
			}
			wrong++
			t.Errorf("seed %d: %s (rank %d, in %s of %d pods with %d ranks each, release %d, tensor groups of %d), and it names %s: %q",
				seed, s.fault, s.culprit, culprit, s.pods, s.perPod, s.release, s.tensor, suspect.Pod, outcome.Evidence)
			for _, pod := range job.Pods {
				if pod.Name == suspect.Pod || pod.Name == culprit {
					t.Logf("%s, in state %d until %s (now is %s):\n%s", pod.Name, pod.State, pod.End, job.Now, pod.Log)
				}
			}
			break
		}
	}
	t.Logf("%d jobs of %d to %d ranks", *stories, smallest, largest)
	// Naming nobody would never be wrong, so each fault has a floor, in percent.
	floors := map[fault]int{hangs: 45, raises: 85, isKilled: 85, mismatches: 35, losesLink: 5}
	for _, f := range faults {
		share := func(isDamaged bool) int { return 100 * named[kind{f, isDamaged}] / max(tried[kind{f, isDamaged}], 1) }
		t.Logf("%-32s named in %3d%% with whole logs, and %3d%% with damaged ones", f, share(false), share(true))
		if share(false) < floors[f] {
			t.Errorf("%s: the culprit is named in %d%%, want at least %d%%", f, share(false), floors[f])
		}
	}
}
