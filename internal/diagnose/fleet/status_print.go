package fleet

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/protection"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// Status prints the problems, and then the totals.
func (v View) Status(s *Status) {
	v.headline(s)
	v.stall(s.ControllerDown)
	var groups [][]Problem
	for i, problem := range s.Problems {
		if i == 0 || problem.Cause != s.Problems[i-1].Cause {
			groups = append(groups, nil)
		}
		groups[len(groups)-1] = append(groups[len(groups)-1], problem)
	}
	const roomForProblems = 4
	for _, group := range groups {
		v.problems(group, max(roomForProblems/len(groups), 1))
	}
	v.repairs(s.Repairs)
	if len(s.Nodes) > 0 {
		v.Line()
		v.totals(s)
	}
	v.waiting(s)
	if v.Wide && len(s.Nodes) > 0 {
		v.Line()
		v.nodes(s.Nodes)
		v.gpus(s.Nodes)
	}
	v.gaps(s.Gaps)
}

func (v View) headline(s *Status) {
	troubled := 0
	for _, node := range s.Nodes {
		troubled += min(len(node.Problems), 1)
	}
	switch nodes := show.Count(len(s.Nodes), "GPU node"); {
	case s.nodesUnread:
		v.Linef(show.Warning, "The fleet's state is unknown: you may not read nodes.")
	case len(s.Nodes) == 0:
		v.Linef(show.Warning, "No GPU nodes found: none has a GPU resource, a GPU label or an agent.")
	case troubled > 0:
		v.Linef(show.Bold, "Problems on %d of %s.", troubled, nodes)
	case s.ControllerDown != nil:
		v.Linef(show.Bold, "The controller is down. No other problem was seen on %s.", nodes)
	case len(s.Repairs) > 0:
		v.Linef(show.Bold, "%s not yet over, on %s.", show.Count(len(s.Repairs), "repair"), nodes)
	case len(s.Unread)+len(s.Unreachable) > 0, s.isPartial:
		v.Linef(show.Warning, "Not everything could be read. What could shows no problem on %s.", nodes)
	default:
		v.Linef(show.Good, "No problems seen on %s.", nodes)
	}
}

// problems prints those of one cause: a few in full, and the rest by name.
func (v View) problems(group []Problem, room int) {
	const longestSummary = 400
	check := check{title: group[0].Cause, style: show.Warning}
	if rank := rankOf(group[0].Cause); rank < len(checks) {
		check = checks[rank]
	}
	v.Line()
	v.Linef(check.style, "%s: %s", check.title, show.Count(len(group), "node"))
	var others []string
	for i, problem := range group {
		if !v.Wide && (i >= room || i > 0 && problem.Summary == group[0].Summary) {
			others = append(others, problem.Node)
			continue
		}
		lead, summary := problem.Node, problem.Summary
		if age := show.Age(problem.Since, v.Now); age != "" {
			lead += ", for " + age
		}
		if !v.Wide {
			summary = plain.Cut(summary, longestSummary)
		}
		v.Paragraph("  ", show.Plain, lead+": "+summary)
		v.Fix("    ", problem.Fix)
	}
	if len(others) > 0 {
		v.Paragraph("  ", show.Plain, "Also "+show.Some(others, mostNames)+" (-o wide shows each).")
	}
}

func (v View) stall(stall *Stall) {
	if stall != nil {
		v.Line()
		v.Linef(show.Bad, "Controller down")
		v.Paragraph("  ", show.Plain, stall.Summary)
		v.Fix("    ", stall.Fix)
	}
}

func (v View) repairs(repairs []Repair) {
	const room = 5
	if len(repairs) == 0 {
		return
	}
	shown := fitting(v, repairs, room)
	v.Line()
	v.Linef(show.Bold, "Repairs: %d", len(repairs))
	for _, r := range shown {
		lead, style := strings.TrimSpace(r.Node+" "+r.GPU)+": "+string(r.Step), show.Plain
		if age := show.Age(r.Since, v.Now); age != "" {
			lead += ", for " + age
		}
		if r.IsStuck {
			lead, style = lead+", stuck", show.Bad
		}
		v.Paragraph("  ", style, strings.TrimSpace(lead+". "+r.Message))
		if r.Next != "" {
			v.Paragraph("    Next: ", show.Plain, r.Next)
		}
	}
	v.more(len(repairs) - len(shown))
}

