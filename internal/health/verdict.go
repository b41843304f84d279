package health

import (
	"cmp"
	"fmt"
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
	failOn      model.FailOn
	whyUnseeing string
	isAlive     func(model.Process) bool
	hasNoAPI    bool // by the operator's choice
	subjects    []*subject
	wholeNode   *subject
}

// Judge answers a probe that arrives at now.
func (s *Snapshot) Judge(query model.Query, now model.Uptime) model.Verdict {
	failOn := cmp.Or(query.FailOn, s.failOn, model.FailOnFatal)
	subjects, whyNone := s.subjectsOf(query)
	if len(subjects) == 0 {
		return model.Verdict{Outcome: model.Unknown, Reason: whyNone}
	}
	for _, asker := range subjects {
		if worst, ok := s.worstBlow(asker, query, failOn, now); ok {
			return model.Verdict{Outcome: model.Fail, Reason: worst.explain(query.WholeNode)}
		}
	}
	for _, asker := range subjects {
		if query.Check == model.Readiness && failOn != model.FailOnNone && asker.failed != "" {
			return model.Verdict{Outcome: model.Fail, Reason: asker.failed}
		}
	}
	for _, asker := range subjects {
		if !query.RealOnly && failOn != model.FailOnNone && now < asker.drill.until && s.startOf(asker, query, now) <= asker.drill.began {
			return model.Verdict{Outcome: model.Fail, Reason: asker.drill.reason}
		}
	}
	return s.pass(subjects, failOn)
}

// IsFaulted reports whether a fault on one GPU has cost a container's current run
// its work.
func (s *Snapshot) IsFaulted(who model.ContainerRef, gpu model.PCI, now model.Uptime) bool {
	query := model.Query{Who: who}
	subjects, _ := s.subjectsOf(query)
	return slices.ContainsFunc(subjects, func(asker *subject) bool {
		if len(asker.blows) == 0 {
			return false
		}
		started := s.startOf(asker, query, now)
		return slices.ContainsFunc(asker.blows, func(b blow) bool { return b.gpu.PCI == gpu && b.hits(started, model.FailOnFatal) })
	})
}

func (s *Snapshot) subjectsOf(query model.Query) (subjects []*subject, whyNone string) {
	who := query.Who
	switch {
	case query.WholeNode:
		return []*subject{s.wholeNode}, ""
	case who.UID == "" && who.Pod == "":
		return nil, "the request does not say who is asking: give uid, or namespace and pod, or scope=node"
	}
	for _, candidate := range s.subjects {
		isWholePod := who.Container == "" || candidate.ref.Container == ""
		if candidate.answersTo(query) && (isWholePod || who.Container == candidate.ref.Container) {
			subjects = append(subjects, candidate)
		}
	}
	return subjects, cmp.Or(s.Blindness, "the agent knows of no GPU that this container holds")
}

// answersTo reports whether a query is about the subject's pod, and may be told
// of it. A UID cannot be guessed, and a name can.
func (s *subject) answersTo(query model.Query) bool {
	knowsUID := query.Who.UID != "" && query.Who.UID == s.ref.UID
	mayAskByName := !query.From.IsValid() || slices.Contains(s.addresses, query.From.Unmap())
	return samePod(s.ref, query.Who) && (knowsUID || mayAskByName && !s.needsUID)
}

// startOf returns the latest time at which the asking run can have begun.
func (s *Snapshot) startOf(asker *subject, query model.Query, now model.Uptime) model.Uptime {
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

func (s *Snapshot) worstBlow(asker *subject, query model.Query, failOn model.FailOn, now model.Uptime) (worst blow, ok bool) {
	if len(asker.blows) == 0 {
		return worst, false
	}
	started := s.startOf(asker, query, now)
	for _, b := range asker.blows {
		isAnothers := b.podUID != "" && query.Who.UID != "" && b.podUID != query.Who.UID
		if b.hits(started, failOn) && !isAnothers && (!ok || outranks(b.role, b.cause, worst.role, worst.cause)) {
			worst, ok = b, true
		}
	}
	return worst, ok
}

func (b blow) hits(started model.Uptime, failOn model.FailOn) bool {
	return started <= b.after && b.counts(failOn)
}

func (b blow) counts(failOn model.FailOn) bool {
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

func (b blow) explain(wholeNode bool) string {
	sentences := []string{fmt.Sprintf("%s on %s: %s.", b.cause.Signal, b.gpu.Short(), b.cause.Name)}
	if !wholeNode || b.role == model.Bystander {
		sentences = append(sentences, b.role.Explain(b.cause))
	}
	fields := model.HitFields{Signal: b.cause.Signal, Role: b.role, Action: b.cause.Action, GPUUUID: b.gpu.UUID}
	return strings.Join(append(sentences, b.cause.Action.Advice(), fields.String()), " ")
}

func (s *Snapshot) pass(subjects []*subject, failOn model.FailOn) model.Verdict {
	if s.whyUnseeing != "" {
		return model.Verdict{Outcome: model.Unknown, Reason: s.whyUnseeing}
	}
	var gpus []string
	for _, asker := range subjects {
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
