package blackbox

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"go.uber.org/goleak"

	"github.com/gpuwitness/gpuwitness/agent"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

// watchedAgent is the name under which this test program calls agent.Run, and
// fails if that leaves anything behind. In a process of its own, no goroutine of
// a stand-in is in the way, and gpuwitness-driver is found beside it.
const watchedAgent = "watched-agent"

func runWatchedAgent(args []string) (exitCode int) {
	config := agent.DefaultConfig()
	config.Log = slog.New(slog.NewJSONHandler(os.Stderr, nil))
	flags := flag.NewFlagSet(watchedAgent, flag.ExitOnError)
	for name, value := range map[string]*string{
		"listen": &config.Listen, "node-name": &config.NodeName, "kube": &config.Kube, "kubeconfig": &config.Kubeconfig,
		"kmsg": &config.Kmsg, "nvml-library": &config.NVMLLibrary, "proc-root": &config.ProcRoot, "sys-root": &config.SysRoot,
		"pod-resources-dir": &config.PodResourcesDir, "device-plugins-dir": &config.DevicePluginsDir, "state-dir": &config.StateDir,
		"cri-socket": &config.CRISocket,
	} {
		flags.StringVar(value, name, "", "")
	}
	_ = flags.Parse(args) // it exits on an error

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	before := descriptors(os.Getpid())
	err := agent.Run(ctx, config)
	// goleak gives goroutines under a second to end, which a loaded machine may not.
	leaks := goleak.Find()
	for deadline := time.Now().Add(patience / 3); leaks != nil && time.Now().Before(deadline); {
		leaks = goleak.Find()
	}
	if after := descriptors(os.Getpid()); len(after) > len(before) {
		leaks = errors.Join(leaks, fmt.Errorf("descriptors before: %v, and after: %v", before, after))
	}
	if _, err := syscall.Wait4(-1, nil, syscall.WNOHANG, nil); !errors.Is(err, syscall.ECHILD) {
		leaks = errors.Join(leaks, errors.New("a child is left"))
	}
	if err := errors.Join(err, leaks); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	return 0
}

// descriptors returns what a process has open, but for the Go runtime's own poller.
func descriptors(pid int) []string {
	process, _ := procfs.NewProc(pid) // one that has ended has none
	targets, _ := process.FileDescriptorTargets()
	return slices.DeleteFunc(targets, func(target string) bool {
		return target == "" || target == "anon_inode:[eventpoll]" || target == "anon_inode:[eventfd]"
	})
}

func TestChaosFlappingSourcesLeaveNothingBehind(t *testing.T) {
	flaps := sized(3, 6)
	n := newNode(t, simnode.Options{GPUs: 2, LogFile: true})
	self, err := os.Executable()
	n.must(err)
	// Were it copied here, another test's fork could hold it open for writing, and it would not run.
	n.must(exec.CommandContext(t.Context(), "cp", self, filepath.Join(bin, watchedAgent)).Run())
	n.program = watchedAgent
	pid := n.addPod("chat", n.GPUs[0].UUID)
	cluster := n.startGateway(runningPod("chat", nil))
	n.startReady(allSources, cluster.flags...)
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 31, PID: pid}))
	n.wantOneEventEach(cluster)
	before := descriptors(n.agent.Process.Pid)

	sources := append([]string{"podresources"}, allSources...)
	for flap := range flaps {
		cluster.refuse()
		n.Kubelet.Stop()
		n.must(errors.Join(n.Crash(simnode.EveryCall), os.Rename(n.Kmsg(), n.Kmsg()+".away")))
		for _, name := range sources {
			n.awaitSource(name, "down")
		}
		cluster.open()
		n.must(errors.Join(n.Kubelet.Start(), n.Heal(), os.Rename(n.Kmsg()+".away", n.Kmsg())))
		for _, name := range sources {
			n.awaitSource(name, "ok")
		}
		n.must(n.Raise(simnode.Xid{GPU: 0, Code: 31, PID: pid}))
		n.awaitXids(0, 31, flap+2)
	}

	// Idle connections come and go, but one descriptor lost in each flap would show.
	var after []string
	n.await(fmt.Sprint("the descriptors to be about ", before), func() bool {
		after = descriptors(n.agent.Process.Pid)
		return len(after) < len(before)+flaps
	})
	if children := n.drivers(); len(children) != 1 {
		t.Errorf("the agent's children are %v", children)
	}
	n.stop() // it exits 1 over a goroutine, a descriptor or a child
	figure(t, "%d flaps of 4 sources, %d descriptors before and %d after", flaps, len(before), len(after))
}
