package xid

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

var update = flag.Bool("update", false, "rewrite docs/xids.md from the catalog")

func TestTheReferenceIsUpToDate(t *testing.T) {
	const path = "../../docs/xids.md"
	page := reference()
	if *update {
		if err := os.WriteFile(path, []byte(page), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if saved, err := os.ReadFile(path); err != nil || string(saved) != page {
		t.Errorf("docs/xids.md is stale (%v): run `make docs`", err)
	}
}

const referenceHead = `<!-- Generated from internal/xid by "make docs". Do not edit. -->

# Xid reference

The default verdict on every code. ´gpuwitness xid CODE´ prints one, and a [policy file](verdicts.md#policy) overrides any.

The facts come from NVIDIA's [Xid catalog](https://docs.nvidia.com/deploy/xid-errors/analyzing-xid-catalog.html) of October 2025,
the source of its open kernel modules (595), and the SXid classes of its Fabric Manager guide, as gpud records them.
The wording and the verdicts are gpuwitness's own. They differ from the catalog's action for Xid 43 (its process is dead),
63 and 160 (a repair waits for a reset) and 64 (a reset cannot repair it).

| Who fails | Whose liveness probe fails |
|---|---|
| ´nobody´ | Nobody's. |
| ´culprit´ | The container whose code faulted, and its MPS neighbours. |
| ´one-process´ | The container of the one process that was hit, as a victim. |
| ´all-holders´ | Every container that holds the GPU. |
| ´all-gpus´ | Every container that holds any GPU of the node. |

`

func reference() string {
	var page strings.Builder
	page.WriteString(strings.ReplaceAll(referenceHead, "´", "`"))
	page.WriteString("| Action | What to do |\n|---|---|\n")
	for action := model.NoAction; action <= model.ReplaceGPU; action++ {
		if action != model.FixAccess {
			fmt.Fprintf(&page, "| `%s` | %s |\n", action, action.Advice())
		}
	}

	page.WriteString("\n## Xids\n\nA code above the last fails nobody, and its action is `watch`.\n")
	writeCodes(&page, model.Xid)
	page.WriteString("\n## SXids\n\nAn SXid comes from an NVSwitch. One that is not listed goes by the severity that its line prints.\n")
	writeCodes(&page, model.SXid)

	page.WriteString("\n## Faults without a code\n\n| Line | Meaning | Who fails | GPU | Action |\n|---|---|---|---|---|\n")
	for _, fault := range [...]struct {
		entry
		line string
	}{{lostGPU, "GPU has fallen off the bus"}, {failedInit, "RmInitAdapter failed!"}} {
		fmt.Fprintf(&page, "| `%s` | %s | %s | %s | %s |\n", fault.line, fault.meaning, fault.reach, fault.state, fault.action)
	}
	writeIndirect(&page)
	return page.String()
}

func writeIndirect(page *strings.Builder) {
	page.WriteString("\n## Faults without an Xid\n\nThese are the verdicts of `scan` on a GPU. [Verdicts](verdicts.md#the-rest-of-the-kernel-log) says what the agent does.\n")
	page.WriteString("\n| Kind | Meaning | GPU | Action |\n|---|---|---|---|\n")
	for _, kind := range slices.Sorted(maps.Keys(indirectFaults)) {
		d := Policy{}.Diagnose(indirect(kind), "")
		fmt.Fprintf(page, "| `%s` | %s | %s | %s |\n", kind, d.Meaning, d.State, d.Action)
	}
	page.WriteString("\n## Why a GPU did not start\n\nThe lines before a failed probe or initialisation may tell one of these.\n")
	page.WriteString("\n| Name | Meaning | Action |\n|---|---|---|\n")
	for _, reason := range slices.Sorted(maps.Keys(startFailures)) {
		known := startFailures[reason]
		fmt.Fprintf(page, "| %s | %s | %s |\n", known.name, known.meaning, known.action)
	}
}

// writeCodes gives one row to all the codes that read alike.
func writeCodes(page *strings.Builder, kind model.FaultKind) {
	var rows []string
	codes := map[string][]int{}
	for _, signal := range (Policy{}).Signals() {
		if signal.Kind != kind {
			continue
		}
		d := Policy{}.Diagnose(model.Fault{Signal: signal}, "")
		if strings.HasPrefix(d.Meaning, "An application's work faulted in") {
			d.Meaning = "An application's work faulted in one unit of this engine."
		}
		if isNVLink5(signal.Code) {
			d.Name, d.Meaning = "NVLink 5 errors", "A unit of NVLink 5 (SAW, RLW, TLW, TREX, NVLPW_CTRL, NETIR, MSE) reported an error."
		}
		meaning := strings.Join(append([]string{d.Meaning}, Notes(signal)...), " ")
		row := fmt.Sprintf("%s | %s | %s | %s | %s", d.Name, meaning, d.Reach, d.State, d.Action)
		if !slices.Contains(rows, row) {
			rows = append(rows, row)
		}
		codes[row] = append(codes[row], signal.Code)
	}
	page.WriteString("\n| Code | Name | Meaning | Who fails | GPU | Action |\n|---|---|---|---|---|---|\n")
	slices.SortStableFunc(rows, func(a, b string) int { return isLegacy(a) - isLegacy(b) })
	for _, row := range rows {
		fmt.Fprintf(page, "| %s | %s |\n", strings.ReplaceAll(strings.Trim(fmt.Sprint(codes[row]), "[]"), " ", ", "), row)
	}
}

// isLegacy sorts the unused codes last.
func isLegacy(row string) int { return strings.Count(row, catalog[1].name) }
