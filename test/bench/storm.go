package main

import (
	"context"
	"fmt"
	"log"
	"runtime/debug"
	"time"
)

// storm times a burst of records, from the first until all are counted.
func (b *bench) storm(ctx context.Context) error {
	if b.cluster != nil {
		if err := b.renewCluster(ctx, true); err != nil {
			return err
		}
	}
	for _, kind := range [...]struct {
		name        string
		linesPerXid int
		timesNPD    float64
	}{{"all Xids", allXid, 5}, {"mixed log", mixedLog, 3}} {
		rates := map[*program]figure{}
		err := b.inTurns(func(p *program) error {
			return b.runFresh(ctx, p, func(i *instance) error {
				lines := b.lines / p.stormShare
				took, err := i.weather(ctx, b.stage(i.rig, lines, kind.linesPerXid))
				rates[p] = rates[p].with(float64(lines) / took.Seconds())
				return err
			})
		})
		if err != nil {
			return err
		}
		b.report.compare("Storm, lines a second, "+kind.name, perSecond, targets{npd: {ratioAtLeast: kind.timesNPD}},
			func(p *program) figure { return rates[p] })
	}
	return nil
}

// inTurns gives each program a turn in every round, and changes who goes first.
func (b *bench) inTurns(turn func(*program) error) error {
	programs := b.available(witness, release, npd, gpud)
	for round := range b.rounds {
		for n := range programs {
			p := programs[(n+round)%len(programs)]
			log.Printf("  round %d: %s", round+1, p.name)
			if err := turn(p); err != nil {
				return fmt.Errorf("%s: %w", p.name, err)
			}
		}
	}
	return nil
}

func (b *bench) stage(r *rig, lines, linesPerXid int) *backlog {
	staged := r.feed.stage(r.storm(lines, linesPerXid))
	debug.FreeOSMemory() // now, and not during what is timed
	if len(staged.unstaged) > 0 {
		b.report.note("Storms were written while they were read, which slows them: holding one ready takes root.")
	}
	return staged
}

// weather returns how long a program takes to count a backlog.
func (i *instance) weather(ctx context.Context, staged *backlog) (time.Duration, error) {
	i.close() // it may have idled too long
	began := time.Now()
	if err := staged.release(ctx); err != nil {
		return 0, err
	}
	err := i.await(ctx, time.Millisecond, func() error { return i.counted(i, ctx) })
	return time.Since(began), err
}

// flood weighs the agent before and after a million Xids.
func (b *bench) flood(ctx context.Context) error {
	return b.runFresh(ctx, witness, func(i *instance) error {
		before, err := b.rested(ctx, i)
		for left := b.floodLines; left > 0 && err == nil; left -= b.lines {
			_, err = i.weather(ctx, b.stage(i.rig, min(left, b.lines), allXid))
		}
		if err != nil {
			return err
		}
		after, err := b.rested(ctx, i)
		if err != nil {
			return err
		}
		if len(after.pids) != len(before.pids) {
			return fmt.Errorf("it had %d processes, and has %d, so its memory cannot be compared", len(before.pids), len(after.pids))
		}
		measure := "PSS after " + number(float64(b.floodLines)) + " Xids"
		b.report.add(row{measure, byteSize, figure{}.with(after.pss), "idle", figure{}.with(before.pss), target{ratioAtMost: 1.25}})
		return nil
	})
}

// rested returns what a program uses once it has been left alone for a while.
func (b *bench) rested(ctx context.Context, i *instance) (usage, error) {
	i.close()
	pause(ctx, b.settle)
	return i.usage()
}
