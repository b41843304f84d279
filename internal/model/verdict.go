package model

import (
	"fmt"
	"net/netip"
	"strings"
	"time"
)

// ProbeKind is the question that a probe asks.
type ProbeKind string

// There are two questions, because a restart cures one and not the other.
const (
	Liveness  ProbeKind = "live"
	Readiness ProbeKind = "ready"
)

// FailOn says which faults fail a probe.
type FailOn string

// The choices of FailOn.
const (
	FailOnFatal    FailOn = "fatal"    // faults that cost the run its work
	FailOnAny      FailOn = "any"      // every new Xid on the run's GPU
	FailOnHardware FailOn = "hardware" // as fatal, without the run's own bugs
	FailOnNone     FailOn = "none"     // observe only
)

// ParseFailOn reads a FailOn in any letter case.
func ParseFailOn(text string) (FailOn, error) {
	switch failOn := FailOn(strings.ToLower(strings.TrimSpace(text))); failOn {
	case FailOnFatal, FailOnAny, FailOnHardware, FailOnNone:
		return failOn, nil
	default:
		return "", fmt.Errorf("%q is not one of fatal, any, hardware, none", text)
	}
}

// A Query is a probe's question.
type Query struct {
	Check ProbeKind
	// Who holds what the asker knows of itself: a UID, a namespace and pod, or
	// both. With no container, the question is about all of the pod's.
	Who ContainerRef
	// From is the asker's address, or zero for the node itself. Names can be guessed,
	// so anyone else who gives no UID is told only of the pod at that address.
	From netip.Addr
	// WholeNode asks about every GPU of the node instead.
	WholeNode bool
	// Age is how long the asking run has been running, rounded down.
	Age Optional[time.Duration]
	// FailOn is empty for the agent's default.
	FailOn FailOn
	// RealOnly leaves drills out, for an asker that would act on the answer.
	RealOnly bool
}

// Outcome is a verdict in one word.
type Outcome string

// Only Fail fails a probe: not knowing never kills.
const (
	OK      Outcome = "ok"
	Unknown Outcome = "unknown"
	Fail    Outcome = "fail"
)

// A Verdict answers a Query.
type Verdict struct {
	Outcome Outcome
	Reason  string // one line, for people; it names no other pod
}
