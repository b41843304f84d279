package health

import (
	"slices"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	containedInSM = "Contained: SM (0x1). RST: No, D-RST: No"
	switchTimeout = "Ch 00000008, errorString CTX SWITCH TIMEOUT, Info 0x4c001"
)

// use has NVML list these processes on GPU 0.
func (n *node) use(processes ...*model.Process) {
	n.devices[0].Users = nil
	for _, process := range processes {
		n.devices[0].Users = append(n.devices[0].Users, model.User{PID: process.PID, Process: new(*process)})
	}
	n.read()
}

func (n *node) newestIncident() *model.Incident {
	incidents := n.snapshot().Incidents
	return incidents[len(incidents)-1]
}

func (n *node) wantEvidence(want ...model.Evidence) {
	n.t.Helper()
	if got := n.newestIncident().Evidence(); !slices.Equal(got, want) {
		n.t.Fatalf("the evidence is %q, want %q", got, want)
	}
}

func (n *node) wantDoubt(want model.Doubt) {
	n.t.Helper()
	n.wantFailed()
	if incident := n.newestIncident(); incident.Doubt != want || incident.Note() != want.Explain() {
		n.t.Fatalf("the doubt is %q (%s), want %q", incident.Doubt, incident.Note(), want)
	}
}

func TestAnIncidentSaysWhatItsEvidenceWas(t *testing.T) {
	n := newNode(t)
	n.observe(model.Node{MPS: true})
	a, _ := n.start("a", whole(0, 0)), n.start("b", whole(0, 1))
	n.start("alone", whole(1))
	n.xid(0, 31, &a.process)
	n.wantEvidence(model.ByChannel, model.ByMPSServer)
	n.xid(1, 13, nil, warpException)
	n.watch(2 * time.Minute)
	n.wantEvidence(model.ByOnlyUser)
	n.xid(1, 79, nil)
	n.restartAgent(func() {})
	n.wantEvidence(model.ByWholeGPU)
}

func TestAPidWithoutAChannelIsOnlyACallers(t *testing.T) {
	for code, detail := range map[int]string{
		13:  warpException,
		94:  "Contained: CE User Channel (0x9). RST: No, D-RST: No",
		145: "RLW_REMAP Nonfatal XC0 i0 Link 02 (0x00000004 0x00000008 0x00000000 0x00000000)",
	} {
		n := newNode(t)
		caller, _ := n.start("caller", whole(0, 0)), n.start("other", whole(0, 1))
		alone := n.start("alone", whole(1))
		n.xid(0, code, &caller.process, detail)
		n.watch(time.Minute)
		n.wantDoubt(model.DoubtShared)

		n.xid(1, code, &model.Process{PID: 77}, detail) // a monitor of the host
		n.watch(time.Minute)
		n.wantFailed(alone)
	}
}

func TestCallerIsSparedHoweverLateOrGoneTheOwner(t *testing.T) {
	for _, isGone := range []bool{false, true} {
		n := newNode(t)
		owner, caller := n.start("owner", whole(0, 0)), n.start("caller", whole(0, 1))
		n.xid(0, 13, &caller.process, warpException)
		n.watch(5 * time.Second)
		if line := xidLine(0, 109, &owner.process, switchTimeout); isGone {
			n.log(line)
			n.watch(time.Minute)
			n.wantDoubt(model.DoubtShared)
		} else {
			n.observe(n.fault(line, &owner.process))
			n.watch(time.Minute)
			n.wantFailed(owner)
		}
	}
}

func TestChannelLostToAnothersExceptionIsAVictims(t *testing.T) {
	n := newNode(t)
	buggy, neighbour := n.start("buggy", whole(0, 0)), n.start("neighbour", whole(0, 1))
	n.start("third", whole(0, 2))
	n.xid(0, 13, &buggy.process)
	n.wait(5 * time.Second)
	n.xid(0, 109, &neighbour.process, switchTimeout)
	n.wantFailed(buggy, neighbour)
	n.wantIncidents("Xid 13 x2 buggy:culprit neighbour:victim third:bystander")
	n.wantGPU(0, model.Healthy, model.NoAction)
}