func (v View) totals(s *Status) {
	nodes, plugins, agents := map[string]int{}, map[string]int{}, map[string]int{}
	for _, node := range s.Nodes {
		nodes[readiness(node)]++
		plugins[node.DevicePlugin]++
		agents[node.Agent]++
	}
	gpus := fmt.Sprintf("%d present, %d offered, %s in use, %s free, %d failed", s.GPUs.Present, s.GPUs.Offered, known(s.GPUs.InUse),
		known(s.GPUs.Free), s.GPUs.Failed)
	v.total("GPUs", gpus)
	v.total("Nodes", tally(nodes, "ready", "cordoned", "not ready"))
	v.total("Plugins", tally(plugins, string(model.PluginRegistered), string(model.PluginDown), string(pluginUnknown)))
	v.total("Agents", tally(agents, agentReady, agentStarting, agentBlind, agentDown, agentMissing, agentUnknown))
	if s.Pods != nil && *s.Pods != (protection.Counts{}) {
		v.total("Pods", s.Pods.String())
		if s.Pods.Unprotected > 0 {
			v.Fix("    ", []string{v.WithClusterFlags("kubectl gpuwitness audit")})
		}
	}
}

func (v View) total(name, text string) {
	v.Line(show.Bold.Text(fmt.Sprintf("%-9s", name)), show.Plain.Text(text))
}

func (v View) waiting(s *Status) {
	if len(s.Waiting) == 0 {
		if s.GPUs.InUse != nil {
			v.total("Waiting", "no pods")
		}
		return
	}
	var wanted int64
	rows := make([][]show.Span, len(s.Waiting))
	for i, pod := range s.Waiting {
		wanted += pod.GPUs
		rows[i] = show.Cells(pod.Namespace, pod.Name, strconv.FormatInt(pod.GPUs, 10), show.Age(pod.Since, v.Now))
	}
	oldest := s.Waiting[0]
	v.total("Waiting", fmt.Sprintf("%s, for %s; the longest has waited %s", show.Count(len(s.Waiting), "pod"), show.Count(wanted, "GPU"),
		show.Age(oldest.Since, v.Now)))
	v.Fix("    ", []string{v.WithClusterFlags(show.Shell("kubectl", "gpuwitness", "why", "-n", oldest.Namespace, oldest.Name))})
	if v.Wide {
		v.Line()
		v.Table([]string{"NAMESPACE", "WAITING POD", "GPUS", "AGE"}, rows)
	}
}

func (v View) nodes(nodes []Node) {
	rank := func(node Node) int {
		if len(node.Problems) == 0 {
			return len(checks) + 1
		}
		return rankOf(node.Problems[0])
	}
	var rows [][]show.Span
	for _, node := range slices.SortedStableFunc(slices.Values(nodes), func(a, b Node) int { return rank(a) - rank(b) }) {
		gpus := node.GPUs
		row := show.Cells(node.Name, readiness(node), known(&gpus.Present), known(&gpus.Offered), known(gpus.InUse), known(&gpus.Failed),
			node.DevicePlugin, node.Agent, node.Model)
		rows = append(rows, append(row, show.Warning.Text(strings.Join(node.Problems, ","))))
	}
	v.Table([]string{"NODE", "STATUS", "PRESENT", "OFFERED", "IN USE", "FAILED", "PLUGIN", "AGENT", "MODEL", "PROBLEMS"}, rows)
}

// gpus prints those of the nodes whose agents were asked.
func (v View) gpus(nodes []Node) {
	var rows [][]show.Span
	for _, node := range nodes {
		if node.Details == nil {
			continue
		}
		for _, gpu := range node.Details.GPUs {
			row := show.Cells(node.Name, indexOf(nameOf(gpu)), gpu.UUID, gpu.State, gpu.Action, show.Some(holdersOf(gpu), mostNames))
			if gpu.State != model.Healthy.String() {
				row[3] = show.Warning.Text(gpu.State)
			}
			rows = append(rows, row)
		}
	}
	if len(rows) > 0 {
		v.Line()
		v.Table([]string{"NODE", "GPU", "UUID", "STATE", "ACTION", "HELD BY"}, rows)
	}
}

func readiness(node Node) string {
	switch {
	case !node.Ready:
		return "not ready"
	case node.Cordoned:
		return "cordoned"
	default:
		return "ready"
	}
}

func known(count *int64) string {
	if count == nil {
		return "?"
	}
	return strconv.FormatInt(*count, 10)
}
