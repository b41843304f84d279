package nvml

import (
	"reflect"
	"testing"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

func TestInformationLeavesOutWhatTheDriverDoesNotKnow(t *testing.T) {
	const pci = "0000:3b:00"
	for text, want := range map[string]model.Device{
		"Model: \t\t NVIDIA L4\nGPU UUID: \t GPU-1f\nVideo BIOS: \t 95.04\nBus Location: \t 0000:3b:00.0\nDevice Minor: \t 2\n": {
			PCI: pci, Model: "NVIDIA L4", UUID: "GPU-1f", VBIOS: "95.04", Minor: model.Some(2),
		},
		"Model: \t\t Unknown\nGPU UUID: \t GPU-????????-????\nVideo BIOS: \t ??.??\n": {PCI: pci},
	} {
		if got := parseInformation(pci, text); !reflect.DeepEqual(got, want) {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
}
