package audit

import (
	"slices"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// mostSubjects is how many a finding shows, unless the view is wide.
const mostSubjects = 5

var styles = map[Severity]show.Style{Error: show.Bad, Warning: show.Warning, Note: show.Faint}

// Print shows the report to people.
func (r *Report) Print(p *show.Printer, isWide bool) {
	r.printHeadline(p)
	if r.GPUPods > 0 {
		p.Linef(show.Plain, "GPU pods: %s.", r.Pods)
	}
	for _, finding := range r.Findings {
		p.Line()
		finding.print(p, isWide)
	}
	for _, gap := range r.Incomplete {
		p.Line()
		p.Line(show.Warning.Text("INCOMPLETE"), show.Plain.Text("  "+gap.Reason))
		p.Paragraph("  ", show.Plain, "Needed by "+strings.Join(gap.Checks, ", ")+". To do without a check, name it in --skip.")
	}
	for _, assumed := range r.Assumed {
		p.Line()
		p.Paragraph("Assumed: ", show.Faint, assumed+".")
	}
}

func (r *Report) printHeadline(p *show.Printer) {
	scope := show.Count(r.GPUNodes, "GPU node") + " and " + show.Count(r.GPUPods, "GPU pod")
	if r.Namespace != "" {
		scope = show.Count(r.GPUPods, "GPU pod") + " in namespace " + r.Namespace + ", and not the nodes"
	}
	counts := map[Severity]int{}
	for _, finding := range r.Findings {
		counts[finding.Severity]++
	}
	var tally []string
	for _, severity := range mostSevereFirst {
		if counts[severity] > 0 {
			tally = append(tally, show.Count(counts[severity], string(severity)))
		}
	}
	if len(r.Incomplete) > 0 {
		tally = append(tally, "some checks incomplete")
	}
	if len(tally) == 0 {
		p.Linef(show.Good, "Audited %s: nothing found.", scope)
	} else {
		p.Linef(show.Bold, "Audited %s: %s.", scope, strings.Join(tally, ", "))
	}
}

func (f Finding) print(p *show.Printer, wide bool) {
	p.Line(styles[f.Severity].Text(strings.ToUpper(string(f.Severity))), show.Bold.Text("  "+f.Summary), show.Faint.Text("  ["+f.Check+"]"))
	shown := f.Subjects
	if !wide {
		shown = shown[:min(len(shown), mostSubjects)]
	}
	var fixes []string
	for _, s := range shown {
		p.Paragraph("  - ", show.Plain, s.String())
		if s.Fix != "" && !slices.Contains(fixes, s.Fix) {
			fixes = append(fixes, s.Fix)
		}
	}
	if more := len(f.Subjects) - len(shown); more > 0 {
		p.Linef(show.Faint, "  - and %d more: -o wide lists them", more)
	}
	p.Paragraph("  ", show.Plain, f.Advice)
	p.Fix("    ", fixes)
}

func (s Subject) String() string {
	text := strings.ToLower(s.Kind) + "/" + s.Name
	if s.Namespace != "" {
		text += " in " + s.Namespace
	}
	if s.Pods > 1 {
		text += " (" + show.Count(s.Pods, "pod") + ")"
	}
	if s.Detail != "" {
		text += ": " + s.Detail
	}
	return text
}
