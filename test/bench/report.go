package main

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// A unit words a value.
type unit func(float64) string

func duration(seconds float64) string {
	if seconds >= 1 {
		return number(seconds) + " s"
	}
	return number(seconds*1000) + " ms"
}

func byteSize(bytes float64) string {
	if bytes >= mebibyte {
		return number(bytes/mebibyte) + " MiB"
	}
	return number(bytes/1024) + " KiB"
}

func perSecond(rate float64) string { return number(rate) + "/s" }

// number keeps three digits, or a whole number's all, and groups thousands.
func number(value float64) string {
	decimals := 0
	if value != math.Trunc(value) {
		decimals = max(2-int(math.Floor(math.Log10(math.Abs(value)))), 0)
	}
	text := strconv.FormatFloat(value, 'f', decimals, 64)
	for at := len(text) - 3; decimals == 0 && value > 0 && at > 0; at -= 3 {
		text = text[:at] + "," + text[at:]
	}
	return text
}

// A target is met if any of its limits is kept. The zero target asks nothing.
type target struct {
	ratioAtMost, ratioAtLeast float64
	atMost                    *float64
}

// A row is one of our figures, beside the one that it is judged by.
type row struct {
	measure   string
	unit      unit
	ours      figure
	against   string
	reference figure
	target    target
}

var rowHeadings = []string{"Measure", "gpuwitness", "Against", "Ratio (rounds)", "Target", "Result"}

func (r row) cells() []string {
	ours, against, ratioText := r.unit(r.ours.value), "", ""
	if ratio := r.ours.over(r.reference); ratio.known() {
		against = r.against + ": " + r.unit(r.reference.value)
		ratioText = number(ratio.value) + "×" + spread(ratio, number)
	} else {
		ours += spread(r.ours, r.unit)
	}
	return []string{r.measure, ours, against, ratioText, r.targetText(), r.result()}
}

func spread(f figure, word unit) string {
	if len(f.rounds) < 2 {
		return ""
	}
	return fmt.Sprintf(" (%s–%s)", word(slices.Min(f.rounds)), word(slices.Max(f.rounds)))
}

func (r row) targetText() string {
	var limits []string
	if r.target.ratioAtMost != 0 {
		limits = append(limits, fmt.Sprintf("≤ %g×", r.target.ratioAtMost))
	}
	if r.target.ratioAtLeast != 0 {
		limits = append(limits, fmt.Sprintf("≥ %g×", r.target.ratioAtLeast))
	}
	if r.target.atMost != nil {
		limits = append(limits, "≤ "+r.unit(*r.target.atMost))
	}
	return strings.Join(limits, " or ")
}

func (r row) result() string {
	t, ratio := r.target, r.ours.over(r.reference)
	switch {
	case t == target{}:
		return ""
	case t.atMost != nil && r.ours.value <= *t.atMost,
		ratio.known() && t.ratioAtMost != 0 && ratio.value <= t.ratioAtMost,
		ratio.known() && t.ratioAtLeast != 0 && ratio.value >= t.ratioAtLeast:
		return "met"
	case t.atMost == nil && !ratio.known():
		return "not judged"
	default:
		return "**missed**"
	}
}

// A table is Markdown's, with a title. Its first line is the headings.
type table struct {
	title string
	lines [][]string
}

func (t table) write(w io.Writer) {
	if len(t.lines) < 2 {
		return
	}
	fmt.Fprintf(w, "\n### %s\n\n", t.title)
	for i, cells := range t.lines {
		fmt.Fprintf(w, "| %s |\n", strings.Join(cells, " | "))
		if i == 0 {
			fmt.Fprintf(w, "|%s\n", strings.Repeat("---|", len(cells)))
		}
	}
}

type report struct {
	rows  []row
	notes []string
}

// add leaves out what was not measured, and a row that is only a comparison with
// something that did not run.
func (r *report) add(rows ...row) {
	for _, added := range rows {
		if added.ours.known() && (added.against == "" || added.reference.known() || added.target != target{}) {
			r.rows = append(r.rows, added)
		}
	}
}

// targets says what is asked of a figure, by the program that it is compared with.
type targets map[*program]target

// compare adds a row for each program that has a target, and for each other peer that ran.
func (r *report) compare(measure string, unit unit, goals targets, of func(*program) figure) {
	for _, p := range [...]*program{release, npd, gpud} {
		r.add(row{measure, unit, of(witness), p.name, of(p), goals[p]})
	}
}

func (r *report) note(format string, args ...any) {
	if note := fmt.Sprintf(format, args...); !slices.Contains(r.notes, note) {
		r.notes = append(r.notes, note)
	}
}

func (r *report) write(w io.Writer) {
	judged, others := table{"Targets", [][]string{rowHeadings}}, table{"Other figures", [][]string{rowHeadings[:4]}}
	for _, each := range r.rows {
		if each.target == (target{}) {
			others.lines = append(others.lines, each.cells()[:4])
		} else {
			judged.lines = append(judged.lines, each.cells())
		}
	}
	judged.write(w)
	others.write(w)
	fmt.Fprintln(w)
	for _, note := range r.notes {
		fmt.Fprintln(w, "-", note)
	}
}

// hardware leaves out what it cannot read.
func hardware() string {
	var processor string
	if proc, err := procfs.NewDefaultFS(); err == nil {
		if cpus, _ := proc.CPUInfo(); len(cpus) > 0 {
			processor = cpus[0].ModelName
		}
	}
	var system unix.Sysinfo_t
	var kernel unix.Utsname
	_, _ = unix.Sysinfo(&system), unix.Uname(&kernel)
	release, _, _ := strings.Cut(unix.ByteSliceToString(kernel.Release[:]), "-")
	return fmt.Sprintf("%d cores of %s, %.0f GiB, Linux %s, %s", runtime.NumCPU(), cmp.Or(processor, runtime.GOARCH),
		float64(system.Totalram)*float64(system.Unit)/(1<<30), release, runtime.Version())
}

func loadAverage() float64 {
	var system unix.Sysinfo_t
	_ = unix.Sysinfo(&system) // it fails only for a bad pointer
	return float64(system.Loads[0]) / (1 << unix.SI_LOAD_SHIFT)
}
