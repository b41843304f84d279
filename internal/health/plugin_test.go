package health

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/health/deviceplugin"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// The times that the manual promises.
const (
	deathGrace, installGrace, settledGrace = 6 * time.Second, 10 * time.Minute, time.Minute
	flapDrops, flapWindow, flapCalm        = 4, 10 * time.Minute, time.Minute
	gapMemory                              = 24 * time.Hour
)

const pollPeriod = 2 * time.Second

// A pluginNode adds a kubelet that is asked every two seconds, and its plugin.
type pluginNode struct {
	*node
	shown   model.Registration
	offered []model.DeviceID
	// alarms holds each cause that was shown, once for each time that it began.
	alarms []string
	last   model.Plugin
}

// newBareNode has just started its kubelet, and has no plugin yet.
func newBareNode(t *testing.T) *pluginNode {
	t.Helper()
	n := &pluginNode{node: newNode(t)}
	n.restartKubelet()
	return n
}

func newPluginNode(t *testing.T) *pluginNode {
	t.Helper()
	n := newBareNode(t)
	n.startPlugin()
	n.run(2 * time.Minute)
	n.wantPlugin(model.PluginRegistered, "")
	return n
}

func (n *pluginNode) restartKubelet() {
	n.offered, n.shown.Sockets, n.shown.KubeletStarted = nil, nil, n.now.Wall
}

func (n *pluginNode) listen() {
	n.shown.Sockets = []model.PluginSocket{{Name: "nvidia-gpu.sock", Created: n.now.Wall}}
}

func (n *pluginNode) offer(ids ...model.DeviceID) {
	n.offered, n.shown.Checkpoint = ids, model.PluginCheckpoint{Written: n.now.Wall, Healthy: len(ids)}
}

func (n *pluginNode) startPlugin() {
	n.listen()
	n.offer(whole(0), whole(1), whole(2), whole(3))
}

func (n *pluginNode) killPlugin() { n.offered, n.shown.Sockets[0].Stale = nil, true }
func (n *pluginNode) stopPlugin() { n.offered, n.shown.Sockets = nil, nil }

// run lets time pass while the kubelet answers.
func (n *pluginNode) run(d time.Duration) {
	for range d / pollPeriod {
		n.wait(pollPeriod)
		shown := n.shown
		shown.Offers, shown.Sockets = len(n.offered) > 0, slices.Clone(shown.Sockets)
		answer := model.Allocations{Asked: n.now.Boot, Offered: append([]model.DeviceID{}, n.offered...), Registration: &shown}
		for _, p := range n.pods {
			for _, id := range p.devices {
				answer.Claims = append(answer.Claims, model.Claim{Container: p.ref(), Device: id})
			}
		}
		n.observe(answer)
		plugin := n.snapshot().Plugin
		if plugin.State == model.PluginDown && (plugin.Cause != n.last.Cause || !plugin.Since.Equal(n.last.Since)) {
			n.alarms = append(n.alarms, plugin.Cause)
		}
		n.last = plugin
	}
}

func (n *pluginNode) wantPlugin(state model.PluginState, cause string, words ...string) {
	n.t.Helper()
	got := n.snapshot().Plugin
	if got.State != state || got.Cause != cause || slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(got.Explain(), word) }) {
		n.t.Fatalf("the plugin is %+v, want %q, %q with %q", got, state, cause, words)
	}
}

func (n *pluginNode) wantAlarms(causes ...string) {
	n.t.Helper()
	if !slices.Equal(n.alarms, causes) {
		n.t.Fatalf("the alarms were %q, want %q", n.alarms, causes)
	}
}

func (n *pluginNode) wantOneGap(cause string, length time.Duration, atMost bool) model.PluginGap {
	n.t.Helper()
	gaps := n.snapshot().Plugin.Gaps
	if len(gaps) != 1 || gaps[0].Cause != cause || gaps[0].Length != length || gaps[0].AtMost != atMost {
		n.t.Fatalf("the gaps are %+v, want one of %v (%q, at most: %t)", gaps, length, cause, atMost)
	}
	return gaps[0]
}

func (n *pluginNode) wantSilence() {
	n.t.Helper()
	n.wantAlarms()
	if gaps := n.snapshot().Plugin.Gaps; len(gaps) > 0 {
		n.t.Fatalf("got the gaps %+v", gaps)
	}
}

