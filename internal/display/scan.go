package display

import (
	"bufio"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/scan"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

// Scan reads a saved log and prints the GPU faults in it. Progress and warnings go to stderr.
func Scan(stdout, stderr io.Writer, name string, input io.Reader, options scan.Options, asJSON bool) error {
	meter := newProgress(input, stderr)
	text, err := scan.Open(meter)
	if err != nil {
		return fmt.Errorf("cannot read %s: %w", name, err)
	}

	out := bufio.NewWriterSize(stdout, 64<<10)
	printResult := func(result scan.Result) { printScan(out, name, result) }
	if asJSON {
		stream := startScanJSON(out)
		options.OnFault, printResult = stream.addFault, stream.finish
	}
	result, err := scan.Read(text, options)
	meter.clear()
	printResult(result)
	if err := out.Flush(); err != nil {
		return err
	}
	if result.Foreign > 0 {
		fmt.Fprintf(stderr,
			"gpuwitness: left out %s with a fault's words that the NVIDIA driver did not log itself; the first is line %d\n",
			counted(result.Foreign, "line"), result.FirstForeignLine)
	}
	if err != nil {
		return fmt.Errorf("read only part of %s: %w", name, err)
	}
	return nil
}

// scanJSON writes an api.Scan piece by piece, so that no fault is kept in memory.
type scanJSON struct {
	out     *bufio.Writer // keeps the first error for Flush
	isEmpty bool          // whether the current list has no item yet
}

func startScanJSON(out *bufio.Writer) *scanJSON {
	fmt.Fprint(out, "{\n  \"faults\": [")
	return &scanJSON{out: out, isEmpty: true}
}

func (s *scanJSON) addFault(fault model.Fault) {
	const maxRepeats = 9999 // so that one line cannot fill a disk; the incident has the full count

	text, _ := json.Marshal(api.FaultOf(fault)) // strings and numbers cannot fail
	for range 1 + min(fault.Repeats, maxRepeats) {
		s.addItem(text)
	}
}

func (s *scanJSON) finish(result scan.Result) {
	s.endList(",\n  \"incidents\": [")
	for _, incident := range result.Incidents {
		text, _ := json.MarshalIndent(api.LoggedIncident{ // parsed dates always marshal
			Incident: api.IncidentOf(&incident.Incident, api.OnNode),
			Host:     incident.Host,
			When:     cmp.Or(incident.When, fmt.Sprint("line ", incident.Line)),
			PID:      incident.PID,
			Process:  incident.Comm,
		}, "    ", "  ")
		s.addItem(text)
	}
	s.endList("\n}\n")
}

func (s *scanJSON) addItem(text []byte) {
	if !s.isEmpty {
		fmt.Fprint(s.out, ",")
	}
	fmt.Fprintf(s.out, "\n    %s", text)
	s.isEmpty = false
}

func (s *scanJSON) endList(then string) {
	if !s.isEmpty {
		fmt.Fprint(s.out, "\n  ")
	}
	fmt.Fprint(s.out, "]", then)
	s.isEmpty = true
}

func printScan(out io.Writer, name string, result scan.Result) {
	if len(result.Incidents) == 0 {
		Line(out, "No GPU fault found in", name+".")
		return
	}
	faults, failed := 0, map[[2]string]bool{}
	for _, incident := range result.Incidents {
		printLoggedIncident(out, incident)
		faults += incident.Count()
		if incident.State == model.Failed && !incident.GPU.Switch {
			failed[[2]string{incident.Host, string(incident.GPU.PCI)}] = true
		}
	}
	summary := fmt.Sprintf("%s in %s, newest first.", counted(faults, "fault"), counted(len(result.Incidents), "incident"))
	if len(failed) > 0 {
		summary += fmt.Sprintf(" %s failed; a log does not show whether a reset has cured that since.", counted(len(failed), "GPU"))
	}
	Line(out, summary)
}

func printLoggedIncident(out io.Writer, incident scan.Incident) {
	when := fmt.Sprint("line ", incident.Line)
	if incident.When != "" {
		when = fmt.Sprintf("%s (%s)", incident.When, when)
	}
	if incident.Lasted >= time.Second {
		when += fmt.Sprint(", for ", incident.Lasted.Round(time.Second))
	}
	var codes []string
	for _, tally := range incident.Tallies {
		codes = append(codes, fmt.Sprintf("%s (x%d)", tally.Signal, tally.Count))
	}
	Line(out, incident.Cause.Title(), "on", loggedDevice(incident))
	printField(out, "When", when)
	printField(out, "Meaning", incident.Cause.Meaning)
	printField(out, "Who fails", xid.Whom(incident.Cause.Reach)+loggedProcess(incident))
	if !incident.GPU.Switch || incident.State != model.Healthy {
		printField(out, "GPU state", incident.State.String())
	}
	printField(out, "To do", incident.Action.Advice())
	printField(out, "Logged", strings.Join(codes, ", "))
	fmt.Fprintln(out)
}

func loggedDevice(incident scan.Incident) string {
	device := incident.GPU.String()
	if incident.GPU.UUID != "" {
		device = fmt.Sprintf("GPU at PCI %s (%s)", incident.GPU.PCI.BusID(), incident.GPU.UUID)
	}
	if incident.Host != "" {
		device += " of " + incident.Host
	}
	return device
}

func loggedProcess(incident scan.Incident) string {
	switch {
	case incident.PID == 0:
		return ""
	case incident.Comm == "":
		return fmt.Sprintf(": pid %d", incident.PID)
	default:
		return fmt.Sprintf(`: pid %d, thread "%s"`, incident.PID, incident.Comm)
	}
}
