package xid

import (
	"fmt"
	"strings"
	"testing"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	nothing        = "nobody healthy none"
	onlyWatch      = "nobody healthy watch"
	inspect        = "nobody degraded inspect"
	drain          = "nobody draining reset-when-idle"
	restartCulprit = "culprit healthy restart-application"
	restartVictim  = "one-process healthy restart-application"
	reset          = "all-holders failed reset-gpu"
	reboot         = "all-holders failed reboot-node"
)

func wantVerdicts(t *testing.T, driverVersion string, verdicts map[string]string) {
	t.Helper()
	for line, want := range verdicts {
		if got := verdictOf(Policy{}.Diagnose(mustParse(t, line), driverVersion)); got != want {
			t.Errorf("%s (driver %q)\n got %s\nwant %s", line, driverVersion, got, want)
		}
	}
}

// The lists follow the "immediate action" of NVIDIA's catalog, but for 43 (its
// process is dead), 63 and 160 (a repair waits) and 64 (a repair failed).
func TestEveryCodeHasItsVerdict(t *testing.T) {
	want := map[int]string{}
	for verdict, ranges := range map[string]string{
		restartCulprit: "8 11 13 25 31 32 39-41 43 60 68-72 75-77 80 82-86 88 89 96-105 126-135 139",
		restartVictim:  "94",
		reset:          "46 48 62 74 95 109 110 119 120 136 140 143 155 156 158 175",
		reboot:         "79 151",
		drain:          "63 160",
		inspect:        "54 144-150 167 169 173",
		nothing:        "14 45 106 107 162 174",
		onlyWatch: "1-7 9 10 12 15-24 26-30 33-38 42 44 47 49-53 55-59 61 65-67 73 81 87 90 91 93 108 111-118 121-125 " +
			"137 138 141 142 152-154 163 164 166 170-172 176",

		"all-holders failed replace-gpu": "64",
		"nobody degraded watch":          "92 157 159 161 165 168",
		"nobody healthy update-software": "78",
	} {
		for codes := range strings.FieldsSeq(ranges) {
			var first, last int
			_, _ = fmt.Sscanf(codes, "%d-%d", &first, &last) // a lone code has no last
			for code := first; code <= max(first, last); code++ {
				want[code] = verdict
			}
		}
	}
	for code := 1; code <= LastCode; code++ {
		d := Policy{}.Diagnose(model.Fault{Signal: xidOf(code)}, "")
		if got := verdictOf(d); got != want[code] || !InCatalog(d.Signal) {
			t.Errorf("Xid %d: got %s, want %s", code, got, want[code])
		}
		if strings.ContainsAny(d.Name, "=()") || d.Name == "" || !strings.HasSuffix(d.Meaning, ".") {
			t.Errorf("Xid %d cannot go into an Event as %q: %q", code, d.Name, d.Meaning)
		}
	}
}

