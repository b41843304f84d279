package api

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// Each of these is an annotation on a pod, or a label on a namespace.
const (
	KeyOnFault = "gpuwitness.io/on-fault"
	KeyFailOn  = "gpuwitness.io/fail-on"
)

// OnFault says what the agent does when a run's liveness verdict fails.
type OnFault string

// The choices of OnFault.
const (
	OnFaultNone        OnFault = "none" // leave it to the container's own probe
	OnFaultRestart     OnFault = "restart"
	OnFaultRestartGang OnFault = "restart-gang" // on a pod only
	OnFaultEvict       OnFault = "evict"
	OnFaultIgnore      OnFault = "ignore" // as none, and no remedy moves the pod
)

// ParseOnFault reads, in any letter case, a value that may stand for many pods.
func ParseOnFault(text string) (OnFault, error) {
	switch onFault := OnFault(strings.ToLower(strings.TrimSpace(text))); onFault {
	case OnFaultNone, OnFaultRestart, OnFaultEvict, OnFaultIgnore:
		return onFault, nil
	case OnFaultRestartGang:
		return "", fmt.Errorf("%s is only for a pod's annotation", onFault)
	default:
		return "", fmt.Errorf("%q is not one of restart, evict, ignore, none", text)
	}
}

// Restarts reports whether the agent stops a container that was hit.
func (o OnFault) Restarts() bool { return o == OnFaultRestart || o == OnFaultRestartGang }

// A Policy is the protection that a pod has asked for.
type Policy struct {
	OnFault OnFault
	FailOn  model.FailOn
	// Mistake is a clause that names a mistyped value, such as "its annotation … is wrong: …".
	// Such a value may have been meant to exempt the pod, so it counts as ignore, or as
	// fail-on none, and never as the default.
	Mistake string
}

// PolicyOf reads each setting from a pod's annotations, or else its namespace's labels,
// or else takes the default. An empty value is no value.
func PolicyOf(annotations, namespaceLabels map[string]string, defaults Policy) Policy {
	policy := defaults
	lookUp := func(key string) (value, where string) {
		const longest = 40
		if value := strings.TrimSpace(annotations[key]); value != "" {
			return plain.Cut(value, longest), "its annotation " + key
		}
		return plain.Cut(namespaceLabels[key], longest), "its namespace's label " + key
	}
	var err error
	// EqualFold would also take letters that the admission policies on gangs do not.
	if OnFault(strings.ToLower(strings.TrimSpace(annotations[KeyOnFault]))) == OnFaultRestartGang {
		policy.OnFault = OnFaultRestartGang
	} else if value, where := lookUp(KeyOnFault); value != "" {
		if policy.OnFault, err = ParseOnFault(value); err != nil {
			policy.OnFault, policy.Mistake = OnFaultIgnore, fmt.Sprintf("%s is wrong: %v", where, err)
		}
	}
	if value, where := lookUp(KeyFailOn); value != "" {
		if policy.FailOn, err = model.ParseFailOn(value); err != nil {
			policy.FailOn, policy.Mistake = model.FailOnNone, cmp.Or(policy.Mistake, fmt.Sprintf("%s is wrong: %v", where, err))
		}
	}
	return policy
}