func TestTimeoutAfterLostLinesTakesOnlyItsChannel(t *testing.T) {
	n := newNode(t)
	owner, _ := n.start("owner", whole(0, 0)), n.start("neighbour", whole(0, 1))
	n.observe(model.LogGap{Before: n.now.Boot, By: n.now.Boot})
	n.wait(5 * time.Second)
	n.xid(0, 109, &owner.process, switchTimeout)
	n.watch(time.Minute)
	n.wantFailed(owner)
	n.wantGPU(0, model.Degraded, model.Inspect)
}

func TestAGapInWatchingCountsForTheOnlyHolder(t *testing.T) {
	gone := xidLine(0, 31, &model.Process{PID: 77})
	for name, test := range map[string]struct {
		happen func(n *node)
		want   model.Doubt
	}{
		"the agent was down": {func(n *node) {
			left := n.now.Boot
			n.restartAgent(func() { n.wait(time.Second) })
			n.read()
			n.observe(missedAt(n.fault(gone, nil), left, left+500*time.Millisecond))
		}, model.DoubtNotWatching},
		"the agent was frozen": {func(n *node) {
			late := n.fault(gone, nil)
			n.wait(3 * time.Second)
			late.Window.By = n.now.Boot
			n.observe(late)
			n.observe(n.event(0, 31))
		}, model.DoubtNotWatching},
		"NVML had stalled":  {func(n *node) { n.wait(time.Minute); n.log(gone) }, model.DoubtNotWatching},
		"NVML then stalled": {func(n *node) { n.wait(time.Second); n.log(gone); n.wait(time.Minute) }, model.DoubtNotWatching},
		"NVML could not list the processes": {func(n *node) {
			n.devices[0].UsersUnknown = true
			n.watch(time.Second)
			n.log(gone)
		}, model.DoubtNotWatching},
		"a process was gone before it was looked up": {func(n *node) {
			n.devices[0].Users = []model.User{{PID: 77}}
			n.watch(time.Second)
			n.log(gone)
		}, model.DoubtOtherUser},
		"lines were lost": {func(n *node) {
			n.xid(0, 13, nil, warpException)
			n.observe(model.LogGap{Before: n.now.Boot, By: n.now.Boot})
		}, model.DoubtMissingLines},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			n.start("holder", whole(0))
			test.happen(n)
			n.watch(time.Minute)
			n.wantDoubt(test.want)
		})
	}
}

func TestNoHolderIsSaidOnlyByAnAgentThatLooked(t *testing.T) {
	gone := xidLine(0, 31, &model.Process{PID: 77})
	for name, test := range map[string]struct {
		happen func(n *node)
		want   model.Doubt
	}{
		"it was watching": {func(n *node) { n.log(gone) }, model.DoubtNoHolder},
		"it was down": {func(n *node) {
			left := n.now.Boot
			n.restartAgent(func() { n.wait(time.Minute) })
			n.catchUp()
			n.observe(missedAt(n.fault(gone, nil), left, left+time.Second))
		}, model.DoubtNotWatching},
		"the kubelet was away": {func(n *node) {
			n.set(model.PodResources, model.SourceDown)
			n.log(gone)
		}, model.DoubtNotWatching},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			n.watch(time.Minute)
			test.happen(n)
			n.wait(time.Minute)
			n.wantDoubt(test.want)
		})
	}
}

func TestLiveProcessProvesThatItsRunBeganBeforeTheFault(t *testing.T) {
	n := newNode(t)
	left := n.now.Boot
	var young *testPod
	n.restartAgent(func() { n.wait(time.Minute); young = n.startNow("young", whole(0)); n.wait(10 * time.Second) })
	n.catchUp()
	n.observe(missedAt(n.fault(xidLine(0, 31, &young.process), &young.process), left, young.process.Started+3*time.Second))
	n.wantFailed(young)
	n.wait(time.Second)
	n.restart(young)
	n.wantFailed()
}

func TestMPSServerOfADeploymentIsKnownFromNVML(t *testing.T) {
	n := newNode(t)
	a, b, daemon := n.start("a", whole(0, 0)), n.start("b", whole(0, 1)), n.start("daemon")
	n.use(&a.process, &b.process, &daemon.process)
	n.devices[0].Users[0].MPSClient, n.devices[0].Users[1].MPSClient = true, true
	n.read()
	fault := n.fault(xidLine(0, 31, &daemon.process), &daemon.process)
	fault.Comm = "nvidia-cuda-mps"
	n.observe(fault)
	n.wantFailed(a, b)
}

