// Package display prints what the gpuwitness commands show: GPUs, incidents, reports, scans and Xid codes.
package display

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// JSON prints a value as indented JSON.
func JSON[Answer any](out io.Writer, answer Answer) error {
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(answer)
}

// A table prints aligned columns of text that may have come from a workload.
type table struct {
	*tabwriter.Writer
}

func newTable(out io.Writer, headings ...string) table {
	t := table{tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)}
	t.row(headings...)
	return t
}

func (t table) row(cells ...string) {
	for i, cell := range cells {
		cells[i] = cmp.Or(plain.Line(cell), "-")
	}
	fmt.Fprintln(t, strings.Join(cells, "\t"))
}

// Line prints words on one line. It escapes control characters, since the words may come from a workload.
func Line(out io.Writer, words ...string) {
	fmt.Fprintln(out, plain.Line(strings.TrimRight(strings.Join(words, " "), " ")))
}

// ContainerName returns "namespace/pod/container", or "(hidden)" if the agent withheld the name.
func ContainerName(c api.Container) string {
	if c == (api.Container{}) {
		return "(hidden)"
	}
	return model.ContainerRef{Namespace: c.Namespace, Pod: c.Pod, UID: c.UID, Container: c.Container}.String()
}

func printField(out io.Writer, label, value string) {
	Line(out, fmt.Sprintf("  %-10s", label+":"), value)
}

func counted(count int, noun string) string {
	if count == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", count, noun)
}
