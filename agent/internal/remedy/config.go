package remedy

import (
	"fmt"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/budget"
)

// Config says which remedies are on.
type Config struct {
	Taint, Evict  bool // for a failed GPU
	TaintDegraded bool
	// StatusTaint chooses the keys that the cluster autoscaler does not expect on a new node.
	StatusTaint bool
	DryRun      bool
	Budget      budget.Size
}

// ParseConfig reads the flag --remedy, and takes the other settings as they are.
func ParseConfig(remedies string, config Config) (Config, error) {
	names := strings.FieldsFunc(strings.ToLower(remedies), func(r rune) bool { return r == ',' || r == ' ' })
	for _, name := range names {
		switch {
		case name == "taint":
			config.Taint = true
		case name == "evict":
			config.Evict = true
		case name == "taint-degraded":
			config.TaintDegraded = true
		case name != "none" && name != "off" || len(names) > 1:
			return Config{}, fmt.Errorf("--remedy: %q is not none, or some of taint, evict and taint-degraded with commas between", remedies)
		}
	}
	return config, nil
}

// IsOn reports whether any remedy is.
func (c Config) IsOn() bool { return c.Taint || c.Evict || c.TaintDegraded }

// FailedTaint returns the key of the taint for a failed GPU.
func (c Config) FailedTaint() string { return budget.Failed.Taint(c.StatusTaint).Key }
