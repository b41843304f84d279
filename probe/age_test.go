package probe

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/clock"
)

func TestAgeIsNeverTooLarge(t *testing.T) {
	const (
		now       = 100_000
		probeComm = "gpuwitness-prob" // as the kernel cuts it
		v1Own     = "5:cpu,cpuacct:/kubepods/p/own\n4:memory:/kubepods/p/own\n0::/"
		v1Sibling = "5:cpu,cpuacct:/kubepods/p/own2\n4:memory:/kubepods/p/own2\n0::/"
	)
	ago := func(seconds int, cgroup string) fakeProcess {
		return fakeProcess{comm: "app", cgroup: cgroup, ticks: now - seconds*100 - 50}
	}
	type processes = map[string]fakeProcess

	for name, test := range map[string]struct {
		own    string
		others processes
		want   time.Duration
		doubt  string
	}{
		"PID 1 is the container's": {own: "0::/", others: processes{"1": ago(60, "0::/"), "7": ago(5, "0::/")}, want: 60 * time.Second},
		"shareProcessNamespace": {own: "0::/", want: 30 * time.Second, others: processes{
			"1": ago(900, "0::/../sandbox"), "8": ago(800, "0::/../sibling"), "20": ago(2, "0::/"), "400": ago(30, "0::/"),
		}},
		"hostPID": {own: "0::/kubepods/p/own", want: 30 * time.Second, others: processes{
			"1": ago(900, "0::/init.scope"), "2": ago(900, "0::/"), "8": ago(800, "0::/kubepods/p"), "9": ago(30, "0::/kubepods/p/own"),
		}},
		"a hybrid node":                          {own: v1Own, want: 30 * time.Second, others: processes{"1": ago(900, v1Sibling), "9": ago(30, v1Own)}},
		"an application with cgroups of its own": {own: "0::/", others: processes{"1": ago(60, "0::/init.scope")}, want: 60 * time.Second},
		"a zombie of the previous run": {own: "4:memory:/", want: 3 * time.Second, others: processes{
			"8": {cgroup: "4:memory:/", flags: 0x4, ticks: 1}, "9": ago(3, "4:memory:/"),
		}},
		"a name that looks like fields": {own: "0::/", want: 9 * time.Second, others: processes{
			"1": {comm: "a) S 1 (b\n) 2 )", cgroup: "0::/", ticks: now - 999},
		}},
		"CRI-O's cgroup for exec": {own: "0::/exec", doubt: "for exec", others: processes{
			"1": ago(900, "0::/"), "40": {comm: probeComm, cgroup: "0::/exec", ticks: now}, "30": ago(20, "0::/exec"),
		}},
		"the same under crun, with the host's PIDs": {own: "0::/kubepods/p/own/container/exec", doubt: "for exec", others: processes{
			"9": ago(900, "0::/kubepods/p/own/container"), "499": {comm: "conmon", cgroup: "0::/kubepods/p/own/container/exec", ticks: now},
		}},
		"a probe beside that cgroup": {own: "0::/", others: processes{"1": ago(60, "0::/"), "30": ago(20, "0::/exec")}, want: 60 * time.Second},
		"only another probe": {own: "0::/probes", doubt: "no other process", others: processes{
			"1": ago(900, "0::/"), "499": {comm: probeComm, cgroup: "0::/probes", ticks: now - 1},
		}},
		"ticks are rounded too":  {own: "0::/", others: processes{"1": {cgroup: "0::/", ticks: now - 1000}}, want: 9 * time.Second},
		"only younger processes": {own: "0::/", others: processes{"600": ago(-5, "0::/")}, want: 0},
		"only the probe":         {own: "0::/", others: processes{"500": ago(0, "0::/")}, doubt: "no other process"},
		"one cgroup for the pod": {own: "0::/", others: processes{"1": {comm: "pause", cgroup: "0::/"}}, doubt: "sandbox"},
		"no cgroups":             {own: "", others: processes{"1": ago(60, "")}, doubt: "names no cgroup"},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			writeProcess(t, dir, "self", fakeProcess{comm: probeComm, cgroup: test.own, ticks: now})
			for pid, p := range test.others {
				writeProcess(t, dir, pid, p)
			}
			got, err := procFS(dir).containerAge()
			if got != test.want || (err == nil) != (test.doubt == "") || err != nil && !strings.Contains(err.Error(), test.doubt) {
				t.Errorf("got %v, %v; want %v, %q", got, err, test.want, test.doubt)
			}
		})
	}
}

func TestTheNodesRootCgroupGivesNoAge(t *testing.T) {
	dir := newContainer(t).procDir
	if err := os.Mkdir(filepath.Join(dir, "self/ns"), 0o755); err != nil {
		t.Fatal(err)
	}
	if err := os.Symlink(hostCgroupNamespace, filepath.Join(dir, "self/ns/cgroup")); err != nil {
		t.Fatal(err)
	}
	if age, err := procFS(dir).containerAge(); err == nil {
		t.Errorf("got an age of %v", age)
	}
}

func TestTheKernelsStartTimesAreOnTheBootClock(t *testing.T) {
	self, err := procFS("/proc").process("self")
	if err != nil {
		t.Fatal(err)
	}
	if now := clock.Uptime(); self.started <= 0 || self.started > now || self.exiting {
		t.Errorf("got %+v at %v", self, now)
	}
}
