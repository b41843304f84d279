package ranks

import (
	"fmt"
	"maps"
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/ras"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// The rules here look at a job while it hangs, before any rank has given up.

// byReadings names the one GPU that idles while all the others spin. A healthy job
// looks like that for a moment too, so an agent must have seen it last.
func (w *world) byReadings() Outcome {
	if !slices.ContainsFunc(w.members, func(m *member) bool { return m.IsStalled }) {
		return Outcome{}
	}
	var idle []process
	spinning, isComplete := 0, len(w.gaps) == 0
	for _, m := range w.members {
		isComplete = isComplete && m.State == Running && len(m.GPUs) == w.perPod && !m.hasWaiters() && !w.cameLaterThanStall(m)
		for local, gpu := range m.GPUs {
			switch gpu.Activity {
			case model.Idle:
				idle = append(idle, process{member: m, local: local})
			case model.Spinning:
				spinning++
			}
		}
	}
	seen := fmt.Sprintf("Of %d ranks' GPUs, %d spin at full utilisation and near-idle power, as in a collective that waits, and %d are idle.", w.size(), spinning, len(idle))
	if suspects := commonSuspect(idle); isComplete && suspects != nil && spinning > 0 && spinning+len(idle) == w.size() {
		return Outcome{NeverJoined, suspects, []string{seen, "The idle ones: " + list(idle) + "."}}
	}
	return undecided(seen)
}

func (w *world) cameLaterThanStall(m *member) bool {
	return !slices.ContainsFunc(w.members, func(other *member) bool { return other.IsStalled && m.startedWith(other) })
}

// A standing is how the processes of one RAS report compare.
type standing struct {
	missing, behind, ahead map[ras.Process]ras.Rank
	present                map[ras.Process]bool
	// launched is the sum of all counts, which grows while anything moves.
	launched   int64
	isStarting bool
}

func standingOf(report ras.Report) standing {
	s := standing{missing: map[ras.Process]ras.Rank{}, behind: map[ras.Process]ras.Rank{}, ahead: map[ras.Process]ras.Rank{}, present: map[ras.Process]bool{}}
	for _, communicator := range report.Communicators {
		s.isStarting = s.isStarting || communicator.Size == 0
		// A process that answers is also missing from a communicator that it has left.
		for _, rank := range communicator.Missing {
			if rank.Status.Unresponsive || rank.Status.Dead {
				s.missing[rank.Process] = rank
			}
		}
		most := map[string]int64{}
		for _, rank := range communicator.Ranks {
			s.present[rank.Process], s.isStarting = true, s.isStarting || rank.Status.InitState != 0
			for kind, count := range rank.Launched {
				most[kind], s.launched = max(most[kind], count), s.launched+count
			}
		}
		var leaders []ras.Rank
		for _, rank := range communicator.Ranks {
			if maps.Equal(rank.Launched, most) {
				leaders = append(leaders, rank)
			} else {
				s.behind[rank.Process] = rank
			}
		}
		for _, rank := range leaders {
			if len(leaders) < len(communicator.Ranks) {
				s.ahead[rank.Process] = rank
			}
		}
	}
	// One that is ahead in another communicator only waits there.
	maps.DeleteFunc(s.behind, func(p ras.Process, _ ras.Rank) bool { _, waits := s.ahead[p]; return waits })
	return s
}

// IsUneven reports whether a report has ranks that are missing or behind. Only a later one can show whether that lasts.
func IsUneven(report ras.Report) bool {
	s := standingOf(report)
	return len(s.missing)+len(s.behind)+len(s.ahead) > 0
}

// byRAS names the one process that is missing or behind in two reports between which nothing moved.
func (w *world) byRAS() Outcome {
	if len(w.Reports) == 0 {
		return Outcome{}
	}
	last := w.Reports[len(w.Reports)-1]
	before, now := standingOf(w.Reports[0]), standingOf(last)
	switch {
	case now.isStarting || len(now.present) == 0:
		return Outcome{Evidence: []string{"NCCL is still setting up a communicator, so its report may be incomplete."}}
	case !IsUneven(last):
		return Outcome{Evidence: []string{fmt.Sprintf("NCCL says that all %d ranks answer, and have launched the same collectives.", len(now.present))}}
	case len(w.Reports) < 2 || before.launched != now.launched || !maps.Equal(before.present, now.present):
		return Outcome{Evidence: []string{"NCCL's ranks differ in their collectives, but were not seen to stand still."}}
	}
	odd, what := now.missing, "does not answer"
	if len(odd) == 0 {
		odd, what = now.behind, "has launched fewer collectives than the rest"
	}
	if len(odd) == 1 {
		for _, rank := range odd {
			if len(now.missing) == 0 && w.gpuOf(rank).Activity == model.Spinning {
				// Launches run ahead of a collective that hangs, until a rank reads a result, as rank 0 does to print the loss.
				return undecided(fmt.Sprintf("NCCL says that process %d at %s %s, but its GPU waits in one too.", rank.PID, rank.Host, what))
			}
			if suspect, ok := w.suspectAt(rank, last); ok {
				said := fmt.Sprintf("NCCL says that process %d at %s %s, and nothing moved between two reports.", rank.PID, rank.Host, what)
				return Outcome{NeverJoined, []finding.Suspect{suspect}, []string{said}}
			}
		}
	}
	return undecided(fmt.Sprintf("NCCL stands still, with %d processes that do not answer and %d that are behind. No one rank of this job stands out.", len(now.missing), len(now.behind)))
}

// suspectAt finds a process among the pods. Only a communicator of all the ranks has their global numbers.
func (w *world) suspectAt(odd ras.Rank, report ras.Report) (suspect finding.Suspect, ok bool) {
	var numbers []int
	for _, communicator := range report.Communicators {
		for _, rank := range slices.Concat(communicator.Ranks, communicator.Missing) {
			if rank.Process == odd.Process && communicator.Size == w.size() && !slices.Contains(numbers, rank.Rank) {
				numbers = append(numbers, rank.Rank)
			}
		}
	}
	m := w.at(odd.Host)
	if m == nil {
		return suspect, false
	}
	if suspect = m.suspect(Unknown); len(numbers) == 1 {
		suspect.Rank = &numbers[0]
	}
	suspect.GPU = w.gpuOf(odd).UUID
	return suspect, true
}

// gpuOf returns the zero GPU if a process's is not known.
func (w *world) gpuOf(rank ras.Rank) GPU {
	if m := w.at(rank.Host); m != nil && rank.Device >= 0 && rank.Device < len(m.GPUs) {
		return m.GPUs[rank.Device]
	}
	return GPU{}
}
