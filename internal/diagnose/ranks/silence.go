package ranks

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// bySilence names the one rank, or the one pod, that did not wait when all the others did.
// It needs every rank's word: the one that is unaccounted for may be what a silent one waits for.
func (w *world) bySilence() Outcome {
	waiters := w.processes(waiting)
	if len(waiters) == 0 {
		if slices.ContainsFunc(w.members, (*member).hasWaiters) {
			return undecided("The logs do not say which of a pod's ranks waited.")
		}
		return Outcome{}
	}
	quiet := slices.DeleteFunc(w.processes(silent, unclear, told, stuck, died), func(p process) bool { return p.hasJoined(waiters) })
	doubts := slices.Clone(w.gaps)
	for _, p := range quiet[:min(len(quiet), mostPerPod)] { // with more, no one pod has them all
		if doubt := w.doubtAbout(p, waiters); doubt != "" && !slices.Contains(doubts, doubt) {
			doubts = append(doubts, doubt)
		}
		if len(doubts) == mostListed {
			break
		}
	}
	suspects := commonSuspect(quiet)
	switch {
	case len(doubts) > 0:
		return undecided("Silence proves nothing here: " + strings.Join(doubts, "; ") + ".")
	case len(quiet) == 0 && inOneCollective(waiters):
		return Outcome{Kind: AllJoined}
	case len(quiet) == 0:
		return undecided("Every rank waited, so none stands out.")
	case suspects == nil, len(quiet) > 1 && quiet[0].hasWaiters():
		return undecided(fmt.Sprintf("%d ranks logged no such error, and all but one may only be waiting elsewhere: %s.", len(quiet), list(quiet)))
	case w.mayAllHaveJoined(waiters):
		return undecided("The ranks that waited may be a whole group, which waited for nobody outside it.")
	case w.hasVanished(quiet[0].member):
		return Outcome{Died, suspects, []string{"Pod " + quiet[0].Name + " went before any of those, with no such error."}}
	}
	return Outcome{NeverJoined, suspects, []string{describeQuiet(quiet)}}
}

func undecided(why string) Outcome { return Outcome{Kind: Undecided, Evidence: []string{why}} }

func describeQuiet(quiet []process) string {
	switch p := quiet[0]; {
	case len(quiet) > 1:
		return fmt.Sprintf("None of the %d ranks of pod %s logged such an error.", len(quiet), p.Name)
	case p.stance == told:
		return fmt.Sprintf("Only %s had no timeout of its own. In the default group, it had enqueued collective %d and completed %d.", p, p.enqueued, p.completed)
	case p.stance == stuck:
		return fmt.Sprintf("Only %s had no timeout, and its log says: %s", p, p.line)
	default:
		return fmt.Sprintf("Only %s logged no such error.", p)
	}
}

func (c call) isInDefaultGroup() bool {
	return c.group == "0" || strings.Contains(c.group, "(default_pg)")
}

// defaultCollective returns the collective of the default group in which all the waiters are, if there is one.
func defaultCollective(waiters []process) (sequence model.Optional[int]) {
	if inOneCollective(waiters) && slices.ContainsFunc(waiters, func(p process) bool { return p.call.isInDefaultGroup() }) {
		sequence = waiters[0].call.sequence
	}
	return sequence
}

// hasJoined reports whether the counters of a rank that was told show it in a collective, or past the one that hangs.
func (p process) hasJoined(waiters []process) bool {
	if p.stance != told {
		return false
	}
	sequence := defaultCollective(waiters)
	return p.enqueued > p.completed || sequence.Known && p.enqueued >= sequence.Value
}

