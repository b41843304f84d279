package scan

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

const lostGPULog = `[500.100000] NVRM: GPU at PCI:0000:9a:00: GPU-11111111-2222-4333-8444-555555555555
[500.100200] NVRM: Xid (PCI:0000:9a:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus.
[500.100300] NVRM: GPU 0000:9a:00.0: GPU has fallen off the bus.
[511.400000] nvidia-nvswitch0: SXid (PCI:0000:c3:00.0): 20034, Fatal, Link 31 LTSSM Fault Up
[511.400100] nvidia-nvswitch1: SXid (PCI:0000:c4:00.0): 20034, Fatal, Link 12 LTSSM Fault Up
[511.400200] nvidia-nvswitch2: SXid (PCI:0000:c5:00.0): 20034, Fatal, Link 07 LTSSM Fault Up
[511.500000] NVRM: Xid (PCI:0000:3b:00): 74, NVLink: fatal error detected on link 2(0x0, 0x0, 0x10000)
`

const (
	pageFault = "NVRM: Xid (PCI:0000:3b:00): 31, pid=77, name=python, Ch 00000008, intr 00000000. MMU Fault\n"
	cleanup   = "NVRM: Xid (PCI:0000:3b:00): 45, pid=77, name=python, Ch 00000009\n"
	timeout   = "NVRM: Xid (PCI:0000:5e:00): 119, Timeout waiting for RPC from GSP!\n"
	banner    = "NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  580.82.07  Release Build\n"
)

// bugReport has one timeout in an earlier boot, and another in this one, whose
// dmesg has lost the first line of the page fault.
const bugReport = `Scanning kernel log files for NVIDIA kernel messages:
  /var/log/kern.log:
Mar  8 09:00:00 gpu-7.example.com kernel: [900.000000] ` + timeout +
	`Mar  9 17:37:45 gpu-7.example.com kernel: [100.000000] ` + pageFault +
	`Mar  9 17:37:45 gpu-7.example.com kernel: [100.200000] ` + cleanup +
	`Mar  9 17:50:00 gpu-7.example.com kernel: [835.000000] ` + timeout + `
  journalctl -b -0:
Mar 09 17:37:45 gpu-7 kernel: ` + pageFault +
	`Mar 09 17:37:45 gpu-7 kernel: ` + cleanup +
	`Mar 09 17:50:00 gpu-7 kernel: ` + timeout + `
  journalctl -b -1:
Mar 08 09:00:00 gpu-7 kernel: ` + timeout + `
dmesg:

[100.200000] ` + cleanup + `[835.000000] ` + timeout

// wantIncidents compares each incident's host, time, cause and count, newest first.
func wantIncidents(t *testing.T, log string, want ...string) []Incident {
	t.Helper()
	_, result := faultsIn(t, []byte(log))
	var got []string
	for _, i := range result.Incidents {
		got = append(got, strings.Join(strings.Fields(fmt.Sprintf("%s %s: %s x%d", i.Host, i.When, i.Cause.Signal, i.Count())), " "))
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("incidents (-want +got):\n%s", diff)
	}
	return result.Incidents
}

func TestOneLostGPUThatUpsetsThreeSwitchesIsOneFailedGPU(t *testing.T) {
	lost := wantIncidents(t, lostGPULog, "uptime 500.100 s: Xid 79 x6")[0]
	got := fmt.Sprintln(lost.GPU, lost.State, lost.Action, lost.Line, lost.Lasted)
	if want := "GPU-11111111-2222-4333-8444-555555555555 failed reboot-node 2 11.3998s\n"; got != want {
		t.Errorf("got %s", got)
	}
}

