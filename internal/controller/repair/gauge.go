package repair

import (
	"slices"
	"strconv"

	"github.com/prometheus/client_golang/prometheus"
)

// A gauge has a series for each step at which a node has an open repair. It remembers
// their labels, since a search by the node's name would read a whole fleet's.
type gauge struct {
	*prometheus.GaugeVec
	seriesOf map[string][]series // by node
}

type series struct{ step, stuck string }

func newGauge() gauge {
	opts := prometheus.GaugeOpts{Name: "gpuwitness_repair", Help: "1 for each step at which a node has a repair that is waiting or under way."}
	return gauge{prometheus.NewGaugeVec(opts, []string{"hostname", "step", "stuck"}), map[string][]series{}}
}

func (g gauge) show(n *nodeState) {
	var shown []series
	for _, incident := range n.incidents {
		if repair := incident.Status.Repair; isOpen(repair.Step) {
			s := series{string(repair.Step), strconv.FormatBool(repair.IsStuck)}
			g.WithLabelValues(n.name, s.step, s.stuck).Set(1)
			shown = append(shown, s)
		}
	}
	for _, s := range g.seriesOf[n.name] {
		if !slices.Contains(shown, s) {
			g.DeleteLabelValues(n.name, s.step, s.stuck)
		}
	}
	g.seriesOf[n.name] = shown
	if shown == nil {
		delete(g.seriesOf, n.name)
	}
}
