package fleet

import (
	"fmt"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// A View says how to print an answer for people.
type View struct {
	*show.Printer
	// Wide shows everything, and not only what fits on a screen.
	Wide bool
	Now  time.Time
	// WithClusterFlags points commands at the cluster.
	WithClusterFlags func(string) string
}

// fitting returns the first items that there is room for, which in a wide view is all.
func fitting[Item any](v View, items []Item, room int) []Item {
	if v.Wide {
		return items
	}
	return items[:min(len(items), room)]
}

func (v View) headings(always []string, ifWide ...string) []string {
	if v.Wide {
		return append(always, ifWide...)
	}
	return always
}

func (v View) more(left int) {
	if left > 0 {
		v.Linef(show.Plain, "And %d more (-o wide shows all).", left)
	}
}

func (v View) gaps(gaps Gaps) {
	const mostErrors, longestError = 2, 200
	var lines, nodes []string
	for _, agent := range gaps.Unreachable {
		nodes = append(nodes, agent.Node)
		lines = append(lines, fmt.Sprintf("Could not ask the agent on %s: %s.", agent.Node, plain.Cut(agent.Error, longestError)))
	}
	if !v.Wide && len(lines) > mostErrors {
		lines = []string{lines[0] + " Nor those on " + show.Some(nodes[1:], mostNames) + " (-o wide shows each)."}
	}
	if len(gaps.Unread) > 0 {
		lines = append(lines, "Could not read "+strings.Join(gaps.Unread, "; ")+".")
	}
	if len(lines)+len(gaps.Notes) > 0 {
		v.Line()
	}
	for _, line := range lines {
		v.Paragraph("", show.Warning, line)
	}
	for _, note := range gaps.Notes {
		v.Paragraph("", show.Plain, note)
	}
}

// tally returns "3 ready, 1 down", without the states that nothing is in.
func tally(counts map[string]int, states ...string) string {
	var parts []string
	for _, state := range states {
		if counts[state] > 0 {
			parts = append(parts, fmt.Sprintf("%d %s", counts[state], state))
		}
	}
	return strings.Join(parts, ", ")
}

// indexOf is the shortest way to tell a node's GPUs apart in a table.
func indexOf(gpu model.GPUName) string {
	return strings.TrimPrefix(strings.TrimPrefix(gpu.Short(), "GPU "), "at PCI ")
}
