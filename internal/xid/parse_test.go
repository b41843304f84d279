package xid

import (
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

const gpu = model.PCI("0000:3b:00")

func xidOf(code int) model.Signal { return model.Signal{Kind: model.Xid, Code: code} }

func TestEveryShapeOfFaultLineIsRead(t *testing.T) {
	offBus, initFailed := model.Signal{Kind: model.OffBus}, model.Signal{Kind: model.InitFailed}
	for line, want := range map[string]model.Fault{
		"NVRM: Xid (0000:3b:00): 8, Channel 00000002":         {Signal: xidOf(8), PCI: gpu, Detail: "Channel 00000002"},
		"NVRM: Xid (PCI:0000:3B:00): 62, 0000 0001 \r\n":      {Signal: xidOf(62), PCI: gpu, Detail: "0000 0001"},
		"NVRM: Xid (PCI:0018:01:1c): 79, ":                    {Signal: xidOf(79), PCI: "0018:01:1c"},
		"NVRM: Xid (PCI:0000:3b:00): 43, pid=77, Ch 00000008": {Signal: xidOf(43), PCI: gpu, PID: 77, Detail: "Ch 00000008"},
		"NVRM: Xid (PCI:0000:3b:00): 31, pid=77, name=a, Ch 00000008, intr 00000000": {
			Signal: xidOf(31), PCI: gpu, PID: 77, Comm: "a", Detail: "Ch 00000008, intr 00000000",
		},
		"NVRM: Xid (PCI:0000:3b:00): 45, pid=77, name=ray::Worker.run, channel 0x0000000a": {
			Signal: xidOf(45), PCI: gpu, PID: 77, Comm: "ray::Worker.run", Detail: "channel 0x0000000a",
		},
		"NVRM: Xid (PCI:0000:3b:00): 45, pid=77, name=python, ": {Signal: xidOf(45), PCI: gpu, PID: 77, Comm: "python"},
		"NVRM: Xid (PCI:0000:3b:00): 13, pid='<unknown>', name=<unknown>, Graphics Exception": {
			Signal: xidOf(13), PCI: gpu, Detail: "Graphics Exception",
		},
		"NVRM: Xid (PCI:0000:3b:00): 13, pid=99999999999, name=python, ESR": {Signal: xidOf(13), PCI: gpu, Comm: "python", Detail: "ESR"},
		"NVRM: Xid (PCI:0000:3b:00 GPU-I:09): 94, Contained": {
			Signal: xidOf(94), PCI: gpu, GPUInstance: model.Some(9), Detail: "Contained",
		},
		"NVRM: Xid (PCI:0000:3b:00 GPU-I:00 GPU-CI:00): 94, Contained": {
			Signal: xidOf(94), PCI: gpu, GPUInstance: model.Some(0), ComputeInstance: model.Some(0), Detail: "Contained",
		},
		"nvidia-nvswitch12: SXid (PCI:0000:c4:00.0): 01234, Fatal, Link 07 lost": {
			Signal: model.Signal{Kind: model.SXid, Code: 1234}, PCI: "0000:c4:00", Detail: "Fatal, Link 07 lost",
		},
		"NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.":          {Signal: offBus, PCI: gpu},
		"NVRM: GPU at 0000:3b:00.0 has fallen off the bus.":            {Signal: offBus, PCI: gpu},
		"NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x22:0x56:77)": {Signal: initFailed, PCI: gpu},
		"NVRM: RmInitAdapter failed! (0x22:0xffff:77)":                 {Signal: initFailed},

		`NVRM: The NVIDIA GPU 0000:3b:00.0\x0aNVRM: (PCI ID: 10de:2330) installed in this system has\x0a` +
			`NVRM: fallen off the bus and is not responding to commands.`: {Signal: offBus, PCI: gpu},
	} {
		want.Source, want.Line = model.KernelLog, strings.TrimSpace(line)
		if diff := cmp.Diff(want, mustParse(t, line)); diff != "" {
			t.Errorf("%s (-want +got):\n%s", line, diff)
		}
	}
}

func TestANearMissIsNothing(t *testing.T) {
	for _, line := range []string{
		"", "NVRM: ", "NVRM: Xid (", "nvidia-nvswitch", "nvidia-nvswitch0: open (major=510)",
		"r8169 0000:02:00.0 eth0: RTL8125B, XID 641, IRQ 130",
		"audit: NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.",
		"NVRM: _kgspLogXid119: GSP Timeout",
		"NVRM: kgspRcAndNotifyAllChannels_IMPL: RC all channels for critical error 79.",
		"NVRM: Rate limiting GSP RPC error prints for GPU at PCI:0000:3b:00",
		"NVRM: Xid (PCI:0000:3b): 79, half an address",
		"NVRM: Xid (PCI:0000:3b:00): , no code",
		"NVRM: Xid (PCI:0000:3b:00): 7x, no code",
		"NVRM: Xid (PCI:0000:3b:00): -79, no code",
		"NVRM: Xid (PCI:0000:3b:00): 4294967375, 79 in 32 bits",
		"NVRM: GPU 0000:3b:00.9: GPU has fallen off the bus.",
		"NVRM: GPU at PCI:0000:3b:00.9: GPU-aaaa",
		"NVRM: GPU 0000:3b:00.0: rm_init_adapter failed, device minor number 0",
		"NVRM: RmInitAdapter: Cannot initialize GSP firmware RM",
		"NVRM: GPU Board Serial Number: 1650000000001",
		"NVRM: fallen off the bus and is not responding to commands.",
		`NVRM: The NVIDIA GPU 0000:3b:00.0 (PCI ID: 10de:1b38)\x0aNVRM: installed in this system is not supported`,
	} {
		if seen := new(Parser).Parse([]byte(line)); seen != nil {
			t.Errorf("%q is read as %+v", line, seen)
		}
	}
}

func TestSomeMessagesTakeTheirSubjectFromTheOneBefore(t *testing.T) {
	const lost = "NVRM: fallen off the bus and is not responding to commands."
	var parser Parser
	for _, step := range []struct {
		line string
		want model.Observation
	}{
		{"NVRM: GPU at PCI:0000:3b:00: GPU-aaaa-bbbb", model.Announcement{PCI: gpu, UUID: "GPU-aaaa-bbbb"}},
		{"NVRM: GPU Board Serial Number: 1650000000001", model.Announcement{PCI: gpu, Serial: "1650000000001"}},
		{"NVRM: GPU Board Serial Number: 1650000000002", nil},
		{"NVRM: GPU at 0000:5e:00: GPU-cccc", model.Announcement{PCI: "0000:5e:00", UUID: "GPU-cccc"}},
		{"NVRM: GPU 0000:3b:00.0: GPU serial number is 1650000000001.", model.Announcement{PCI: gpu, Serial: "1650000000001"}},
		{"NVRM: The NVIDIA GPU 0000:3b:00.0", nil},
		{"NVRM: (PCI ID: 10de:2330) installed in this system has", nil},
		{lost, model.Fault{Signal: model.Signal{Kind: model.OffBus}, Source: model.KernelLog, PCI: gpu, Line: lost}},
		{lost, nil},
		{"NVRM: loading NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5", model.DriverLoaded{Version: "550.54.15"}},
		{"NVRM: loading NVIDIA UNIX Open Kernel Module for aarch64  580.95  Release Build", model.DriverLoaded{Version: "580.95"}},
	} {
		if diff := cmp.Diff(step.want, parser.Parse([]byte(step.line))); diff != "" {
			t.Errorf("%s (-want +got):\n%s", step.line, diff)
		}
	}
}

func TestAThreadsNameChangesNothingButItself(t *testing.T) {
	names := []string{
		"", ", RST: Yes", " D-RST: Yes", "pid=1, ", "a, pid=1, name=", ", NVLink: non-f", "nvlink:", "): 79, ", " GPU-I:03",
		", Ch 1", "Fatal XC0 i0", " to 0x2 (x)", "<unknown>", `\x1b[2J\x0a, \x5c`, `\xe6\x97\xa5\xe6\x9c\xac, \xe8\xaa\x9e`,
	}
	for code, words := range map[int]string{
		13:  "Graphics Exception: ESR 0x404000=0x1",
		31:  "Ch 00000008, intr 00000000. MMU Fault",
		45:  "channel 0x00000008",
		74:  "NVLink: fatal error detected on link 3",
		94:  "Contained: SM (0x1). RST: No, D-RST: No",
		145: "RLW_RXPIPE Nonfatal XC0 i0 Link 00 (0x00000006 0x00000008)",
		154: "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)",
	} {
		for _, name := range names {
			line := xidLine(code, "pid=77, name="+name+", "+words)
			want := model.Fault{Signal: xidOf(code), Source: model.KernelLog, PCI: gpu, PID: 77, Comm: name, Detail: words, Line: line}
			if diff := cmp.Diff(want, mustParse(t, line)); diff != "" {
				t.Errorf("%s (-want +got):\n%s", line, diff)
			}
		}
	}
}

func TestOnlyFacilityZeroIsTheKernels(t *testing.T) {
	for line, want := range map[string]Record{
		"4,17,5021,-;a;b":            {true, 17, 5021 * time.Microsecond, []byte("a;b")},
		"7,17,0,c,caller=T77;text":   {true, 17, 0, []byte("text")},
		"8,17,0,-;text":              {false, 17, 0, []byte("text")},
		"12,17,0,-;4,18,0,-;forgery": {false, 17, 0, []byte("4,18,0,-;forgery")},
	} {
		if got, ok := ParseRecord([]byte(line)); !ok || !cmp.Equal(got, want) {
			t.Errorf("%q is read as %+v, %t", line, got, ok)
		}
	}
	for _, line := range []string{"", " SUBSYSTEM=pci", "4,17;text", "4,17,0,-", "-4,17,0,-;text", "4,17,999999999999999999,-;text"} {
		if got, ok := ParseRecord([]byte(line)); ok {
			t.Errorf("%q is read as %+v", line, got)
		}
	}
}

func TestARunningNodeWaitsWhereAnExcerptCannot(t *testing.T) {
	for _, lines := range [][]string{
		{"nvidia 0000:3b:00.0: PCIe Bus Error: severity=Corrected, type=Physical Layer, (Receiver ID)"},
		{"NVRM: BAR1 is 0M @ 0x0 (PCI:0000:3b:00.0)"},
		{"task:worker          state:D stack:0     pid:991", " os_acquire_mutex+0x31/0x40 [nvidia]"},
	} {
		for _, isSaved := range []bool{false, true} {
			parser := Parser{IsSaved: isSaved}
			var last model.Observation
			for _, line := range lines {
				last = parser.Parse([]byte(line))
			}
			if (last != nil) != isSaved {
				t.Errorf("%q, saved %t, is read as %+v", lines, isSaved, last)
			}
		}
	}
}

func TestABARThatTheDriverWentOnWithoutExplainsItsLaterFailure(t *testing.T) {
	var parser Parser
	parser.Parse([]byte("NVRM: BAR1 is 0M @ 0x0 (PCI:0000:3b:00.0)"))
	parser.Parse([]byte("NVRM: loading NVIDIA UNIX x86_64 Kernel Module  570.144  Thu Apr 10"))
	for address, want := range map[string]model.Reason{"3b": noAddressSpace, "5e": ""} {
		fault, ok := parser.Parse([]byte("NVRM: GPU 0000:" + address + ":00.0: RmInitAdapter failed! (0x24:0x72:1513)")).(model.Fault)
		if !ok || fault.Reason != want {
			t.Errorf("got %+v, want the reason %q", fault, want)
		}
	}
}
