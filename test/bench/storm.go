package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"runtime/debug"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	probeInterval = time.Millisecond
	idleProbing   = 2 * time.Second
)

// storm times a burst of records, from the first until all are counted.
func (b *bench) storm(ctx context.Context) error {
	for _, kind := range [...]struct {
		name        string
		linesPerXid int
	}{{"all Xids", allXid}, {"mixed log", mixedLog}} {
		rates := map[*program]figure{}
		var ceiling, inBulk figure
		err := b.inTurns(func(p *program, _ int) error {
			if p == witness {
				fastest, feederErr := b.feederRate(ctx, kind.linesPerXid)
				rate, err := b.bulkRate(ctx, kind.linesPerXid)
				if err := errors.Join(feederErr, err); err != nil {
					return err
				}
				ceiling, inBulk = ceiling.with(fastest), inBulk.with(rate)
			}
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
		measure := "Storm, lines a second, " + kind.name
		b.report.compare(measure, perSecond, target{ratioAtLeast: 5}, func(p *program) figure { return rates[p] })
		b.report.add(
			row{measure + ", read in bulk", perSecond, inBulk, npd.name, rates[npd], target{ratioAtLeast: 5}},
			row{measure: measure, unit: perSecond, ours: rates[witness], against: "a loop that only reads", reference: ceiling},
		)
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

// bulkRate feeds the agent through an ordinary FIFO, where one read gives many
// records. That shows its own speed, apart from the price of a system call.
func (b *bench) bulkRate(ctx context.Context, linesPerXid int) (rate float64, err error) {
	err = b.runFresh(ctx, witness, func(i *instance) error {
		var records []byte
		for _, message := range i.rig.storm(b.lines, linesPerXid) {
			records = append(records, i.rig.feed.record(message)...)
		}
		began := time.Now()
		if err := os.WriteFile(i.rig.Kmsg(), records, 0o600); err != nil {
			return err
		}
		err := i.await(ctx, time.Millisecond, func() error { return i.counted(i, ctx) })
		rate = float64(b.lines) / time.Since(began).Seconds()
		return err
	})
	return rate, err
}

// feederRate returns the records a second that a reader gets if it does nothing
// with them. No program can be measured as faster.
func (b *bench) feederRate(ctx context.Context, linesPerXid int) (float64, error) {
	r, err := b.newRig(ctx, size{})
	if err != nil {
		return 0, err
	}
	defer r.close()
	fd, err := unix.Open(r.Kmsg(), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, os.NewSyscallError("open", err)
	}
	staged, done := b.stage(r, b.lines, linesPerXid), make(chan struct{})
	began := time.Now()
	go func() {
		defer close(done)
		defer unix.Close(fd)
		buffer := make([]byte, 8192)
		for left := b.lines; left > 0; left-- {
			if n, _ := unix.Read(fd, buffer); n == 0 {
				return // the rig is closed
			}
		}
	}()
	if err := staged.release(ctx); err != nil {
		return 0, err
	}
	select {
	case <-done:
		return float64(b.lines) / time.Since(began).Seconds(), nil
	case <-time.After(time.Minute):
		return 0, errors.New("this kernel's FIFO gives more than one record for each read")
	}
}

// flood probes the agent through a million Xids, and weighs it before and after.
func (b *bench) flood(ctx context.Context) error {
	var calm, stormy samples
	var before, after, peak figure
	for round := range b.rounds {
		log.Printf("  round %d", round+1)
		err := b.runFresh(ctx, witness, func(i *instance) error {
			idle, err := b.rested(ctx, i)
			if err != nil {
				return err
			}
			calmRound, err := i.probeDuring(ctx, func() error { pause(ctx, idleProbing); return nil })
			if err != nil {
				return err
			}
			stormyRound, err := b.probeThroughFlood(ctx, i)
			if err != nil {
				return err
			}
			used, err := b.rested(ctx, i)
			calm, stormy = append(calm, calmRound), append(stormy, stormyRound)
			before, after, peak = before.with(idle.rss), after.with(used.rss), peak.with(used.peak)
			return err
		})
		if err != nil {
			return err
		}
	}
	xids := number(float64(b.floodLines))
	b.report.add(
		row{"Probe answer in a storm, p50", duration, stormy.percentile(50), "idle", calm.percentile(50), target{}},
		row{"Probe answer in a storm, p99", duration, stormy.percentile(99), "idle", calm.percentile(99), target{}},
		row{"RSS after " + xids + " Xids", byteSize, after, "idle", before, target{ratioAtMost: 1.25}},
		row{"Peak RSS in " + xids + " Xids", byteSize, peak, "idle", before, target{}},
	)
	return nil
}

// rested returns what a program uses once it has been left alone for a while.
func (b *bench) rested(ctx context.Context, i *instance) (usage, error) {
	i.close()
	pause(ctx, b.settle)
	used, err := i.usage()
	if err == nil && len(used.pids) != len(i.whenReady.pids) {
		return used, fmt.Errorf("it had %d processes, and has %d, so its memory cannot be compared", len(i.whenReady.pids), len(used.pids))
	}
	return used, err
}

// probeThroughFlood feeds storm after storm, and probes only while one lasts.
func (b *bench) probeThroughFlood(ctx context.Context, i *instance) (all []float64, err error) {
	for left := b.floodLines; left > 0; left -= b.lines {
		staged := b.stage(i.rig, min(left, b.lines), allXid)
		timings, err := i.probeDuring(ctx, func() error {
			_, err := i.weather(ctx, staged)
			return err
		})
		if err != nil {
			return nil, err
		}
		all = append(all, timings...)
	}
	return all, nil
}

// probeDuring times probes at a steady rate, for a container that must pass. One
// that is held up by the answer before it is charged that wait too.
func (i *instance) probeDuring(ctx context.Context, work func() error) (timings []float64, err error) {
	prober := *i
	prober.asker = &asker{address: i.address}
	defer prober.close()
	err = prober.wantVerdict(ctx, sparedGPU, "ok")

	working, finished := context.WithCancel(ctx)
	var probing sync.WaitGroup
	probing.Go(func() {
		var behind time.Duration
		for due := time.Now(); err == nil && working.Err() == nil; due = due.Add(probeInterval) {
			time.Sleep(time.Until(due))
			sent := time.Now()
			if err = prober.wantVerdict(ctx, sparedGPU, "ok"); err != nil {
				err = fmt.Errorf("probe a container whose GPU had no fault: %w", err)
			}
			took := behind + time.Since(sent)
			timings, behind = append(timings, took.Seconds()), max(took-probeInterval, 0)
		}
	})
	workErr := work()
	finished()
	probing.Wait()
	return timings, errors.Join(err, workErr)
}
