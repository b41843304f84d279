package scan

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"golang.org/x/text/encoding/unicode"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// contained has its verdict in its last word, which shows whether a line's end was found.
const contained = "NVRM: Xid (PCI:0000:3b:00): 94, pid=77, name=python, Contained: SM (0x1). RST: No, D-RST: Yes"

var formats = []struct{ name, line, host, when string }{
	{"bare", contained, "", ""},
	{"dmesg", "[ 1843.250000] " + contained, "", "uptime 1843.250 s"},
	{"dmesg with callers", "[ 1843.250000] [  T1234] " + contained, "", "uptime 1843.250 s"},
	{"dmesg -d", "[ 1843.250000 <    0.000012>] " + contained, "", "uptime 1843.250 s"},
	{"dmesg -r", "<4>[ 1843.250000] " + contained, "", "uptime 1843.250 s"},
	{"dmesg -x", "kern  :warn  : [ 1843.250000] " + contained, "", "uptime 1843.250 s"},
	{"dmesg -T", "[Mon Mar  9 17:37:45 2026] " + contained, "", "2026-03-09 17:37:45"},
	{"dmesg -T in German", "[Mo Mär  9 17:37:45 2026] " + contained, "", "Mär 9 17:37:45"},
	{"dmesg -H", "[Mar 9 17:37] " + contained, "", "Mar 9 17:37"},
	{"dmesg -H, later in the minute", "[Mar19 17:37] eth0: up\n[  +0.000210] " + contained, "", "Mar 19 17:37"},
	{"dmesg delta", "[<    0.000210>] " + contained, "", ""},
	{"dmesg iso", "2026-03-09T17:37:45,283302+01:00 " + contained, "", "2026-03-09 17:37:45 +01:00"},
	{"dmesg in colour", "\x1b[32m[ 1843.250000] \x1b[0m\x1b[33mNVRM: \x1b[0m\x1b[1m" + contained[6:] + "\x1b[0m", "", "uptime 1843.250 s"},
	{"grep in colour", "\x1b[01;31m\x1b[KNVRM\x1b[m\x1b[K" + contained[4:], "", ""},
	{"grep -Hn", "/var/log/kern.log:812:Mar  9 17:37:45 gpu-7 kernel: " + contained, "gpu-7", "Mar 9 17:37:45"},
	{"pdsh", "gpu-7: [ 1843.250000] " + contained, "gpu-7", "uptime 1843.250 s"},
	{"journalctl", "Mar 09 17:37:45 gpu-7 kernel: " + contained, "gpu-7", "Mar 9 17:37:45"},
	{"journalctl in Chinese", "3月 09 17:37:45 gpu-7 kernel: " + contained, "gpu-7", "3月 9 17:37:45"},
	{"journalctl --no-hostname", "Mar 09 17:37:45 kernel: " + contained, "", "Mar 9 17:37:45"},
	{"short-iso", "2026-03-09T17:37:45-0800 gpu-7 kernel: " + contained, "gpu-7", "2026-03-09 17:37:45 -08:00"},
	{"short-precise", "Mar 09 17:37:45.283302 gpu-7 kernel: " + contained, "gpu-7", "Mar 9 17:37:45"},
	{"short-monotonic", "[ 1843.250000] gpu-7 kernel: " + contained, "gpu-7", "uptime 1843.250 s"},
	{"short-full", "Mon 2026-03-09 17:37:45 CET gpu-7 kernel: " + contained, "gpu-7", "2026-03-09 17:37:45"},
	{"short-full in UTC", "Mon 2026-03-09 17:37:45 UTC gpu-7 kernel: " + contained, "gpu-7", "2026-03-09 17:37:45 +00:00"},
	{"short-unix", "1773077865.283302 gpu-7 kernel: " + contained, "gpu-7", "2026-03-09 17:37:45 +00:00"},
	{
		"journalctl json",
		`{"MESSAGE":"` + contained + `","_TRANSPORT":"kernel","SYSLOG_FACILITY":"0","_HOSTNAME":"gpu-7","__REALTIME_TIMESTAMP":"1773077865283302"}`,
		"gpu-7", "2026-03-09 17:37:45 +00:00",
	},
	{"journalctl json-pretty", "{\n\t\"MESSAGE\" : \"" + contained + "\",\n\t\"_HOSTNAME\" : \"gpu-7\"\n}", "gpu-7", ""},
	{"grep of json-pretty", "\t\"MESSAGE\" : \"" + contained + `",`, "", ""},
	{"other JSON", `{"time": "2026-03-09T17:37:45Z", "log": "` + contained + `\n", "stream": "stdout"}`, "", "2026-03-09 17:37:45 +00:00"},
	{"syslog", "Mar  9 17:37:45 gpu-7 kernel: [ 1843.250000] " + contained + "#012", "gpu-7", "Mar 9 17:37:45"},
	{"syslog, RFC 3339", "2026-03-09T17:37:45.283302+00:00 gpu-7 kernel: " + contained, "gpu-7", "2026-03-09 17:37:45 +00:00"},
	{"syslog, RFC 5424", "<4>1 2026-03-09T17:37:45.283Z gpu-7 kernel - - - [ 1843.250000] " + contained, "gpu-7", "2026-03-09 17:37:45 +00:00"},
	{"syslog, repeated", "Mar  9 17:37:45 gpu-7 kernel: message repeated 1 times: [ " + contained + "]", "gpu-7", "Mar 9 17:37:45"},
	{"netconsole", "Mar  9 17:37:45 10.0.0.7 [ 1843.250000] " + contained, "10.0.0.7", "Mar 9 17:37:45"},
	{"BusyBox", "Mar  9 17:37:45 gpu-7 kern.warn kernel: " + contained, "gpu-7", "Mar 9 17:37:45"},
	{"a host named like a switch", "Mar  9 17:37:45 nvidia-nvswitch1 kernel: " + contained, "nvidia-nvswitch1", "Mar 9 17:37:45"},
	{"Talos", "10.0.0.7: kern: warning: [2026-03-09T17:37:45.283302Z]: " + contained, "10.0.0.7", "2026-03-09 17:37:45 +00:00"},
	{"/dev/kmsg", "4,1227,1843250000,c,caller=T77;" + contained, "", "uptime 1843.250 s"},
	{"a container's log", "2026-03-09T17:37:45.283302Z stdout F " + contained, "", "2026-03-09 17:37:45 +00:00"},
	{"a log viewer", "2026-03-09 17:37:45.283\tERROR: " + contained, "", "2026-03-09 17:37:45"},
	{"a quote in Markdown", "> `[ 1843.250000] " + contained + "`", "", "uptime 1843.250 s"},
	{"a web page", strings.ReplaceAll("[ 1843.250000] "+contained, " ", "\u00a0"), "", "uptime 1843.250 s"},
}

