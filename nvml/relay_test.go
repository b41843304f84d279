package nvml

import (
	"strings"
	"testing"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/nvml/internal/wire"
)

func TestASilentGPUIsNamedOnlyIfNoOtherHasMoved(t *testing.T) {
	// Each list has an address for each index. An empty one did not answer.
	for _, test := range []struct{ before, now, want string }{
		{"a,b,c", "a,,c", "a,b,c"},
		{"a,b,", "a,,c", "a,b,c"},
		{"a,b,c", "a,", "a,"},
		{"a,b,c", "b,,c", "b,,c"},
		{"a,", ",a", ",a"},
	} {
		var r roster
		complete := func(list string) string {
			var devices []wire.Device
			for pci := range strings.SplitSeq(list, ",") {
				devices = append(devices, wire.Device{Device: model.Device{PCI: model.PCI(pci)}})
			}
			r.complete(devices)
			var addresses []string
			for _, device := range devices {
				addresses = append(addresses, string(device.PCI))
			}
			return strings.Join(addresses, ",")
		}
		complete(test.before)
		if got := complete(test.now); got != test.want {
			t.Errorf("%q after %q became %q, want %q", test.now, test.before, got, test.want)
		}
	}
}
