// Command demo runs the real programs on a simulated GPU node, breaks things, and
// checks what they say. With --stay it leaves the breaking to you. Run it from the checkout's root.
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

const nic = "mlx5_0"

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
	replica                   string // what follows the UUID in the ID of a time-sliced GPU
	pid                       int
}

func (w workload) String() string { return w.namespace + "/" + w.pod }

func run(ctx context.Context, bin string, stay bool) error {
	for _, program := range []string{"gpuwitness", "gpuwitness-driver", "kubectl-gpuwitness"} {
		if _, err := os.Stat(filepath.Join(bin, program)); err != nil {
			return fmt.Errorf("%w: run make build, or give its output directory as --bin", err)
		}
	}
	dir, err := os.MkdirTemp("", "gpuwitness-demo")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)

	fmt.Println("The programs are real. The node, with its GPUs, NIC, kernel log and pods, is SIMULATED.")
	d := &demo{
		bin:      bin,
		chat:     workload{namespace: "serving", pod: "chat-0", container: "vllm", gpus: []int{0}, replica: "::0"},
		notebook: workload{namespace: "research", pod: "notebook", container: "jupyter", gpus: []int{0}, replica: "::1"},
		trainer:  workload{namespace: "training", pod: "llm-worker-0", container: "trainer", gpus: []int{1, 2}},
	}
	if d.node, err = simnode.Create(dir, simnode.Options{GPUs: 4, LogFile: true}); err != nil {
		return err
	}
	defer d.node.Kubelet.Stop()
	if err := errors.Join(d.admit(&d.chat), d.admit(&d.notebook), d.admit(&d.trainer), d.addNIC(), d.node.Kubelet.Start()); err != nil {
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
		container.Devices = append(container.Devices, d.node.GPUs[index].UUID+w.replica)
	}
	var err error
	// The process is as old as the node, like the runs that the probes speak for.
	w.pid, err = d.node.StartProcess(simnode.Process{PodUID: simnode.PodUID(w.namespace, w.pod), Started: 1})
	if err != nil {
		return err
	}
	return d.node.Kubelet.AddPod(simnode.Pod{Namespace: w.namespace, Name: w.pod, Containers: []simnode.Container{container}})
}

// addNIC gives the node an InfiniBand NIC, which the trainer opens.
func (d *demo) addNIC() error {
	return errors.Join(
		d.node.Sysfs().AddNIC(simnode.NIC{Name: nic, Path: []string{"0000:80:01.0", "0000:81:00.0"}}),
		d.node.OpenNIC(d.trainer.pid, nic),
	)
}
