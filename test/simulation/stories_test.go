package simulation

import (
	"cmp"
	"flag"
	"fmt"
	"maps"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/gpuwitness/gpuwitness/test/simulation/world"
)

var (
	stories   = flag.Uint64("stories", 3000, "how many stories to play")
	firstSeed = flag.Uint64("seed", 1, "the seed of the first story")
	mostWrong = flag.Int("most-wrong", 1, "how many wrong stories to tell before giving up")
)

// mostSpared keeps an agent that fails nobody from passing, whatever excuses the model may come to accept.
const mostSpared = 0.30

// A tally sums up the results of stories.
type tally struct {
	stories uint64

	mu                sync.Mutex
	failed            int
	spared            map[world.Excuse]int
	wrong             []world.Story
	untold            int
	untoldWithoutNVML int
}

func (t *tally) add(story world.Story, result world.Result) (goesOn bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if result.Wrong != "" {
		t.wrong = append(t.wrong, story)
	}
	t.failed += result.Failed
	for _, excuse := range result.Spared {
		t.spared[excuse]++
	}
	if story.NVML {
		t.untold += result.Untellable
	} else {
		t.untoldWithoutNVML += result.Untellable
	}
	return len(t.wrong) < *mostWrong
}

// A player plays a story to some agent.
type player func(story world.Story, narrate bool) world.Result

func play(story world.Story, narrate bool) world.Result {
	return world.Play(story, &agent{willRestart: story.RestartsAgent()}, narrate)
}

func TestStories(t *testing.T) {
	sum := playAll(t, *stories, world.NewStory, play)
	if share := sum.report(t); share > mostSpared && !t.Failed() && *stories >= 1000 {
		t.Errorf("%.1f%% of the runs that lost their work were spared", 100*share)
	}
}

// A restless agent has its sources look often at all times.
type restless struct{ *agent }

func (restless) IsCalm() bool { return false }

func TestLookingSeldomSparesNoMore(t *testing.T) {
	count := max(*stories/5, 1)
	leisurely := func(seed uint64) world.Story { return world.NewStory(seed).Leisurely() }
	seldom := playAll(t, count, leisurely, play)
	often := playAll(t, count, leisurely, func(story world.Story, narrate bool) world.Result {
		return world.Play(story, restless{&agent{willRestart: story.RestartsAgent()}}, narrate)
	})
	// The two throw their dice in another order, so a few stories end otherwise by chance.
	const chance = 0.01
	if calm, alert := seldom.report(t), often.report(t); calm > alert+chance && count >= 500 {
		t.Errorf("%.1f%% were spared, and %.1f%% by an agent that is never calm", 100*calm, 100*alert)
	}
}

func playAll(t *testing.T, count uint64, storyOf func(seed uint64) world.Story, play player) *tally {
	t.Helper()
	defer debug.SetGCPercent(debug.SetGCPercent(400)) // the heap is tiny, and all garbage
	sum := &tally{stories: count, spared: map[world.Excuse]int{}}
	var played atomic.Uint64
	var players sync.WaitGroup
	for range runtime.GOMAXPROCS(0) {
		players.Go(func() {
			for i := played.Add(1); i <= count; i = played.Add(1) {
				if story := storyOf(*firstSeed + i - 1); !sum.add(story, play(story, false)) {
					return
				}
			}
		})
	}
	players.Wait()
	for _, story := range sum.wrong {
		t.Error(tell(story, play))
	}
	return sum
}

// tell shrinks a story that went wrong, and narrates what is left.
func tell(story world.Story, play player) string {
	kindOf := func(story world.Story) string {
		kind, _, _ := strings.Cut(play(story, false).Wrong, ":")
		return kind
	}
	kind := kindOf(story)
	result := play(story.Shrink(func(shorter world.Story) bool { return kindOf(shorter) == kind }), true)
	return fmt.Sprintf("%s\nTo repeat it, run this test with -seed %d -stories 1\n%s", result.Wrong, story.Seed, strings.Join(result.Narrative, "\n"))
}

func (t *tally) report(tb testing.TB) (shareSpared float64) {
	tb.Helper()
	lost := t.failed
	for _, count := range t.spared {
		lost += count
	}
	share := func(count int) float64 { return float64(count) / float64(max(lost, 1)) }
	tb.Logf("%d stories from seed %d: %d runs lost their work and lived on", t.stories, *firstSeed, lost)
	tb.Logf("%6.2f%% were failed", 100*share(t.failed))
	for _, excuse := range slices.SortedFunc(maps.Keys(t.spared), func(a, b world.Excuse) int { return cmp.Compare(t.spared[b], t.spared[a]) }) {
		tb.Logf("%6.2f%% were spared: %s", 100*share(t.spared[excuse]), excuse)
	}
	tb.Logf("%d holders were failed for an outsider that came and went between two readings, and %d with NVML off, where there are none", t.untold, t.untoldWithoutNVML)
	return 1 - share(t.failed)
}

// Each of these takes about a million stories to find. A change to the model gives the seeds other stories.
func TestRareStories(t *testing.T) {
	for seed, trap := range map[uint64]string{
		342786: "a process comes to the GPU just after a fault took it",
		537214: "a contained error follows DCGM's echo of an uncontained one",
		883973: "a slow call follows a fault that asked for a reset",
		908154: "a slow call follows the reset of a hung GPU",
		16342:  "a GPU hangs some time after a slow call, and that line is lost",
		628646: "a line names a process before NVML has listed the MIG instances",
	} {
		if story := world.NewStory(seed); play(story, false).Wrong != "" {
			t.Errorf("%s: %s", trap, tell(story, play))
		}
	}
}

func TestAStoryIsTheSameEachTime(t *testing.T) {
	for seed := range uint64(50) {
		story := world.NewStory(seed)
		if first, second := play(story, true), play(story, true); !slices.Equal(first.Narrative, second.Narrative) {
			t.Errorf("seed %d gives two stories", seed)
		}
	}
}
