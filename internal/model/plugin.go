package model

import "time"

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
}
