package why

import (
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// Print shows an answer to people: the first finding in full, and the others in a
// sentence each unless all are wanted.
func Print(out *show.Printer, answer Answer, isWide bool) {
	const mostOthers = 5
	style := map[Verdict]show.Style{Explained: show.Bold, Healthy: show.Good, Unknown: show.Warning}[answer.Verdict]
	out.Paragraph("", style, answer.Summary)
	others := answer.Findings
	if answer.Verdict == Explained {
		printFinding(out, others[0])
		others = others[1:]
	}
	for i, found := range others {
		switch {
		case isWide:
			out.Line()
			out.Paragraph("Also: ", show.Bold, found.Summary)
			printFinding(out, found)
			continue
		case i == 0:
			heading(out, "Also (-o wide shows these in full):")
		}
		if i == mostOthers {
			out.Linef(show.Plain, "  - and %d more", len(others)-i)
			break
		}
		out.Paragraph("  - ", show.Plain, found.Summary)
	}
	// With a firm answer, what was ruled out is only noise.
	if isWide || answer.Verdict != Explained || isVague(answer.Findings[0].Cause) {
		printList(out, "Ruled out:", answer.RuledOut)
	}
	printList(out, "Could not read:", answer.Unread)
}

func printFinding(out *show.Printer, found finding.Finding) {
	out.Line()
	out.Line(show.Plain.Text("Layer: "), show.Bad.Text(string(found.Layer)), show.Faint.Text(" ("+found.Cause+")"))
	if len(found.Evidence) > 0 {
		heading(out, "Evidence:")
	}
	for _, evidence := range found.Evidence {
		prefix := "- "
		switch {
		case !evidence.Time.IsZero():
			prefix = evidence.Time.Format(time.RFC3339) + "  "
		case !found.Evidence[0].Time.IsZero():
			prefix = strings.Repeat(" ", len(found.Evidence[0].Time.Format(time.RFC3339)+"  "))
		}
		out.Paragraph("  "+prefix, show.Plain, evidence.Text)
	}
	if len(found.Fix) > 0 {
		heading(out, "Fix:")
		out.Fix("  ", found.Fix)
	}
}

func heading(out *show.Printer, text string) {
	out.Line()
	out.Line(show.Bold.Text(text))
}

func printList(out *show.Printer, title string, items []string) {
	if len(items) > 0 {
		heading(out, title)
	}
	for _, item := range items {
		out.Paragraph("  - ", show.Plain, item)
	}
}