func (n *pluginNode) pause(isPaused bool) {
	var node model.Node
	if isPaused {
		node.PausedBy = "nvidia.com/gpu.deploy.device-plugin=paused-for-driver-upgrade"
	}
	n.observe(node)
}

func TestEachWayToLoseThePluginIsNamedInTimeAndEndsWithItsLength(t *testing.T) {
	for name, c := range map[string]struct {
		breaks       func(*pluginNode)
		within       time.Duration
		cause, words string
	}{
		"killed":                                {(*pluginNode).killPlugin, 8 * time.Second, deviceplugin.Died, "nvidia-gpu.sock is still there"},
		"stopped":                               {(*pluginNode).stopPlugin, 8 * time.Second, deviceplugin.Died, "has stopped"},
		"hung":                                  {func(n *pluginNode) { n.stopPlugin(); n.listen() }, 8 * time.Second, deviceplugin.HungOnStart, "given the kubelet no devices"},
		"no GPU is healthy":                     {func(n *pluginNode) { n.offer() }, 8 * time.Second, deviceplugin.AllUnhealthy, "knows of no failed GPU"},
		"every GPU is withheld after a failure": {func(n *pluginNode) { n.xid(0, 79, nil); n.offer() }, 8 * time.Second, deviceplugin.AllUnhealthy, "repair it first"},
		"left behind by the kubelet":            {(*pluginNode).restartKubelet, 48 * time.Second, deviceplugin.NotBack, "Delete the plugin's pod"},
		"hung after a kubelet restart":          {func(n *pluginNode) { n.restartKubelet(); n.listen() }, 48 * time.Second, deviceplugin.HungOnStart, "listens"},
	} {
		t.Run(name, func(t *testing.T) {
			n := newPluginNode(t)
			c.breaks(n)
			n.run(c.within - pollPeriod)
			n.wantPlugin(model.PluginUnknown, "", "Waiting")
			n.run(pollPeriod)
			n.wantPlugin(model.PluginDown, c.cause, c.words)
			n.run(5*time.Minute - c.within)

			n.listen() // the next one takes a moment to register
			n.run(4 * time.Second)
			n.startPlugin()
			n.run(time.Minute)
			n.wantPlugin(model.PluginRegistered, "")
			n.wantAlarms(c.cause)
			if gap := n.wantOneGap(c.cause, 5*time.Minute+4*time.Second, false); !strings.Contains(gap.Alarm, c.words) {
				t.Errorf("the gap does not keep its alarm: %+v", gap)
			}
		})
	}
}

func TestGapThatHealsBeforeItIsAnAlarmIsStillMeasured(t *testing.T) {
	n := newPluginNode(t)
	n.killPlugin()
	n.run(6 * time.Second)
	n.startPlugin()
	n.run(time.Minute)
	n.wantAlarms()
	n.wantOneGap("", 6*time.Second, false)

	n.wait(gapMemory)
	n.run(pollPeriod)
	n.wantSilence()
}

func TestRestartBetweenTwoLooksShowsInTheSocket(t *testing.T) {
	n := newPluginNode(t)
	n.startPlugin()
	n.run(time.Minute)
	n.wantAlarms()
	n.wantOneGap("", pollPeriod, true)
}

func TestFlappingIsOneAlarmThatEndsWhenThePluginStays(t *testing.T) {
	n := newPluginNode(t)
	for range 10 {
		n.killPlugin()
		n.run(4 * time.Second)
		n.startPlugin()
		n.run(20 * time.Second)
	}
	n.wantPlugin(model.PluginDown, deviceplugin.Flapping)
	n.restartAgent(func() {})
	n.run(flapCalm)
	n.wantPlugin(model.PluginRegistered, "")
	n.wantAlarms(deviceplugin.Flapping)
	gaps := n.snapshot().Plugin.Gaps
	if last := gaps[len(gaps)-1]; len(gaps) != flapDrops || last.Drops != 7 || last.Length != 6*24*time.Second+4*time.Second {
		t.Errorf("the gaps are %+v", gaps)
	}
}

func TestKubeletRestartsRaiseNothing(t *testing.T) {
	n := newPluginNode(t)
	for i := range 10 {
		if i%2 == 0 { // the old one's last answer may be empty too
			n.offered = nil
			n.run(pollPeriod)
		}
		n.set(model.PodResources, model.SourceDown)
		n.wait(time.Duration(i) * 10 * time.Second)
		n.wantPlugin(model.PluginUnknown, "", "has not said")
		n.restartKubelet()
		n.set(model.PodResources, model.SourceOK)
		n.run(time.Duration(i) * 4 * time.Second)
		n.startPlugin()
		n.run(pollPeriod)
	}
	n.wantSilence()

	n.killPlugin()
	n.run(10 * time.Second)
	n.wantPlugin(model.PluginDown, deviceplugin.Died)
}

