// Package wiring says whether a container has the gpuwitness probe, and what is
// wrong with it, as far as its spec can tell.
package wiring

import (
	"net/url"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// The names in a pod that has the probe. The examples, add-probe and the
// admission policy all use them, and so recognise each other's work.
const (
	Installer    = "install-gpuwitness-probe"
	Volume       = "gpuwitness"
	Directory    = "/gpuwitness"
	Program      = "gpuwitness-probe"
	HostVariable = "GPUWITNESS_HOST"
)

// The kubelet counts a timeout as a failure. The probe keeps its own time, so a long
// timeoutSeconds delays no verdict.
const (
	// MinTimeoutSeconds leaves the probe time to give up on a slow agent, and pass.
	MinTimeoutSeconds = 5
	// SafeTimeoutSeconds also outlasts the stalls of a runtime on a busy disk.
	SafeTimeoutSeconds = 120
	// TimeoutSeconds is what a new probe gets.
	TimeoutSeconds = 600
)

const agentPort = 9479

// A Wiring is how one container uses the probe.
type Wiring struct {
	// Liveness says that a GPU fault restarts the container, flaws aside.
	Liveness bool
	// Readiness says that a failed GPU keeps it unready, flaws aside.
	Readiness bool
	// FailOn is the liveness probe's own setting, if it has one that can be read.
	FailOn model.FailOn
	Flaws  []Flaw
}

// Of inspects a container's liveness and readiness probes.
func Of(container *corev1.Container) Wiring {
	var w Wiring
	if live, ok := parse(container.LivenessProbe); ok {
		w.Liveness, w.Flaws = true, live.flaws("livenessProbe", container)
		w.FailOn, _ = model.ParseFailOn(live.options.Get("fail-on")) // a mistake is among the flaws
	}
	if ready, ok := parse(container.ReadinessProbe); ok {
		w.Readiness, w.Flaws = true, append(w.Flaws, ready.flaws("readinessProbe", container)...)
	}
	return w
}

// Asks reports whether a probe, which may be nil, asks the agent.
func Asks(probe *corev1.Probe) bool {
	_, ok := parse(probe)
	return ok
}

// A call is a probe that asks the agent.
type call struct {
	*corev1.Probe
	program string     // of an exec probe
	verb    string     // "live" or "ready", if all is well
	options url.Values // flags, or the query
}

func parse(probe *corev1.Probe) (call, bool) {
	switch {
	case probe == nil:
		return call{}, false
	case probe.Exec != nil:
		return parseExec(probe)
	case probe.HTTPGet != nil:
		return parseHTTPGet(probe)
	default:
		return call{}, false
	}
}

// parseExec also looks inside `sh -c SCRIPT`, which is how a pod passes its name.
func parseExec(probe *corev1.Probe) (call, bool) {
	words := strings.Fields(strings.Join(probe.Exec.Command, " "))
	for i, word := range words {
		words[i] = strings.Trim(word, `"';`)
	}
	start := slices.IndexFunc(words, func(word string) bool { return path.Base(word) == Program })
	if start < 0 {
		return call{}, false
	}
	c := call{Probe: probe, program: words[start], options: url.Values{}}
	for args := words[start+1:]; len(args) > 0 && args[0] != "--"; args = args[1:] {
		name, value, joined := strings.Cut(strings.TrimLeft(args[0], "-"), "=")
		switch {
		case !strings.HasPrefix(args[0], "-"):
			if c.verb == "" {
				c.verb = name
			}
			continue
		case !joined && name != "devices" && len(args) > 1:
			value, args = args[1], args[1:]
		}
		c.options.Set(name, value)
	}
	return c, true
}

// parseHTTPGet tells the agent from an application that happens to have the
// same path: the agent is at another host, or on its own port.
func parseHTTPGet(probe *corev1.Probe) (call, bool) {
	route, query, _ := strings.Cut(probe.HTTPGet.Path, "?")
	verb, ok := strings.CutPrefix(strings.TrimPrefix(route, "/"), "probe/")
	options, _ := url.ParseQuery(query) // what it could read is enough
	isAgent := probe.HTTPGet.Host != "" || probe.HTTPGet.Port.IntVal == agentPort || options.Has("scope")
	return call{Probe: probe, verb: verb, options: options}, ok && isAgent && (verb == "live" || verb == "ready")
}
