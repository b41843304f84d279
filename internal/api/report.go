package api

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A Report is what a vendor needs to know of one GPU. It names no pod.
type Report struct {
	Node          string     `json:"node"`
	Generated     time.Time  `json:"generated"`
	DriverVersion string     `json:"driverVersion,omitempty"`
	GPU           GPU        `json:"gpu"`
	Incidents     []Incident `json:"incidents"` // newest first
	// Attach lists what else a vendor will ask for.
	Attach []string `json:"attach"`
}

// ReportOf returns the report on the GPU with a UUID, index, PCI address or serial.
func ReportOf(name string, node GPUs, history Incidents, now time.Time) (Report, error) {
	history.Incidents = slices.DeleteFunc(slices.Clone(history.Incidents), func(i Incident) bool { return i.Drill })
	gpu, err := findGPU(strings.TrimSpace(name), node, history)
	if err != nil {
		return Report{}, err
	}
	gpu.Holders, gpu.Processes = []Holder{}, nil
	report := Report{
		Node: node.Node, Generated: timestamp(now), DriverVersion: node.DriverVersion,
		GPU: gpu, Incidents: []Incident{}, Attach: attachments(gpu),
	}
	for _, incident := range history.Incidents {
		if incident.concerns(gpu) {
			incident.Containers, incident.Note = []Involved{}, ""
			report.Incidents = append(report.Incidents, incident)
		}
	}
	return report, nil
}

// concerns leaves out the incidents of another GPU that had the same slot.
func (i Incident) concerns(gpu GPU) bool {
	if gpu.UUID != "" && i.GPU == gpu.UUID {
		return true
	}
	return !i.Switch && gpu.PCI != "" && i.GPU == gpu.PCI
}

func findGPU(name string, node GPUs, history Incidents) (GPU, error) {
	found := slices.DeleteFunc(slices.Clone(node.GPUs), func(gpu GPU) bool { return !gpu.goesBy(name) })
	switch {
	case len(found) == 1:
		return found[0], nil
	case len(found) > 1:
		return GPU{}, fmt.Errorf("%d GPUs on %s go by %q: name one by its UUID or PCI address", len(found), node.Node, name)
	}
	for _, incident := range history.Incidents {
		if strings.HasPrefix(incident.GPU, "GPU-") && strings.EqualFold(incident.GPU, name) {
			return GPU{ // without its address, which is another's now
				UUID: incident.GPU, Lost: true, Xids: map[int]int{},
				State: model.Unseen.String(), Action: model.NoAction.String(),
				Reasons: []string{"The node no longer has this GPU; only its incidents are known."},
			}, nil
		}
	}
	if len(node.GPUs) == 0 {
		return GPU{}, errors.New("the agent on " + node.Node + " knows of no GPU: `gpuwitness gpus` shows what its sources lack")
	}
	return GPU{}, fmt.Errorf("no GPU on %s has the UUID, index, PCI address or serial %q: `gpuwitness gpus` lists them", node.Node, name)
}

func (g GPU) goesBy(name string) bool {
	if strings.Count(name, ":") == 1 {
		name = "0000:" + name // as lspci prints it
	}
	if pci, ok := model.ParsePCI(strings.TrimPrefix(strings.ToLower(name), "pci:")); ok {
		return string(pci) == g.PCI
	}
	// A board without a serial number reports 0, which is an index.
	if len(name) < len("1000") {
		return g.Index != nil && name == strconv.Itoa(*g.Index)
	}
	return strings.EqualFold(name, g.UUID) || strings.EqualFold("GPU-"+name, g.UUID) || name == g.Serial
}

func attachments(gpu GPU) []string {
	attach := []string{"nvidia-bug-report.log.gz: run `sudo nvidia-bug-report.sh` on the node before any reset or reboot; if it hangs, add `--safe-mode`."}
	if gpu.Lost {
		attach = append(attach, "The output of `sudo lspci -vvv`, and the BMC's event log (`sudo ipmitool sel elist`).")
	} else {
		attach = append(attach, "The output of `nvidia-smi -q`, and of `dcgmi diag -r 3` once the GPU is idle.")
	}
	return append(attach, "The log of NVIDIA's field diagnostics, which the system's vendor supplies.")
}
