package xid

import (
	"fmt"
	"testing"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A code whose verdict starts to read its detail must be added to GroupKey.
func TestLinesOfOneGroupHaveOneVerdict(t *testing.T) {
	details := []string{
		"", "Ch 00000008", "Ch 00000009", "channel 0x8", "Chunk 8", "a_Ch 8", "Ch 08 caused by previous Xid 48", "Ch 09 caused by previous Xid 13",
		"NVLink: non-fatal error on link 1", "NVLink: fatal error on link 1", "Contained: SM (0x1). RST: Yes, D-RST: No", "SM (0x1). RST: No, D-RST: No",
		"(DBE) has been detected on GPU in the framebuffer", "(DBE) has been detected on GPU in the L2 cache",
		"changed from 0x0 (None) to 0x2 (Node Reboot Required)", "changed from 0x1 (Reset) to 0x0 (None)",
		"RLW_SRC_TRACK Fatal XC0 i0 Link 01 (0x00000001 0x00000008 0x0 0x0 0x0 0x0)", "RLW_SRC_TRACK Nonfatal XC0 i0 Link 01 (0x00000001 0x00000008 0x0 0x0 0x0 0x0)",
	}
	verdicts := map[string]string{}
	for code := range 200 {
		for _, process := range []string{", ", "x ", ", pid=7, ", ", pid=7, name=a, ", ", pid=8, name=a, ", ", pid=7, name=Ch, b, ", ", pid='<unknown>', name=<unknown>, "} {
			for _, detail := range details {
				line := fmt.Appendf(nil, "NVRM: Xid (PCI:0000:3b:00): %d%s%s", code, process, detail)
				fault, isFault := new(Parser).Parse(line).(model.Fault)
				if !isFault {
					continue
				}
				cause, _ := CausedBy(fault)
				verdict := fmt.Sprint(Policy{}.Diagnose(fault, "580.1"), NamesChannel(fault), MayBeContained(fault), cause, RecoveryAsked(fault))
				key, _ := new(Parser).GroupKey(fault)
				key = fmt.Sprint(code, " ", key)
				if other, ok := verdicts[key]; ok && other != verdict {
					t.Fatalf("%s\nmeans %s\nbut is counted with a line that means %s", line, verdict, other)
				}
				verdicts[key] = verdict
			}
		}
	}
}