func TestALinesWordsRefineItsVerdict(t *testing.T) {
	wantVerdicts(t, "", map[string]string{
		xidLine(0, "zero"):     onlyWatch,
		xidLine(177, "future"): onlyWatch,

		xidLine(45, "Ch 00000008"):                            nothing,
		xidLine(45, "Ch 00000008 caused by previous Xid 31"):  nothing,
		xidLine(45, "Ch 00000008 caused by previous Xid 145"): restartVictim,

		xidLine(74, "NVLink: fatal error detected on link 3"):     reset,
		xidLine(74, "NVLink: failed to train link 3 to remote"):   reset,
		xidLine(74, "NVLink: non-fatal error detected on link 3"): onlyWatch,
		xidLine(74, "NVLink: Nonfatal error detected on link 3"):  onlyWatch,

		xidLine(74, "NVLink: fatal error detected on link 3(0x40800001, 0x0, 0x0, 0x0, 0x0, 0x0, 0x0)"): onlyWatch,
		xidLine(74, "NVLink: fatal error detected on link 3(0x0, 0x0, 0x0, 0x0, 0x4100000, 0x0, 0x0)"):  onlyWatch,
		xidLine(74, "NVLink: fatal error detected on link 3(0x101, 0x0, 0x0, 0x0, 0x0, 0x0, 0x0)"):      reset,
		xidLine(74, "NVLink: fatal error detected on link 3(0x1, 0x0, 0x1, 0x0, 0x0, 0x0, 0x0)"):        reset,
		xidLine(74, "NVLink: fatal error detected on link 3(0x0, 0x0, 0x0, 0x0, 0x0, 0x0, 0x0)"):        reset,

		xidLine(94, "GSP-RISCV instance 0 DCLS fatal error (mask: 0x4)"): reset,
		xidLine(94, "Contained: SM (0x1). RST: No, D-RST: No"):           restartVictim,
		xidLine(94, "Contained: CBC (0x1). RST: No, D-RST: Yes"):         "one-process draining reset-when-idle",
		xidLine(94, "Contained: CBC (0x1). RST: Yes, D-RST: No"):         "one-process failed reset-gpu",
		xidLine(95, "Uncontained: LTC. RST: No, D-RST: No"):              reset,

		"NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.":          reboot,
		"NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x22:0x56:77)": "nobody failed reboot-node",
	})
}

func TestXid154GoesByItsNumberAndFailsNobody(t *testing.T) {
	for action, want := range []string{
		nothing, "nobody draining reset-gpu", "nobody draining reboot-node", drain, drain, "nobody draining inspect",
		"nobody draining reset-gpu", "nobody draining reboot-node", "nobody draining inspect",
	} {
		line := xidLine(154, fmt.Sprintf("GPU recovery action changed from 0x2 (Node Reboot Required) to 0x%x (Any Name)", action))
		wantVerdicts(t, "", map[string]string{line: want})
		if got := verdictOf(DiagnoseRecovery(model.Recovery(action))); got != want {
			t.Errorf("NVML's action %d: got %s, want %s", action, got, want)
		}
	}
}

func TestNVLink5IsReadInItsDriversLayout(t *testing.T) {
	line := func(code int, severity string, interrupt, status uint32) string {
		return xidLine(code, fmt.Sprintf("UNIT  %s  XC1 i0 Link -1 (0x%08x 0x%08x 0x00000000 0x00000000)", severity, interrupt, status))
	}
	for _, row := range []struct {
		code                       int
		before575, since575, state uint32
		want                       string
	}{
		{144, 0x021, 0x01, 0x02, reset},
		{144, 0x021, 0x01, 0x04, onlyWatch},
		{145, 0x082, 0x04, 0x08, restartVictim},
		{145, 0x0c2, 0x06, 0x02, onlyWatch},
		{145, 0x4c2, 0x86, 0x02, reset}, // promoted
		{146, 0x163, 0x0d, 0x04, reset},
		{147, 0x184, 0x0e, 0x01, onlyWatch},
		{148, 0x005, 0x0f, 0x80000000, onlyWatch},
		{149, 0x0fe406, 0x0fe418, 0, reset},
		{149, 0x021425c6, 0x02142511, 0, reset},
		{149, 0x026001c6, 0x02600011, 0, onlyWatch},
	} {
		// The printed severity is the opposite, so that only the words can give the verdict.
		severity, unlisted := "Fatal", reset
		if row.want == reset {
			severity, unlisted = "Nonfatal", onlyWatch
		}
		older, newer := line(row.code, severity, row.before575, row.state), line(row.code, severity, row.since575, row.state)
		wantVerdicts(t, "570.172.08", map[string]string{older: row.want, newer: unlisted})
		wantVerdicts(t, "575.51", map[string]string{older: unlisted, newer: row.want})
		wantVerdicts(t, "", map[string]string{older: row.want, newer: row.want})
	}
	wantVerdicts(t, "", map[string]string{
		xidLine(150, "MSE Degraded Fatal XC0 i0 Link 00"):   reset,
		xidLine(150, "MSE Degraded Nonfatal XC0 i0 Link 0"): onlyWatch,
		xidLine(150, "words of a later driver"):             inspect,
	})
}

