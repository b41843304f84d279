package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/url"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

const (
	// faultGap lets a program finish with one fault, and fall asleep, before the next.
	faultGap = 200 * time.Millisecond
	// timedEvents is how many of a start's faults have their Event timed. Later ones
	// would wait for the limit on writes.
	timedEvents = 4
)

// inTurns gives each program a turn in every round, and changes who goes first.
func (b *bench) inTurns(turn func(p *program, round int) error) error {
	programs := b.programs()
	for round := range b.rounds {
		for n := range programs {
			p := programs[(n+round)%len(programs)]
			log.Printf("  round %d: %s", round+1, p.name)
			if err := turn(p, round); err != nil {
				return fmt.Errorf("%s: %w", p.name, err)
			}
		}
	}
	return nil
}

// latency times the first hardware fault of each GPU, on many new nodes.
func (b *bench) latency(ctx context.Context) error {
	visible := map[*program]samples{}
	for _, p := range b.programs() {
		visible[p] = make(samples, b.rounds)
	}
	stored := make(samples, b.rounds)
	err := b.inTurns(func(p *program, round int) (err error) {
		for n := 0; n < b.starts && err == nil; n++ {
			err = b.runFresh(ctx, p, func(i *instance) error {
				shown, events, err := b.faultEachGPU(ctx, i)
				visible[p][round], stored[round] = append(visible[p][round], shown...), append(stored[round], events...)
				return err
			})
		}
		return err
	})
	if err != nil {
		return err
	}
	for _, p := range [...]float64{50, 99} {
		b.report.compare(fmt.Sprintf("Log line to failing probe, p%g", p), duration, target{},
			func(of *program) figure { return visible[of].percentile(p) })
	}
	b.report.add(
		row{measure: "Log line to Event stored, p50", unit: duration, ours: stored.percentile(50)},
		row{measure: "Log line to Event stored, p99", unit: duration, ours: stored.percentile(99), target: target{atMost: new(0.1)}},
	)
	return nil
}

func (b *bench) faultEachGPU(ctx context.Context, i *instance) (shown, stored []float64, err error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	var events <-chan arrival
	if i.program == witness && b.cluster != nil {
		if events, err = b.cluster.watchXidEvents(ctx, i.rig.name); err != nil {
			return nil, nil, err
		}
	}
	pause(ctx, faultGap)
	for gpu := range gpusPerNode {
		logged, took, err := i.timeFault(ctx, gpu)
		if err != nil {
			return nil, nil, err
		}
		shown = append(shown, took)
		if events == nil || gpu >= timedEvents {
			continue
		}
		event, victim := <-events, podName(i.rig.name, gpu)
		if event.pod != victim {
			return nil, nil, fmt.Errorf("awaited an Event on %s, and got one on %q", victim, event.pod)
		}
		stored = append(stored, event.at.Sub(logged).Seconds())
	}
	return shown, stored, nil
}

// timeFault logs a GPU's first hardware fault, and asks without a pause until it shows.
func (i *instance) timeFault(ctx context.Context, gpu int) (logged time.Time, seconds float64, err error) {
	message := i.rig.hardwareFault(gpu)
	if i.shows(i, ctx, gpu) == nil { // which also opens the connection
		return logged, 0, errors.New("a fault shows before it is logged")
	}
	pause(ctx, faultGap)
	record := i.rig.feed.record(message)
	logged = time.Now()
	if err = i.rig.feed.write(ctx, record); err == nil {
		err = i.await(ctx, 0, func() error { return i.shows(i, ctx, gpu) })
	}
	return logged, time.Since(logged).Seconds(), err
}

// An arrival is a new Event on a pod, as a watch saw it.
type arrival struct {
	pod string
	at  time.Time
}

// watchXidEvents reports the Xid Events on a node's pods, until ctx ends.
func (c *cluster) watchXidEvents(ctx context.Context, node string) (<-chan arrival, error) {
	query := url.Values{"watch": {"true"}, "fieldSelector": {"involvedObject.kind=Pod,reason=" + api.ReasonXid}}
	stream, err := send(ctx, c.admin, http.MethodGet, "https://"+c.address+"/api/v1/events?"+query.Encode(), nil)
	if err != nil {
		return nil, err
	}
	arrivals := make(chan arrival, gpusPerNode)
	go func() {
		defer close(arrivals)
		defer stream.Close()
		for decoder := json.NewDecoder(stream); ; {
			var change struct {
				Type   string
				Object corev1.Event
			}
			if decoder.Decode(&change) != nil {
				return
			}
			if change.Type == "ADDED" && change.Object.Source.Host == node {
				arrivals <- arrival{change.Object.InvolvedObject.Name, time.Now()}
			}
		}
	}()
	return arrivals, nil
}
