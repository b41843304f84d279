package api

import (
	"strings"
	"testing"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

func TestThePodComesBeforeItsNamespaceAndAMistakeStopsNothing(t *testing.T) {
	type keys = map[string]string
	defaults := Policy{OnFault: OnFaultRestart, FailOn: model.FailOnFatal}
	for _, c := range []struct {
		name           string
		pod, namespace keys
		want           Policy
	}{
		{"nothing set", nil, nil, defaults},
		{"empty values", keys{KeyOnFault: " "}, keys{KeyFailOn: ""}, defaults},
		{"namespace", nil, keys{KeyOnFault: "none", KeyFailOn: "Hardware"}, Policy{OnFault: OnFaultNone, FailOn: model.FailOnHardware}},
		{
			"each key by itself",
			keys{KeyOnFault: " Evict\r\n"},
			keys{KeyOnFault: "ignore", KeyFailOn: "any"},
			Policy{OnFault: OnFaultEvict, FailOn: model.FailOnAny},
		},
		{"a gang", keys{KeyOnFault: "Restart-Gang"}, nil, Policy{OnFault: OnFaultRestartGang, FailOn: model.FailOnFatal}},
		{"a gang for a namespace", nil, keys{KeyOnFault: "restart-gang"}, Policy{
			OnFaultIgnore, model.FailOnFatal,
			"its namespace's label gpuwitness.io/on-fault is wrong: restart-gang is only for a pod's annotation",
		}},
		{"a mistyped exemption", keys{KeyOnFault: "ignroe"}, keys{KeyOnFault: "restart"}, Policy{
			OnFaultIgnore, model.FailOnFatal,
			`its annotation gpuwitness.io/on-fault is wrong: "ignroe" is not one of restart, evict, ignore, none`,
		}},
		{"a mistyped fail-on", nil, keys{KeyFailOn: "hardwear"}, Policy{
			OnFaultRestart, model.FailOnNone,
			`its namespace's label gpuwitness.io/fail-on is wrong: "hardwear" is not one of fatal, any, hardware, none`,
		}},
	} {
		if got := PolicyOf(c.pod, c.namespace, defaults); got != c.want {
			t.Errorf("%s: got %+v, want %+v", c.name, got, c.want)
		}
	}
	long := PolicyOf(keys{KeyOnFault: strings.Repeat("\x1b[2J", 10_000)}, nil, defaults).Mistake
	if len(long) > 300 || strings.Contains(long, "\x1b") {
		t.Errorf("a tenant's text came through as %q", long)
	}
}
