package blackbox

import (
	"testing"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

func newCalm(t *testing.T) *labelled {
	t.Helper()
	l := newLabelled(t, asksForRestart, runningPod("trainer", nil))
	l.must(l.SetUsers(0, simnode.User{PID: l.pids["trainer"]}))
	l.must(l.Sysfs().AddNIC(simnode.NIC{Name: "mlx5_0", Path: []string{"0000:80:01.0", "0000:81:00.0"}}))
	l.runtime.listen()
	l.run()
	l.awaitSample(1, "calm")
	return l
}

func TestACalmNodeLosesNoFault(t *testing.T) {
	t.Parallel()
	for name, happen := range map[string]func(*labelled) error{
		"a line with its pid": func(l *labelled) error {
			return l.Raise(simnode.Xid{Code: 31, PID: l.pids["trainer"], Via: simnode.ViaLog})
		},
		"a line that names nobody": func(l *labelled) error { return l.Raise(simnode.Xid{Code: 31, Via: simnode.ViaLog}) },
		"only an event":            func(l *labelled) error { return l.Raise(simnode.Xid{Code: 79, Via: simnode.ViaNVML}) },
		"a loss with no word":      func(l *labelled) error { return l.LoseGPU(0) },
	} {
		t.Run(name, func(t *testing.T) {
			l := newCalm(t)
			l.must(happen(l))
			l.awaitStop("trainer")
			l.wantCalls("stop trainer/main")
		})
	}
}

func TestACalmNodeSeesAPortGoDown(t *testing.T) {
	l := newCalm(t)
	l.must(l.Sysfs().Set(simnode.PortDir("mlx5_0"), simnode.PortDown))
	l.node.awaitProblem("nic-port-down")
	l.awaitSample(0, "calm")
}