func TestNewNodeGetsTimeForItsDriverAndThenForItsPlugin(t *testing.T) {
	n := newPluginNode(t)
	n.reboot()
	n.restartKubelet()
	n.run(2 * time.Hour)
	n.wantPlugin(model.PluginUnknown, "", "No driver")
	n.read()
	n.run(installGrace - pollPeriod)
	n.wantSilence()
	n.run(pollPeriod)
	n.wantPlugin(model.PluginDown, deviceplugin.NeverRegistered, "tolerates its taints")
}

func TestFirstRegistrationIsNoRecovery(t *testing.T) {
	n := newBareNode(t)
	n.run(9 * time.Minute)
	n.startPlugin()
	n.run(time.Minute)
	n.wantPlugin(model.PluginRegistered, "")
	n.wantSilence()
}

func TestAgentThatIsNewToAnOldNodeFindsThePluginGone(t *testing.T) {
	for cause, before := range map[string]func(*pluginNode){
		deviceplugin.NeverRegistered: func(*pluginNode) {},
		deviceplugin.Died:            func(n *pluginNode) { n.startPlugin(); n.stopPlugin() },
		deviceplugin.NotBack:         func(n *pluginNode) { n.startPlugin(); n.wait(time.Second); n.restartKubelet() },
	} {
		t.Run(cause, func(t *testing.T) {
			n := newBareNode(t)
			n.shown.KubeletStarted = n.now.Wall.Add(-2 * time.Hour)
			before(n)
			n.run(settledGrace + pollPeriod)
			n.wantAlarms(cause)
		})
	}
}

func TestNoPluginIsNoAlarmWhereNoneIsExpectedOrSeen(t *testing.T) {
	for words, arrange := range map[string]func(*pluginNode){
		"through DRA": func(n *pluginNode) { n.shown.DRA = true },
		"needs no device plugin": func(n *pluginNode) {
			claimed := n.startNow("claimed", model.DeviceID{Resource: model.DRADriver, ID: "gpu-0", Minor: model.Some(0)})
			n.run(pollPeriod)
			n.remove(claimed)
		},
		"No driver":            func(n *pluginNode) { n.tracker.gpus = nil },
		"paused":               func(n *pluginNode) { n.pause(true) },
		"Nothing on this node": func(n *pluginNode) { n.set(model.Kubernetes, model.SourceOff) },
		"cannot be looked at": func(n *pluginNode) {
			n.startPlugin()
			n.run(pollPeriod)
			n.stopPlugin()
			n.shown.Unreadable = "no such directory"
		},
	} {
		t.Run(words, func(t *testing.T) {
			n := newBareNode(t)
			arrange(n)
			n.run(time.Hour)
			n.wantPlugin(model.PluginUnknown, "", words)
			n.wantSilence()
		})
	}
}

func TestDRADriverBesideAPluginExcusesNothing(t *testing.T) {
	n := newPluginNode(t)
	n.shown.DRA, n.shown.PluginPod = true, true
	n.stopPlugin()
	n.run(10 * time.Second)
	n.wantPlugin(model.PluginDown, deviceplugin.Died)
}

func TestPlannedPauseIsQuietEvenIfItStopsTheAgentFirst(t *testing.T) {
	n := newPluginNode(t)
	n.pause(true)
	n.restartAgent(func() {
		n.killPlugin()
		n.wait(time.Hour)
	})
	n.pause(false)
	n.read()
	n.run(5 * time.Minute)
	n.wantPlugin(model.PluginUnknown, "", "planned pause")
	n.startPlugin()
	n.run(time.Minute)
	n.wantSilence()

	n.stopPlugin() // the label is seen late
	n.run(4 * time.Second)
	n.pause(true)
	n.run(time.Hour)
	n.pause(false)
	n.run(installGrace - pollPeriod)
	n.wantSilence()
	n.run(pollPeriod)
	n.wantPlugin(model.PluginDown, deviceplugin.NeverRegistered, "pause is over")
}