func TestTenantsWithServersOfTheirOwnAreApart(t *testing.T) {
	n := newNode(t)
	a, b := n.start("a", whole(0, 0)), n.start("b", whole(0, 1))
	serverA, serverB := a.process, b.process
	serverA.PID, serverB.PID = 1, 2
	n.use(&a.process, &b.process, &serverA, &serverB)
	n.devices[0].Users[0].MPSClient, n.devices[0].Users[1].MPSClient = true, true
	n.read()
	n.xid(0, 31, &a.process)
	n.wantFailed(a)
}

func TestSandboxActsForTheContainerThatHoldsTheGPU(t *testing.T) {
	n := newNode(t)
	sandboxed, _ := n.start("sandboxed", whole(0, 0)), n.start("neighbour", whole(0, 1))
	sentry := model.Process{PID: 77, Started: sandboxed.process.Started - time.Second, PodUID: sandboxed.UID}
	n.restart(sandboxed) // which the sandbox outlives
	n.wait(time.Minute)
	n.xid(0, 31, &sentry)
	n.wantFailed(sandboxed)
}

func TestNamesakeInheritsNoVerdict(t *testing.T) {
	for _, hasAPI := range []bool{true, false} {
		n := newNodeWith(t, Config{}, hasAPI)
		old := n.start("web-0", whole(0))
		byName := model.Query{Who: model.ContainerRef{Namespace: "ml", Pod: "web-0", Container: "main"}}
		n.xid(0, 31, &old.process)
		n.want(model.Fail, byName)
		n.remove(old)
		n.wait(time.Second)
		n.startNow("web-0", whole(1))
		n.want(model.OK, byName)
	}
}

func TestWithoutAgeOrAPIServerOnlyALiveProcessDatesTheRun(t *testing.T) {
	n := newNode(t)
	chat := n.start("chat", whole(0))
	byName := model.Query{Who: model.ContainerRef{Namespace: "ml", Pod: "chat", Container: "main"}}
	n.set(model.Kubernetes, model.SourceDown)
	n.hasAPI = false
	n.xid(0, 31, &chat.process)
	n.want(model.Fail, byName)
	n.wait(5 * time.Second)
	n.restart(chat)
	n.want(model.OK, byName)
}

func TestReleasedAgentWithNoLogSaysWhyItCannotTell(t *testing.T) {
	n := newNode(t)
	chat := n.start("chat", whole(0))
	n.set(model.KernelLog, model.SourceOff)
	n.observe(model.SourceStatus{Source: model.NVML, State: model.SourceOff, Released: true})
	if got := n.judge(n.query(chat, model.Liveness)); got.Outcome != model.Unknown || got.Reason == "" {
		t.Errorf("got %+v", got)
	}
}

func TestReplicaIsNotChargedUntilAStartingKubeletHasListedAll(t *testing.T) {
	n := newNodeWith(t, Config{}, false)
	known := n.start("known", whole(0, 0))
	n.unlisted("left out", whole(0, 1))
	n.xid(0, 13, nil, warpException)
	for range 8 {
		n.observe(model.Allocations{Asked: n.now.Boot, MayBeShort: true, Claims: []model.Claim{{Container: known.ref(), Device: whole(0, 0)}}})
		n.wait(2 * time.Second)
		n.read()
	}
	n.watch(time.Minute)
	n.wantDoubt(model.DoubtShared)
}

func TestPodThatComesJustAfterAFaultIsNotAccused(t *testing.T) {
	n := newNode(t)
	n.watch(4 * time.Second)
	n.xid(0, 31, nil)
	n.watch(2 * time.Second)
	n.pods = append(n.pods, &testPod{Pod: model.Pod{Namespace: "ml", Name: "next", UID: "uid-next"}, devices: []model.DeviceID{whole(0)}})
	n.watch(time.Minute)
	n.wantIncidents("Xid 31 x1")
}
