package display

import (
	"bufio"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"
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
			"gpuwitness: left out %s with a fault's words that the kernel did not log itself; the first is line %d\n",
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
			NIC:      string(incident.NIC),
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

const lookedFor = `It looked for:
  - Xids and SXids, lost GPUs, and GPUs that the driver could not take or start
  - the driver's fatal errors, tasks that hung or crashed inside it, and programs of another version
  - PCIe errors, lost links and IOMMU faults of a GPU, an NVSwitch, an RDMA NIC or a port above one
  - the fatal errors of Mellanox, EFA and Broadcom NICs
A log does not show heat, a slow link, a network port's state or an application's own errors.
On a running node, try "gpuwitness gpus".
`

func printScan(out io.Writer, name string, result scan.Result) {
	defer printUnrelated(out, result)
	if len(result.Incidents) == 0 {
		Line(out, "No GPU fault found in", name+".")
		fmt.Fprint(out, lookedFor)
		return
	}
	faults, failed := 0, map[[2]string]bool{}
	for _, incident := range result.Incidents {
		printLoggedIncident(out, incident)
		faults += incident.Count()
		if incident.State == model.Failed && !incident.GPU.Switch && incident.NIC == "" {
			failed[[2]string{incident.Host, string(incident.GPU.PCI)}] = true
		}
	}
	summary := fmt.Sprintf("%s in %s, newest first.", counted(faults, "fault"), counted(len(result.Incidents), "incident"))
	if len(failed) > 0 {
		summary += fmt.Sprintf(" %s failed; a log does not show whether a reset has cured that since.", counted(len(failed), "GPU"))
	}
	Line(out, summary)
}

func printUnrelated(out io.Writer, result scan.Result) {
	if result.Unrelated > 0 {
		fmt.Fprintf(out, "Left out %s of other devices, or of ports that the log does not show to be above a GPU or NIC; the first is line %d.\n",
			counted(result.Unrelated, "error"), result.FirstUnrelatedLine)
	}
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
	if !incident.Cause.Kind.IsIndirect() || incident.Cause.Reach != model.ReachesNobody { // or else the log does not tell
		printField(out, "Who fails", xid.Whom(incident.Cause.Reach)+loggedProcess(incident))
	}
	switch {
	case incident.NIC != "":
		printField(out, "NIC state", incident.State.String())
	case isOfWholeDriver(incident): // which has no state of its own
	case !incident.GPU.Switch || incident.State != model.Healthy:
		printField(out, "GPU state", incident.State.String())
	}
	printField(out, "To do", incident.Advice())
	printField(out, "Logged", strings.Join(codes, ", "))
	fmt.Fprintln(out)
}

// isOfWholeDriver reports whether an incident is of no one device, named or not.
func isOfWholeDriver(incident scan.Incident) bool {
	return slices.Contains([]model.FaultKind{model.DriverHung, model.DriverCrashed, model.UVMFatal, model.VersionMismatch}, incident.Cause.Kind)
}

func loggedDevice(incident scan.Incident) string {
	if isOfWholeDriver(incident) {
		return cmp.Or(incident.Host, "the node")
	}
	device := incident.GPU.String()
	if incident.GPU.UUID != "" {
		device = fmt.Sprintf("GPU at PCI %s (%s)", incident.GPU.PCI.BusID(), incident.GPU.UUID)
	}
	if incident.NIC != "" {
		device = "NIC at PCI " + string(incident.NIC)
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
