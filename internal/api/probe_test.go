package api

import (
	"strings"
	"testing"
)

func TestProbeIsKnownByItsCommand(t *testing.T) {
	for command, want := range map[string]bool{
		"/gpuwitness/gpuwitness-probe|live":                 true,
		"gpuwitness-probe|--fail-on|any|ready":              true,
		"sh|-c|check.sh && /opt/gpuwitness-probe live -- x": true,
		"test|-x|/gpuwitness/gpuwitness-probe":              false,
		"not-gpuwitness-probe|live":                         false,
	} {
		if got := RunsProbe(strings.Split(command, "|")); got != want {
			t.Errorf("%s: got %v", command, got)
		}
	}
}
