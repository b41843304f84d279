package report

import (
	"cmp"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// roomForWorst is how many nodes and GPUs a person is shown. Every GPU to replace is.
const roomForWorst = 10

// A table is one section of a report for people.
type table struct {
	title    string
	headings []string
	rows     [][]string
	leftOut  int
}

func (r *Report) summary() []string {
	recovery := "No GPU came back into service."
	if t := r.TimeToRecover; t.Recovered > 0 {
		recovery = fmt.Sprintf("Time to recover: median %s, longest %s, of %s.",
			length(*t.MedianSeconds), length(*t.LongestSeconds), show.Count(t.Recovered, "outage"))
	}
	return []string{
		fmt.Sprintf("%s GPU-hours lost from %s to %s, in %s.", hours(r.GPUHoursLost), date(r.Since), date(r.Until), show.Count(r.Outages, "outage")),
		recovery,
		fmt.Sprintf("%s still out of service, and %d to replace.", show.Count(r.TimeToRecover.StillOut, "GPU"), len(r.Replace)),
	}
}

// tables leaves out those that are empty.
func (r *Report) tables(isWide bool) (tables []table) {
	replace := table{title: "To replace", headings: []string{"Serial", "Node", "GPU", "UUID", "Since", "Cause"}}
	for _, due := range r.Replace {
		node := due.Node
		if due.IsNodeGone {
			node += " (gone)"
		}
		replace.rows = append(replace.rows, []string{cmp.Or(due.Serial, "unknown"), node, due.Name, due.UUID, date(due.Since), due.why()})
	}
	nodes := table{title: "Worst nodes", headings: []string{"Node", "GPU-hours", "Outages", "Incidents"}}
	for _, node := range r.Nodes {
		nodes.rows = append(nodes.rows, append([]string{node.Node}, node.cells()...))
	}
	gpus := table{title: "Worst GPUs", headings: []string{"Node", "GPU", "Serial", "GPU-hours", "Outages", "Incidents", "Worst"}}
	for _, gpu := range r.GPUs {
		gpus.rows = append(gpus.rows, append(append([]string{gpu.Node, gpu.Name, gpu.Serial}, gpu.cells()...), gpu.Cause))
	}
	if !isWide {
		nodes, gpus = nodes.shortened(), gpus.shortened()
	}
	for _, t := range []table{replace, nodes, gpus} {
		if len(t.rows) > 0 {
			tables = append(tables, t)
		}
	}
	return tables
}

func (t table) shortened() table {
	if len(t.rows) > roomForWorst {
		t.rows, t.leftOut = t.rows[:roomForWorst], len(t.rows)-roomForWorst
	}
	return t
}

func (l Loss) cells() []string {
	return []string{hours(l.GPUHoursLost), strconv.Itoa(l.Outages), strconv.Itoa(l.Incidents)}
}

func (r Replacement) why() string {
	if r.IsEscalated {
		return r.Cause + ", and a repair did not mend it"
	}
	return r.Cause
}

func (r Replacement) evidenceLines() []string {
	return strings.Split(strings.TrimSpace(strings.ReplaceAll(r.Evidence, "\r\n", "\n")), "\n")
}

// Print is for a terminal, and leaves out the evidence.
func (r *Report) Print(p *show.Printer, isWide bool) {
	style := show.Bold
	for _, line := range r.summary() {
		p.Paragraph("", style, line)
		style = show.Plain
	}
	for _, t := range r.tables(isWide) {
		rows := make([][]show.Span, len(t.rows))
		for i, row := range t.rows {
			rows[i] = show.Cells(row...)
		}
		p.Line()
		p.Linef(show.Bold, "%s", t.title)
		p.Table(show.Each(t.headings, strings.ToUpper), rows)
		if t.leftOut > 0 {
			p.Linef(show.Plain, "And %d more (-o wide shows all).", t.leftOut)
		}
	}
	p.Line()
	if len(r.Replace) > 0 {
		p.Linef(show.Plain, "-o markdown adds the evidence for each GPU to replace.")
	}
	for _, note := range r.Notes {
		p.Paragraph("", show.Plain, note)
	}
}

// WriteMarkdown puts the evidence in code blocks. It is Markdown itself, but whoever can write a GPUIncident chose it.
func (r *Report) WriteMarkdown(out io.Writer) error {
	list := func(items []string) string { return "- " + strings.Join(show.Each(items, plain.Markdown), "\n- ") }
	row := func(cells []string) string {
		return "| " + strings.Join(show.Each(cells, plain.Markdown), " | ") + " |"
	}
	blocks := []string{"# GPU fleet report", list(r.summary())}
	for _, t := range r.tables(false) {
		lines := append([]string{row(t.headings), strings.Repeat("|---", len(t.headings)) + "|"}, show.Each(t.rows, row)...)
		if blocks = append(blocks, "## "+t.title, strings.Join(lines, "\n")); t.leftOut > 0 {
			blocks = append(blocks, fmt.Sprintf("And %d more.", t.leftOut))
		}
	}
	blocks = append(blocks, "## What this leaves out", list(r.Notes))
	for _, due := range r.Replace {
		evidence := "The agent kept none."
		if due.Evidence != "" {
			evidence = plain.CodeBlock(due.evidenceLines())
		}
		blocks = append(blocks, "## Evidence for "+plain.Markdown(cmp.Or(due.Serial, due.UUID, due.Name)+" on "+due.Node), evidence)
	}
	_, err := io.WriteString(out, strings.Join(blocks, "\n\n")+"\n")
	return err
}

func hours(h float64) string { return strconv.FormatFloat(h, 'f', 2, 64) }

func date(at time.Time) string { return at.UTC().Format(time.RFC3339) }

func length(seconds float64) string {
	return duration.HumanDuration(time.Duration(seconds) * time.Second)
}
