package ranks

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
)

// mostPerPod bounds the ranks of one pod.
const mostPerPod = 256

// manyLines after an error show that the work went on.
const manyLines = 100

// A world is a job with each rank in its place.
type world struct {
	Job
	members []*member
	// perPod is how many ranks each pod has. A launcher gives a pod a block of consecutive ones.
	perPod int
	// gaps says why some ranks are not accounted for.
	gaps []string
}

// A member is a pod, and what its ranks said.
type member struct {
	Pod
	*transcript
	// first is its lowest rank, or Unknown.
	first int
	// ranks is by local rank.
	ranks []testimony
}

// A process is one rank.
type process struct {
	*member
	local int
	testimony
}

func newWorld(job Job) *world {
	w := &world{Job: job}
	hasMovedOn := false
	isRoleRank := slices.ContainsFunc(job.Pods, func(pod Pod) bool { return signedTwice.MatchString(pod.Log) })
	for _, pod := range job.Pods {
		m := newMember(pod, isRoleRank)
		w.members, hasMovedOn = append(w.members, m), hasMovedOn || m.hasMovedOn()
	}
	w.dropEarlierAttempts()
	if hasMovedOn {
		for _, m := range w.members {
			m.transcript = readTranscript("")
		}
	}
	if w.place() {
		w.placeTheRest()
	} else {
		w.perPod = 1
		w.gaps = append(w.gaps, "the ranks in the logs do not fit together as one job")
	}
	size := w.Size
	for _, m := range w.members {
		m.assign(w.perPod, len(w.gaps) == 0)
		size = max(size, m.Index+1, m.first/w.perPod+1)
	}
	if size > len(w.members) {
		w.gaps = append(w.gaps, fmt.Sprintf("only %d of the job's %d pods are there", len(w.members), size))
	}
	return w
}

func newMember(pod Pod, isRoleRank bool) *member {
	firstStamp := timeIn(stamp.FindString(pod.Log))
	pod.Log = withoutPrefixes(pod.Log, isRoleRank)
	m := &member{Pod: pod, transcript: readTranscript(pod.Log), first: Unknown}
	m.beginsAt = cmp.Or(firstStamp, m.beginsAt)
	return m
}

// dropEarlierAttempts leaves out the pods that were over before one that waited began.
// A Job that fails deletes the pods that still run, and keeps their forerunners.
func (w *world) dropEarlierAttempts() {
	var began time.Time
	for _, m := range w.members {
		if m.hasWaiters() && m.Since.After(began) {
			began = m.Since
		}
	}
	w.Size = max(w.Size, len(w.members))
	w.members = slices.DeleteFunc(w.members, func(m *member) bool { return !m.End.IsZero() && m.End.Before(began) })
}

// hasMovedOn reports whether a pod has long been at work again since its errors, as after a restart by its launcher.
func (m *member) hasMovedOn() bool {
	return m.State == Running && m.has(died, waiting) && m.linesAfter > manyLines
}

func (m *member) signedRanks() []int {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(m.said)), func(rank int) bool { return rank == Unknown })
}

// place finds how many ranks a pod has, and the blocks of the pods that name any.
func (w *world) place() bool {
	var declared, gpus, seen int
	for _, m := range w.members {
		declared, gpus = max(declared, m.Processes), max(gpus, m.GPUCount)
		if signed := m.signedRanks(); len(signed) > 0 {
			seen = max(seen, signed[len(signed)-1]-signed[0]+1)
		}
		if m.failedLocal.Known {
			seen = max(seen, m.failedLocal.Value+1)
		}
	}
	for _, perPod := range []int{declared, gpus, max(seen, 1)} {
		if w.perPod = perPod; perPod >= max(seen, 1) && perPod <= mostPerPod && w.fits() {
			return true
		}
	}
	for _, m := range w.members {
		m.first = Unknown
	}
	return false
}

// fits places each pod, and reports whether each has a block of its own.
func (w *world) fits() bool {
	isTaken := map[int]bool{}
	for _, m := range w.members {
		signed := m.signedRanks()
		if len(signed) == 0 {
			continue
		}
		m.first = signed[0] / w.perPod * w.perPod
		if isTaken[m.first] || signed[len(signed)-1] >= m.first+w.perPod {
			return false
		}
		isTaken[m.first] = true
	}
	return true
}

