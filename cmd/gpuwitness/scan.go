package main

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"regexp"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/scan"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

var driverVersion = regexp.MustCompile(`^(\d{3,4}(\.\d+)*)?$`)

func newScanCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "scan FILE|-",
		Short: "Find and explain the GPU faults in a saved log",
		Long: "Find and explain the GPU faults in a saved log: dmesg, journalctl, syslog, Talos,\n" +
			"/dev/kmsg records or nvidia-bug-report.log.gz. It exits 0 if it could read the log.",
		Example: "  sudo dmesg | gpuwitness scan -\n  gpuwitness scan -o json nvidia-bug-report.log.gz",
		Args:    oneArgument("the log's file, or - for standard input"),
	}
	output, loadPolicy := addOutputFlag(cmd, "text"), addPolicyFlag(cmd)
	version := cmd.Flags().String("driver-version", "", "the driver's `version`, for NVLink 5 errors (default: from the log)")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if !driverVersion.MatchString(*version) {
			return fmt.Errorf("--driver-version: %q is not a version such as 570.158.01", *version)
		}
		policy, err := loadPolicy()
		if err != nil {
			return err
		}
		err = scanPath(cmd, args[0], scan.Options{Policy: policy, DriverVersion: *version}, output.isJSON)
		if pathErr, ok := errors.AsType[*fs.PathError](err); ok && pathErr.Op != "write" {
			return fmt.Errorf("cannot read %s: %w; name a log's file, or - for standard input", args[0], pathErr.Err)
		}
		return err
	}
	return cmd
}

// oneArgument says what is missing, where cobra would only count.
func oneArgument(what string) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) != 1 {
			return fmt.Errorf("%s takes one argument, and got %d: give %s", cmd.Name(), len(args), what)
		}
		return nil
	}
}

func scanPath(cmd *cobra.Command, path string, options scan.Options, asJSON bool) error {
	input, name := cmd.InOrStdin(), "standard input"
	if path != "-" {
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		defer file.Close()
		input, name = file, path
	}
	meter := newProgress(input, cmd.ErrOrStderr())
	text, err := scan.Open(meter)
	if err != nil {
		return fmt.Errorf("cannot read %s: %w", name, err)
	}

	out := bufio.NewWriterSize(cmd.OutOrStdout(), 64<<10)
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
		fmt.Fprintf(cmd.ErrOrStderr(), "gpuwitness: left out %s with a fault's words that the NVIDIA driver did not log itself; the first is line %d\n",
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
	isEmpty bool          // the list being written
}

func startScanJSON(out *bufio.Writer) *scanJSON {
	fmt.Fprint(out, "{\n  \"faults\": [")
	return &scanJSON{out: out, isEmpty: true}
}

func (s *scanJSON) addFault(fault model.Fault) {
	const mostRepeats = 9999 // or one line could fill a disk; its incident counts them all

	text, _ := json.Marshal(api.FaultOf(fault)) // strings and numbers cannot fail
	for range 1 + min(fault.Repeats, mostRepeats) {
		s.addItem(text)
	}
}

func (s *scanJSON) finish(result scan.Result) {
	s.endList(",\n  \"incidents\": [")
	for _, incident := range result.Incidents {
		text, _ := json.MarshalIndent(api.LoggedIncident{ // nor can dates that were parsed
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
		printLine(out, "No GPU fault found in", name+".")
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
	printLine(out, summary)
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
	printLine(out, incident.Cause.Title(), "on", loggedDevice(incident))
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

func printField(out io.Writer, label, value string) {
	printLine(out, fmt.Sprintf("  %-10s", label+":"), value)
}

func counted(count int, noun string) string {
	if count == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", count, noun)
}