// doubtAbout says why a rank may have waited like the others, though its log does not show it.
func (w *world) doubtAbout(p process, waiters []process) string {
	if doubt := w.doubtAboutLog(p.member); doubt != "" {
		return doubt
	}
	switch {
	case p.stance == unclear, p.stance == died:
		return fmt.Sprintf("%s has an error that says neither that it waited nor that it did not", p)
	case w.cameLater(p.member):
		return "pod " + p.Name + " started after the others, and may have replaced one"
	case p.stance == stuck, p.stance == told && defaultCollective(waiters).Known, w.hasVanished(p.member):
		return ""
	case !slices.ContainsFunc(waiters, func(waiter process) bool { return waiter.hasTimedOut }),
		slices.ContainsFunc(w.members, func(m *member) bool { return len(m.unanswered) > 0 }):
		return "errors ended the other ranks' wait, so the rest need not have timed out yet"
	case len(w.members) == 1 && p.Processes == 0 && p.local == w.perPod-1 && p.said[p.first+p.local] == nil:
		return fmt.Sprintf("nothing shows that there is a rank %d", p.local)
	case w.hadNoTime(p.member, waiters):
		return "pod " + p.Name + " had too little time to log a timeout"
	}
	return ""
}

// doubtAboutLog says why a log may lack a rank's error.
func (w *world) doubtAboutLog(m *member) string {
	lastLine := m.Log[strings.LastIndexByte(m.Log, '\n')+1:]
	isProgressBar := strings.Contains(lastLine, "\r")
	switch {
	case !m.HasLog:
		return "the log of pod " + m.Name + " was not read"
	case lastLine != "" && !isProgressBar && !w.lacksLastNewlines():
		return "the log of pod " + m.Name + " is cut off"
	case m.startsInTraceback, m.hasWaiters() && m.linesBefore == 0 && (m.IsTail || m.first == 0 || w.printsAsItWorks()):
		return "the log of pod " + m.Name + " begins in the middle of its errors"
	case m.hasNoOutput() && !w.outlivesWaiters(m) && (m.first <= 0 || w.printsAsItWorks()):
		return "the log of pod " + m.Name + " has nothing from its ranks, and may have been rotated"
	case !m.has(told, stuck, waiting) && w.mayBeginTooLate(m):
		return "the log of pod " + m.Name + " may begin after the timeouts"
	case m.State == Failed && !m.has(told, stuck, waiting) && m.stopped == 0: // torchrun exits with 1 when it is stopped
		return "pod " + m.Name + " failed, and its log does not say why"
	}
	return ""
}

// lacksLastNewlines reports whether several logs, and all, end without a newline, as when a script has saved them so.
func (w *world) lacksLastNewlines() bool {
	written := slices.DeleteFunc(slices.Clone(w.members), func(m *member) bool { return m.Log == "" })
	return len(written) > 2 && !slices.ContainsFunc(written, func(m *member) bool { return strings.HasSuffix(m.Log, "\n") })
}

func (m *member) hasNoOutput() bool {
	return strings.TrimSpace(m.Log) == "" || m.hasLauncher() && m.linesBefore == 0 && !m.has(told, stuck, died, waiting)
}

// hasVanished reports whether a pod's ranks went before those that waited, by the clock or by their errors.
func (w *world) hasVanished(m *member) bool {
	isIt := func(address string) bool { return slices.Contains(m.Addresses, address) && w.at(address) == m }
	hasHungUp := slices.ContainsFunc(w.members, func(other *member) bool { return slices.ContainsFunc(other.hungUp, isIt) })
	hadTimeouts := slices.ContainsFunc(w.processes(waiting), func(p process) bool { return p.hasTimedOut })
	return w.leftFirst(m) || hasHungUp && !hadTimeouts && !m.hasWaiters() && !m.hasLauncher()
}

// mayBeginTooLate reports whether rotation, or later output, may have pushed an error out of a log.
func (w *world) mayBeginTooLate(m *member) bool {
	followsTimeout := func(p process) bool {
		return m.beginsAt.Known && p.at.Known && lead(m.beginsAt.Value, p.at.Value) >= 0 && lead(m.beginsAt.Value, p.at.Value) < time.Hour
	}
	isAsLong := func(other *member) bool { return other.IsTail && other.hasWaiters() }
	return slices.ContainsFunc(w.processes(waiting), followsTimeout) || m.IsTail && !w.outlivesWaiters(m) && !slices.ContainsFunc(w.members, isAsLong)
}

