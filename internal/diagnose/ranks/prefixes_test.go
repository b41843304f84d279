package ranks

import (
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func TestWhatToolsAddToEachLineChangesNothing(t *testing.T) {
	const timestamp = "2026-02-28T19:00:00.123456789Z "
	// torchrun's own lines are not among those that it puts a prefix on.
	launcher := regexp.MustCompile(`(?m)^[WE]\d{4} `)
	prefixed := func(prefix, log string) string {
		return strings.TrimSuffix(prefix+strings.ReplaceAll(log, "\n", "\n"+prefix), prefix)
	}
	teed := func(prefix, log string) string {
		end := append(launcher.FindStringIndex(log), len(log))[0]
		return prefixed(prefix, log[:end]) + log[end:]
	}
	for name, decorate := range map[string]func(log string) string{
		"a terminal":                 func(log string) string { return "\x1b[31m" + strings.ReplaceAll(log, "\n", "\r\n") + "\x1b[0m" },
		"kubectl logs --timestamps":  func(log string) string { return prefixed(timestamp, log) },
		"kubectl logs --prefix":      func(log string) string { return prefixed("[pod/train-0/main] "+timestamp, log) },
		"the node's file":            func(log string) string { return prefixed(timestamp+"stderr F ", log) },
		"torchrun --tee":             func(log string) string { return teed("[default0]:", log) },
		"torchrun --tee --role rank": func(log string) string { return teed("[rank0]:", log) },
	} {
		for seed := range uint64(200) {
			s := newStory(seed)
			job, _ := s.job()
			// Only PyTorch's own signature after it tells torchrun's "[rank0]:" from that.
			isSigned := func(pod Pod) bool { return strings.Contains(pod.Log, "]:[E") || strings.Contains(pod.Log, "]: Trace") }
			if s.size() > 32 || strings.HasSuffix(name, "rank") && !slices.ContainsFunc(job.Pods, isSigned) {
				continue
			}
			want := Find(job)
			for i := range job.Pods {
				job.Pods[i].Log = decorate(job.Pods[i].Log)
			}
			if got := Find(job); !reflect.DeepEqual(got, want) {
				t.Errorf("%s, seed %d: got %+v, want %+v", name, seed, got, want)
				break
			}
		}
	}
}
