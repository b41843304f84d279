package main

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"
)

const (
	growthFactor = 10
	// routeSamples is how often a route is timed.
	routeSamples = 21
	// faultGap lets the agent finish with one fault, and fall asleep, before the next.
	faultGap = 200 * time.Millisecond
)

// A load is how much a node has of everything that grows.
type load struct {
	size
	incidents int
}

var busyNode = load{size{pods: 110, holders: 80, nics: 8}, 100}

func (l load) times(n int) load {
	return load{size{l.pods * n, l.holders * n, l.nics * n}, l.incidents * n}
}

// waits are how long the agent keeps someone waiting.
type waits struct{ start, fault, gpus, metrics figure }

// growth compares a busy node with one that has ten times as much of everything.
func (b *bench) growth(ctx context.Context) error {
	loads := [...]load{busyNode, busyNode.times(growthFactor)}
	var agents []*instance
	var took [len(loads)]waits
	for n, l := range loads {
		r, err := b.newRig(ctx, l.size)
		if err != nil {
			return err
		}
		defer r.close()
		if err := b.giveHistory(ctx, r, l.incidents); err != nil {
			return fmt.Errorf("fill the journal: %w", err)
		}
		if took[n].start, err = b.timeStarts(ctx, r); err != nil {
			return err
		}
		i, err := b.launch(ctx, witness, r)
		if err != nil {
			return err
		}
		defer i.stop()
		agents = append(agents, i)
	}
	b.settleDown(ctx, agents)
	costs, err := b.watchIdle(ctx, agents, b.idleFor/4)
	if err != nil {
		return err
	}
	for n, i := range agents {
		if err := errors.Join(i.wantHistory(ctx, loads[n].incidents), i.timeAnswers(ctx, &took[n])); err != nil {
			return fmt.Errorf("with %d pods: %w", loads[n].pods, err)
		}
	}

	add := func(measure string, unit unit, usual, tenfold figure) {
		b.report.add(row{"Tenfold: " + measure, unit, tenfold, "a busy node", usual, target{ratioAtMost: growthFactor}})
	}
	usual, tenfold := costs[setting{witness, loads[0].size}], costs[setting{witness, loads[1].size}]
	add("idle CPU a minute", duration, usual.cpu, tenfold.cpu)
	add("PSS", byteSize, usual.pss, tenfold.pss)
	add("start until it knows its node", duration, took[0].start, took[1].start)
	add("log line to failing probe", duration, took[0].fault, took[1].fault)
	add("`/gpus`", duration, took[0].gpus, took[1].gpus)
	add("`/metrics`", duration, took[0].metrics, took[1].metrics)
	return nil
}

func (b *bench) timeStarts(ctx context.Context, r *rig) (figure, error) {
	return median(b.rounds, func(int) (took time.Duration, err error) {
		err = b.runOn(ctx, witness, r, func(i *instance) error {
			took = time.Since(i.started)
			i.end(syscall.SIGTERM)
			return nil
		})
		return took, err
	})
}

// timeAnswers takes the median of each wait but the start.
func (i *instance) timeAnswers(ctx context.Context, into *waits) error {
	var gpusErr, metricsErr, faultErr error
	into.gpus, gpusErr = median(routeSamples, func(int) (time.Duration, error) { return i.timeRoute(ctx, "/gpus") })
	into.metrics, metricsErr = median(routeSamples, func(int) (time.Duration, error) { return i.timeRoute(ctx, "/metrics") })
	// The first GPU has had a fault, for the journal's sake.
	into.fault, faultErr = median(gpusPerNode-1, func(n int) (time.Duration, error) { return i.timeFault(ctx, n+1) })
	return errors.Join(gpusErr, metricsErr, faultErr)
}

func median(count int, sample func(n int) (time.Duration, error)) (figure, error) {
	var seconds []float64
	for n := range count {
		took, err := sample(n)
		if err != nil {
			return figure{}, err
		}
		seconds = append(seconds, took.Seconds())
	}
	return samples{seconds}.percentile(50), nil
}

func (i *instance) timeRoute(ctx context.Context, path string) (time.Duration, error) {
	began := time.Now()
	_, err := i.get(ctx, path)
	return time.Since(began), err
}

// timeFault logs a GPU's first hardware fault, and asks without a pause until its holder fails.
func (i *instance) timeFault(ctx context.Context, gpu int) (time.Duration, error) {
	if err := i.wantVerdict(ctx, gpu, "ok"); err != nil { // which also opens the connection
		return 0, fmt.Errorf("before its fault: %w", err)
	}
	pause(ctx, faultGap)
	record := i.rig.feed.record(i.rig.hardwareFault(gpu))
	logged := time.Now()
	err := i.rig.feed.write(ctx, record)
	if err == nil {
		err = i.await(ctx, 0, func() error { return i.wantVerdict(ctx, gpu, "fail") })
	}
	return time.Since(logged), err
}
