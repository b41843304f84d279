package nvml

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/pace"
)

// filesPeriods says how often the list of GPUs is checked, for a driver that loads late.
var filesPeriods = pace.Periods{Alert: 10 * time.Second, Calm: time.Minute}

// DriverFiles is the source that names the GPUs from the kernel module's files.
// It lets the kernel log do the job alone, on a node where no library loads.
type DriverFiles struct {
	ProcRoot, SysRoot string
	Pace              *pace.Pace
}

// Watch reports the GPUs whenever the list of them changes, or the module is
// loaded again. What is missing costs only that reading, so it never fails.
func (d DriverFiles) Watch(ctx context.Context, report func(model.Observation)) error {
	var known listing
	for ; ctx.Err() == nil; d.Pace.Wait(ctx, filesPeriods, nil) {
		// Reading a GPU's file calls into the driver, so it is done only on a change.
		if now := d.list(); !now.equal(known) {
			known = now
			report(d.read(now.paths))
		}
	}
	return nil
}

// A listing is what can be seen of the driver without calling it.
type listing struct {
	paths []string
	// module is the file with its version, which sysfs makes anew at each load.
	module os.FileInfo
}

func (d DriverFiles) list() listing {
	paths, _ := filepath.Glob(filepath.Join(d.ProcRoot, "driver/nvidia/gpus/*/information"))
	module, _ := os.Stat(d.versionFile())
	return listing{paths, module}
}

func (l listing) equal(other listing) bool {
	return slices.Equal(l.paths, other.paths) && (l.module == nil && other.module == nil || os.SameFile(l.module, other.module))
}

func (d DriverFiles) versionFile() string { return filepath.Join(d.SysRoot, "module/nvidia/version") }

func (d DriverFiles) read(paths []string) model.Inventory {
	version, _ := os.ReadFile(d.versionFile())
	inventory := model.Inventory{Source: model.DriverFiles, Began: clock.Uptime(), DriverVersion: strings.TrimSpace(string(version))}
	for _, path := range paths {
		pci, ok := model.ParsePCI(filepath.Base(filepath.Dir(path)))
		text, err := os.ReadFile(path)
		if ok && err == nil {
			inventory.Devices = append(inventory.Devices, parseInformation(pci, string(text)))
		}
	}
	return inventory
}

func parseInformation(pci model.PCI, text string) model.Device {
	device := model.Device{PCI: pci}
	for line := range strings.Lines(text) {
		key, value, _ := strings.Cut(line, ":")
		if value = strings.TrimSpace(value); strings.Contains(value, "?") || value == "Unknown" {
			continue // the driver's way of not knowing
		}
		switch key {
		case "Model":
			device.Model = value
		case "GPU UUID":
			device.UUID = value
		case "Video BIOS":
			device.VBIOS = value
		case "Device Minor":
			minor, err := strconv.Atoi(value)
			device.Minor = model.Optional[int]{Value: minor, Known: err == nil}
		}
	}
	return device
}
