package wiring

import (
	"cmp"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A Question is what a container's liveness probe asks the agent about its own pod.
type Question struct {
	// Container is the one that it asks about, or empty for the whole pod or node.
	Container string       `json:"container,omitempty"`
	WholeNode bool         `json:"wholeNode,omitempty"`
	FailOn    model.FailOn `json:"failOn,omitempty"`
	// SendsAge says that the probe dates the run itself.
	SendsAge bool `json:"sendsAge,omitempty"`
}

// QuestionOf returns the question of a container that is sure to be stopped if the
// answer is "fail". Something that cannot be undone hangs on it, so any doubt gives false.
func QuestionOf(pod *corev1.Pod, container *corev1.Container) (Question, bool) {
	c, ok := parse(container.LivenessProbe)
	alwaysPasses := func(flaw Flaw) bool { return flaw.Effect == AlwaysPasses }
	if !ok || c.verb != "live" || slices.ContainsFunc(c.flaws("livenessProbe", container), alwaysPasses) {
		return Question{}, false
	}
	q := Question{Container: c.options.Get("container"), WholeNode: c.options.Has("scope")}
	if c.Exec != nil {
		q.Container = cmp.Or(q.Container, container.Name)
		q.SendsAge = q.Container == container.Name
	}
	if text := c.options.Get("fail-on"); text != "" {
		var err error
		if q.FailOn, err = model.ParseFailOn(text); err != nil {
			return Question{}, false
		}
	}
	return q, c.isAbout(pod) && c.passesOnFailure() && c.hasOnlyPlainOptions()
}

// isAbout takes a variable in a name's place to hold the pod's own.
func (c call) isAbout(pod *corev1.Pod) bool {
	isOwn := func(option, own string) bool {
		value := c.options.Get(option)
		return value == "" || value == own || c.Exec != nil && strings.HasPrefix(value, "$")
	}
	return isOwn("namespace", pod.Namespace) && isOwn("pod", pod.Name) && isOwn("uid", string(pod.UID))
}

// passesOnFailure reports whether the probe's exit status is sure to reach the kubelet.
// Only what runs before the program, or a script that holds it, could swallow that.
func (c call) passesOnFailure() bool {
	if c.Exec == nil {
		return true
	}
	for _, word := range c.Exec.Command {
		if strings.ContainsAny(strings.ReplaceAll(word, "&&", ""), "|;&!#\n`") {
			return false
		}
		if path.Base(word) == Program {
			break
		}
	}
	return true
}

// hasOnlyPlainOptions is false for a fixed age, and for a mistyped flag, with which the probe passes.
func (c call) hasOnlyPlainOptions() bool {
	known := []string{"namespace", "pod", "container", "fail-on", "uid", "scope"}
	if c.Exec != nil {
		known = []string{"namespace", "pod", "container", "fail-on", "agent", "port", "timeout", "also", "also-timeout", "devices"}
	}
	for name := range c.options {
		if name != "" && (!slices.Contains(known, name) || !isReadable(name, c.options.Get(name))) {
			return false
		}
	}
	return c.Exec == nil || c.options.Has("namespace") == c.options.Has("pod")
}

func isReadable(option, value string) bool {
	switch option {
	case "timeout", "also-timeout":
		duration, err := time.ParseDuration(value)
		return err == nil && duration > 0
	case "port":
		port, err := strconv.ParseUint(value, 10, 16)
		return err == nil && port > 0
	default:
		return true
	}
}
