package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"
)

// ringRecords fills a ring buffer of about 4 MiB, 16 times the usual default.
const ringRecords = 40_000

// start times an agent's return to a full journal, and to a ring buffer full of
// what it missed. The last record is the fault that decides the verdict.
func (b *bench) start(ctx context.Context) error {
	var took, full, empty figure
	var incidents int
	for round := range b.rounds {
		log.Printf("  round %d", round+1)
		err := b.runFresh(ctx, witness, func(i *instance) error {
			idle, err := b.rested(ctx, i)
			empty = empty.with(idle.rss)
			return err
		})
		if err != nil {
			return err
		}
		restart, err := b.restart(ctx, usualSize, untilFull, ringRecords, func(i *instance) error {
			used, err := b.rested(ctx, i)
			full = full.with(used.rss)
			return err
		})
		if err != nil {
			return err
		}
		took, incidents = took.with(restart.took.Seconds()), restart.incidents
	}
	b.report.add(
		row{measure: "Start to first right verdict", unit: duration, ours: took, target: target{atMost: new(1.0)}},
		row{"RSS with a full journal", byteSize, full, "idle", empty, target{ratioAtMost: 1.25}},
	)
	b.report.note("The full journal held %s incidents.", number(float64(incidents)))
	return nil
}

type restart struct {
	incidents int
	took      time.Duration // from exec to the failing verdict
}

// restart starts an agent on a node with a history, and lends it to use.
func (b *bench) restart(ctx context.Context, size size, incidents, missed int, use func(*instance) error) (result restart, err error) {
	r, err := b.newRig(ctx, size)
	if err != nil {
		return result, err
	}
	defer r.close()
	if result.incidents, err = b.giveHistory(ctx, r, incidents); err != nil {
		return result, fmt.Errorf("fill the journal: %w", err)
	}
	staged, released := b.stage(r, missed, mixedLog), make(chan error, 1)
	feeding, stopFeeding := context.WithCancel(ctx)
	defer stopFeeding()
	go func() { released <- staged.release(feeding) }()

	i, err := b.launch(ctx, witness, r)
	if err != nil {
		return result, err
	}
	defer i.stop()
	if err := i.await(ctx, time.Millisecond, func() error { return i.wantVerdict(ctx, lastGPU, "fail") }); err != nil {
		return result, err
	}
	result.took = time.Since(i.started)
	err = i.await(ctx, 10*time.Millisecond, func() error {
		return errors.Join(i.agentCounted(ctx), i.wantVerdict(ctx, sparedGPU, "ok"))
	})
	if err := errors.Join(err, i.awaitReady(ctx), <-released); err != nil {
		return result, err
	}
	if err := use(i); err != nil {
		return result, err
	}
	return result, i.wantHistory(ctx, result.incidents)
}
