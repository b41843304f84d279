package display

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

// Report prints a report on one GPU as Markdown.
func Report(out io.Writer, report api.Report) error {
	var page markdown
	gpu := report.GPU
	page.paragraph("# GPU report: %s on %s", plain.Markdown(cmp.Or(gpu.UUID, gpu.PCI)), plain.Markdown(report.Node))
	page.paragraph("Written by gpuwitness at %s.", report.Generated.Format(time.RFC3339))
	page.table([][2]string{
		{"Node", report.Node},
		{"Model", cmp.Or(gpu.Model, "unknown")},
		{"Serial number", cmp.Or(gpu.Serial, "unknown")},
		{"UUID", cmp.Or(gpu.UUID, "unknown")},
		{"PCI address", model.PCI(gpu.PCI).BusID()},
		{"Index", formatReading(gpu.Index)},
		{"VBIOS", cmp.Or(gpu.VBIOS, "unknown")},
		{"Driver", cmp.Or(report.DriverVersion, "unknown")},
	})

	page.paragraph("## State: %s", plain.Markdown(gpu.State))
	for _, reason := range gpu.Reasons {
		page.paragraph("- %s", plain.Markdown(reason))
	}
	if gpu.Advice != "" {
		page.paragraph("Recommended: %s", plain.Markdown(gpu.Advice))
	}
	page.addReadings(gpu)
	page.addXids(gpu.Xids)
	page.addIncidents(report.Incidents)

	page.paragraph("## Also attach")
	page.paragraph("- %s", strings.Join(report.Attach, "\n- "))
	_, err := io.WriteString(out, strings.TrimSuffix(page.String(), "\n"))
	return err
}

// markdown builds a Markdown page.
type markdown struct{ strings.Builder }

func (m *markdown) addReadings(gpu api.GPU) {
	m.paragraph("## Readings")
	rows := readingRows(gpu.Readings)
	if gpu.Lost {
		m.paragraph("The GPU no longer answers.")
	}
	if !slices.ContainsFunc(rows, func(row [2]string) bool { return row[1] != "" }) {
		m.paragraph("The agent has no readings of this GPU.")
		return
	}
	if !gpu.ReadAt.IsZero() {
		m.paragraph("Last read at %s. What the GPU does not report is left out.", gpu.ReadAt.Format(time.RFC3339))
	}
	m.table(rows)
}

func readingRows(r api.Readings) [][2]string {
	var linksUp, linksDown string
	if r.NVLinks.Down != nil {
		linksUp, linksDown = fmt.Sprint(r.NVLinks.Up), strings.Trim(fmt.Sprint(r.NVLinks.Down), "[]")
	}
	return [][2]string{
		{"Recovery action", r.RecoveryAction},
		{"Uncorrected ECC errors, since the driver loaded", formatReading(r.ECC.VolatileUncorrected)},
		{"Uncorrected ECC errors, lifetime", formatReading(r.ECC.AggregateUncorrected)},
		{"Corrected ECC errors, since the driver loaded", formatReading(r.ECC.VolatileCorrected)},
		{"Corrected ECC errors, lifetime", formatReading(r.ECC.AggregateCorrected)},
		{"Uncorrected SRAM errors", formatReading(r.ECC.SRAMUncorrected)},
		{"Corrected SRAM errors", formatReading(r.ECC.SRAMCorrected)},
		{"SRAM threshold exceeded", formatReading(r.ECC.SRAMThresholdExceeded)},
		{"Rows remapped for uncorrectable errors", formatReading(r.Remaps.RowsUncorrectable)},
		{"Rows remapped for correctable errors", formatReading(r.Remaps.RowsCorrectable)},
		{"Pages retired for double-bit errors", formatReading(r.Remaps.PagesDoubleBit)},
		{"Pages retired for single-bit errors", formatReading(r.Remaps.PagesSingleBit)},
		{"Memory repair pending", formatReading(r.Remaps.Pending)},
		{"Memory repair failed", formatReading(r.Remaps.Failed)},
		{"Temperature (°C)", formatReading(r.TemperatureCelsius)},
		{"Power (W)", outOf(r.Power.Watts, r.Power.LimitWatts)},
		{"Throttling", strings.Join(r.Throttling, ", ")},
		{"PCIe generation", outOf(r.PCIe.Generation, r.PCIe.MaxGeneration)},
		{"PCIe lanes", outOf(r.PCIe.Width, r.PCIe.MaxWidth)},
		{"PCIe replays", formatReading(r.PCIe.Replays)},
		{"NVLinks up", linksUp},
		{"NVLinks down, by number", linksDown},
		{"NVLink errors", formatReading(r.NVLinks.Errors)},
		{"Fabric", r.Fabric},
	}
}

func (m *markdown) addXids(counts map[int]int) {
	m.paragraph("## Xids since boot")
	if len(counts) == 0 {
		m.paragraph("None.")
		return
	}
	var rows [][2]string
	for _, code := range slices.Sorted(maps.Keys(counts)) {
		fault := model.Fault{Signal: model.Signal{Kind: model.Xid, Code: code}}
		rows = append(rows, [2]string{xid.Policy{}.Diagnose(fault, "").Title(), fmt.Sprint(counts[code])})
	}
	m.table(rows)
}

func (m *markdown) addIncidents(incidents []api.Incident) {
	m.paragraph("## Incidents, newest first")
	if len(incidents) == 0 {
		m.paragraph("None.")
	}
	for _, incident := range incidents {
		m.paragraph("### %s: %s", incident.FirstSeen.Format(time.RFC3339), plain.Markdown(incident.Cause))
		m.paragraph("%s %s until %s; it left the GPU %s.", plain.Markdown(incident.Meaning),
			counted(incident.Count, "fault"), incident.LastSeen.Format(time.RFC3339), plain.Markdown(incident.State))
		if incident.Historic {
			m.paragraph("It was in the kernel log before the agent started, so its time is an estimate.")
		}
		if len(incident.Lines) == 0 {
			m.paragraph("No log lines: the kernel log had none, or this report was not made on the node.")
		} else {
			m.paragraph("%s", plain.CodeBlock(incident.Lines))
		}
	}
}

func (m *markdown) paragraph(format string, values ...any) { fmt.Fprintf(m, format+"\n\n", values...) }

// table leaves out the rows that have no value.
func (m *markdown) table(rows [][2]string) {
	fmt.Fprint(m, "| | |\n|---|---|\n")
	for _, row := range rows {
		if row[1] != "" {
			fmt.Fprintf(m, "| %s | %s |\n", plain.Markdown(row[0]), plain.Markdown(row[1]))
		}
	}
	fmt.Fprintln(m)
}

// formatReading returns a reading as text, or "" if it is unknown.
func formatReading[Reading int | uint64 | bool](reading *Reading) string {
	if reading == nil {
		return ""
	}
	return fmt.Sprint(*reading)
}

func outOf(value, limit *int) string {
	if value == nil || limit == nil {
		return formatReading(value)
	}
	return fmt.Sprintf("%d of %d", *value, *limit)
}
