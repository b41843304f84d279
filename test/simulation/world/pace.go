package world

import (
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// How often the sources look while the agent is calm.
const (
	calmHeartbeat = time.Second
	calmPeriod    = 20 * time.Second
	calmDRAPeriod = 4 * time.Second
)

// pace is what the sources remember in order to look seldom.
type pace struct {
	isCalm bool

	logLooked, dcgmLooked, dcgmRead model.Uptime
	nvmlRead                        model.Uptime // when it last gave an inventory
	listed                          []*process   // in that inventory

	// The kubelet's checkpoint was last written at the first of these, and seen not to have been since at the last.
	checkpointed, kubeletAsked, sameUntil model.Uptime
}

// keepPace has every source look at once when the agent's pace changes.
func (n *node) keepPace() {
	if !n.isAwake() || n.agent.IsCalm() == n.isCalm {
		return
	}
	n.isCalm = !n.isCalm
	n.say("the agent is calm: %t", n.isCalm)
	n.after(time.Millisecond, func() {
		n.readLog()
		if n.NVML {
			n.readNVML()
		}
		if n.DCGM {
			n.readDCGM()
		}
		n.askKubelet()
	})
}

func (n *node) restsSince(last model.Uptime, period time.Duration) bool {
	return n.isCalm && n.now-last < period
}

func (n *node) pollLog() {
	if !n.restsSince(n.logLooked, calmHeartbeat) {
		n.readLog()
	}
}

func (n *node) pollDCGM() {
	if !n.restsSince(n.dcgmLooked, pollPeriod) {
		n.readDCGM()
	}
}

func (n *node) pollNVML() {
	mayGlance := n.restsSince(n.nvmlRead, calmPeriod) && n.now-n.lastList < 2*pollPeriod && n.answers(model.NVML)
	isSame := slices.Equal(n.listed, n.onGPUs()) && !slices.ContainsFunc(n.gpus[:], (*gpu).isDead)
	if !mayGlance || !isSame {
		n.readNVML()
		return
	}
	n.readEvents()
	n.lastList = n.now
	n.agent.Observe(model.SameUsers{Began: n.now})
}

func (n *node) onGPUs() []*process {
	return filter(n.processes, func(p *process) bool { return p.on.gpu != nil && p.end == 0 })
}

func (n *node) pollKubelet() {
	period := calmPeriod
	switch {
	case n.Sharing == DRA || n.Sharing == DRAWithMPS:
		period = calmDRAPeriod
	case n.checkpointed >= n.kubeletAsked:
		period = 0
	case n.answers(model.PodResources) && n.isUp[model.PodResources] && n.isCalm:
		n.sameUntil = n.now
	}
	if !n.restsSince(n.kubeletAsked, period) {
		n.askKubelet()
	}
}
