package probe

import (
	"strings"
	"testing"
)

// These command lines and exit statuses are in users' pod specs and scripts.

func TestEveryReleasedCommandAndFlagIsAccepted(t *testing.T) {
	const flags = " --agent 127.0.0.1 --port 9479 --fail-on any --timeout 2s --devices --also http://:8000/health" +
		" --also-timeout 30s --namespace ml --pod p --container c --age 7 -- true"
	for _, line := range []string{"live" + flags, "ready" + flags, "check" + flags, "install /tools", "version", "help"} {
		args := strings.Fields(line)
		if opts := parseOptions(args); opts.verb != args[0] || len(opts.mistakes) > 0 {
			t.Errorf("%s: read as %q, with the mistakes %v", line, opts.verb, opts.mistakes)
		}
	}
}

func TestReleasedExitStatusesStay(t *testing.T) {
	for line, want := range map[string]int{"version": 0, "--version": 0, "live": 1, "ready": 1, "check --no-such-flag": 2, "install": 2} {
		c := newContainer(t)
		c.agentSays(hit)
		if got := c.run(strings.Fields(line)...); got.status != want {
			t.Errorf("%s: got %+v, want status %d", line, got, want)
		}
	}
}
