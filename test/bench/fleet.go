package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"net/http"
	"sync"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/agent"
	"github.com/gpuwitness/gpuwitness/internal/api"
)

const watchesPerAgent = 2 // its Node and its Pods

// A fleet is many real agents in this process, each on a simulated node and with
// a connection of its own. They run without NVML and DCGM, which take a process each.
type fleet struct {
	cluster *cluster
	relay   *relay
	rigs    []*rig
	running sync.WaitGroup
}

// fleet counts what the API server is asked through a fleet's three worst moments.
func (b *bench) fleet(ctx context.Context) error {
	if b.cluster == nil {
		return nil
	}
	if err := b.renewCluster(ctx, false); err != nil {
		return err
	}
	f := &fleet{cluster: b.cluster, relay: &relay{address: "127.0.0.1:0", server: b.cluster.address}}
	ctx, stop := context.WithCancelCause(ctx)
	defer f.close()
	defer stop(nil)
	if err := f.build(ctx, b); err != nil {
		return err
	}

	var phases []traffic
	for _, p := range [...]phase{
		{"Cold start", func() error { return f.start(ctx, stop) }, f.wantConditions},
		{"API server restart", func() error { return f.restartServer(ctx) }, f.wantWatches},
		{"A fault on every node", func() error { return f.faultAll(ctx) }, f.wantEventsWritten},
	} {
		log.Print("  ", p.name)
		seen, err := f.observe(ctx, p)
		if err != nil {
			return fmt.Errorf("%s: %w", p.name, errors.Join(err, context.Cause(ctx)))
		}
		if open := int(f.relay.connections.Load()); open < len(f.rigs) {
			return fmt.Errorf("%d agents share %d connections", len(f.rigs), open)
		}
		phases = append(phases, seen)
	}
	b.report.tables = append(b.report.tables, trafficTables(phases, len(f.rigs))...)

	events, err := callFor[corev1.EventList](ctx, f.cluster, http.MethodGet, "/api/v1/events", nil)
	if err != nil {
		return err
	}
	b.report.add(row{
		measure: fmt.Sprintf("Fleet: Events missing or repeated, of %s", number(float64(len(f.rigs)*len(faultEvents)))),
		unit:    number, ours: figure{}.with(float64(wrongEvents(events.Items, len(f.rigs)))), target: target{atMost: new(0.0)},
	})
	return nil
}

func (f *fleet) build(ctx context.Context, b *bench) error {
	log.Printf("  making %d nodes", b.agents)
	for range b.agents {
		r, err := b.newRig(ctx, usualSize)
		if err != nil {
			return err
		}
		f.rigs = append(f.rigs, r)
	}
	last := podName(f.rigs[len(f.rigs)-1].name, usualSize.pods-1)
	return errors.Join(f.cluster.awaitCached(ctx, last), f.relay.open(ctx))
}

func (f *fleet) close() {
	f.running.Wait()
	if f.relay.listener != nil {
		f.relay.close()
	}
	for _, r := range f.rigs {
		r.close()
	}
}

func (f *fleet) start(ctx context.Context, fail func(error)) error {
	var configs []agent.Config
	for _, r := range f.rigs {
		config := agent.DefaultConfig()
		config.NodeName, config.Listen, config.Log = r.name, "127.0.0.1:0", slog.New(slog.DiscardHandler)
		config.Kube, config.Kubeconfig = "on", r.kubeconfig()
		config.Kmsg, config.NVMLLibrary = r.Kmsg(), agent.Off
		config.PodResourcesDir, config.DevicePluginsDir = r.PodResourcesDir(), r.DevicePluginsDir()
		config.ProcRoot, config.SysRoot, config.StateDir = r.ProcRoot(), r.SysRoot(), r.StateDir()
		if err := f.cluster.writeAgentConfig(ctx, r, f.relay.address); err != nil {
			return err
		}
		configs = append(configs, config)
	}
	for _, config := range configs {
		f.running.Go(func() { fail(agent.Run(ctx, config)) })
	}
	return nil
}

// restartServer kills it, and lets the agents in again once its successor is ready.
func (f *fleet) restartServer(ctx context.Context) error {
	f.relay.close()
	f.cluster.server.end(syscall.SIGKILL)
	if err := f.cluster.startServer(ctx); err != nil {
		return err
	}
	return f.relay.open(ctx)
}

func (f *fleet) faultAll(ctx context.Context) error {
	for _, r := range f.rigs {
		if err := r.feed.write(ctx, r.feed.record(r.hardwareFault(0))); err != nil {
			return err
		}
	}
	return nil
}

func (f *fleet) wantWatches(trail *auditTrail) error {
	opened := trail.count(func(e auditEntry) bool { return e.Stage == watchOpened })
	ended := trail.count(func(e auditEntry) bool { return e.Stage == answered && e.Verb == "watch" })
	return wantAtLeast("open watches", opened-ended, watchesPerAgent*len(f.rigs))
}

func (f *fleet) wantConditions(trail *auditTrail) error {
	patched := map[string]bool{}
	for _, e := range trail.entries {
		if e.Verb == "patch" && e.ObjectRef.Resource == "nodes" && e.ResponseStatus.Code == http.StatusOK {
			patched[e.ObjectRef.Name] = true
		}
	}
	return errors.Join(f.wantWatches(trail), wantAtLeast("Nodes with conditions", len(patched), len(f.rigs)))
}

// wantEventsWritten counts a conflict too: a write that timed out may have been stored.
func (f *fleet) wantEventsWritten(trail *auditTrail) error {
	written := map[string]bool{}
	for _, e := range trail.entries {
		if code := e.ResponseStatus.Code; e.ObjectRef.Resource == "events" && (code == http.StatusCreated || code == http.StatusConflict) {
			written[e.ObjectRef.Name] = true
		}
	}
	return wantAtLeast("Events", len(written), len(faultEvents)*len(f.rigs))
}

func wantAtLeast(what string, got, want int) error {
	if got < want {
		return fmt.Errorf("%d %s, of %d", got, what, want)
	}
	return nil
}

type eventKind struct{ on, reason string }

// faultEvents are those that one hardware fault under one pod must give.
var faultEvents = []eventKind{
	{"Pod", api.ReasonXid},
	{"StatefulSet", api.ReasonXid},
	{"Node", api.ReasonXid},
	{"Pod", api.ReasonFailed},
	{"Node", api.ReasonFailed},
}

// wrongEvents counts the Events of a fault on each of so many nodes that are
// missing, stored twice or counted twice.
func wrongEvents(events []corev1.Event, nodes int) (wrong int) {
	for _, kind := range faultEvents {
		told := map[string]int{}
		for _, event := range events {
			if (eventKind{event.InvolvedObject.Kind, event.Reason}) == kind {
				told[event.Source.Host] += int(max(event.Count, 1))
			}
		}
		wrong += max(nodes-len(told), 0)
		for _, times := range told {
			wrong += times - 1
		}
	}
	return wrong
}

// awaitCached waits until the API server has heard from etcd of a pod, and so of all before it.
func (c *cluster) awaitCached(ctx context.Context, pod string) error {
	return poll(ctx, 100*time.Millisecond, func() error {
		_, err := c.call(ctx, http.MethodGet, podsPath+"/"+pod+"?resourceVersion=0", nil)
		return err
	})
}
