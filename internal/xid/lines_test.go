package xid

import (
	"fmt"
	"testing"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

func xidLine(code int, words string) string {
	return fmt.Sprintf("NVRM: Xid (PCI:0000:3b:00): %d, %s", code, words)
}

func sxidLine(code int, words string) string {
	return fmt.Sprintf("nvidia-nvswitch2: SXid (PCI:0000:c4:00.0): %05d, %s", code, words)
}

func mustParse(t *testing.T, line string) model.Fault {
	t.Helper()
	fault, ok := new(Parser).Parse([]byte(line)).(model.Fault)
	if !ok {
		t.Fatalf("no fault in %q", line)
	}
	return fault
}

// verdictOf spells out who fails, the GPU's state and the action.
func verdictOf(d model.Diagnosis) string { return fmt.Sprint(d.Reach, " ", d.State, " ", d.Action) }
