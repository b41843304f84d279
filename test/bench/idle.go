package main

import (
	"context"
	"errors"
	"log"
	"time"
)

// idleFigures is what one program costs while nothing happens.
type idleFigures struct{ rss, ownRSS, anonymous, pss, cpu, ownCPU figure }

// idle leaves all the programs alone, side by side, through the same minutes.
func (b *bench) idle(ctx context.Context) error {
	var trail *auditTrail
	if b.cluster != nil {
		var err error
		if trail, err = b.cluster.followAudit(); err != nil {
			return err
		}
	}
	return b.runTogether(ctx, b.programs(), nil, func(all []*instance) error {
		for _, i := range all {
			i.close()
		}
		pause(ctx, 2*b.settle)
		began := time.Now()
		if err := b.watchIdle(ctx, all); err != nil || trail == nil {
			return err
		}
		return b.reportIdleTraffic(trail, began)
	})
}

// runTogether adds the programs to those that run, and then calls use.
func (b *bench) runTogether(ctx context.Context, programs []*program, running []*instance, use func([]*instance) error) error {
	if len(programs) == 0 {
		return use(running)
	}
	return b.runFresh(ctx, programs[0], func(i *instance) error {
		return b.runTogether(ctx, programs[1:], append(running, i), use)
	})
}

func (b *bench) watchIdle(ctx context.Context, all []*instance) error {
	period := b.idleFor / time.Duration(b.rounds)
	figures, last := map[*program]idleFigures{}, map[*program]usage{}
	for round := 0; round <= b.rounds; round++ {
		if round > 0 {
			log.Printf("  round %d: %s", round, period)
			pause(ctx, period)
		}
		for _, i := range all {
			now, err := i.usage()
			if err != nil {
				return err
			}
			if f := figures[i.program]; round > 0 {
				cpu, err := now.cpuSince(last[i.program])
				if err != nil {
					return err
				}
				ownCPU := (now.ownCPU - last[i.program].ownCPU).Seconds()
				figures[i.program] = idleFigures{
					f.rss.with(now.rss), f.ownRSS.with(now.ownRSS), f.anonymous.with(now.anonymous), f.pss.with(now.pss),
					f.cpu.with(cpu / period.Minutes()), f.ownCPU.with(ownCPU / period.Minutes()),
				}
			}
			last[i.program] = now
		}
	}
	b.report.compare("Idle RSS", byteSize, target{ratioAtMost: 0.75}, func(p *program) figure { return figures[p].rss })
	b.report.add(row{measure: "Idle RSS, without the children", unit: byteSize, ours: figures[witness].ownRSS})
	b.report.compare("Idle RSS, anonymous", byteSize, target{}, func(p *program) figure { return figures[p].anonymous })
	b.report.compare("Idle PSS", byteSize, target{}, func(p *program) figure { return figures[p].pss })
	b.report.compare("Idle CPU a minute", duration, target{ratioAtMost: 1}, func(p *program) figure { return figures[p].cpu.averaged() })
	b.report.add(row{measure: "Idle CPU a minute, without the children", unit: duration, ours: figures[witness].ownCPU.averaged()})
	return ctx.Err()
}

func (b *bench) reportIdleTraffic(trail *auditTrail, began time.Time) error {
	if err := trail.update(); err != nil {
		return err
	}
	if trail.count(func(e auditEntry) bool { return e.Stage == watchOpened }) == 0 {
		return errors.New("the audit log lacks even the agent's watches, so it cannot show that there was nothing else")
	}
	others := trail.count(func(e auditEntry) bool { return isRequest(e) && e.Verb != "watch" && e.StageTimestamp.After(began) })
	b.report.add(row{
		measure: "API requests other than watches, in " + duration(b.idleFor.Seconds()) + " idle",
		unit:    number, ours: figure{}.with(float64(others)), target: target{atMost: new(0.0)},
	})
	return nil
}
