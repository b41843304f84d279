package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

// An idleCost is what a program takes while nothing happens.
type idleCost struct {
	cpu            figure // seconds a minute
	wakeUps        figure // a second
	calls          figure // of NVML, for each GPU in a minute
	pss, anonymous figure
}

// A setting is a program on a node of some size.
type setting struct {
	*program
	size
}

// idle leaves all the programs alone, side by side, through the same minutes.
func (b *bench) idle(ctx context.Context) error {
	trail, err := b.cluster.followAudit()
	if err != nil {
		return err
	}
	var all []*instance
	for _, s := range b.idleSettings() {
		r, err := b.newRig(ctx, s.size)
		if err != nil {
			return err
		}
		defer r.close()
		i, err := b.launch(ctx, s.program, r)
		if err != nil {
			return err
		}
		defer i.stop()
		all = append(all, i)
	}
	b.settleDown(ctx, all)
	began := time.Now()
	costs, err := b.watchIdle(ctx, all, b.idleFor)
	if err != nil {
		return err
	}
	var ours []*instance
	for _, i := range all {
		if i.program == witness || i.program == withDCGM {
			ours = append(ours, i)
			err = errors.Join(err, i.wantAllWell(ctx))
		}
	}
	if err != nil {
		return err
	}
	b.reportIdle(costs)
	return b.reportRequests(trail, ours, began)
}

func (b *bench) idleSettings() (settings []setting) {
	for _, p := range b.available(witness, withDCGM, release, npd, gpud) {
		settings = append(settings, setting{p, usualSize})
	}
	for _, p := range b.available(witness, release) {
		settings = append(settings, setting{p, vacantSize})
	}
	return settings
}

// settleDown hangs up on the programs, and lets them finish what their start set off.
func (b *bench) settleDown(ctx context.Context, all []*instance) {
	for _, i := range all {
		i.close()
	}
	pause(ctx, 2*b.settle)
}

// A reading is what a program had used by some time.
type reading struct {
	usage
	calls uint64
	at    time.Time
}

func (i *instance) read() (reading, error) {
	used, usageErr := i.usage()
	calls, err := i.rig.Calls()
	return reading{used, calls, time.Now()}, errors.Join(usageErr, err)
}

// watchIdle reads all the programs at the start and at the end of each round.
func (b *bench) watchIdle(ctx context.Context, all []*instance, length time.Duration) (map[setting]idleCost, error) {
	period := length / time.Duration(b.rounds)
	costs, last := map[setting]idleCost{}, map[*instance]reading{}
	for round := range b.rounds + 1 {
		if round > 0 {
			log.Printf("  round %d: %s", round, period)
			pause(ctx, period)
		}
		for _, i := range all {
			now, err := i.read()
			if s := (setting{i.program, i.rig.size}); round > 0 {
				err = errors.Join(err, checkSameProcesses(last[i].usage, now.usage))
				costs[s] = costs[s].with(last[i], now)
			}
			if err != nil {
				return nil, fmt.Errorf("%s: %w", i.name, err)
			}
			last[i] = now
		}
	}
	return costs, ctx.Err()
}

// with takes one more round.
func (c idleCost) with(before, after reading) idleCost {
	length := after.at.Sub(before.at)
	return idleCost{
		cpu:       c.cpu.with((after.cpu - before.cpu).Seconds() / length.Minutes()).averaged(),
		wakeUps:   c.wakeUps.with((float64(after.wakeUps) - float64(before.wakeUps)) / length.Seconds()).averaged(),
		calls:     c.calls.with(float64(after.calls-before.calls) / gpusPerNode / length.Minutes()).averaged(),
		pss:       c.pss.with(after.pss),
		anonymous: c.anonymous.with(after.anonymous),
	}
}

// wantAllWell keeps an agent that has gone blind from passing for a cheap one.
func (i *instance) wantAllWell(ctx context.Context) error {
	node, err := getJSON[api.GPUs](ctx, i.asker, "/gpus")
	if err == nil && (len(node.Problems) > 0 || node.Sources["nvml"].State != "ok") {
		return fmt.Errorf("%s was not idle: it has the problems %+v and the sources %+v", i.name, node.Problems, node.Sources)
	}
	return errors.Join(err, i.agentReady(ctx))
}

func (b *bench) reportIdle(costs map[setting]idleCost) {
	usual := func(p *program) idleCost { return costs[setting{p, usualSize}] }
	vacant := func(p *program) idleCost { return costs[setting{p, vacantSize}] }
	r := &b.report
	r.compare("Idle CPU a minute", duration, targets{npd: {ratioAtMost: 3}, release: {ratioAtMost: 0.15}},
		func(p *program) figure { return usual(p).cpu })
	r.compare("Idle wake-ups", perSecond, targets{release: {ratioAtMost: 0.15}}, func(p *program) figure { return usual(p).wakeUps })
	fewCalls := target{ratioAtMost: 0.25}
	r.add(
		row{"NVML calls a minute, each GPU with a holder at work", number, usual(witness).calls, release.name, usual(release).calls, fewCalls},
		row{"NVML calls a minute, each GPU with no holder", number, vacant(witness).calls, release.name, vacant(release).calls, fewCalls},
	)
	r.compare("Idle PSS", byteSize, targets{npd: {ratioAtMost: 0.9}}, func(p *program) figure { return usual(p).pss })
	r.compare("Idle PSS, anonymous", byteSize, targets{release: {ratioAtMost: 1.25}}, func(p *program) figure { return usual(p).anonymous })

	more, without := usual(withDCGM), usual(witness)
	r.add(
		row{"With DCGM: idle CPU a minute", duration, more.cpu, "without", without.cpu, target{}},
		row{"With DCGM: idle wake-ups", perSecond, more.wakeUps, "without", without.wakeUps, target{}},
		row{"With DCGM: idle PSS", byteSize, more.pss, "without", without.pss, target{}},
	)
}

// reportRequests counts what the API server's own log has of these agents.
func (b *bench) reportRequests(trail *auditTrail, agents []*instance, began time.Time) error {
	if trail == nil {
		return nil
	}
	if err := trail.update(); err != nil {
		return err
	}
	requests := 0
	for _, i := range agents {
		if trail.count(func(e auditEntry) bool { return e.isFrom(i.rig.name) && e.Stage == watchOpened }) == 0 {
			return errors.New("the audit log lacks even an agent's watches, so it cannot show that there was nothing else")
		}
		requests += trail.count(func(e auditEntry) bool {
			return e.isFrom(i.rig.name) && isRequest(e) && e.Verb != "watch" && e.StageTimestamp.After(began)
		})
	}
	b.report.add(row{
		measure: "API requests other than watches, in " + duration(b.idleFor.Seconds()) + " idle",
		unit:    number, ours: figure{}.with(float64(requests)), target: target{atMost: new(0.0)},
	})
	return nil
}
