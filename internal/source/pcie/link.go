package pcie

import (
	"path/filepath"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/source/sysfs"
)

// aerFiles is by severity. See Linux's Documentation/ABI/testing/sysfs-bus-pci-devices-aer.
var aerFiles = [...]struct{ own, total, received string }{
	model.PCIeCorrected: {"aer_dev_correctable", "TOTAL_ERR_COR", "aer_rootport_total_err_cor"},
	model.PCIeNonFatal:  {"aer_dev_nonfatal", "TOTAL_ERR_NONFATAL", "aer_rootport_total_err_nonfatal"},
	model.PCIeFatal:     {"aer_dev_fatal", "TOTAL_ERR_FATAL", "aer_rootport_total_err_fatal"},
}

// A linkReader reads each directory once in a poll, since devices share ports.
type linkReader map[string]model.BusLink

// read fills in a device's ports and links.
func (r linkReader) read(dir string, device model.BusDevice) model.BusDevice {
	if resolved, err := filepath.EvalSymlinks(dir); err == nil {
		dir = resolved // which lies below the directory of each port above it
	}
	device.Links = []model.BusLink{r.link(dir, device.Address)}
	for port := filepath.Dir(dir); sysfs.Address(filepath.Base(port)) != ""; port = filepath.Dir(port) {
		address := sysfs.Address(filepath.Base(port))
		device.Ports, device.Links = append(device.Ports, address), append(device.Links, r.link(port, address))
	}
	if len(device.Ports) == 1 {
		device.Received = receivedBy(filepath.Dir(dir))
	}
	for i := 0; i+1 < len(device.Links); i += 2 { // each pair is the two ends of one link
		lower, upper := &device.Links[i].MaxWidth, &device.Links[i+1].MaxWidth
		if lower.Known && upper.Known {
			lower.Value = min(lower.Value, upper.Value)
			*upper = *lower
		}
	}
	return device
}

func (r linkReader) link(dir string, address model.PCIFunction) model.BusLink {
	link, isRead := r[dir]
	if isRead {
		return link
	}
	link.Address = address
	for severity, file := range aerFiles {
		link.Errors[severity] = totalIn(sysfs.Text(dir, file.own), file.total)
	}
	if isAwake(dir) {
		link.Width, link.MaxWidth = lanes(sysfs.Text(dir, "current_link_width")), lanes(sysfs.Text(dir, "max_link_width"))
	}
	r[dir] = link
	return link
}

func receivedBy(rootPort string) (counts model.AERCounts) {
	for severity, file := range aerFiles {
		counts[severity] = sysfs.Number(sysfs.Text(rootPort, file.received))
	}
	return counts
}

// totalIn goes by the total, since the names of the other lines vary with the kernel.
func totalIn(text, name string) model.Optional[uint64] {
	for line := range strings.Lines(text) {
		if count, ok := strings.CutPrefix(line, name); ok {
			return sysfs.Number(count)
		}
	}
	return model.Optional[uint64]{}
}

// isAwake is false for a link that saves power, and may have shed lanes to do so.
// To read the link of a suspended device would wake it.
func isAwake(dir string) bool {
	const slowest = "2.5 "
	return sysfs.Text(dir, "power/runtime_status") != "suspended" && !strings.HasPrefix(sysfs.Text(dir, "current_link_speed"), slowest)
}

// lanes refuses what a device shows that has no link (0), or does not answer (63 or 255).
func lanes(text string) model.Optional[int] {
	const widest = 32
	if n := sysfs.Number(text).Value; n > 0 && n <= widest {
		return model.Some(int(n))
	}
	return model.Optional[int]{}
}
