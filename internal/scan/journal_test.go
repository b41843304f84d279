package scan

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/google/go-cmp/cmp"
)

const (
	oddlyNamed = `NVRM: Xid (PCI:0000:3b:00): 31, pid=77, name=a"{<\}, Ch 00000008, intr 00000000. MMU Fault`
	fellOff    = "NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus."
)

func asString(text string) string {
	quoted, _ := json.Marshal(text)
	return string(quoted)
}

func asBytes(text string) string {
	return strings.ReplaceAll(fmt.Sprintf("%d", []byte(text)), " ", ",")
}

// journalOf returns a fault on each of two hosts, a forged one, and an entry of no
// interest. Fields come in no fixed order, as from journalctl.
func journalOf(field func(string) string) []string {
	const kernel = `"_TRANSPORT":"kernel","SYSLOG_FACILITY":"0"`
	return []string{
		`{"MESSAGE":` + field(oddlyNamed) + `,` + kernel + `,"__REALTIME_TIMESTAMP":"1773077865283302","_HOSTNAME":"gpu-7"}`,
		`{"_HOSTNAME":"gpu-7","MESSAGE":` + field("eth0: up }") + `,"TOO_LARGE":null,` + kernel + `}`,
		`{"_HOSTNAME":"gpu-7","MESSAGE":` + field(fellOff) + `,"_TRANSPORT":"stdout"}`,
		`{"_HOSTNAME":` + field("gpu-8") + `,` + kernel + `,"__REALTIME_TIMESTAMP":"1773077866283302","MESSAGE":` + field(fellOff) + `}`,
	}
}

func pretty(object string) string {
	var indented bytes.Buffer
	_ = json.Indent(&indented, []byte(object), "", "\t")
	return strings.ReplaceAll(indented.String(), `": `, `" : `)
}

func each(entries []string, before, after string) string {
	return before + strings.Join(entries, after+before) + after
}

var journalLayouts = map[string]func(entries []string) string{
	"json":                           func(e []string) string { return each(e, "", "\n") },
	"json-seq":                       func(e []string) string { return each(e, "\x1e", "\n") },
	"json-sse":                       func(e []string) string { return each(e, "data: ", "\n\n") },
	"grep -Hn":                       func(e []string) string { return each(e, "node.json:12:", "\n") },
	"no line breaks":                 func(e []string) string { return each(e, "", "") },
	"commas":                         func(e []string) string { return each(e, "", ",\n") },
	"an array":                       func(e []string) string { return "[" + strings.Join(e, ",") + "]" },
	"an array with a comma too many": func(e []string) string { return "[\n" + each(e, "  ", ",\n") + "]\n" },
	"an array that is cut short":     func(e []string) string { return "[" + each(e, "", ", ") + `{"MESS` },
	"an array in an object":          func(e []string) string { return `{"entries":[` + strings.Join(e, ",") + "]}" },
	"a pretty array": func(e []string) string {
		return "[\n  " + strings.ReplaceAll(strings.Join(e, ",\n"), "\n", "\n  ") + "\n]\n"
	},
	"after a prompt": func(e []string) string { return "$ journalctl -k {\n" + each(e, "", "\n") },
	"after entries that are cut short": func(e []string) string {
		return `{"MESSAGE":"eth0` + "\n" + `{"PRIORITY":` + "\n" + each(e, "", "\n")
	},
	"after a huge entry": func(e []string) string {
		return `[{"_HOSTNAME":"gpu-9","MESSAGE":"` + strings.Repeat("x{", longestLine) + `"},` + strings.Join(e, ",") + "]"
	},
}

func TestJournalJSONKeepsItsHostsInEveryForm(t *testing.T) {
	want := []string{
		"gpu-8 2026-03-09 17:37:46 +00:00 " + fellOff,
		"gpu-7 2026-03-09 17:37:45 +00:00 " + oddlyNamed,
	}
	fields := map[string]func(string) string{
		"strings":  asString,
		"bytes":    asBytes,
		"repeated": func(text string) string { return "[" + asBytes(text) + `,"again"]` },
	}
	styles := map[string]func(string) string{
		"compact":        func(entry string) string { return entry },
		"pretty":         pretty,
		"trailing comma": func(entry string) string { return strings.TrimSuffix(pretty(entry), "\n}") + ",\n}" },
		"a web page":     func(entry string) string { return strings.ReplaceAll(pretty(entry), " ", "\u00a0") },
		"colours":        func(entry string) string { return strings.ReplaceAll(pretty(entry), " : ", "\x1b[0m : \x1b[0;32m") },
		"numbers":        strings.NewReplacer(`"0"`, "0", `"177`, "177", `302"`, "302").Replace,
	}
	for fieldName, field := range fields {
		for styleName, style := range styles {
			entries := journalOf(field)
			for i := range entries {
				entries[i] = style(entries[i])
			}
			for layoutName, layout := range journalLayouts {
				text := layout(entries)
				for _, file := range []string{text, "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n")} {
					_, result, err := scanSaved(file)
					var got []string
					for _, incident := range result.Incidents {
						got = append(got, incident.Host+" "+incident.When+" "+strings.Join(incident.Lines, "\n"))
					}
					if diff := cmp.Diff(want, got); err != nil || diff != "" || result.Foreign != 1 {
						t.Errorf("%s, %s, %s: %v, %d foreign (-want +got):\n%s", fieldName, styleName, layoutName, err, result.Foreign, diff)
					}
				}
			}
		}
	}
}

func TestAnEntryIsOnTheLineWhereItStarts(t *testing.T) {
	var log string
	var starts []int
	for _, entry := range append(journalOf(asBytes), "") {
		starts = append(starts, 1+strings.Count(log, "\n"))
		log += pretty(entry) + "\n"
	}
	result, err := Read(iotest.OneByteReader(strings.NewReader(log+"\n"+contained)), Options{})
	var got []int
	for _, incident := range result.Incidents {
		got = append(got, incident.Line)
	}
	slices.Sort(got)
	if want := []int{starts[0], starts[3], starts[4] + 2}; err != nil || !slices.Equal(got, want) || result.FirstForeignLine != starts[2] {
		t.Errorf("got lines %v and %d, %v; want %v and %d", got, result.FirstForeignLine, err, want, starts[2])
	}
}

func TestAnArrayOnOneLineIsReadToItsEnd(t *testing.T) {
	const copies = 10 * longestLine / 600
	faults, result := faultsIn(t, []byte("["+strings.Repeat(each(journalOf(asString), "", ","), copies)+"{}]"))
	if len(faults) != 2*copies || result.Foreign != copies {
		t.Errorf("found %d faults and %d forged, want %d and %d", len(faults), result.Foreign, 2*copies, copies)
	}
}

func TestAnObjectWithoutEndIsNotHeldInMemory(t *testing.T) {
	for _, opening := range []string{`{"MESSAGE":"`, `{"MESSAGE":[`} {
		// The reader's buffer has a limit, so holding the object would end in an error.
		if faults, _ := faultsIn(t, []byte(opening+strings.Repeat("1,", 4*longestLine)+"\n"+contained)); len(faults) != 1 {
			t.Errorf("%s: found %d faults after it, want 1", opening, len(faults))
		}
	}
}

func BenchmarkJournalJSON(b *testing.B) {
	entries := journalOf(asString)
	log := strings.Repeat(strings.Repeat(entries[1]+"\n", 10_000)+entries[0]+"\n", 20)
	b.SetBytes(int64(len(log)))
	for b.Loop() {
		if _, err := Read(strings.NewReader(log), Options{}); err != nil {
			b.Fatal(err)
		}
	}
}
