//go:build vm

package vm

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

// A pciDevice is one of QEMU's, with the number that guest.sh gives it and its port.
type pciDevice struct {
	*node
	number int
	bus    string
}

// pciDevices returns the device at the address of the agent's one GPU, and another like it.
func (n *node) pciDevices() (gpu, unrelated pciDevice) {
	n.t.Helper()
	n.agent.waitForSources("pcie")
	n.agent.waitForProblems()
	return pciDevice{n, 0, "19"}, pciDevice{n, 1, "3b"}
}

func (d pciDevice) id() string  { return fmt.Sprint("gpu", d.number) }
func (d pciDevice) dir() string { return "/sys/bus/pci/devices/0000:" + d.bus + ":00.0" }

func (d pciDevice) monitor(words ...string) {
	d.t.Helper()
	if answer := mustRun(d.t, append([]string{"./guest.sh", "monitor"}, words...)...); strings.Contains(answer, "Error") {
		d.t.Fatalf("%q: %s", words, answer)
	}
}

// injectCorrected goes through the kernel's own injector, since QEMU delivers no correctable error.
// It writes a struct aer_error_inj with the bit for a bad TLP, until the device has counted so many.
func (d pciDevice) injectCorrected(total int) {
	d.t.Helper()
	const script = `
		my ($bus, $counters, $total) = @ARGV;
		sub count { open my $file, "<", $counters or die $!; (map { /TOTAL_ERR_COR (\d+)/ } <$file>)[0] }
		$total += count();
		while (count() < $total) {
			open my $injector, ">", "/dev/aer_inject" or die $!;
			syswrite $injector, pack("C4L7", hex $bus, 0, 0, 0, 0, 0x40) or die $!;
		}`
	d.exec("sh", "-c", `modprobe aer_inject && perl -e "$0" "$@" && rmmod aer_inject`, script, d.bus, d.dir()+"/aer_dev_correctable", fmt.Sprint(total))
}

func (d pciDevice) waitForPresence(isWanted bool) {
	d.t.Helper()
	waitFor(d.t, fmt.Sprintf("%s to exist: %t", d.dir(), isWanted), func() error {
		if _, err := run(nil, "./guest.sh", "exec", "test", "-e", d.dir()); (err == nil) != isWanted {
			return fmt.Errorf("it is the other way round (%w)", err)
		}
		return nil
	})
}

func (d pciDevice) plugIn() {
	d.t.Helper()
	d.monitor("device_add", fmt.Sprintf("virtio-rng-pci,id=%s,bus=port%d,aer=on", d.id(), d.number))
}

func TestPCIeErrorsOfEachSeverityDegradeOnlyTheGPUThatHadThem(t *testing.T) {
	n := newNode(t)
	gpu, unrelated := n.pciDevices()
	events, before := n.newEvents(), len(n.agent.pastProblems())
	const enoughCorrected, nonFatal, fatal = 100, "POISON_TLP", "MALF_TLP"

	// If these counted, the first problem below would not come alone.
	unrelated.monitor("pcie_aer_inject_error", unrelated.id(), nonFatal)
	unrelated.injectCorrected(enoughCorrected)
	unrelated.monitor("pcie_aer_inject_error", unrelated.id(), fatal)
	n.flushLog(n.agent)
	if got := n.agent.problems(); len(got) > 0 {
		t.Fatalf("another device's errors gave %q", got)
	}

	gpu.injectCorrected(enoughCorrected)
	n.agent.waitForProblems("pcie-corrected-errors gpu")
	events.waitFor(nodeName, "GPUDegraded", "corrected PCIe errors")
	n.waitForCondition("GPUDegraded", "True")
	gpu.monitor("pcie_aer_inject_error", gpu.id(), nonFatal)
	n.agent.waitForProblems("pcie-corrected-errors gpu", "pcie-nonfatal-error gpu")
	gpu.monitor("pcie_aer_inject_error", gpu.id(), fatal)
	n.agent.waitForProblems("pcie-corrected-errors gpu", "pcie-nonfatal-error gpu", "pcie-fatal-error gpu")
	n.agent.waitForState("degraded")
	t.Log(n.exec("sh", "-c", "dmesg | grep -E '0000:(18|19):00' | tail -n 18"))

	n.clear("0")
	events.waitFor(nodeName, "GPURecovered", "was degraded")
	n.waitForCondition("GPUDegraded", "False")
	want := []string{"pcie-corrected-errors", "pcie-nonfatal-error", "pcie-fatal-error"}
	if got := n.agent.pastProblems()[before:]; !slices.Equal(got, want) {
		t.Errorf("the log and the counters together left %q, want %q", got, want)
	}
	n.agent.waitForProblems()
}

func TestAGPUThatLeavesTheBusIsAProblemUntilItIsBack(t *testing.T) {
	n := newNode(t)
	gpu, unrelated := n.pciDevices()
	events, before := n.newEvents(), len(n.agent.pastProblems())

	unrelated.monitor("device_del", unrelated.id())
	gpu.monitor("device_del", gpu.id())
	unrelated.waitForPresence(false)
	n.agent.waitForProblems("pcie-device-gone gpu")
	events.waitFor(nodeName, "GPUDegraded", "no longer on the PCI bus")
	t.Log(n.exec("sh", "-c", "dmesg | tail -n 12"))

	// The unrelated one stays away until the GPU has recovered, which it could not if that one counted.
	gpu.plugIn()
	n.agent.waitForProblems()
	events.waitFor(nodeName, "GPURecovered", "was degraded")
	unrelated.plugIn()
	unrelated.waitForPresence(true)
	if got := n.agent.pastProblems()[before:]; !slices.Equal(got, []string{"pcie-device-gone"}) {
		t.Errorf("/incidents has %q", got)
	}
}
