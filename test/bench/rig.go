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
type size struct{ pods, holders int }

var usualSize = size{pods: 24, holders: gpusPerNode}

// A rig is a new simulated node, with its objects in the API server.
type rig struct {
	*simnode.Node
	*script
	name   string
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
	r := &rig{Node: node, script: newScript(node.GPUs), name: name, keep: b.keep}
	if r.feed, err = openFeed(node.Kmsg()); err != nil {
		return nil, err
	}
	if err = r.startKubelet(size); err == nil && b.cluster != nil {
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

// startKubelet gives holder n the GPU n, or with many holders, a replica of it.
func (r *rig) startKubelet(size size) (err error) {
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
			_, err := r.StartProcess(simnode.Process{PID: pidOf(n), PodUID: r.podUID(n), Started: clock.Uptime() - runAge})
			errs = append(errs, err)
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
