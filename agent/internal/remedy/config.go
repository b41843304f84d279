// Package remedy gets work off a failed GPU, if the operator asks for that: it
// taints the node and evicts pods, within a budget that the whole fleet shares.
//
// decide is pure, and alone says what may be done. A Controller feeds it and
// carries out one step at a time.
package remedy

import (
	"errors"
	"fmt"
	"strings"
)

// Config says which remedies are on.
type Config struct {
	Taint, Evict bool
	DryRun       bool
	Budget       int // the most nodes under remedy at once
}

// ParseConfig reads the flags --remedy, --remedy-dry-run and --remedy-budget.
func ParseConfig(remedies string, dryRun bool, budget int) (Config, error) {
	config := Config{DryRun: dryRun, Budget: budget}
	names := strings.FieldsFunc(strings.ToLower(remedies), func(r rune) bool { return r == ',' || r == ' ' })
	for _, name := range names {
		switch {
		case name == "taint":
			config.Taint = true
		case name == "evict":
			config.Evict = true
		case name != "none" && name != "off" || len(names) > 1:
			return Config{}, fmt.Errorf("--remedy: %q is not one of taint, evict, \"taint,evict\", none", remedies)
		}
	}
	if budget < 0 {
		return Config{}, errors.New("--remedy-budget is negative: give the most nodes that may be under remedy at once, such as 1")
	}
	return config, nil
}

// IsOn reports whether any remedy is.
func (c Config) IsOn() bool { return c.Taint || c.Evict }
