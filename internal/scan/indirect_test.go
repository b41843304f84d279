package scan

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// The lines in this file have the shapes of Linux 4.15 to 6.16 and of NVIDIA's drivers 470 to 595.

const (
	// A GPU and a NIC share root port 3a:01.1. A disk is below 3a:01.2.
	bootList = `pci 0000:3b:00.0: [10de:2330] type 00 class 0x030200 PCIe Endpoint
pci 0000:3c:00.0: [15b3:1021] type 00 class 0x020700
pci 0000:3a:01.1: PCI bridge to [bus 3b-3c]
pci 0000:3d:00.0: [144d:a80a] type 00 class 0x010802
pci 0000:3a:01.2: PCI bridge to [bus 3d]
`
	isGPU       = "nvidia 0000:3b:00.0: enabling device (0000 -> 0002)\n"
	unrecovered = `pcieport 0000:3a:01.1: AER: Uncorrected (Non-Fatal) error received: 0000:3b:00.0
nvidia 0000:3b:00.0: PCIe Bus Error: severity=Uncorrected (Non-Fatal), type=Transaction Layer, (Requester ID)
nvidia 0000:3b:00.0:    [14] CmpltTO                (First)
nvidia 0000:3b:00.0: AER: can't recover (no error_detected callback)
pcieport 0000:3a:01.1: AER: device recovery failed
`
	xid79      = "NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\n"
	initFails  = "NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x62:0x40:1860)\n"
	callIsLost = "NVRM: GPU2 nvAssertOkFailedNoLog: Assertion failed: GPU lost from the bus [NV_ERR_GPU_IS_LOST] (0x0000000F) returned from status @ mem.c:179\n"
	asksReboot = "NVRM: Xid (PCI:0000:%s:00): 154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)\n"
	hangs      = "INFO: task a b:c:991 blocked for more than 245 seconds.\nCall Trace:\n __schedule+0x2d1/0x830\n"
	inDriver   = " os_acquire_mutex+0x31/0x40 [nvidia]\n"
)

