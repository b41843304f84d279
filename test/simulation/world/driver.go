package world

import (
	"fmt"
	"strconv"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// monitorPID is a program of the host that calls the driver and runs nothing on a GPU.
const monitorPID = 500

type gpu struct {
	index  int
	pci    model.PCI
	uuid   string
	slots  []slot
	server *process // of MPS

	outage       *fault // the last fault that took it whole, until a reset
	recovery     model.Recovery
	remapPending bool
	timedOut     bool
}

func (g *gpu) isDead() bool { return g.outage != nil && g.outage.isFinal }

// line logs an Xid that has no channel. From 570, and for a timeout always, it bears
// the pid of whoever is calling the driver: see krcReportXid_IMPL.
func (n *node) line(f *fault, code int, words string) {
	who := "pid='<unknown>', name=<unknown>, "
	if n.Driver >= 570 {
		who = ""
	}
	if (n.Driver >= 570 || code == 119) && n.chance(60) {
		who = "pid=" + strconv.Itoa(monitorPID) + ", name=nvidia-smi, "
		if caller := pick(n.dice, n.workers()); caller != nil && n.chance(80) {
			who = "pid=" + strconv.Itoa(caller.pid) + ", name=" + caller.comm + ", "
		}
	}
	n.printk(kernel, n.xid(f.gpu, code)+who+words, &told{fault: f, code: code})
}

// channelLine logs an Xid with the pid of the channel's owner.
func (n *node) channelLine(f *fault, code int, p *process, words string) {
	if p.server != nil && p.server.end == 0 && n.NamesMPSServer {
		p = p.server
	}
	channel := "Ch 00000008"
	if n.Driver >= 570 {
		channel = "channel 0x00000008"
	}
	n.printk(kernel, n.xid(f.gpu, code)+"pid="+strconv.Itoa(p.pid)+", name="+p.comm+", "+channel+words, &told{fault: f, code: code, owner: p})
}

// xid leaves the MIG instance out, as the open modules always do.
func (n *node) xid(g *gpu, code int) string {
	return "NVRM: Xid (PCI:" + string(g.pci) + "): " + strconv.Itoa(code) + ", "
}

// tearDown ends a process's channels. Each raises an event: see krcErrorSendEventNotifications_KERNEL.
func (n *node) tearDown(f *fault, code int, p *process) {
	for range 1 + n.IntN(2) {
		n.raiseEvent(f, model.Signal{Kind: model.Xid, Code: code}, p.on.instance)
	}
}

// ask changes the recovery action, which drivers have from 565: see _gpuRefreshRecoveryActionInLock.
func (n *node) ask(f *fault, to model.Recovery) {
	g := f.gpu
	if n.Driver < 565 || g.recovery == to || g.recovery == model.RecoveryReset && to == model.RecoveryDrainAndReset {
		return
	}
	names := map[model.Recovery]string{model.RecoveryNone: "None", model.RecoveryReset: "GPU Reset Required", model.RecoveryDrainAndReset: "Drain and Reset"}
	from := g.recovery
	g.recovery = to
	n.line(f, 154, fmt.Sprintf("GPU recovery action changed from %#x (%s) to %#x (%s)", int(from), names[from], int(to), names[to]))
}

// hit starts a fault that ends one process's work, and with it that of its MPS server's clients.
func (n *node) hit(p *process, code int) *fault {
	f := n.newFault(p.on.gpu, code)
	f.process = p
	n.say("%s is hit by Xid %d", p, code)
	for _, other := range n.workers() {
		if other == p || p.server != nil && other.server == p.server {
			n.lose(f, other)
		}
	}
	if p.server != nil && p.server == f.gpu.server {
		n.exposeHolders(f)
	}
	return f
}

func (n *node) pageFault() {
	if p := pick(n.dice, n.workers()); p != nil {
		n.pageFaultOf(p)
	}
}

func (n *node) pageFaultOf(p *process) {
	f := n.hit(p, 31)
	n.channelLine(f, 31, p, ", intr 00000000. MMU Fault: ENGINE GRAPHICS GPCCLIENT_T1_2 faulted @ 0x7f10_00000000. Fault is of type FAULT_PDE")
	n.tearDown(f, 31, p)
}

func (n *node) engineException() {
	if p := pick(n.dice, n.workers()); p != nil {
		n.engineExceptionOf(p)
	}
}

// engineExceptionOf prints lines with no channel. The owner's comes at once, late or never.
func (n *node) engineExceptionOf(p *process) {
	f := n.hit(p, 13)
	for range 1 + n.IntN(8) {
		n.line(f, 13, "Graphics SM Warp Exception on (GPC 1, TPC 3, SM 0): Misaligned Address")
	}
	switch n.IntN(4) {
	case 0:
		n.tearDown(f, 13, p)
	case 1:
		n.stickInKernel(f, p)
	default:
		n.channelLine(f, 43, p, "")
		n.tearDown(f, 43, p)
	}
}

// stickInKernel times out, perhaps again and again, on a GPU kernel that cannot be
// switched out. The channel that is lost may be a time-slicing neighbour's.
func (n *node) stickInKernel(f *fault, p *process) {
	for i := range 1 + n.IntN(3) {
		delay := time.Duration(i+1)*4*time.Second + time.Second
		p.stuckTill = n.now + delay + time.Millisecond
		n.keepBusy(delay)
		n.after(delay, func() {
			owner := p
			neighbour := pick(n.dice, filter(n.workers(), func(other *process) bool {
				return other.on.gpu == f.gpu && other.on.instance == p.on.instance && other.server == nil
			}))
			if neighbour != nil && n.chance(20) {
				owner = neighbour
				n.lose(f, neighbour)
			}
			if !f.gpu.isDead() {
				n.channelLine(f, 109, owner, ", errorString CTX SWITCH TIMEOUT, Info 0x34004")
				n.tearDown(f, 109, owner)
			}
		})
	}
}

// outsiderFault is a program of the host that crashes soon after it starts.
func (n *node) outsiderFault() {
	on := n.anywhere()
	if on == nil {
		return
	}
	p, raise := n.spawn(nil, on), pick(n.dice, []func(*process){n.pageFaultOf, n.engineExceptionOf})
	n.keepBusy(6 * time.Second)
	n.after(n.upTo(6*time.Second), func() {
		if p.end == 0 && p.faulted == nil {
			raise(p)
		}
	})
}

const framebufferError = "An uncorrectable double bit error (DBE) has been detected on GPU in the framebuffer at partition 2, subpartition 1."

// containedMemoryError ends only the process that reads the bad memory, if any does:
// see g_errContStateTable_GA100.
func (n *node) containedMemoryError() {
	p := pick(n.dice, n.workers())
	if p == nil {
		return
	}
	found := n.newFault(p.on.gpu, 48)
	n.line(found, 48, framebufferError)
	n.after(n.upTo(time.Second), func() {
		if found.gpu.isDead() {
			return
		}
		found.gpu.remapPending = true
		n.line(found, 63, "Row Remapper: New row (0x0000000123456780) marked for remapping, reset gpu to activate.")
		if p.end == 0 && p.faulted == nil && n.chance(80) {
			f := n.hit(p, 94)
			n.line(f, 94, pick(n.dice, []string{"Contained: SM (0x1).", "Contained: CE User Channel (0x9)."})+" RST: No, D-RST: No")
			if n.chance(70) {
				n.channelLine(f, 94, p, "")
			}
			n.tearDown(f, 94, p)
		}
		n.ask(found, model.RecoveryDrainAndReset)
	})
}

// linkErrorOfOneProcess is the NVLink error for which NVIDIA's catalog restarts the application.
func (n *node) linkErrorOfOneProcess() {
	p := pick(n.dice, n.workers())
	if p == nil || n.Driver < 580 || n.Sharing == MIG {
		return
	}
	f := n.hit(p, 145)
	n.line(f, 145, "RLW_REMAP Nonfatal XC0 i0 Link 02 (0x00000004 0x00000008 0x00000000 0x00000000 0x00000000 0x00000000)")
	if n.chance(50) {
		n.channelLine(f, 45, p, " caused by previous Xid 145")
	}
}

const timeout = "Timeout after 6s of waiting for RPC response from GPU0 GSP! Expected function 76 (GSP_RM_CONTROL) (0x20800a01 0x10)."

// slowFirmware is one timeout and no more. Drivers from 580 tell that from a fatal one: see
// _kgspIsTimeoutFatal. Where nothing can, the agent follows NVIDIA's catalog by design.
func (n *node) slowFirmware() {
	if g := pick(n.dice, n.gpus[:]); n.Driver >= 580 && !g.isDead() && !g.timedOut && (n.Log || !n.DCGM) {
		g.timedOut = true
		n.line(n.newFault(g, 119), 119, timeout)
	}
}

func (n *node) noise() {
	f := n.newFault(pick(n.dice, n.gpus[:]), 0)
	p := pick(n.dice, filter(n.workers(), func(p *process) bool { return p.on.gpu == f.gpu }))
	switch kind := n.IntN(3); {
	case f.gpu.isDead():
	case kind == 0 && p != nil: // an ordinary kill
		n.channelLine(f, 45, p, "")
		n.exit(p)
	case kind == 1:
		n.line(f, 74, "NVLink: fatal error detected on link 3(0x800001, 0x0, 0x0, 0x0, 0x0, 0x0, 0x0)")
		n.raiseEvent(f, model.Signal{Kind: model.Xid, Code: 74}, 0)
	default:
		n.printk(userSpace, n.xid(f.gpu, 79)+"GPU has fallen off the bus.", nil)
	}
}
