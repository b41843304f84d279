package ranks

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// The rules here go by what ranks said, and so can do without some of the logs.

// mostListed is how many ranks or pods one sentence names.
const mostListed = 4

func list(processes []process) string {
	return show.Some(show.Each(processes, process.String), mostListed)
}

// byDeath names a rank that failed for a reason of its own.
func (w *world) byDeath() Outcome {
	dead := w.processes(died)
	for _, m := range w.members {
		if m.State == Crashed && m.HasLog && !m.has(died, waiting) && !m.failedLocal.Known && w.leftFirst(m) {
			dead = append(dead, process{m, Unknown, testimony{}})
		}
	}
	if len(dead) == 0 {
		return Outcome{}
	}
	// The others may have been stopped before they could notice, so it is enough that there were others.
	hasPeers := w.size() > 1 && (w.SpansPods || dead[0].failedLocal.Known || len(dead[0].signedRanks()) > 0)
	if !hasPeers && len(w.processes(waiting)) == 0 {
		return Outcome{}
	}
	found := Outcome{Kind: Died, Suspects: commonSuspect(dead)}
	switch {
	case found.Suspects == nil && len(w.processes(waiting)) == 0:
		return Outcome{}
	case found.Suspects == nil:
		return Outcome{Kind: Undecided, Evidence: []string{"Ranks of several pods failed by themselves."}}
	}
	found.Evidence = []string{"Pod " + dead[0].Name + " crashed before any other pod ended."}
	if dead[0].line != "" {
		found.Evidence = []string{fmt.Sprintf("The log says of %s: %s", dead[0], dead[0].line)}
	}
	return found
}

// leftFirst reports whether a pod ended before each one that waited, and had not heard of their timeouts.
func (w *world) leftFirst(m *member) bool {
	return !m.End.IsZero() && !m.has(told) && !slices.ContainsFunc(w.members, func(other *member) bool {
		return other.hasWaiters() && other.State != Running && !other.End.After(m.End)
	})
}

// shape is what must be the same in all ranks' calls. It is empty for a send or a receive, and for a batch that may hold them.
func (c call) shape() string {
	switch c.operation {
	case "SEND", "RECV", "RECVANYSOURCE", "COALESCED":
		return ""
	case "ALLREDUCE", "BROADCAST", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE":
		return strings.TrimSpace(c.operation + " " + c.sizes)
	}
	return c.operation // its sizes may differ by rank
}

// inOneCollective reports whether ranks wait at the same place of one group, in which they have their global ranks.
func inOneCollective(waiters []process) bool {
	group := ""
	for _, p := range waiters {
		group = cmp.Or(group, p.call.group)
		isElsewhere := p.call.group != "" && p.call.group != group || p.call.sequence != waiters[0].call.sequence
		if isElsewhere || !p.call.sequence.Known || p.call.groupRank.Value != p.first+p.local {
			return false
		}
	}
	return len(waiters) > 0
}

// byMismatch names the ranks whose call differs from that of most of the job.
func (w *world) byMismatch() Outcome {
	callers := slices.DeleteFunc(w.processes(waiting), func(p process) bool { return p.call.shape() == "" })
	byShape := map[string][]process{}
	for _, p := range callers {
		byShape[p.call.shape()] = append(byShape[p.call.shape()], p)
	}
	if len(byShape) < 2 || !inOneCollective(callers) {
		return Outcome{}
	}
	shapes := slices.SortedFunc(maps.Keys(byShape), func(a, b string) int {
		return cmp.Or(cmp.Compare(len(byShape[b]), len(byShape[a])), strings.Compare(a, b))
	})
	found := Outcome{Kind: Mismatched}
	hasMajority := 2*len(byShape[shapes[0]]) > max(w.size(), w.Size*w.perPod)
	for i, shape := range shapes {
		if i < mostListed {
			found.Evidence = append(found.Evidence, fmt.Sprintf("Collective %d is %s for %s.", callers[0].call.sequence.Value, shape, list(byShape[shape])))
		}
		for _, p := range byShape[shape] {
			if i > 0 && hasMajority {
				found.Suspects = append(found.Suspects, p.suspect(p.local))
			}
		}
	}
	return found
}

// byPeerAddress names the pod that is at one end of every connection that went dead.
func (w *world) byPeerAddress() Outcome {
	peers, accusers := map[*member][]*member{}, map[*member][]*member{}
	for _, m := range w.members {
		for _, address := range m.unanswered {
			if peer := w.at(address); !slices.Contains(peers[m], peer) {
				peers[m], accusers[peer] = append(peers[m], peer), append(accusers[peer], m)
			}
		}
	}
	if len(peers) == 0 {
		return Outcome{}
	}
	for _, m := range w.members {
		// A pod that gives up on a peer stops answering too. So one that names a single peer needs more against it.
		needed := 2
		if len(peers[m]) == 1 || !m.HasLog || m.Log == "" || m.has(unclear) && len(peers[m]) == 0 {
			needed = 3
		}
		gaveUpFirst := m.hasWaiters() && len(peers[m]) == 0 || slices.ContainsFunc(m.ranks, func(said testimony) bool { return said.call.operation != "" })
		isInAll := !slices.ContainsFunc(w.members, func(other *member) bool {
			return other != m && slices.ContainsFunc(peers[other], func(peer *member) bool { return peer != m })
		})
		if len(accusers[m]) >= needed && isInAll && !gaveUpFirst && (m.State != Failed || len(peers[m]) > 0) {
			names := show.Each(accusers[m], func(accuser *member) string { return accuser.Name })
			return Outcome{Unreachable, []finding.Suspect{m.suspect(Unknown)}, []string{
				fmt.Sprintf("NCCL got no answer from pod %s in %s, and no other connection failed so.", m.Name, show.Some(names, mostListed)),
			}}
		}
	}
	return Outcome{Kind: Undecided, Evidence: []string{fmt.Sprintf("NCCL got no answer from a peer in %s, and the addresses do not single out one end.", show.Count(len(peers), "pod"))}}
}

// describeWaits says what the ranks that waited have in common.
func (w *world) describeWaits() []string {
	waiters := w.processes(waiting)
	if len(waiters) == 0 {
		return nil
	}
	where := "for a peer, or lost one"
	if inOneCollective(waiters) {
		where = fmt.Sprint("in collective ", waiters[0].call.sequence.Value)
	}
	return []string{
		fmt.Sprintf("%d of %d ranks gave up waiting %s.", len(waiters), w.size(), where),
		fmt.Sprintf("The log says of %s: %s", waiters[0], waiters[0].line),
	}
}