func TestAMinuteOfQuietEndsAnIncident(t *testing.T) {
	for name, stamps := range map[string][3]string{
		"uptime":   {"[10.000000] ", "[69.000000] ", "[130.000000] "},
		"dmesg -T": {"[Mon Mar  9 17:00:00 2026] ", "[Mon Mar  9 17:00:59 2026] ", "[Mon Mar  9 17:02:00 2026] "},
		"dmesg -H": {"[Mar 9 17:00] ", "[Mar 9 17:01] eth0: up\n[  +0.100000] ", "[Mar 9 17:03] eth0: up\n[  +0.100000] "},
		"delta":    {"[<  900.000000>] ", "[<   59.000000>] ", "[<   31.000000>] eth0: up\n[<   30.000000>] "},
		"New Year": {"Dec 31 23:59:50 kernel: ", "Jan  1 00:00:10 kernel: ", "Jan  1 00:01:20 kernel: "},
		"zones":    {"2026-03-29T01:59:50+01:00 ", "2026-03-29T03:00:10+02:00 ", "2026-03-29T03:01:20+02:00 "},
		"French":   {"févr. 09 17:00:00 kernel: ", "févr. 09 17:00:59 kernel: ", "févr. 09 17:02:00 kernel: "},
		"kmsg":     {"4,1,10000000,-;", "4,2,69000000,-;", "4,3,130000000,-;"},
	} {
		_, result := faultsIn(t, []byte(stamps[0]+pageFault+stamps[1]+cleanup+stamps[2]+pageFault))
		if found := result.Incidents; len(found) != 2 || found[0].Count() != 1 || found[1].Count() != 2 {
			t.Errorf("%s: found %+v", name, found)
		}
	}
}

func TestAFaultIsJudgedByWhatCameBefore(t *testing.T) {
	const (
		exception = "[10.000000] NVRM: Xid (PCI:0000:3b:00): 13, Graphics Exception: ESR 0x404000=0x1\n"
		stuck     = "NVRM: Xid (PCI:0000:3b:00): 109, pid=77, name=python, Ch 00000008, errorString CTX SWITCH TIMEOUT\n"
	)
	for log, want := range map[string]string{
		exception + "[15.000000] " + stuck: "Xid 13 healthy restart-application 77\n",
		exception + "[55.000000] " + stuck: "Xid 109 failed reset-gpu 0\n",
	} {
		_, result := faultsIn(t, []byte(log))
		if i := result.Incidents[0]; fmt.Sprintln(i.Cause.Signal, i.State, i.Action, i.PID) != want || i.Note() != "" {
			t.Errorf("got %+v, want %s", i, want)
		}
	}
}

func TestANewBootStartsNewIncidents(t *testing.T) {
	for name, log := range map[string]string{
		"uptime runs backwards": "[22.500000] " + timeout + "[22.100000] " + timeout,
		"at the same uptime":    "[22.500000] " + timeout + "[3.000000] " + banner + "[22.500000] " + timeout,
		"the kernel's banner":   "[22.500000] " + timeout + "[0.000000] Linux version 6.8.0\n[23.000000] " + timeout,
		"the driver's banner":   timeout + banner + timeout,
		"only the date tells":   "Mar 8 09:00:00 kernel: [22.500000] " + timeout + "Mar 9 09:00:00 kernel: [23.000000] " + timeout,
		"the date steps back":   "Mar 9 09:00:30 kernel: " + timeout + "Mar 9 09:00:00 kernel: " + timeout,
	} {
		if _, result := faultsIn(t, []byte(log)); len(result.Incidents) != 2 || result.Incidents[0].ID == result.Incidents[1].ID {
			t.Errorf("%s: found %+v", name, result.Incidents)
		}
	}
}

func TestLinesWithoutATimeBelongTogether(t *testing.T) {
	wantIncidents(t, pageFault+timeout+cleanup, ": Xid 119 x1", ": Xid 31 x2")
}

func TestHostsAreKeptApart(t *testing.T) {
	found := wantIncidents(t, "Mar 9 17:00:00 a kernel: NVRM: GPU at PCI:0000:3b:00: GPU-aaaa\n"+
		"Mar 9 17:00:00 a kernel: [900.000000] "+pageFault+
		"Mar 9 17:00:00 b kernel: [100.000000] "+pageFault+
		"Mar 9 17:00:01 a kernel: [901.000000] "+cleanup,
		"b Mar 9 17:00:00: Xid 31 x1", "a Mar 9 17:00:00: Xid 31 x2")
	if found[0].GPU.UUID != "" || found[1].GPU.UUID != "GPU-aaaa" {
		t.Errorf("the GPUs are %v and %v", found[0].GPU, found[1].GPU)
	}
}

