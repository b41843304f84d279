package health

import (
	"cmp"
	"fmt"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// unwatchedMemory is how long a fault counts against an asker whose start cannot be
// known, because it asks about the whole node or the agent has no API server at all.
const unwatchedMemory = time.Minute

// A Snapshot answers probes. It never changes, so they never wait.
type Snapshot struct {
	model.Snapshot
	failOn    model.FailOn
	whyBlind  string
	isAlive   func(model.Process) bool
	hasNoAPI  bool // by the operator's choice
	targets   []*probeTarget
	wholeNode *probeTarget

	formerHolders []*probeTarget
}

// Judge answers a probe that arrives at now.
func (s *Snapshot) Judge(query model.Query, now model.Uptime) model.Verdict {
	failOn := s.failOnOf(query)
	targets, whyNone := s.targetsOf(query)
	if len(targets) == 0 {
		return model.Verdict{Outcome: model.Unknown, Reason: whyNone}
	}
	for _, asker := range targets {
		if worst, ok := s.worstImpact(asker, query, failOn, now); ok {
			return model.Verdict{Outcome: model.Fail, Reason: worst.explain(query.WholeNode)}
		}
	}
	for _, asker := range targets {
		if query.Check == model.Readiness && failOn != model.FailOnNone && asker.failed != "" {
			return model.Verdict{Outcome: model.Fail, Reason: asker.failed}
		}
	}
	drillsCount := !query.RealOnly && failOn != model.FailOnNone
	for _, asker := range targets {
		if drillsCount && now < asker.drill.until && s.startOf(asker, query, now) <= asker.drill.began {
			return model.Verdict{Outcome: model.Fail, Reason: asker.drill.reason}
		}
	}
	return s.pass(targets, failOn)
}

// Users returns the containers that hold a GPU or were caught using one, and whether a
// fault or a drill has touched each. Only those that were touched can fail Judge.
func (s *Snapshot) Users() iter.Seq2[model.ContainerRef, bool] {
	return func(yield func(model.ContainerRef, bool) bool) {
		for _, target := range s.targets {
			if !yield(target.ref, len(target.impacts) > 0 || target.drill.reason != "") {
				return
			}
		}
	}
}

// IsFaulted reports whether a fault on one GPU has cost a container's current run
// its work.
func (s *Snapshot) IsFaulted(who model.ContainerRef, gpu model.PCI, now model.Uptime) bool {
	query := model.Query{Who: who}
	targets, _ := s.targetsOf(query)
	return slices.ContainsFunc(targets, func(asker *probeTarget) bool {
		if len(asker.impacts) == 0 {
			return false
		}
		started := s.startOf(asker, query, now)
		return slices.ContainsFunc(asker.impacts, func(b probeImpact) bool { return b.gpu.PCI == gpu && b.hits(started, model.FailOnFatal) })
	})
}

func (s *Snapshot) failOnOf(query model.Query) model.FailOn {
	return cmp.Or(query.FailOn, s.failOn, model.FailOnFatal)
}

func (s *Snapshot) targetsOf(query model.Query) (targets []*probeTarget, whyNone string) {
	who := query.Who
	switch {
	case query.WholeNode:
		return []*probeTarget{s.wholeNode}, ""
	case who.UID == "" && who.Pod == "":
		return nil, "the request does not say who is asking: give uid, or namespace and pod, or scope=node"
	}
	for _, candidate := range s.targets {
		isWholePod := who.Container == "" || candidate.ref.Container == ""
		if candidate.answersTo(query) && (isWholePod || who.Container == candidate.ref.Container) {
			targets = append(targets, candidate)
		}
	}
	return targets, cmp.Or(s.Blindness, "the agent knows of no GPU that this container holds")
}

// answersTo reports whether a query is about the target's pod, and may be told
// of it. A UID cannot be guessed, and a name can.
func (s *probeTarget) answersTo(query model.Query) bool {
	knowsUID := query.Who.UID != "" && query.Who.UID == s.ref.UID
	mayAskByName := !query.From.IsValid() || slices.Contains(s.addresses, query.From.Unmap())
	return samePod(s.ref, query.Who) && (knowsUID || mayAskByName && !s.needsUID)
}

// startOf returns the latest time at which the asking run can have begun.
func (s *Snapshot) startOf(asker *probeTarget, query model.Query, now model.Uptime) model.Uptime {
	known, isWholePod := asker.start, !query.WholeNode && query.Who.Container == ""
	switch {
	case query.Age.Known && query.WholeNode:
		return max(now-query.Age.Value, asker.newestRun)
	case query.Age.Known:
		return now - query.Age.Value
	case isWholePod:
		// Any container of the pod may be asking. Were it judged by a sibling's
		// older run, it would be restarted for ever.
		known = asker.podStart
	}
	if !known.unwatched {
		return known.at
	}
	guess := max(known.at, now-unwatchedMemory)
	if query.WholeNode || s.hasNoAPI && len(asker.processes) == 0 {
		return guess // nothing better will ever be known
	}
	// A process that still lives shows that its run has not been replaced.
	for _, process := range asker.processes {
		switch {
		case s.isAlive == nil || !s.isAlive(process):
		case !isWholePod || asker.isOnlyContainer:
			return process.Started
		case s.hasNoAPI:
			return max(process.Started, now-unwatchedMemory)
		}
	}
	return never
}

func (s *Snapshot) worstImpact(asker *probeTarget, query model.Query, failOn model.FailOn, now model.Uptime) (worst probeImpact, ok bool) {
	if len(asker.impacts) == 0 {
		return worst, false
	}
	started := s.startOf(asker, query, now)
	for _, b := range asker.impacts {
		isAnothers := b.podUID != "" && query.Who.UID != "" && b.podUID != query.Who.UID
		isWorse := !ok || outranks(b.role, b.cause, worst.role, worst.cause)
		if b.hits(started, failOn) && !isAnothers && isWorse {
			worst, ok = b, true
		}
	}
	return worst, ok
}

func (b probeImpact) hits(started model.Uptime, failOn model.FailOn) bool {
	return started <= b.after && b.counts(failOn)
}

func (b probeImpact) counts(failOn model.FailOn) bool {
	switch failOn {
	case model.FailOnAny:
		return true
	case model.FailOnFatal:
		return b.role != model.Bystander
	case model.FailOnHardware:
		return b.role == model.Victim
	default:
		return false
	}
}

func (b probeImpact) explain(wholeNode bool) string {
	sentences := []string{fmt.Sprintf("%s on %s: %s.", b.cause.Signal, b.gpu.Short(), b.cause.Name)}
	if !wholeNode || b.role == model.Bystander {
		sentences = append(sentences, b.role.Explain(b.cause))
	}
	return strings.Join(append(sentences, b.cause.Action.Advice(), b.fields().String()), " ")
}

func (b probeImpact) fields() model.HitFields {
	return model.HitFields{Signal: b.cause.Signal, Role: b.role, Action: b.cause.Action, GPUUUID: b.gpu.UUID}
}

func (s *Snapshot) pass(targets []*probeTarget, failOn model.FailOn) model.Verdict {
	if s.whyBlind != "" {
		return model.Verdict{Outcome: model.Unknown, Reason: s.whyBlind}
	}
	var gpus []string
	for _, asker := range targets {
		if asker.doubt != "" {
			return model.Verdict{Outcome: model.Unknown, Reason: asker.doubt}
		}
		for _, name := range asker.gpus {
			gpus = append(gpus, name.Short())
		}
	}
	where := cmp.Or(strings.Join(slices.Compact(gpus), ", "), "this node")
	switch failOn {
	case model.FailOnNone:
		return model.Verdict{Outcome: model.OK, Reason: "fail-on is none, so no fault on " + where + " fails this run"}
	case model.FailOnHardware:
		return model.Verdict{Outcome: model.OK, Reason: "no fault from outside its own code has hit this run on " + where}
	default:
		return model.Verdict{Outcome: model.OK, Reason: "no fault has hit this run on " + where}
	}
}
