package blackbox

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

// The TestChaos tests break what is around the agent.
var (
	isLong = flag.Bool("long", false, "run the TestChaos tests at full size")
	seed   = flag.Uint64("seed", 1, "the seed of their random choices")
)

// sized returns a number for `make test`, or the one for `make chaos`.
func sized(short, long int) int {
	if *isLong {
		return long
	}
	return short
}

func newRandom(t *testing.T) *rand.Rand {
	t.Helper()
	t.Logf("seed %d", *seed)
	return rand.New(rand.NewPCG(*seed, 0))
}

// figure prints a measurement in a form that grep can find.
func figure(t *testing.T, format string, args ...any) {
	t.Helper()
	t.Logf("FIGURE "+format, args...)
}

// ageSince is the age of a run that began at a time on the boot clock, or just after.
func ageSince(began time.Duration) string {
	return fmt.Sprintf("age=%d", (clock.Uptime()-began)/time.Second)
}

// letPass waits until an interval lies between what came before and what comes next.
func (n *node) letPass(interval time.Duration) {
	n.t.Helper()
	end := clock.Uptime() + interval
	n.await(interval.String()+" to pass", func() bool { return clock.Uptime() >= end })
}

// podStartedAt is runningPod with the start of its run.
func podStartedAt(name string, started time.Time) corev1.Pod {
	pod := runningPod(name, nil)
	pod.Status.ContainerStatuses[0].State.Running.StartedAt = metav1.NewTime(started)
	return pod
}

// wantNoFailure takes "unknown" too, from an agent that is still starting.
func (n *node) wantNoFailure(pod string, parameters ...string) {
	n.t.Helper()
	if got := n.probe("live", pod, parameters...); got.verdict != "ok" && got.verdict != "unknown" {
		n.t.Fatalf("%s with %v would be restarted: %+v", pod, parameters, got)
	}
}

// awaitEvent waits for an object's Event, and wants no second with that reason.
func (n *node) awaitEvent(cluster *gateway, name, reason string) corev1.Event {
	n.t.Helper()
	n.await(reason+" on "+name, func() bool { return len(cluster.eventsOn(name, reason)) > 0 })
	events := cluster.eventsOn(name, reason)
	if len(events) != 1 {
		n.t.Errorf("%s has %d of %s: %+v", name, len(events), reason, events)
	}
	return events[0]
}

// wantOneEventEach matches the Xid and SXid Events on the node with the incidents
// that call for an action, one to one. It returns how many there are.
func (n *node) wantOneEventEach(cluster *gateway) int {
	n.t.Helper()
	told := func() []corev1.Event {
		return slices.Concat(cluster.eventsOn(simnode.Name, api.ReasonXid), cluster.eventsOn(simnode.Name, api.ReasonSXid))
	}
	incidents := slices.DeleteFunc(n.incidents(""), func(incident api.Incident) bool { return incident.Action == "none" })
	for _, incident := range incidents {
		n.await("the Event of incident "+incident.ID+" on "+incident.GPU, func() bool {
			return slices.ContainsFunc(told(), func(event corev1.Event) bool {
				return strings.Contains(event.Message, " pci="+incident.PCI) && event.FirstTimestamp.Unix() == incident.FirstSeen.Unix()
			})
		})
	}
	if events := told(); len(events) != len(incidents) {
		n.t.Errorf("%d Events for %d incidents:\n%+v\n%+v", len(events), len(incidents), events, incidents)
	}
	return len(incidents)
}

// roles returns "pod:role" for each container in the incidents of one GPU.
func (n *node) roles(index int) (roles []string) {
	n.t.Helper()
	for _, incident := range n.incidents("gpu=" + n.GPUs[index].UUID) {
		for _, involved := range incident.Containers {
			roles = append(roles, involved.Pod+":"+involved.Role)
		}
	}
	slices.Sort(roles)
	return roles
}

func (n *node) wantRoles(index int, want ...string) {
	n.t.Helper()
	if got := n.roles(index); !slices.Equal(got, want) {
		n.t.Errorf("the incidents of GPU %d involve %v, want %v", index, got, want)
	}
}

func (n *node) agentProcess() procfs.Proc {
	n.t.Helper()
	process, err := procfs.NewProc(n.agent.Process.Pid)
	n.must(err)
	return process
}

// drivers returns the pids of the children of this node's agents, orphans and zombies too.
func (n *node) drivers() (pids []int) {
	n.t.Helper()
	processes, err := procfs.AllProcs()
	n.must(err)
	for _, process := range processes {
		// A process that ends meanwhile reads as empty.
		stat, _ := process.Stat()
		if !strings.HasPrefix(stat.Comm, "gpuwitness-driv") {
			continue
		}
		args, _ := process.CmdLine()
		if stat.PPID == n.agent.Process.Pid || strings.Contains(strings.Join(args, " "), n.Library()) {
			pids = append(pids, process.PID)
		}
	}
	return pids
}

func (n *node) awaitNoDrivers() {
	n.t.Helper()
	n.await("every child to exit", func() bool { return len(n.drivers()) == 0 })
}
