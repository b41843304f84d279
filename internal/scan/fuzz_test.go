package scan

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

// FuzzLog takes its input for a whole log, for a kernel record, for what a program
// wrote to /dev/kmsg, and for the name of a thread.
func FuzzLog(f *testing.F) {
	for _, format := range formats {
		f.Add([]byte(format.line))
	}
	for _, line := range slices.Concat(foreignLines, []string{
		bugReport, lostGPULog,
		", RST: Yes", "pid=1, ", ", NVLink: non-f", "x, Ch 00000008", "\nNVRM: Xid (", " D-RST: Yes",
		"NVRM: Xid (PCI:0000:3b:00 GPU-I:01 GPU-CI:00): 94, pid=7, Contained: SM (0x1). RST: No, D-RST: Yes",
		"NVRM: Xid (PCI:0000:3b:00): 145, RLW_REMAP Nonfatal XC0 i0 Link 02 (0x00000004 0x00000040 0x00000000)",
		"NVRM: Xid (PCI:0000:3b:00): 154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)",
		"NVRM: Xid (0000:3b:00): 45, pid='<unknown>', name=<unknown>, Ch 00000001 caused by previous Xid 48",
		"NVRM: The NVIDIA GPU 0000:3b:00.0\n    NVRM: (PCI ID: 10de:2330) installed\n    NVRM: fallen off the bus and is not responding",
		"NVRM: loading NVIDIA UNIX x86_64 Kernel Module  580.1.2\nNVRM: RmInitAdapter failed! (0x1:0x2:3)",
	}) {
		f.Add([]byte(line))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		checkLog(t, input)
		checkRecord(t, input)
		checkForgery(t, input)
		checkThreadName(t, input[:min(len(input), 15)])
	})
}

func faultsIn(t *testing.T, log []byte) (faults []model.Fault, result Result) {
	t.Helper()
	result, err := Read(bytes.NewReader(log), Options{OnFault: func(fault model.Fault) { faults = append(faults, fault) }})
	if err != nil {
		t.Fatal(err)
	}
	return faults, result
}

func checkLog(t *testing.T, log []byte) {
	t.Helper()
	faults, result := faultsIn(t, log)
	reported, counted := 0, 0
	for _, fault := range faults {
		checkFault(t, fault)
		reported += 1 + fault.Repeats
	}
	for _, incident := range result.Incidents {
		counted += incident.Count()
		shown := strings.Join(append([]string{incident.Host, incident.When, incident.Comm, incident.GPU.UUID}, incident.Lines...), " ")
		if shown != plain.Line(shown) || incident.Lasted < 0 || incident.Cause.Name == "" {
			t.Errorf("malformed incident %+v", incident)
		}
	}
	if counted > reported || (counted == 0) != (reported == 0) {
		t.Errorf("the incidents count %d of %d faults", counted, reported)
	}
	fromWindows, _ := faultsIn(t, bytes.ReplaceAll(log, []byte("\n"), []byte("\r\n")))
	if !bytes.ContainsAny(log, "\r\x00") && !bytes.Contains(log, []byte("\n\n")) && !slices.Equal(faults, fromWindows) {
		t.Errorf("with CRLF the faults are %v, and not %v", fromWindows, faults)
	}
}

func checkFault(t *testing.T, fault model.Fault) {
	t.Helper()
	if pci, _ := model.ParsePCI(string(fault.PCI)); pci != fault.PCI || pci == "" && fault.Kind != model.InitFailed && !fault.Kind.IsIndirect() {
		t.Errorf("malformed address in %+v", fault)
	}
	if fault.PID < 0 || fault.Code < 0 || !strings.HasSuffix(fault.Line, fault.Detail) || !strings.Contains(fault.Line, fault.Comm) {
		t.Errorf("%+v is not what its line says", fault)
	}
	for _, version := range []string{"", "570.1", "580.1"} {
		d := xid.Policy{}.Diagnose(fault, version)
		if d.Signal != fault.Signal || d.Name == "" || d.Meaning == "" ||
			d.Reach >= model.ReachesHolders && (d.State != model.Failed || !xid.InCatalog(d.Signal) && d.Kind == model.Xid) {
			t.Errorf("%q is diagnosed as %+v", fault.Line, d)
		}
	}
}

func checkRecord(t *testing.T, line []byte) {
	t.Helper()
	record, ok := xid.ParseRecord(line)
	if !ok {
		return
	}
	if record.Stamp < 0 || !bytes.HasSuffix(line, record.Message) {
		t.Errorf("%q is read as %+v", line, record)
	}
	if fault, ok := new(xid.Parser).Parse(record.Message).(model.Fault); ok {
		checkFault(t, fault)
	}
}

// asKernelLogs escapes text as /dev/kmsg does.
func asKernelLogs(text []byte) (escaped string) {
	for _, b := range text {
		if b < ' ' || b > '~' || b == '\\' {
			escaped += fmt.Sprintf(`\x%02x`, b)
		} else {
			escaped += string(b)
		}
	}
	return escaped
}

func checkForgery(t *testing.T, text []byte) {
	t.Helper()
	const longestWrite = 1024
	record := "12,7,1000,-;" + asKernelLogs(text[:min(len(text), longestWrite)])
	if faults, _ := faultsIn(t, []byte(record)); len(faults) > 0 {
		t.Errorf("a program forged %v", faults)
	}
}

func checkThreadName(t *testing.T, name []byte) {
	t.Helper()
	logWith := func(name string) (log []byte) {
		for _, fault := range [...][2]string{
			{"31", "Ch 00000008, intr 00000000. MMU Fault"},
			{"45", "Ch 00000008"},
			{"74", "NVLink: fatal error detected on link 3"},
			{"94", "Contained: SM (0x1). RST: No, D-RST: No"},
			{"145", "RLW_RXPIPE Nonfatal XC0 i0 Link 00 (0x00000006 0x00000008)"},
			{"154", "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)"},
		} {
			log = fmt.Appendf(log, "4,7,1000,-;NVRM: Xid (PCI:0000:3b:00): %s, pid=4242, name=%s, %s\n", fault[0], name, fault[1])
		}
		return log
	}
	verdicts := func(log []byte) (all []string) {
		faults, _ := faultsIn(t, log)
		for _, fault := range faults {
			all = append(all, fmt.Sprint(fault.PCI, fault.PID, fault.GPUInstance, xid.Policy{}.Diagnose(fault, "")))
		}
		return all
	}
	if got, want := verdicts(logWith(asKernelLogs(name))), verdicts(logWith("python")); !slices.Equal(got, want) {
		t.Errorf("a thread named %q changes the verdicts to %v", name, got)
	}
}
