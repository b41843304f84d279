package wiring

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// An Effect is what a flaw does to the workload.
type Effect int

// The effects.
const (
	// AlwaysPasses means that the probe passes whatever happens to the GPU.
	AlwaysPasses Effect = iota
	// TimesOutEarly means that the kubelet may count a slow agent as a failure.
	TimesOutEarly
	// RestartLoop means that the container may restart again and again.
	RestartLoop
)

// A Flaw is one mistake in a probe.
type Flaw struct {
	Effect Effect
	// Problem is a clause: "its livenessProbe has no address for the agent".
	// It can hold text from the pod.
	Problem string
	// Fix is a sentence.
	Fix string
}

func (c call) flaws(field string, container *corev1.Container) []Flaw {
	var flaws []Flaw
	add := func(effect Effect, problem, fix string) {
		flaws = append(flaws, Flaw{effect, "its " + field + " " + problem, fix})
	}
	if timeout := cmp.Or(c.TimeoutSeconds, 1); timeout < MinTimeoutSeconds {
		add(TimesOutEarly, fmt.Sprintf("times out after %d s, so a slow agent counts as a failure", timeout),
			fmt.Sprintf("Set the probe's timeoutSeconds to %d.", TimeoutSeconds))
	}
	switch {
	case c.verb == "ready" && field == "livenessProbe":
		add(RestartLoop, "asks `ready`, which fails for as long as the GPU does", "Use `live` in the livenessProbe.")
	case c.verb == "check":
		add(RestartLoop, "runs `check`, which fails whenever the agent is down", "Use `live` or `ready`.")
	case c.verb != "live" && c.verb != "ready":
		add(AlwaysPasses, "runs neither `live` nor `ready`", "Use `live` or `ready`.")
	}
	if failOn := c.options.Get("fail-on"); failOn != "" && !strings.Contains(failOn, "$") {
		if _, err := model.ParseFailOn(failOn); err != nil {
			effect := AlwaysPasses
			if c.HTTPGet != nil {
				effect = RestartLoop // the kubelet fails an httpGet that gets a 400
			}
			add(effect, fmt.Sprintf("has fail-on %q", failOn), "Set fail-on to fatal, hardware, any or none.")
		}
	}
	if c.HTTPGet != nil {
		if !c.options.Has("scope") && !c.options.Has("uid") && !c.options.Has("pod") {
			add(AlwaysPasses, "does not say which pod is asking", "Add scope=node to the path, or use the exec probe.")
		}
		return flaws
	}
	if !c.hasAddress(container) {
		add(AlwaysPasses, "has no address for the agent", "Set "+HostVariable+" in the container's env, from fieldRef status.hostIP.")
	}
	if strings.HasPrefix(c.program, Directory+"/") && !mounts(container, Directory) {
		add(AlwaysPasses, "runs "+c.program+", but no volume is mounted there", "Mount the probe's volume at "+Directory+".")
	}
	return flaws
}

// hasAddress gives the benefit of the doubt to envFrom, which it cannot see into.
func (c call) hasAddress(container *corev1.Container) bool {
	if agent := c.options.Get("agent"); agent != "" {
		// In a probe's command, the kubelet expands only variables with a literal value.
		return !slices.ContainsFunc(container.Env, func(v corev1.EnvVar) bool {
			return v.ValueFrom != nil && strings.Contains(agent, "$("+v.Name+")")
		})
	}
	return len(container.EnvFrom) > 0 || slices.ContainsFunc(container.Env, func(v corev1.EnvVar) bool {
		return v.Name == HostVariable && (v.Value != "" || v.ValueFrom != nil)
	})
}

func mounts(container *corev1.Container, directory string) bool {
	return slices.ContainsFunc(container.VolumeMounts, func(mount corev1.VolumeMount) bool {
		return strings.HasPrefix(mount.MountPath+"/", directory+"/")
	})
}