// indirectCases gives each log's incidents, oldest first, and words that the last one's meaning must have.
var indirectCases = map[string]struct{ log, want, meaning string }{
	"one error, in five lines": {unrecovered, "3b:00 pcie-unrecovered degraded inspect x2", "may still work"},
	"a page fault after it":    {unrecovered + pageFault, "3b:00 pcie-unrecovered failed reboot-node x3", "not a bug"},
	"a page fault before it":   {pageFault + unrecovered, "3b:00 xid degraded inspect x3", "illegal memory"},
	"a disk's error, and a page fault": {
		bootList + strings.NewReplacer("nvidia", "nvme", "3b:00", "3d:00", "01.1", "01.2").Replace(unrecovered) + pageFault,
		"3b:00 xid healthy restart-application x1", "illegal memory",
	},
	"a fatal error of an old kernel's port": {
		"pcieport 0000:00:03.0: AER: Uncorrected (Fatal) error received: id=0018\n" +
			"pcieport 0000:00:03.0: PCIe Bus Error: severity=Uncorrected (Fatal), type=Transaction Layer, id=0018(Receiver ID)\n" +
			"nvidia 0000:3b:00.0: device has no AER-aware driver\npcieport 0000:00:03.0: AER: Device recovery failed\n",
		"3b:00 pcie-fatal failed reboot-node x2", "resets the link",
	},
	"a fatal error explains the loss": {
		"pcieport 0000:3a:01.1: AER: Multiple Uncorrectable (Fatal) error message received from 0000:3b:00.0\n" +
			"pcieport 0000:3a:01.1: AER: Root Port link has been reset (0)\n" + xid79,
		"3b:00 xid failed reboot-node x2", "followed a fatal PCIe error",
	},
	"DPC reaches all below the port": {
		bootList + "pcieport 0000:3a:01.1: DPC: containment event, status:0x1f01 source:0x0000\n",
		"3b:00 pcie-contained failed reboot-node x1; NIC 3c:00.0 pcie-contained degraded inspect x1", "above the NIC",
	},
	"DPC at the next port": {bootList + "pcieport 0000:3a:01.2: DPC: containment event, status:0x1f01: unmasked uncorrectable error detected\n", "", ""},
	"DPC at a port known only by the loss": {
		"dpc 0000:17:00.0:pcie010: DPC containment event, status:0x1f11 source:0x0000\n" + xid79, "3b:00 xid failed reboot-node x2", "(DPC)",
	},
	"a disk's port, just before a loss": {
		bootList + "pcieport 0000:3a:01.2: pciehp: Slot(4): Link Down\n" + xid79, "3b:00 xid failed reboot-node x1", "",
	},
	"a card that is pulled": {
		"pciehp 0000:17:00.0:pcie004: Slot(2-1): Link Down\npciehp 0000:17:00.0:pcie004: Slot(2-1): Card not present\n" +
			"NVRM: Attempting to remove device 0000:3b:00.0 with non-zero usage count!\n",
		"3b:00 off-bus failed reboot-node x2", "hot-unplug",
	},
	"a link that comes back": {
		strings.ReplaceAll(bootList, "15b3", "8086") + "pcieport 0000:3a:01.1: pciehp: Slot(1): Link Down\npcieport 0000:3a:01.1: pciehp: Slot(1): Link Up\n",
		"3b:00 pcie-link-down healthy watch x1", "reset",
	},
	"a removal on purpose": {
		bootList + "pcieport 0000:3a:01.1: pciehp: Slot(1): Powering off due to button press\npcieport 0000:3a:01.1: pciehp: Slot(1): Link Down\n", "", "",
	},
	"an unbind on purpose": {"NVRM: Attempting to remove device 0000:3b:00.0 with non-zero usage count!\n", "3b:00 removed-in-use healthy watch x1", ""},
	"a virtual machine's GPU": {
		bootList + "vfio-pci 0000:3b:00.0: enabling device\nDMAR: [DMA Read NO_PASID] Request device [3b:00.0] fault addr 0x1000 [fault reason 0x06]\n", "", "",
	},
	"a GPU that does not wake": {
		"nvidia 0000:3b:00.0: Unable to change power state from D3cold to D0, device inaccessible\n", "3b:00 pcie-link-down failed reboot-node x1", "woke",
	},
	"a few corrected errors": {
		strings.Repeat("nvidia 0000:3b:00.0: PCIe Bus Error: severity=Correctable, type=Physical Layer, (Receiver ID)\n", 3),
		"3b:00 pcie-corrected healthy watch x3", "",
	},
	"many, on the card's sound function": {
		isGPU + strings.Repeat("snd_hda_intel 0000:3b:00.1: AER: PCIe Bus Error: severity=Corrected, type=Data Link Layer, (Receiver ID)\n", 2*mostHeld),
		fmt.Sprint("3b:00 pcie-corrected degraded inspect x", 2*mostHeld), "slows",
	},
	"the firmware's record": {
		"{4}[Hardware Error]: event severity: fatal\n{4}[Hardware Error]:  Error 0, type: recoverable\n{4}[Hardware Error]:   section_type: PCIe error\n" +
			"{4}[Hardware Error]:   device_id: 0000:3b:00.0\n{4}[Hardware Error]:   secondary_bus: 0x00\n{4}[Hardware Error]:   vendor_id: 0x10de, device_id: 0x20b5\n",
		"3b:00 pcie-nonfatal degraded inspect x1", "",
	},
	"the firmware's record of a port": {
		isGPU + "{1}[Hardware Error]:  Error 0, type: fatal\n{1}[Hardware Error]:   device_id: 0000:3a:00.0\n" +
			"{1}[Hardware Error]:   secondary_bus: 0x3b\n{1}[Hardware Error]:   vendor_id: 0x10de, device_id: 0x22b2\n",
		"3b:00 pcie-fatal failed reboot-node x1", "",
	},
	"the firmware's record of the last boot": {
		"[Hardware Error]: event severity: fatal\n[Hardware Error]:   device_id: 0000:3b:00.0\n[Hardware Error]:   vendor_id: 0x10de, device_id: 0x2331\n",
		"3b:00 pcie-fatal failed reboot-node x1", "",
	},
	"an old kernel's slot":            {"pciehp 0000:17:00.0:pcie24: slot(3): Link Down event\n" + xid79, "3b:00 xid failed reboot-node x2", "hot-unplug"},
	"the firmware's record of memory": {isGPU + "{2}[Hardware Error]:  Error 0, type: corrected\n{2}[Hardware Error]:   section_type: memory error\n", "", ""},
	"an NVSwitch's link": {
		"nvidia-nvswitch 0000:c3:00.0: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Inaccessible, (Unregistered Agent ID)\n",
		"c3:00 pcie-fatal healthy inspect-switch x1", "NVSwitch",
	},

	"Intel's IOMMU, then an Xid": {
		"DMAR: [DMA Write NO_PASID] Request device [0x3b:0x00.0] fault addr 0xf8139000 [fault reason 0x05] PTE Write access is not set\n" + pageFault,
		"3b:00 iommu-fault degraded inspect x2", "not a bug",
	},
	"AMD's":       {"nvidia 0000:3b:00.0: AMD-Vi: Event logged [IO_PAGE_FAULT domain=0x0012 address=0xb0139000 flags=0x0020]\n", "3b:00 iommu-fault degraded inspect x1", ""},
	"AMD's older": {isGPU + "AMD-Vi: Event logged [IO_PAGE_FAULT device=3b:00.0 domain=0x0009 address=0x00000000c0139000 flags=0x0020]\n", "3b:00 iommu-fault degraded inspect x1", ""},
	"Arm's": {
		isGPU + "arm-smmu-v3 arm-smmu-v3.2.auto: event: F_TRANSLATION client: 0000:3b:00.0 sid: 0x3b00 ssid: 0x0 iova: 0xffd00000 ipa: 0x0\n",
		"3b:00 iommu-fault degraded inspect x1", "",
	},
	"Arm's, for a process's bad pointer": {
		"arm-smmu-v3 arm-smmu-v3.2.auto: event: F_TRANSLATION client: 0000:3b:00.0 sid: 0x3b00 ssid: 0x2 iova: 0x0 ipa: 0x0\n" + pageFault,
		"3b:00 xid healthy restart-application x1", "",
	},
	"the IOMMU and another device": {isGPU + "DMAR: [DMA Read] Request device [00:02.0] PASID ffffffff fault addr 7c000000 [fault reason 06] PTE Read access is not set\n", "", ""},

	"firmware that is missing": {
		"nvidia 0000:3b:00.0: firmware: failed to load nvidia/535.183.01/gsp_tu10x.bin (-2)\n" + initFails, "3b:00 init-failed failed update-software x1", "reboot alone will not",
	},
	"by its code alone": {"NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x61:0x0:1542)\n", "3b:00 init-failed failed update-software x1", "firmware"},
	"the firmware's log is optional": {
		"nvidia 0000:3b:00.0: Direct firmware load for nvidia/550.54.15/gsp_log_ga10x.bin failed with error -2\n" + initFails, "3b:00 init-failed failed reboot-node x1", "",
	},
	"another GPU's reason": {
		"nvidia 0000:5e:00.0: Direct firmware load for nvidia/550.54.15/gsp_ga10x.bin failed with error -2\n" + initFails, "3b:00 init-failed failed reboot-node x1", "",
	},
	"a container's old libraries are no reason": {
		"NVRM: API mismatch: the client has the version 535.54.03, but\n" + initFails,
		"version-mismatch healthy update-software x1; 3b:00 init-failed failed reboot-node x1", "",
	},
	"an upgrade under the loaded module": {
		"NVRM: API mismatch: the client 'nvidia-smi' (pid 311)\nNVRM: has the version 580.82.07, but this kernel module has\n",
		"version-mismatch healthy update-software x1", "upgraded while it was loaded",
	},
	"Fabric Manager of another version": {
		"nvidia-nvswitch: Version mismatch, kernel version 550.90.07 user version 550.54.15\n", "version-mismatch healthy update-software x1", "Fabric Manager",
	},
	"firmware of another version": {
		"NVRM _kgspFwContainerVerifyVersion: GSP firmware image version mismatch: got version 535.86, expected version 535.98\n" + initFails,
		"3b:00 init-failed failed update-software x1", "another version",
	},
	"no power": {"NVRM: GPU 0000:3b:00.0: GPU does not have the necessary power cables connected.\n" + initFails, "3b:00 init-failed failed inspect x1", "power cables"},
	"the proprietary module on a new GPU": {
		"NVRM: The NVIDIA GPU 0000:3b:00.0 (PCI ID: 10de:2901)\nNVRM: installed in this system requires use of the NVIDIA open kernel modules.\n" + initFails,
		"3b:00 probe-failed failed update-software x2", "install the open",
	},
	"the open module on an old one": {
		"NVRM: The NVIDIA GPU 0000:3b:00.0 (PCI ID: 10de:1db4)#012NVRM: installed in this system is not supported by open#012NVRM: nvidia.ko because\n" +
			"nvidia 0000:3b:00.0: probe with driver nvidia failed with error -1\n",
		"3b:00 probe-failed failed update-software x1", "proprietary",
	},
	"no address space": {
		`NVRM: This PCI I/O region assigned to your NVIDIA device is invalid:\x0aNVRM: BAR0 is 0M @ 0x0 (PCI:0000:3b:00.0)` + "\nnvidia: probe of 0000:3b:00.0 failed with error -1\n",
		"3b:00 probe-failed failed inspect x1", "MMIO",
	},
	"a probe that fails for a lost GPU": {
		`NVRM: The NVIDIA GPU 0000:3b:00.0\x0aNVRM: (PCI ID: 10de:2330) installed in this system has\x0aNVRM: fallen off the bus and is not responding to commands.` +
			"\nnvidia: probe of 0000:3b:00.0 failed with error -1\n",
		"3b:00 off-bus failed reboot-node x1", "",
	},
	"an old display card beside good GPUs": {"NVRM: ignoring the legacy GPU 0000:02:00.0\nnvidia: probe of 0000:02:00.0 failed with error -1\n" + banner, "", ""},
	"an old card alone": {
		"NVRM: ignoring the legacy GPU 0000:02:00.0\nNVRM: None of the NVIDIA devices were initialized.\n", "02:00 probe-failed failed update-software x1", "legacy",
	},
	"a virtual function": {"NVRM: Ignoring probe for VF 0000:3b:00.4 \nnvidia: probe of 0000:3b:00.4 failed with error -1\n", "", ""},
	"nouveau came first": {
		"NVRM: GPU 0000:3b:00.0 is already bound to nouveau.\nNVRM: The NVIDIA probe routine was not called for 1 device(s).\nNVRM: No NVIDIA devices probed.\n",
		"3b:00 probe-failed failed update-software x1", "nouveau",
	},
	"passthrough came first": {
		"NVRM: GPU 0000:3b:00.0 is already bound to vfio-pci.\nNVRM: The NVIDIA probe routine was not called for 1 device(s).\nNVRM: No NVIDIA devices probed.\n", "", "",
	},
	"another driver's probe": {"ahci: probe of 0000:00:17.0 failed with error -22\n", "", ""},

	"calls to a GPU that is known to be lost":  {callIsLost + xid79 + callIsLost, "3b:00 xid failed reboot-node x1", ""},
	"calls to the one GPU that needs a reboot": {callIsLost + fmt.Sprintf(asksReboot, "3b"), "3b:00 loss-reported failed reboot-node x2", ""},
	"calls to one of two": {
		callIsLost + fmt.Sprintf(asksReboot, "3b") + fmt.Sprintf(asksReboot, "5e"),
		"loss-reported failed reboot-node x1; 3b:00 xid draining reboot-node x1; 5e:00 xid draining reboot-node x1", "",
	},
	"a message that could not be sent":   {"NVRM: _issueRpcAndWait: rpcSendMessage failed with status 0x0000000f for fn 10!\n", "loss-reported failed reboot-node x1", ""},
	"one that only found the queue full": {"NVRM: _issueRpcAndWait: rpcSendMessage failed with status 0x00000003 for fn 10!\n", "", ""},
	"a reset is required": {
		"NVRM nvCheckOkFailedNoLog: Check failed: Reset required [NV_ERR_RESET_REQUIRED] (0x00000062) returned from x @ y.c:1\n", "reset-required draining reset-gpu x1", "",
	},
	"unified memory": {
		"nvidia-uvm: uvm_global.c:421 uvm_global_set_fatal_error_impl[pid:808] Encountered a global fatal error: Generic RC error [NV_ERR_RC_ERROR]\n",
		"uvm-fatal draining reboot-node x1", "",
	},
	"NVLink discovery": {"NVRM: knvlinkUpdatePostRxDetectLinkMask_IMPL: Failed to update Rx Detect Link mask!\n", "nvlink-discovery-failed degraded reboot-node x1", ""},
	"a process that is named after the driver": {
		"NVRM: a: Check [7]: segfault at 0 in x: Check failed: Reset required [NV_ERR_RESET_REQUIRED]\n" +
			"x[7]: segfault at 0 in nvidia 0000:3b:00.0: AER: can't recover (no error_detected callback)\n", "", "",
	},

	"a task that hangs in the driver": {hangs + " ? nfs_wait+0x1/0x10 [nfs]\n" + inDriver + inDriver, "driver-hung degraded reboot-node x1", ""},
	"on an old kernel":                {hangs + " [<ffffffffc0a1b2c3>] uvm_va_space_destroy+0x4d/0x420 [nvidia_uvm]\n", "driver-hung degraded reboot-node x1", ""},
	"a leftover on the stack":         {hangs + " ?" + inDriver, "", ""},
	"a wait for a file server":        {hangs + " fuse_read+0x9c/0x210 [fuse]\n" + inDriver, "", ""},
	"a wait for a page":               {hangs + " io_schedule+0x12/0x40\n" + inDriver, "", ""},
	"a later warning":                 {hangs + " entry_SYSCALL_64_after_hwframe+0x61/0xc6\n" + inDriver, "", ""},
	"an excerpt without the heading":  {"task:worker          state:D stack:    0 pid:  991 ppid:   1 flags:0x00000002\n" + inDriver, "driver-hung degraded reboot-node x1", ""},
	"a soft lockup": {
		"watchdog: BUG: soft lockup - CPU#12 stuck for 23s! [python:4242]\nRIP: 0010:_nv012345rm+0x1c/0x30 [nvidia]\n", "driver-hung degraded reboot-node x1", "",
	},
	"a crash": {
		"BUG: kernel NULL pointer dereference, address: 00000000000000b1\nRIP: 0010:_nv043210rm+0x2e/0x90 [nvidia 0a1b2c3d]\n", "driver-crashed draining reboot-node x1", "",
	},
	"a bad pointer": {
		"general protection fault, probably for non-canonical address 0xdead000000000122: 0000 [#1] SMP\nRIP: 0010:_nv031337rm+0x2e/0x90 [nvidia]\n",
		"driver-crashed draining reboot-node x1", "",
	},
	"the same from Linux 6.10": {
		"Oops: general protection fault, maybe for address 0x10: 0000 [#2] SMP\nRIP: 0010:uvm_free+0x2e/0x90 [nvidia_uvm]\n", "driver-crashed draining reboot-node x1", "",
	},
	"the driver's own assertion": {
		"kernel BUG at /var/lib/dkms/nvidia/550.90.07/build/nvidia/nv.c:120!\ninvalid opcode: 0000 [#1] SMP\nRIP: 0010:nv_close+0x2e/0x90 [nvidia]\n",
		"driver-crashed draining reboot-node x1", "",
	},
	"a crash on Arm": {
		"Unable to handle kernel paging request at virtual address ffff800012340000\npc : uvm_free+0x2c/0x90 [nvidia_uvm]\n", "driver-crashed draining reboot-node x1", "",
	},
	"a program's own bad pointer": {"traps: python[77] general protection fault ip:7f10 sp:7ffc error:0 in libcuda.so\n" + inDriver, "", ""},
	"a processor that the driver keeps": {
		"rcu: INFO: rcu_sched self-detected stall on CPU\nRIP: 0010:uvm_spin_loop+0x1c/0x30 [nvidia_uvm]\n", "driver-hung degraded reboot-node x1", "",
	},
	"a crash elsewhere": {"BUG: unable to handle page fault for address: ffff00\nRIP: 0010:kfree+0x2e/0x90\n" + inDriver, "", ""},

	"a NIC's firmware": {
		"mlx5_core 0000:3c:00.1: poll_health:739:(pid 0): device's health compromised - reached miss count\n" +
			"mlx5_core 0000:3c:00.1: wait_func:1137:(pid 88): DESTROY_QP(0x501) timeout. Will cause a leak of a command resource\n",
		"NIC 3c:00.1 nic-failed failed reboot-node x2", "stopped answering",
	},
	"EFA's": {"efa 0000:a0:1b.0 rdmap160s27: The device didn't send any completion for admin cmd REG_MR(7) status 0\n", "NIC a0:1b.0 nic-failed failed reboot-node x1", ""},
	"a hot transceiver": {
		"mlx5_core 0000:3c:00.0: port_module:254:(pid 0): Port module event[error]: module 0, Cable error, High Temperature\n",
		"NIC 3c:00.0 nic-warning degraded inspect x1", "",
	},
	"a sound NIC's boot": {
		"mlx5_core 0000:3c:00.0: Port module event: module 0, Cable unplugged\nmlx5_core 0000:3c:00.0 ibp60s0: Link down\n" +
			"mlx5_core 0000:3c:00.0: mlx5_pcie_event:301:(pid 9): Detected insufficient power on the PCIe slot (27W).\n", "", "",
	},
}

