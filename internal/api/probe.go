package api

import (
	"regexp"
	"strings"
)

var probeCommand = regexp.MustCompile(`(^|[/\s"'])gpuwitness-probe["']?\s(.*\s)?(live|ready)\b`)

// RunsProbe reports whether an exec probe's command runs gpuwitness-probe, by
// itself or through a shell.
func RunsProbe(command []string) bool { return probeCommand.MatchString(strings.Join(command, " ")) }
