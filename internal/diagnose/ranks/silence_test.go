package ranks

import "testing"

func TestKubectlsTimestampsShowThatALogBeginsTooLate(t *testing.T) {
	runLogCases(t, waitedFor3, map[string]logCase{
		"before the timeouts": {func(_ *Job, p *Pod) { p.Log = "2026-02-28T23:00:00.123456789Z waiting for data\n" }, "p3 3"},
		"after them":          {func(_ *Job, p *Pod) { p.Log = "2026-03-01T00:05:00.123456789Z waiting for data\n" }, ""},
	})
}
