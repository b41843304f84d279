package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

const (
	podNamespace  = "default"
	containerName = "main"
	// runAge is how long the containers have run when a rig is made.
	runAge = 30 * time.Second
)

// A size says how full a node is. With more holders than GPUs, they share.
type size struct{ pods, holders, nics int }

var (
	usualSize = size{pods: 24, holders: gpusPerNode, nics: 8}
	// vacantSize is a node whose GPUs wait for work.
	vacantSize = size{pods: 24, nics: 8}
)

// A rig is a new simulated node, with its objects in the API server.
type rig struct {
	*simnode.Node
	*script
	name   string
	size   size
	feed   *feed
	plugin *simnode.Plugin
	keep   bool
}

func (b *bench) newRig(ctx context.Context, size size) (*rig, error) {
	b.rigs++
	name := fmt.Sprintf("gpu-%04d", b.rigs)
	node, err := simnode.Create(filepath.Join(b.dir, name), simnode.Options{DCGM: true})
	if err != nil {
		return nil, err
	}
	r := &rig{Node: node, script: newScript(node.GPUs), name: name, size: size, keep: b.keep}
	if r.feed, err = openFeed(node.Kmsg()); err != nil {
		return nil, err
	}
	if err = errors.Join(r.CountCalls(), r.addDevices(), r.startKubelet(), r.startWork()); err == nil && b.cluster != nil {
		err = b.cluster.addNode(ctx, name, size)
	}
	if err != nil {
		r.close()
		return nil, err
	}
	return r, nil
}

func podName(node string, number int) string { return fmt.Sprintf("trainer-%s-%d", node, number) }

func (r *rig) podUID(number int) string { return simnode.PodUID(podNamespace, podName(r.name, number)) }

// addDevices puts each GPU and NIC behind a PCIe port of its own.
func (r *rig) addDevices() (err error) {
	for n, gpu := range r.GPUs {
		err = errors.Join(err, r.Sysfs().AddPCI(simnode.AsGPU, fmt.Sprintf("0000:00:%02x.0", n), gpu.BusID()))
	}
	for n := range r.size.nics {
		path := []string{fmt.Sprintf("0001:%02x:01.0", 2*n), fmt.Sprintf("0001:%02x:00.0", 2*n+1)}
		err = errors.Join(err, r.Sysfs().AddNIC(simnode.NIC{Name: nicName(n), Path: path}))
	}
	return err
}

func nicName(n int) string { return fmt.Sprint("mlx5_", n) }

// startWork gives each holder a process, which keeps its GPU busy and has a NIC open.
func (r *rig) startWork() (err error) {
	users := map[int][]simnode.User{}
	for n := range r.size.holders {
		_, startErr := r.StartProcess(simnode.Process{PID: pidOf(n), PodUID: r.podUID(n), Started: clock.Uptime() - runAge})
		err = errors.Join(err, startErr, r.OpenNIC(pidOf(n), nicName(n%r.size.nics)))
		users[n%gpusPerNode] = append(users[n%gpusPerNode], simnode.User{PID: pidOf(n), MemoryBytes: 512 * mebibyte})
	}
	busy := simnode.Readings{simnode.Utilization: 100, simnode.Power: 600_000, simnode.Temperature: 65, simnode.MemoryUsed: 64 << 30, simnode.Throttle: 0}
	for gpu, own := range users {
		err = errors.Join(err, r.SetUsers(gpu, own...), r.SetReadings(gpu, busy))
	}
	return err
}

// startKubelet gives holder n the GPU n, or with many holders, a replica of it.
func (r *rig) startKubelet() (err error) {
	size := r.size
	if err := r.Kubelet.Start(); err != nil {
		return err
	}
	if r.plugin, err = r.ListenPlugin(); err != nil {
		return err
	}
	devices := make([]string, max(size.holders, gpusPerNode))
	for n := range devices {
		if devices[n] = r.GPUs[n%gpusPerNode].UUID; size.holders > gpusPerNode {
			devices[n] += fmt.Sprint("::", n/gpusPerNode)
		}
	}
	errs := []error{r.Kubelet.Offer(simnode.GPUResource, devices...)}
	for n := range size.pods {
		container := simnode.Container{Name: containerName}
		if n < size.holders {
			container.Devices = devices[n : n+1]
		}
		errs = append(errs, r.Kubelet.AddPod(simnode.Pod{Namespace: podNamespace, Name: podName(r.name, n), Containers: []simnode.Container{container}}))
	}
	return errors.Join(errs...)
}

// probePath is what the probe in a holder's container asks.
func (r *rig) probePath(holder int) string {
	return fmt.Sprintf("/probe/live?uid=%s&container=%s&age=%.0f", r.podUID(holder), containerName, runAge.Seconds())
}

func (r *rig) path(name string) string { return filepath.Join(r.Dir, name) }

func (r *rig) kubeconfig() string { return r.path("kubeconfig") }

func (r *rig) close() {
	r.feed.close()
	if r.plugin != nil {
		r.plugin.Kill()
	}
	r.Kubelet.Stop()
	if !r.keep {
		_ = os.RemoveAll(r.Dir) // it is tried again at the end
	}
}