func TestEveryLoggersLineGivesTheSameFault(t *testing.T) {
	for _, format := range formats {
		faults, result := faultsIn(t, []byte(format.line))
		if len(faults) != 1 || faults[0].Line != contained {
			t.Errorf("%s: found %+v", format.name, faults)
			continue
		}
		if got := result.Incidents[0]; got.Host != format.host || got.When != format.when {
			t.Errorf("%s: host %q at %q, want %q at %q", format.name, got.Host, got.When, format.host, format.when)
		}
	}
}

func TestOnlyALogThatGivesTheYearGivesADate(t *testing.T) {
	for _, format := range formats {
		_, result := faultsIn(t, []byte(format.line))
		if first := result.Incidents[0].First; first.IsZero() == strings.HasPrefix(format.when, "2026") {
			t.Errorf("%s: first seen %v", format.name, first)
		}
	}
}

var foreignLines = []string{
	"12,1227,1843250000,-;" + contained,
	"4,1227,1843250000,-;audit: " + contained,
	"<12>[ 1843.250000] " + contained,
	"user  :warn  : [ 1843.250000] " + contained,
	"10.0.0.7: user: warning: [2026-03-09T17:37:45.283302Z]: " + contained,
	"<13>1 2026-03-09T17:37:45Z gpu-7 kernel - - - " + contained,
	"Mar  9 17:37:45 gpu-7 mallory: " + contained,
	"Mar  9 17:37:45 gpu-7 mallory: kernel: " + contained,
	"Mar  9 17:37:45 gpu-7 kernel[4242]: " + contained,
	"Mar  9 17:37:45 gpu-7 " + contained,
	"Mar  9 17:37:45 gpu-7 user.notice kernel: " + contained,
	"2026-03-09T17:37:45+00:00 gpu-7 node-problem-detector[88]: saw " + contained,
	"sshd[4242]: Invalid user " + contained,
	`[ 1843.250000] audit: type=1400 name="/tmp/` + contained,
	"Mar  9 17:37:45 gpu-7 kernel: Killed process 77 in " + contained,
	`{"MESSAGE":"` + contained + `","_TRANSPORT":"stdout"}`,
	`{"MESSAGE":"` + contained + `","_TRANSPORT":"kernel","SYSLOG_FACILITY":"1"}`,
	`[{"MESSAGE":"` + contained + `","_TRANSPORT":"stdout"},]`,
	`Mar  9 17:37:45 gpu-7 mallory: {"MESSAGE":"` + contained + `","_TRANSPORT":"kernel"}`,
	`sshd[4242]: {}, {"MESSAGE":"` + contained + `","_TRANSPORT":"kernel"}`,
}

func TestALineThatIsNotTheDriversIsNoFaultButIsCounted(t *testing.T) {
	for _, line := range foreignLines {
		if faults, result := faultsIn(t, []byte("\n"+line)); len(faults) > 0 || result.Foreign != 1 || result.FirstForeignLine != 2 {
			t.Errorf("%s: %d faults, and %+v", line, len(faults), result)
		}
	}
}

