package display

import (
	"strings"
	"testing"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

func TestGPUsSaysEachProblemOnce(t *testing.T) {
	node, gpu := api.Subject{Kind: "node", ID: "gpu-7"}, api.Subject{Kind: "gpu", ID: "GPU-4e80"}
	answer := api.GPUs{
		Node: "gpu-7",
		GPUs: []api.GPU{{UUID: "GPU-4e80", State: "degraded", Reasons: []string{"It is too hot."}, Mismatch: "still-offered"}},
		Sources: api.Sources{
			"nvml":         {State: "off", Detail: "paused until noon", Released: true},
			"dcgm":         {State: "off", Detail: "--dcgm=off"},
			"podresources": {State: "down", Detail: "no socket"},
		},
		Journal:      api.Source{State: "down", Detail: "the disk is full"},
		DevicePlugin: api.DevicePlugin{State: "down", Detail: "It was killed."},
		Problems: []api.Problem{
			{Code: "too-hot", Layer: "hardware", Subject: gpu, Message: "It is too hot."},
			{Code: "fan", Layer: "hardware", Subject: gpu, Message: "A fan is slow."},
			{Code: "gpu-still-offered", Layer: "device-plugin", Subject: gpu, Message: "It is still offered."},
			{Code: "device-plugin-down", Layer: "device-plugin", Subject: node, Message: "It was killed."},
			{Code: "journal-down", Layer: "monitoring", Subject: node, Message: "the disk is full"},
			{Code: "blind", Layer: "monitoring", Subject: node, Message: "Holders are unknown: no socket"},
		},
	}
	var out strings.Builder
	if err := GPUs(&out, answer); err != nil {
		t.Fatal(err)
	}
	for text, want := range map[string]int{
		"too hot": 1, "still offered": 1, "It was killed": 1, "the disk is full": 1, "no socket": 1, "paused until noon": 1,
		"Problem on GPU-4e80 (fan): A fan is slow.": 1, "Problem on gpu-7 (blind): Holders are unknown": 1,
		"--dcgm=off": 0, "GPU GPU-": 0,
	} {
		if got := strings.Count(out.String(), text); got != want {
			t.Errorf("%q appears %d times, want %d, in:\n%s", text, got, want, &out)
		}
	}
}

func TestIncidentsEndInTheirEvidenceOrDoubt(t *testing.T) {
	for want, incident := range map[string]api.Incident{
		"  channel,mps-server\n": {Evidence: []string{"channel", "mps-server"}},
		"  none (shared)\n":      {Doubt: "shared"},
		"  -\n":                  {},
	} {
		var out strings.Builder
		if err := Incidents(&out, []api.Incident{incident}); err != nil || !strings.HasSuffix(out.String(), want) {
			t.Errorf("got %q, %v; want it to end in %q", &out, err, want)
		}
	}
}
