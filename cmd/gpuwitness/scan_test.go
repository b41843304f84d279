package main

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

// execute runs one command line in this process.
func execute(stdin string, args ...string) (stdout, stderr string, err error) {
	var out, errOut strings.Builder
	root := newRootCommand()
	root.SetArgs(args)
	root.SetIn(strings.NewReader(stdin))
	root.SetOut(&out)
	root.SetErr(&errOut)
	err = root.Execute()
	return out.String(), errOut.String(), err
}

func mustExecute(t *testing.T, stdin string, args ...string) string {
	t.Helper()
	stdout, stderr, err := execute(stdin, args...)
	if err != nil || stderr != "" {
		t.Fatalf("%q: %v %s", args, err, stderr)
	}
	return stdout
}

func savedAs(t *testing.T, name, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

const savedLog = `[Mon Mar  9 17:37:45 2026] NVRM: Xid (PCI:0000:3b:00 GPU-I:00 GPU-CI:00): 31, pid=77, name=a` + "\x1b" + `[2J, Ch 00000008
[Mon Mar  9 18:00:00 2026] NVRM: GPU at PCI:0000:9a:00: GPU-aaaa
[Mon Mar  9 18:00:00 2026] NVRM: Xid (PCI:0000:9a:00): 79, GPU has fallen off the bus.
[Mon Mar  9 18:00:02 2026] NVRM: GPU 0000:9a:00.0: GPU has fallen off the bus.
`

func TestScanPrintsWhatEachLineSaysAndNoMore(t *testing.T) {
	stdout := mustExecute(t, savedLog+"NVRM: RmInitAdapter failed! (0x1:0x2:3)", "scan", "-o", "json", "-")
	const want = `{
  "faults": [
    {"kind":"xid","code":31,"pci":"0000:3b:00","pid":77,"process":"a\\x1b[2J","gi":0,"ci":0},
    {"kind":"xid","code":79,"pci":"0000:9a:00"},
    {"kind":"off-bus","pci":"0000:9a:00"},
    {"kind":"init-failed"}
  ],`
	var answer api.Scan
	if err := json.Unmarshal([]byte(stdout), &answer); err != nil || !strings.HasPrefix(stdout, want) || len(answer.Incidents) != 3 {
		t.Fatalf("%v in %s", err, stdout)
	}
	untimed, lost := answer.Incidents[0], answer.Incidents[1]
	if untimed.When != "line 5" || !untimed.FirstSeen.IsZero() || lost.GPU != "GPU-aaaa" || lost.FirstSeen.Hour() != 18 || lost.Note != "" {
		t.Errorf("incidents: %s", stdout)
	}
}

func TestScanExplainsEachIncident(t *testing.T) {
	const want = `Xid 79 (GPU has fallen off the bus) on GPU at PCI 0000:9a:00.0 (GPU-aaaa)
  When:      2026-03-09 18:00:00 (line 3), for 2s
  Meaning:   The GPU no longer answers on PCIe, and all work on it is lost.
  Who fails: everything on the GPU
  GPU state: failed
  To do:     Drain the node and reboot it.
  Logged:    Xid 79 (x1), Lost GPU (x1)

Xid 31 (GPU memory page fault) on GPU at PCI 0000:3b:00.0
  When:      2026-03-09 17:37:45 (line 1)
  Meaning:   A GPU kernel used an illegal memory address, and its CUDA context is dead.
  Who fails: the application that caused it: pid 77, thread "a\x1b[2J"
  GPU state: healthy
  To do:     Restart the application; this fault needs no GPU reset.
  Logged:    Xid 31 (x1)

3 faults in 2 incidents, newest first. 1 GPU failed; a log does not show whether a reset has cured that since.
`
	if diff := cmp.Diff(want, mustExecute(t, "", "scan", savedAs(t, "dmesg.txt", savedLog))); diff != "" {
		t.Error(diff)
	}
}

func TestScanSaysSoWhenThereIsNoFault(t *testing.T) {
	got := mustExecute(t, "eth0: up\nnvme 0000:05:00.0: PCIe Bus Error: severity=Corrected, type=Physical Layer\n", "scan", "-")
	for _, want := range []string{"No GPU fault found in standard input.\nIt looked for:", "IOMMU", "does not show", "Left out 1 error ", "line 2."} {
		if !strings.Contains(got, want) {
			t.Errorf("want %q in %q", want, got)
		}
	}
	if got := mustExecute(t, "", "scan", "-ojson", "-"); got != "{\n  \"faults\": [],\n  \"incidents\": []\n}\n" {
		t.Errorf("got %q", got)
	}
	_, stderr, err := execute("\n12,1,1,-;NVRM: Xid (PCI:0000:9a:00): 79, forged\n", "scan", "-")
	if err != nil || !strings.Contains(stderr, "left out 1 line ") || !strings.Contains(stderr, "line 2") {
		t.Errorf("a forged record gives %v, %q", err, stderr)
	}
}

func TestScanDoesNotCallANICAGPU(t *testing.T) {
	const log = "mlx5_core 0000:5e:00.1: poll_health:801:(pid 0): Fatal error 3 detected\n"
	text := mustExecute(t, log, "scan", "-")
	if !strings.Contains(text, "on NIC at PCI 0000:5e:00.1") || !strings.Contains(text, "NIC state: failed") || strings.Contains(text, "GPU") {
		t.Error(text)
	}
	var answer api.Scan
	err := json.Unmarshal([]byte(mustExecute(t, log, "scan", "-ojson", "-")), &answer)
	if err != nil || len(answer.Incidents) != 1 || answer.Incidents[0].NIC != "0000:5e:00.1" || answer.Incidents[0].PCI != "" {
		t.Errorf("%v in %+v", err, answer)
	}
}

func TestScanPutsTheDriversTroubleOnTheNode(t *testing.T) {
	text := mustExecute(t, "NVRM: nvGpuOpsReportFatalError: uvm encountered global fatal error 0x60, requiring os reboot to recover.\n", "scan", "-")
	if !strings.HasPrefix(text, "Fatal UVM error (unified memory) on the node\n") || strings.Contains(text, "GPU state") {
		t.Error(text)
	}
}

func TestScanFollowsAPolicy(t *testing.T) {
	stdout := mustExecute(t, savedLog, "scan", "--policy", savedAs(t, "policy.yaml", "xids: {31: replace-gpu}"), "-")
	if !strings.Contains(stdout, "have it replaced") || !strings.Contains(stdout, "2 GPUs failed") {
		t.Error(stdout)
	}
}

func TestScanPrintsWhatATruncatedArchiveHoldsAndFails(t *testing.T) {
	var packed bytes.Buffer
	writer := gzip.NewWriter(&packed)
	if _, err := io.WriteString(writer, savedLog); err != nil || writer.Flush() != nil {
		t.Fatal("cannot compress")
	}
	stdout, _, err := execute(packed.String(), "scan", "-o", "json", "-")
	var answer api.Scan
	if json.Unmarshal([]byte(stdout), &answer) != nil || len(answer.Faults) != 3 || err == nil || !strings.Contains(err.Error(), "cut short") {
		t.Errorf("%v after %s", err, stdout)
	}
}

func TestBadInputGetsAnErrorAndNoOutput(t *testing.T) {
	dir := t.TempDir()
	for want, args := range map[string][]string{
		"is a directory":        {"scan", "-o", "json", dir},
		"no such file":          {"scan", dir + "/none"},
		"or - for standard":     {"scan"},
		"xzcat":                 {"scan", savedAs(t, "log.xz", "\xfd7zXZ\x00\x00")},
		"is not a version":      {"scan", "--driver-version", "latest", "-"},
		"policy.yaml:2: ":       {"scan", "--policy", savedAs(t, "policy.yaml", "xids:\n  31: explode"), "-"},
		`"ecc" is not a code`:   {"xid", "ecc"},
		`"13 31" is not a code`: {"xid", "13", "31"},
		"UUID, index":           {"report"},
	} {
		if stdout, _, err := execute("", args...); stdout != "" || err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: printed %q, and %v; want %q", args, stdout, err, want)
		}
	}
}