func TestAReplacedGPUDoesNotInheritFaults(t *testing.T) {
	found := wantIncidents(t, "NVRM: GPU at PCI:0000:3b:00: GPU-aaaa\n"+pageFault+"NVRM: GPU at PCI:0000:3b:00: GPU-bbbb\n"+cleanup,
		": Xid 45 x1", ": Xid 31 x1")
	if found[0].GPU.UUID != "GPU-bbbb" || found[1].GPU.UUID != "GPU-aaaa" {
		t.Errorf("the GPUs are %v and %v", found[0].GPU, found[1].GPU)
	}
}

func TestAnIndentedLineContinuesItsHostsMessage(t *testing.T) {
	wantIncidents(t, "Mar 09 17:00:00 gpu-7 kernel: NVRM: The NVIDIA GPU 0000:3b:00.0\n"+
		"                              NVRM: (PCI ID: 10de:2330) installed in this system has\n"+
		"                              NVRM: fallen off the bus and is not responding to commands.\n",
		"gpu-7 Mar 9 17:00:00: Lost GPU x1")
}

func TestABugReportTellsEachIncidentOnce(t *testing.T) {
	wantIncidents(t, bugReport,
		"gpu-7.example.com Mar 9 17:50:00: Xid 119 x1",
		"gpu-7.example.com Mar 9 17:37:45: Xid 31 x2",
		"gpu-7.example.com Mar 8 09:00:00: Xid 119 x1")

	const line = "Mar 09 17:50:00 gpu-7 kernel: " + timeout
	wantIncidents(t, "  /var/log/messages:\n"+line+line+"  journalctl -b -0:\n"+line+line+"dmesg:\n[835.000000] "+timeout,
		"gpu-7 Mar 9 17:50:00: Xid 119 x2")
}

func TestSyslogsRepeatsAreCounted(t *testing.T) {
	wantIncidents(t, "Mar 9 17:00:00 kernel: "+cleanup+"Mar 9 17:00:02 kernel: message repeated 40 times: [ "+strings.TrimSpace(cleanup)+"]",
		"Mar 9 17:00:00: Xid 45 x41")
}

func TestEachIncidentOfAStormKeepsItsOwnLine(t *testing.T) {
	const lines = 3 * marksPerSnapshot
	found := wantIncidents(t, strings.Repeat("[10.000000] "+pageFault, lines)+"[11.000000] "+timeout+strings.Repeat("[12.000000] "+cleanup, lines),
		"uptime 11.000 s: Xid 119 x1", fmt.Sprintf("uptime 10.000 s: Xid 31 x%d", 2*lines))
	if found[0].Line != lines+1 {
		t.Errorf("the timeout is at line %d", found[0].Line)
	}
}

func TestTheDriversVersionDecidesAnNVLink5Error(t *testing.T) {
	// Since driver 575 these words cost one application its work; before, they are unlisted.
	const log = banner + "NVRM: Xid (PCI:0000:3b:00): 145, RLW_REMAP Nonfatal XC0 i0 Link 02 (0x00000004 0x00000001)"
	for version, want := range map[string]string{"": "restart-application", "570.86": "watch"} {
		result, err := Read(strings.NewReader(log), Options{DriverVersion: version})
		if err != nil || result.Incidents[0].Action.String() != want {
			t.Errorf("with version %q: %+v, %v", version, result, err)
		}
	}
}

func BenchmarkRead(b *testing.B) {
	for _, linesPerFault := range []int{10000, 100, 1} {
		var log []byte
		for n := 0; len(log) < 32<<20; n++ {
			message := "IPv6: ADDRCONF(NETDEV_CHANGE): cali5f1c3a7d: link becomes ready\n"
			if n%linesPerFault == 0 {
				message = pageFault
			}
			log = fmt.Appendf(log, "Mar  9 17:37:45 gpu-7 kernel: [%5d.%06d] %s", n/1000, n%1000*1000, message)
		}
		b.Run(fmt.Sprintf("one fault in %d lines", linesPerFault), func(b *testing.B) {
			b.SetBytes(int64(len(log)))
			b.ReportAllocs()
			for b.Loop() {
				if result, err := Read(bytes.NewReader(log), Options{}); err != nil || len(result.Incidents) == 0 {
					b.Fatal(result, err)
				}
			}
		})
	}
}