// placeTheRest places the pods that name no rank. An elastic rendezvous need not follow the
// pods' indexes, and a script can start torchrun with one.
func (w *world) placeTheRest() {
	var unplaced []*member
	followsIndex, isTaken := !w.IsElastic, map[int]bool{}
	for _, m := range w.members {
		followsIndex = followsIndex && !m.hasLauncher()
		if m.first == Unknown {
			unplaced = append(unplaced, m)
		} else {
			followsIndex, isTaken[m.first] = followsIndex && m.first == m.Index*w.perPod, true
		}
	}
	for _, m := range unplaced {
		switch {
		case followsIndex && m.Index != Unknown:
			m.first = m.Index * w.perPod
		case len(unplaced) == 1 && w.Size <= len(w.members):
			for m.first = 0; isTaken[m.first]; {
				m.first += w.perPod
			}
		}
	}
}

// assign gives each local rank its testimony.
func (m *member) assign(perPod int, isPlaced bool) {
	m.ranks = make([]testimony, perPod)
	for _, rank := range m.signedRanks() {
		if isPlaced {
			m.ranks[rank-m.first] = *m.said[rank]
		} else if m.said[rank].stance > m.ranks[0].stance {
			m.ranks[0] = *m.said[rank]
		}
	}
	m.assignUnsigned()
	for _, rank := range m.mentioned {
		if local := rank - m.first; isPlaced && local >= 0 && local < perPod {
			m.ranks[local].stance = max(m.ranks[local].stance, unclear)
		}
	}
	if local := m.failedLocal; local.Known && local.Value < perPod && m.ranks[local.Value].stance < told {
		if m.ranks[local.Value].stance == silent {
			m.ranks[local.Value].stance = unclear
		}
		// SIGILL, SIGBUS, SIGFPE, SIGKILL and SIGSEGV. The watchdog ends a rank with SIGABRT.
		if slices.Contains([]int{-4, -7, -8, -9, -11}, m.failedCode) && !m.startsInTraceback {
			m.ranks[local.Value] = testimony{stance: died, line: m.failedLine}
		}
	}
}

// assignUnsigned finds a rank for the lines that name none.
func (m *member) assignUnsigned() {
	unsigned := *cmp.Or(m.said[Unknown], &testimony{})
	wasStopped := m.stopped > 0 && !m.failedLocal.Known // torchrun then exits with 1
	switch {
	case unsigned.stance == died && (m.State != Failed || wasStopped): // it was caught, or it was a helper thread's
		unsigned.stance = silent
	case unsigned.stance != waiting && m.linesAfter > manyLines:
		unsigned.stance = silent
	}
	switch {
	case len(m.ranks) == 1:
		if m.ranks[0].stance < told && unsigned.stance > m.ranks[0].stance {
			m.ranks[0] = unsigned
		}
	case !slices.ContainsFunc(m.ranks, func(said testimony) bool { return said.stance >= died }) && unsigned.stance != silent:
		for i := range m.ranks {
			m.ranks[i].stance = max(m.ranks[i].stance, unclear)
		}
	}
}

// processes returns the ranks that have one of the stances.
func (w *world) processes(stances ...stance) (found []process) {
	for _, m := range w.members {
		for local, said := range m.ranks {
			if slices.Contains(stances, said.stance) {
				found = append(found, process{m, local, said})
			}
		}
	}
	return found
}

func (w *world) size() int { return len(w.members) * w.perPod }

// hasWaiters reports whether any rank of the pod waited for another.
func (m *member) hasWaiters() bool { return m.has(waiting) }

// suspect names a local rank, or with Unknown the pod. It takes a local rank to use the GPU of the same number.
func (m *member) suspect(local int) finding.Suspect {
	suspect := finding.Suspect{Pod: m.Name, Node: m.Node}
	if len(m.ranks) == 1 {
		local = 0
	}
	if local != Unknown && m.first != Unknown {
		suspect.Rank = new(m.first + local)
	}
	if local != Unknown && len(m.GPUs) == len(m.ranks) {
		suspect.GPU = m.GPUs[local].UUID
	}
	return suspect
}

// commonSuspect names one rank, or the pod that has all of several.
func commonSuspect(candidates []process) []finding.Suspect {
	switch {
	case len(candidates) == 1:
		return []finding.Suspect{candidates[0].suspect(candidates[0].local)}
	case len(candidates) > 1 && !slices.ContainsFunc(candidates, func(p process) bool { return p.member != candidates[0].member }):
		return []finding.Suspect{candidates[0].suspect(Unknown)}
	}
	return nil
}

func (p process) String() string {
	if p.first == Unknown {
		return "a rank of pod " + p.Name
	}
	return fmt.Sprintf("rank %d (pod %s)", p.first+p.local, p.Name)
}

// at returns the one pod that has an address or a host name. Pods on the host's network share theirs.
func (w *world) at(address string) (owner *member) {
	host, _, _ := strings.Cut(address, ".")
	for _, m := range w.members {
		if slices.Contains(m.Addresses, address) || slices.Contains(m.Addresses, host) {
			if owner != nil {
				return nil
			}
			owner = m
		}
	}
	return owner
}