var envelopes = map[string]func(n int, message string) string{
	"bare":    func(_ int, message string) string { return message },
	"dmesg":   func(n int, message string) string { return fmt.Sprintf("[  500.%06d] %s\r", n, message) },
	"dmesg H": func(_ int, message string) string { return "[  +0.000010] " + message },
	"syslog":  func(_ int, message string) string { return "Mar  9 17:37:45 gpu-7 kernel: " + message },
	"kmsg":    func(n int, message string) string { return fmt.Sprintf("3,%d,%d,-;%s", n, 500_000_000+n, message) },
	"journal": func(_ int, message string) string {
		text, _ := json.Marshal(map[string]string{"MESSAGE": message, "_TRANSPORT": "kernel"})
		return string(text)
	},
}

func wrapped(log string, envelope func(int, string) string) []byte {
	var lines []byte
	for n, message := range strings.Split(strings.TrimSuffix(log, "\n"), "\n") {
		lines = fmt.Appendln(lines, envelope(n, message))
	}
	return lines
}

func summary(incidents []Incident) string {
	var all []string
	for _, i := range slices.Backward(incidents) {
		device := string(i.GPU.PCI)
		if i.NIC != "" {
			device = "NIC " + string(i.NIC)
		}
		all = append(all, strings.TrimSpace(fmt.Sprintf("%s %s %s %s x%d", strings.Replace(device, "0000:", "", 1), i.Cause.Kind, i.State, i.Action, i.Count())))
	}
	return strings.Join(all, "; ")
}

