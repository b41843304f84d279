package model

import (
	"regexp"
	"time"
)

// PluginState says whether the kubelet has a working device plugin for the GPUs.
type PluginState string

// Unknown covers every wait that is expected, and raises no alarm.
const (
	PluginUnknown    PluginState = ""
	PluginRegistered PluginState = "registered"
	PluginDown       PluginState = "down"
)

// Plugin is the device plugin, as seen from the outside.
type Plugin struct {
	State PluginState
	Since time.Time
	// Cause is one CamelCase word, and Detail says what happened and what to do.
	Cause, Detail string
	// Pod says what became of the plugin's pod, while it is down. Unlike Detail,
	// it names a pod.
	Pod string
	// WithholdsAll says that the last look found it running, with no healthy
	// device. Cause cannot say so: an alarm outlives the plugin that raised it.
	WithholdsAll bool
	// Gaps holds the last few that have ended, oldest first.
	Gaps []PluginGap
}

// Explain returns Detail and Pod as one text.
func (p Plugin) Explain() string {
	if p.Pod == "" {
		return p.Detail
	}
	return p.Detail + " " + p.Pod
}

// A PluginGap is a time for which the kubelet had no GPU to hand out.
type PluginGap struct {
	Began, Ended time.Time
	Length       time.Duration
	// AtMost marks a gap whose start or end was not seen.
	AtMost bool
	// Cause and Alarm are empty if it healed too soon to be an alarm.
	Cause, Alarm string
	// Drops is how often the plugin went away within it.
	Drops int
}

// A Registration is what the kubelet shows of its device plugins.
type Registration struct {
	// Offers says that the kubelet has a healthy GPU device. Unlike
	// Allocations.Offered, it is not held back while the kubelet starts.
	Offers         bool
	KubeletStarted time.Time
	Sockets        []PluginSocket // those of GPU plugins, oldest first
	// Unreadable says why the sockets cannot be seen, if they cannot.
	Unreadable string

	// The rest is looked at only while Offers is false.
	Checkpoint PluginCheckpoint
	// PluginPod and DRA say which of the two ways to hand out GPUs the node's pods show.
	PluginPod, DRA bool
}

// A PluginSocket is where a plugin serves the kubelet, or did.
type PluginSocket struct {
	Name    string
	Created time.Time
	Stale   bool // it refuses connections
}

// A PluginCheckpoint is what a GPU plugin last told the kubelet. A plugin's
// death does not change it.
type PluginCheckpoint struct {
	Written time.Time // zero if it has no GPU resource
	Healthy int
}

// Scheduling is what the Node says of handing out its GPUs.
type Scheduling struct {
	// Closed says that new pods are kept off, by a cordon or the agent's taint.
	Closed bool
	// PluginOff says that the plugin was turned off for this node on purpose.
	PluginOff bool
	// Unhealthy counts the GPU devices in its capacity that are not allocatable.
	Unhealthy int
}

// A Mismatch is a lasting disagreement between a GPU's health and the plugin's word.
type Mismatch string

// The two ways.
const (
	StillOffered Mismatch = "still-offered"
	Withheld     Mismatch = "withheld"
)

var (
	pluginPod  = regexp.MustCompile(`(?:nvidia|nvdp|gpu|hami|volcano).*device-plugin`)
	pluginsKin = regexp.MustCompile(`mps-control|feature-discovery|validator|rdma|sriov`)
)

// IsPluginPod reports whether a pod is named like a GPU device plugin's. No
// label is common to the ways of installing one.
func IsPluginPod(name string) bool {
	return pluginPod.MatchString(name) && !pluginsKin.MatchString(name)
}