func TestTheFirstPrefixInALineDecides(t *testing.T) {
	faults, _ := faultsIn(t, []byte("NVRM: Xid (PCI:0000:3b:00): 43, pid=7, name=NVRM: Xid (PCI:0000:5e:00): 79, Ch 00000008\n"+
		"NVRM: a note on nvidia-nvswitch0: SXid (PCI:0000:c4:00.0): 12020, Fatal"))
	if len(faults) != 1 || faults[0].Code != 43 || faults[0].PCI != "0000:3b:00" {
		t.Errorf("found %+v", faults)
	}
}

func gzipped(t *testing.T, text string) string {
	t.Helper()
	var packed bytes.Buffer
	writer := gzip.NewWriter(&packed)
	if _, err := writer.Write([]byte(text)); err != nil || writer.Close() != nil {
		t.Fatal("cannot compress")
	}
	return packed.String()
}

// scanSaved reads a file's bytes as they come from a slow pipe.
func scanSaved(file string) (lines []string, result Result, err error) {
	text, err := Open(iotest.HalfReader(strings.NewReader(file)))
	if err != nil {
		return nil, result, err
	}
	result, err = Read(text, Options{OnFault: func(fault model.Fault) { lines = append(lines, fault.Line) }})
	return lines, result, err
}

func TestALogReadsAlikeHoweverItWasSaved(t *testing.T) {
	utf16 := func(order unicode.Endianness) string {
		text, err := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(strings.ReplaceAll(lostGPULog, "\n", "\r\n"))
		if err != nil {
			t.Fatal(err)
		}
		return text
	}
	wantLines, want, _ := scanSaved(lostGPULog)
	for name, file := range map[string]string{
		"CRLF":              strings.ReplaceAll(lostGPULog, "\n", "\r\n"),
		"CR":                strings.ReplaceAll(lostGPULog, "\n", "\r"),
		"BOM":               "\ufeff" + lostGPULog,
		"no final newline":  strings.TrimSpace(lostGPULog),
		"trailing spaces":   strings.ReplaceAll(lostGPULog, "\n", " \t\n"),
		"NULs from a crash": "[ 99.5] half a li" + strings.Repeat("\x00", 4096) + lostGPULog,
		"UTF-16LE":          utf16(unicode.LittleEndian),
		"UTF-16BE":          utf16(unicode.BigEndian),
		"gzip":              gzipped(t, lostGPULog),
		"gzip in members":   gzipped(t, lostGPULog[:100]) + gzipped(t, lostGPULog[100:]),
		"gzip of UTF-16":    gzipped(t, utf16(unicode.LittleEndian)),
	} {
		lines, got, err := scanSaved(file)
		if err != nil || !slices.Equal(lines, wantLines) || fmt.Sprint(got) != fmt.Sprint(want) {
			t.Errorf("%s: got %v, %v\nwant %v", name, got, err, want)
		}
	}
}

func TestAFaultIsFoundWhereverAReadEnds(t *testing.T) {
	const firstRead = 4096 // of a bufio.Scanner
	for shift := 0; shift < len(contained)+3; shift += 4 {
		lines := (firstRead - shift) / 2
		faults, result := faultsIn(t, []byte(strings.Repeat("a\n", lines)+contained+"\n"))
		if len(faults) != 1 || faults[0].Line != contained || result.Incidents[0].Line != lines+1 {
			t.Fatalf("%d bytes before the end: found %+v", shift, result)
		}
	}
}

func TestAVeryLongLineCostsNoOther(t *testing.T) {
	long := strings.Repeat("x", 3*longestLine)
	faults, result := faultsIn(t, []byte(long+" "+contained+"\n"+contained+"\nNVRM: Xid (PCI:0000:5e:00): 31, "+long+"\n"+contained))
	if len(faults) != 3 || faults[1].Code != 31 || result.Incidents[0].Line != 3 {
		t.Errorf("found %d faults, and %d incidents", len(faults), len(result.Incidents))
	}
}

func TestATruncatedArchiveGivesWhatCameBeforeAndAnError(t *testing.T) {
	cutInACode := gzipped(t, contained+"\nNVRM: Xid (PCI:0000:3b:00): 7")
	lines, result, err := scanSaved(cutInACode[:len(cutInACode)-4])
	if len(lines) != 1 || len(result.Incidents) != 1 || err == nil || !strings.Contains(err.Error(), "cut short") {
		t.Errorf("got %q, %v", lines, err)
	}
}

func TestAFileThatIsNoTextSaysHowToReadIt(t *testing.T) {
	for file, want := range map[string]string{
		"\xfd7zXZ\x00\x00":             "xzcat",
		"\x28\xb5\x2f\xfd":             "zstdcat",
		`[{"log": "a"}]`:               "jq -c",
		"BZh91AY":                      "bzcat",
		"PK\x03\x04":                   "unzip",
		"\x1f\x8b\x08":                 "cut short",
		gzipped(t, "LPKSHHRH\x00\x00"): "journalctl --file",
	} {
		if _, _, err := scanSaved(file); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", file, err, want)
		}
	}
}
