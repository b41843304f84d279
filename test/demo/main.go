// Command demo runs the real agent on a simulated GPU node, raises faults, and
// checks the verdicts. With --stay it leaves the raising to you.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

func main() {
	bin := flag.String("bin", "bin", "the directory that make build writes to")
	stay := flag.Bool("stay", false, "raise no fault, and stay up until Ctrl-C")
	flag.Parse()

	// A closed terminal or pipe must lead to the clean-up too.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
	err := run(ctx, *bin, *stay)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}

// A demo is a simulated node, its pods, and the agent that watches it.
type demo struct {
	bin   string
	node  *simnode.Node
	agent *agent

	chat, trainer, notebook workload
}

// A workload is a pod with one container and one process.
type workload struct {
	namespace, pod, container string
	gpus                      []int
	pid                       int
}

func (w workload) String() string { return w.namespace + "/" + w.pod }

func run(ctx context.Context, bin string, stay bool) error {
	for _, program := range []string{"gpuwitness", "gpuwitness-driver"} {
		if _, err := os.Stat(filepath.Join(bin, program)); err != nil {
			return fmt.Errorf("%w: run make build, or give its output directory as --bin", err)
		}
	}
	dir, err := os.MkdirTemp("", "gpuwitness-demo")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)

	fmt.Println("The agent is real. The node, its 8 GPUs, its kernel log and its pods are SIMULATED.")
	d := &demo{
		bin:      bin,
		chat:     workload{namespace: "serving", pod: "chat-0", container: "vllm", gpus: []int{0}},
		notebook: workload{namespace: "research", pod: "notebook", container: "jupyter", gpus: []int{1}},
		trainer:  workload{namespace: "training", pod: "llm-worker-0", container: "trainer", gpus: []int{4, 5}},
	}
	if d.node, err = simnode.Create(dir, simnode.Options{LogFile: true}); err != nil {
		return err
	}
	defer d.node.Kubelet.Stop()
	if err := errors.Join(d.admit(&d.chat), d.admit(&d.notebook), d.admit(&d.trainer), d.node.Kubelet.Start()); err != nil {
		return err
	}
	if d.agent, err = startAgent(ctx, d.program("gpuwitness"), d.node, stay); err != nil {
		return err
	}
	defer d.agent.stop()
	if stay {
		return d.stayUp(ctx)
	}
	return d.tour(ctx)
}

// program returns a path that is never looked up in PATH.
func (d *demo) program(name string) string { return filepath.Clean(d.bin) + "/" + name }

func (d *demo) admit(w *workload) error {
	container := simnode.Container{Name: w.container}
	for _, index := range w.gpus {
		container.Devices = append(container.Devices, d.node.GPUs[index].UUID)
	}
	var err error
	// The process is as old as the node, like the runs that the probes speak for.
	w.pid, err = d.node.StartProcess(simnode.Process{PodUID: simnode.PodUID(w.namespace, w.pod), Started: 1})
	if err != nil {
		return err
	}
	return d.node.Kubelet.AddPod(simnode.Pod{Namespace: w.namespace, Name: w.pod, Containers: []simnode.Container{container}})
}
