package health

import (
	"fmt"
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

var drillCause = model.Diagnosis{
	Signal:  model.Signal{Kind: model.Pretend},
	Name:    "a pretend fault",
	Meaning: "An operator ran `gpuwitness drill`. Nothing is wrong with any GPU.",
}

// A drill is kept apart from impacts and problems, so that it cannot reach a
// GPU's record or any run but its own. It is not saved: a restart ends it.
type drill struct {
	target       model.ContainerRef
	began, until model.Uptime
	reason       string
}

func (t *Tracker) startDrill(order model.Drill) {
	var name model.GPUName
	if g := t.findGPU(func(g *gpu) bool {
		return slices.ContainsFunc(g.holders, func(held grant) bool { return sameContainer(held.ref, order.Target) })
	}); g != nil {
		name = g.Name()
	}
	opened := t.incidents.open(name, t.now.Boot, t.now)
	opened.Drill = true
	t.incidents.explain(opened, drillCause, model.Fault{}, t.now.Boot)
	if order.Target == (model.ContainerRef{}) {
		return
	}
	opened.involve(order.Target, t.ownerOf(order.Target), impact{role: model.Victim, evidence: model.ByDrill, cause: drillCause})
	t.drills = slices.DeleteFunc(t.drills, func(d drill) bool { return t.now.Boot >= d.until })
	t.drills = append(t.drills, drill{
		target: order.Target, began: t.now.Boot, until: t.now.Boot + order.Lasts,
		reason: fmt.Sprintf("Drill on %s: %s. %s Only this run is failed.", name.Short(), drillCause.Name, drillCause.Meaning),
	})
}