func TestReleaseIsAPauseButADueResetOnlyEarnsTime(t *testing.T) {
	released := model.SourceStatus{Source: model.NVML, State: model.SourceOff, Detail: "released", Released: true}
	requested := released
	requested.Requested = true
	n := newPluginNode(t)
	n.observe(requested)
	n.killPlugin()
	n.run(time.Hour)
	n.wantSilence()

	// That is when an operator releases the driver.
	for _, code := range []int{64, 79, 95} {
		for _, breaks := range []func(*pluginNode){(*pluginNode).stopPlugin, (*pluginNode).killPlugin} {
			n = newPluginNode(t)
			n.xid(0, code, nil)
			n.observe(requested)
			breaks(n)
			n.run(time.Hour)
			n.wantSilence()
		}
	}

	for grace, breaks := range map[time.Duration]func(*pluginNode){installGrace: (*pluginNode).stopPlugin, deathGrace: (*pluginNode).killPlugin} {
		n = newPluginNode(t)
		n.xid(0, 95, nil)
		n.observe(released)
		breaks(n)
		n.run(grace)
		n.wantSilence()
		n.run(pollPeriod)
		n.wantAlarms(deviceplugin.Died)
	}
}

func TestAlarmOutlivesTheAgentTheKubeletAndTheBoot(t *testing.T) {
	n := newPluginNode(t)
	n.killPlugin()
	n.run(time.Minute)
	since := n.snapshot().Plugin.Since

	n.restartAgent(func() {})
	n.wantPlugin(model.PluginDown, deviceplugin.Died)
	n.set(model.PodResources, model.SourceDown)
	n.wantPlugin(model.PluginDown, deviceplugin.Died)
	n.set(model.PodResources, model.SourceOK)
	n.reboot()
	n.restartKubelet()
	n.run(time.Minute)
	n.restartAgent(n.startPlugin)
	n.run(pollPeriod)
	n.restartAgent(func() {})
	n.run(pollPeriod)

	n.wantAlarms(deviceplugin.Died)
	if gap := n.wantOneGap(deviceplugin.Died, 7*time.Minute, true); !gap.Began.Equal(since) {
		t.Errorf("the gap began at %v, and the alarm at %v", gap.Began, since)
	}
}

func TestChangesOfThePluginAreSavedAndCalmIsNot(t *testing.T) {
	n := newPluginNode(t)
	wantUnsaved := func(want bool, d time.Duration) {
		t.Helper()
		n.tracker.Save()
		if n.run(d); n.tracker.Unsaved() != want {
			t.Fatalf("unsaved is %t with %+v", !want, n.last)
		}
	}
	wantUnsaved(false, time.Minute)
	n.killPlugin()
	wantUnsaved(true, pollPeriod)
	wantUnsaved(true, deathGrace)
	wantUnsaved(false, time.Minute)
	n.startPlugin()
	wantUnsaved(true, pollPeriod)
}

func TestAlarmTellsWhatBecameOfThePluginsPod(t *testing.T) {
	n := newPluginNode(t)
	n.killPlugin()
	n.observe(model.Pod{Namespace: "kube-system", Name: "nvidia-device-plugin-x", UID: "p", PluginTrouble: "OOMKilled"})
	n.run(10 * time.Second)
	n.wantPlugin(model.PluginDown, deviceplugin.Died, "OOMKilled")
}

func TestAlarmThatOutlivesItsPluginWithholdsNothing(t *testing.T) {
	for name, ends := range map[string]func(*pluginNode){
		"stopped for a reset": (*pluginNode).stopPlugin,
		"a new one starts":    (*pluginNode).listen,
		"a kubelet restart":   (*pluginNode).restartKubelet,
		"a reboot":            func(n *pluginNode) { n.reboot(); n.restartKubelet() },
	} {
		t.Run(name, func(t *testing.T) {
			n := newPluginNode(t)
			n.xid(0, 48, nil)
			n.offer()
			if n.run(time.Minute); !n.last.WithholdsAll {
				t.Fatalf("while it runs, the plugin is %+v", n.last)
			}
			ends(n)
			if n.run(pollPeriod); n.last.State != model.PluginDown || n.last.WithholdsAll {
				t.Errorf("the plugin is %+v", n.last)
			}
		})
	}
}

func TestFlappingPluginThatStaysAwayHasDied(t *testing.T) {
	n := newPluginNode(t)
	for range flapDrops {
		n.startPlugin()
		n.run(10 * time.Second)
	}
	n.killPlugin()
	n.run(flapWindow)
	n.wantAlarms(deviceplugin.Flapping)
	n.run(time.Minute)
	n.wantAlarms(deviceplugin.Flapping, deviceplugin.Died)
}
