package world

import (
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// wholeGPUFault ends all work on a GPU.
func (n *node) wholeGPUFault() {
	g := n.gpus[n.IntN(3)/2]
	kind := pick(n.dice, []int{48, 79, 79, 94, 95, 109, 119, 120, 175})
	if g.isDead() || n.Driver < 595 && (kind == 94 || kind == 175) {
		return
	}
	f := n.newFault(g, kind)
	f.isWhole, f.isFinal, f.earlier = true, kind != 48 && kind != 95 && kind != 109, g.outage
	g.outage = f
	n.say("GPU %d is taken by Xid %d", g.index, kind)
	victims := filter(n.workers(), func(p *process) bool { return p.on.gpu == g })
	n.exposeHolders(f)
	for _, p := range victims {
		n.lose(f, p)
	}
	// See krcRcAndNotifyAllChannels.
	tearDownAll := func() {
		for _, p := range victims {
			n.tearDown(f, kind, p)
		}
	}
	switch kind {
	case 48:
		n.line(f, 48, framebufferError)
		tearDownAll()
	case 79:
		n.line(f, 79, "GPU has fallen off the bus.")
		n.printk(kernel, "NVRM: GPU "+string(g.pci)+".0: GPU has fallen off the bus.", &told{fault: f, code: 79})
		n.giveUp(f)
		tearDownAll()
		n.repeat(f, 79, "GPU has fallen off the bus.", n.IntN(2), 20*time.Second)
	case 94: // see kgspServiceFatalHwError_GB100
		n.line(f, 94, "GSP-RISCV instance 0 DCLS fatal error (mask: 0x4)")
		tearDownAll()
		n.ask(f, model.RecoveryReset)
	case 95:
		n.line(f, 95, "Uncontained: FBHUB. RST: Yes, D-RST: No")
		for _, p := range victims {
			n.channelLine(f, 95, p, "")
		}
		tearDownAll()
		n.ask(f, model.RecoveryReset)
	case 109:
		n.line(f, 109, "errorString CTX SWITCH TIMEOUT, Info 0x1c002")
		tearDownAll()
	case 119:
		n.line(f, 119, timeout)
		n.repeat(f, 119, timeout, 2+n.IntN(4), 6*time.Second)
		n.after(12*time.Second+time.Millisecond, func() { n.giveUpOnFirmware(f) })
	case 120:
		n.line(f, 120, "GSP task exception: load address misaligned (cause:0x4) @ pc:0x1a2b3c4, task:1")
		tearDownAll()
		n.ask(f, model.RecoveryReset)
		n.repeat(f, 119, timeout, n.IntN(3), 16*time.Second)
	case 175: // see _kgspClassifyGspTimeout
		n.line(f, 175, timeout)
		n.giveUpOnFirmware(f)
	}
}

func (n *node) repeat(f *fault, code int, words string, times int, period time.Duration) {
	for i := range times {
		delay := time.Duration(i+1) * period
		n.keepBusy(delay)
		n.after(delay, func() {
			if f.gpu.outage == f {
				n.line(f, code, words)
			}
		})
	}
}

// giveUpOnFirmware ends no channel, so NVML has no Xid: see _kgspHandleFatalTimeout.
func (n *node) giveUpOnFirmware(f *fault) {
	if n.Driver >= 580 && f.gpu.outage == f {
		n.ask(f, model.RecoveryReset)
		n.giveUp(f)
	}
}

func (n *node) giveUp(f *fault) {
	if n.Driver >= 565 {
		n.raiseEvent(f, model.Signal{Kind: model.Unavailable}, 0)
	}
}

// resetGPU is an operator's cure, which the driver allows only when no process is left.
func (n *node) resetGPU() {
	g := pick(n.dice, n.gpus[:])
	inUse := filter(n.processes, func(p *process) bool { return p.end == 0 && p.on.gpu == g })
	if g.recovery == model.RecoveryNone || len(inUse) > 0 || g.outage != nil && (g.outage.code == 79 || n.now-g.outage.at < 15*time.Second) {
		return
	}
	n.say("GPU %d is reset", g.index)
	n.ask(n.newFault(g, 0), model.RecoveryNone)
	n.disturb(reset, 0)
	g.outage, g.remapPending = nil, false
}
