package report

import (
	"encoding/csv"
	"io"
	"regexp"
	"strconv"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

var columns = []string{
	"kind", "node", "name", "serial", "uuid", "pci", "model", "gpuHoursLost", "outages", "incidents",
	"medianSecondsToRecover", "longestSecondsToRecover", "since", "until", "cause", "note", "evidence",
}

// A record has cells by column. Those that it lacks are empty.
type record map[string]string

func (r record) withLoss(l Loss) record {
	r["gpuHoursLost"], r["outages"], r["incidents"] = hours(l.GPUHoursLost), strconv.Itoa(l.Outages), strconv.Itoa(l.Incidents)
	return r
}

func (r record) withBoard(b Board) record {
	r["node"], r["name"], r["serial"], r["uuid"], r["pci"], r["model"] = b.Node, b.Name, b.Serial, b.UUID, b.PCI, b.Model
	return r
}

// WriteCSV writes one table. Its first column says whether a row is the fleet, a node, a gpu, one to replace or a note.
func (r *Report) WriteCSV(out io.Writer) error {
	fleet := record{"kind": "fleet", "since": date(r.Since), "until": date(r.Until)}.withLoss(r.Loss)
	if t := r.TimeToRecover; t.Recovered > 0 {
		fleet["medianSecondsToRecover"], fleet["longestSecondsToRecover"] = strconv.Itoa(int(*t.MedianSeconds)), strconv.Itoa(int(*t.LongestSeconds))
	}
	records := []record{fleet}
	for _, node := range r.Nodes {
		records = append(records, record{"kind": "node", "node": node.Node}.withLoss(node.Loss))
	}
	for _, gpu := range r.GPUs {
		records = append(records, record{"kind": "gpu", "cause": gpu.Cause}.withBoard(gpu.Board).withLoss(gpu.Loss))
	}
	for _, due := range r.Replace {
		evidence := strings.Join(show.Each(due.evidenceLines(), plain.Line), "\n")
		records = append(records, record{"kind": "replace", "since": date(due.Since), "cause": due.why(), "evidence": evidence}.withBoard(due.Board))
	}
	for _, note := range r.Notes {
		records = append(records, record{"kind": "note", "note": note})
	}
	rows := [][]string{columns}
	for _, record := range records {
		rows = append(rows, show.Each(columns, record.cell))
	}
	return csv.NewWriter(out).WriteAll(rows)
}

// formula matches where a spreadsheet would start one. In some locales, a semicolon ends a cell.
var formula = regexp.MustCompile(`(^|;)([\s"]*[-=+@＝＋－＠])`)

func (r record) cell(column string) string {
	text := r[column]
	if column != "evidence" { // which has lines
		text = plain.Line(text)
	}
	return formula.ReplaceAllString(text, "$1'$2")
}