func TestAnSXidGoesByItsClassAndItsPrintedSeverity(t *testing.T) {
	wantVerdicts(t, "", map[string]string{
		sxidLine(20034, "Fatal, Link 31 LTSSM Fault Up"):           reset,
		sxidLine(23001, "Fatal, Link 02 ingress buffer overflow"):  "all-gpus failed reboot-node",
		sxidLine(22010, "Fatal, MINION Watchdog timer ran out"):    "all-gpus failed reboot-node",
		sxidLine(20012, "Non-fatal, Link 31 CRC errors"):           onlyWatch,
		sxidLine(22012, "Non-fatal, Link 31 minion interrupt"):     onlyWatch,
		sxidLine(11004, "Fatal, Link 31 ingress invalid ACL"):      reset,
		sxidLine(10004, "NVSWITCH Temperature 102C"):               "nobody healthy inspect-switch",
		sxidLine(10005, "Thermal event ended"):                     nothing,
		sxidLine(28006, "Fatal, Link 31 unlisted"):                 reset,
		sxidLine(28006, "Severity 1 Engine instance 31"):           reset,
		sxidLine(28006, "Correctable, Link 31 unlisted"):           onlyWatch,
		sxidLine(20034, "Severity 0 Engine instance 31"):           onlyWatch,
		sxidLine(28006, "Data {0x00000001, 0x00000000, 0x000000}"): onlyWatch,
	})
	first, registers := mustParse(t, sxidLine(20034, "Fatal, Link 07 LTSSM Fault Up")), mustParse(t, sxidLine(20034, "Data {0x0}"))
	if SwitchPort(first) != model.Some(7) || SwitchPort(registers).Known || Continues(first) || !Continues(registers) {
		t.Error("an SXid's first line is not told from the registers that follow it")
	}
}

func TestARootCauseOutweighsItsSymptoms(t *testing.T) {
	weight := func(code int) int { return Policy{}.Diagnose(model.Fault{Signal: xidOf(code)}, "").Weight }
	for _, pair := range [][2]int{{13, 43}, {31, 45}, {48, 63}, {48, 64}, {48, 171}, {94, 45}, {94, 63}, {120, 119}, {79, 119}, {63, 154}, {48, 31}} {
		if weight(pair[0]) <= weight(pair[1]) {
			t.Errorf("Xid %d does not outweigh Xid %d", pair[0], pair[1])
		}
	}
}

func TestTheNumberOfAnotherKindOfFaultIsNoXid(t *testing.T) {
	d := Policy{}.Diagnose(model.Fault{Signal: model.Signal{Kind: "aer", Code: FellOffBus}}, "")
	if verdictOf(d) != onlyWatch || d.Title() != "aer 79 (unknown code)" {
		t.Errorf("got %s: %s", d.Title(), verdictOf(d))
	}
}

func TestOnlyAChannelsNumberMakesAChannelLine(t *testing.T) {
	for detail, want := range map[string]bool{
		"Ch 00000008": true, "channel 0x0b00000a, intr 00000000": true, "Channel ID 00000000 intr 00004000": true,
		"Graphics Exception: ChID 0008, Class 0000cbc0": true, "Class Error: ChId 0010, Class 0000c7c0, Offset 00000274": true,

		"Contained: CE User Channel (0x9). RST: No, D-RST: No": false, "Graphics Exception: ESR 0x50c730=0x30009": false,
		"Memory channel repair recorded": false, "subchannel 3": false,
	} {
		if got := NamesChannel(model.Fault{Detail: detail}); got != want {
			t.Errorf("%q names a channel: %t", detail, got)
		}
	}
}