func TestFaultsWithoutAnXidAreJudgedInEveryFormat(t *testing.T) {
	for name, c := range indirectCases {
		for format, envelope := range envelopes {
			_, result := faultsIn(t, wrapped(c.log, envelope))
			if got := summary(result.Incidents); got != c.want {
				t.Errorf("%s, as %s:\n got %s\nwant %s", name, format, got, c.want)
			} else if got != "" && !strings.Contains(result.Incidents[0].Cause.Meaning, c.meaning) {
				t.Errorf("%s, as %s: want %q in %q", name, format, c.meaning, result.Incidents[0].Cause.Meaning)
			}
		}
	}
}

func TestAProgramCannotForgeAFaultWithoutAnXid(t *testing.T) {
	for name, c := range indirectCases {
		for _, head := range []string{"12,7,1000,-;", "Mar  9 17:37:45 gpu-7 app[9]: "} {
			if _, result := faultsIn(t, wrapped(c.log, func(_ int, message string) string { return head + message })); len(result.Incidents) > 0 {
				t.Errorf("%s, after %q: %s", name, head, summary(result.Incidents))
			}
		}
	}
}

func TestAnErrorExplainsOnlyTheXidsThatSoonFollow(t *testing.T) {
	const early = "[100.000000] nvidia 0000:3b:00.0: AER: can't recover (no error_detected callback)\n"
	for at, want := range map[int]model.FaultKind{125: model.AERUnrecovered, 135: model.Xid} {
		_, result := faultsIn(t, fmt.Appendf(nil, "%s[%d.000000] %s", early, at, pageFault))
		if got := result.Incidents[0]; got.Cause.Kind != want || got.PID != 77 {
			t.Errorf("at %d s: %+v", at, got)
		}
	}
}

func TestALostGPUExplainsRefusedCallsUntilTheDriverLoadsAgain(t *testing.T) {
	for between, want := range map[string]int{"": 1, banner: 2} {
		log := "[100.000000] " + xid79 + "[200.000000] " + cmp.Or(between, "eth0: up\n") + "[900.000000] " + callIsLost
		if _, result := faultsIn(t, []byte(log)); len(result.Incidents) != want {
			t.Errorf("with %q between: %s", between, summary(result.Incidents))
		}
	}
}
