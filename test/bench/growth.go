package main

import (
	"context"
	"fmt"
	"log"
	"time"
)

const (
	growthFactor = 10
	// growthSamples is how often a route is timed in a round.
	growthSamples = 21
)

// A load is how much a node has of everything that grows.
type load struct {
	size
	incidents int
}

var busyNode = load{size{pods: 110, holders: 80}, 100}

func (l load) times(n int) load { return load{size{l.pods * n, l.holders * n}, l.incidents * n} }

// costs is what a load takes.
type costs struct{ start, fault, probe, gpus, metrics, cpu, rss figure }

// growth compares a busy node with one that has ten times as much of everything.
func (b *bench) growth(ctx context.Context) error {
	var usual, tenfold costs
	for round := range b.rounds {
		log.Printf("  round %d", round+1)
		if err := b.addCosts(ctx, busyNode, &usual); err != nil {
			return err
		}
		if err := b.addCosts(ctx, busyNode.times(growthFactor), &tenfold); err != nil {
			return err
		}
	}
	const against = "usual size"
	linear := target{ratioAtMost: growthFactor}
	b.report.add(
		row{"Tenfold: start to first right verdict", duration, tenfold.start, against, usual.start, linear},
		row{"Tenfold: log line to failing probe", duration, tenfold.fault, against, usual.fault, linear},
		row{"Tenfold: probe answer", duration, tenfold.probe, against, usual.probe, linear},
		row{"Tenfold: `/gpus`", duration, tenfold.gpus, against, usual.gpus, linear},
		row{"Tenfold: `/metrics`", duration, tenfold.metrics, against, usual.metrics, linear},
		row{"Tenfold: idle CPU a minute", duration, tenfold.cpu.averaged(), against, usual.cpu.averaged(), linear},
		row{"Tenfold: RSS", byteSize, tenfold.rss, against, usual.rss, linear},
	)
	return nil
}

func (b *bench) addCosts(ctx context.Context, l load, c *costs) error {
	const missed = 1 // only the fault that decides the verdict
	restart, err := b.restart(ctx, l.size, l.incidents, missed, func(i *instance) error {
		if err := b.addIdleCosts(ctx, i, c); err != nil {
			return err
		}
		for path, f := range map[string]*figure{i.rig.probePath(sparedGPU): &c.probe, "/gpus": &c.gpus, "/metrics": &c.metrics} {
			took, err := i.timeRoute(ctx, path)
			if err != nil {
				return err
			}
			*f = f.with(took)
		}
		var faults []float64
		for gpu := 1; gpu <= sparedGPU; gpu++ { // the others have had a fault
			_, took, err := i.timeFault(ctx, gpu)
			if err != nil {
				return err
			}
			faults = append(faults, took)
		}
		c.fault = c.fault.with(nearestRank(faults, 50))
		return nil
	})
	if err != nil {
		return fmt.Errorf("with %d pods: %w", l.pods, err)
	}
	c.start = c.start.with(restart.took.Seconds())
	return nil
}

func (b *bench) addIdleCosts(ctx context.Context, i *instance, c *costs) error {
	before, err := b.rested(ctx, i)
	if err != nil {
		return err
	}
	began := time.Now()
	after, err := b.rested(ctx, i)
	if err != nil {
		return err
	}
	cpu, err := after.cpuSince(before)
	c.cpu, c.rss = c.cpu.with(cpu/time.Since(began).Minutes()), c.rss.with(after.rss)
	return err
}

// timeRoute returns the median time of an answer.
func (i *instance) timeRoute(ctx context.Context, path string) (float64, error) {
	var timings []float64
	for range growthSamples {
		began := time.Now()
		if _, err := i.get(ctx, path); err != nil {
			return 0, err
		}
		timings = append(timings, time.Since(began).Seconds())
	}
	return nearestRank(timings, 50), nil
}