const day = 24 * time.Hour

// lead returns how long after one time of day another is, the nearer way round the clock.
func lead(later, earlier time.Duration) time.Duration { return (later-earlier+day+day/2)%day - day/2 }

// printsAsItWorks reports whether the job prints enough to have its logs rotated. Often only rank 0 prints anything.
func (w *world) printsAsItWorks() bool {
	return slices.ContainsFunc(w.members, func(m *member) bool {
		return m.hasWaiters() && m.linesBefore > 0 && (m.first != 0 || len(w.members) == 2)
	})
}

// outlivesWaiters reports whether a pod has run on long after each one that waited has ended, which a timeout would not let it.
func (w *world) outlivesWaiters(m *member) bool {
	return m.State == Running && !slices.ContainsFunc(w.members, func(other *member) bool {
		return other.hasWaiters() && (other.State == Running || !w.Now.IsZero() && w.Now.Sub(other.End) < skewInGroup)
	})
}

func (w *world) cameLater(m *member) bool {
	return !slices.ContainsFunc(w.members, func(other *member) bool { return other.hasWaiters() && m.startedWith(other) })
}

// startedWith reports whether a pod was there about as soon as another.
func (m *member) startedWith(other *member) bool { return m.Since.Sub(other.Since) <= 30*time.Second }

// Each rank's timeout runs from its own call. Within a group those are close together, and in
// different groups up to a training step apart.
const (
	skewInGroup      = 5 * time.Second
	skewAcrossGroups = time.Minute
)

// hadNoTime reports whether a pod's ranks were stopped, or its log read, so soon after the others'
// timeouts that theirs may have been about to come. Logs are taken to be in UTC, as in most containers.
func (w *world) hadNoTime(m *member, waiters []process) bool {
	until, isByLauncher := m.stoppedAt, m.stopped > 0 && m.hasWaiters()
	switch {
	case isByLauncher && !slices.ContainsFunc(waiters, func(p process) bool { return p.call.sequence.Known }):
		return false // Gloo fails every call that waits as soon as one rank has gone
	case isByLauncher && (!until.Known || !waiters[0].at.Known):
		return true
	case isByLauncher:
	case m.State != Running:
		until = model.Some(m.End.Sub(m.End.Truncate(day)))
	case !w.Now.IsZero():
		until = model.Some(w.Now.Sub(w.Now.Truncate(day)))
	}
	skew := skewInGroup
	if !inOneCollective(waiters) {
		skew = skewAcrossGroups
	}
	return until.Known && slices.ContainsFunc(waiters, func(p process) bool {
		left := lead(until.Value, p.at.Value)
		return p.at.Known && left <= skew && left > -skewAcrossGroups
	})
}

// mayAllHaveJoined reports whether the ranks that wait in some group may be all its members.
// A log does not give a group's size, but groups divide the world evenly.
func (w *world) mayAllHaveJoined(waiters []process) bool {
	groups := map[string]map[int]bool{}
	for _, p := range waiters {
		rank := p.first + p.local
		if p.call.groupRank.Known {
			rank = p.call.groupRank.Value
		}
		if groups[p.call.group] == nil {
			groups[p.call.group] = map[int]bool{}
		}
		groups[p.call.group][rank] = true
	}
	for name, members := range groups {
		isWorld := w.SpansPods && (call{group: name}.isInDefaultGroup() || name == "" && len(groups) == 1)
		hasNoHole := slices.Max(slices.Collect(maps.Keys(members))) == len(members)-1
		if !isWorld && hasNoHole && len(members) > 1 && w.size()%len(members) == 0 {
			return true
		}
	}
	return false
}
