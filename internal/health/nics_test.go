package health

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A fabricNode also plays the rdma source.
type fabricNode struct {
	*node
	reading model.NICReading
}

// withNICs returns a node whose NICs are active, and have yet to be read.
func withNICs(t *testing.T, count int) *fabricNode {
	t.Helper()
	n := &fabricNode{node: newNode(t), reading: model.NICReading{HasDefaultRoute: true}}
	for i := range count {
		n.reading.NICs = append(n.reading.NICs, model.NICDevice{
			Name: fmt.Sprint("mlx5_", i), PCI: model.PCIFunction(fmt.Sprintf("0000:%02x:00.0", 0x80+i)), Product: "cx7",
			Ports: []model.Port{{Number: 1, State: "active", Gbps: model.Some(400.0), Counters: map[string]uint64{}}},
		})
		for _, counter := range model.PortCounters {
			n.port(i).Counters[counter.Name] = 3
		}
	}
	return n
}

func (n *fabricNode) port(nic int) *model.Port { return &n.reading.NICs[nic].Ports[0] }

// poll reports a copy of n.reading, some seconds after the last.
func (n *fabricNode) poll() {
	n.wait(3 * time.Second)
	reading := n.reading
	reading.At, reading.NICs = n.now.Boot, slices.Clone(reading.NICs)
	for i := range reading.NICs {
		port := *n.port(i)
		if port.Counters = maps.Clone(port.Counters); !port.IsUp() {
			port.Counters, port.Gbps = nil, model.Optional[float64]{}
		}
		reading.NICs[i].Ports = []model.Port{port}
	}
	n.observe(reading)
	n.set(model.RDMA, model.SourceOK)
}

func (n *fabricNode) setPort(nic int, state string) {
	if state == "down" {
		n.port(nic).Counters[model.LinkDowned]++
	}
	n.port(nic).State = state
	n.poll()
}

// count raises a counter of the first NIC.
func (n *fabricNode) count(counter string, by uint64) {
	n.port(0).Counters[counter] += by
	n.poll()
}

func (n *fabricNode) wantNICs(want ...model.State) {
	n.t.Helper()
	var got []model.State
	for _, nic := range n.snapshot().NICs {
		got = append(got, nic.State)
	}
	if !slices.Equal(got, want) {
		n.t.Fatalf("the NICs are %v, want %v", got, want)
	}
}

// wantQuiet checks that nothing is raised, however long things stay as they are.
func (n *node) wantQuiet() {
	n.t.Helper()
	for range 3 {
		n.wantProblems()
		n.wait(bootGrace)
	}
	n.wantProblems()
}

func TestAPortThatGoesDownIsAProblemUntilItIsBackAndFailsNoProbe(t *testing.T) {
	n := withNICs(t, 2)
	p := n.start("train", whole(0))
	n.observe(model.NICClaims{{Container: p.ref(), Device: "mlx5_1"}})
	n.poll()
	n.setPort(1, "down")
	n.wantProblems("nic-port-down nic mlx5_1")
	n.wantNICs(model.Healthy, model.Failed)
	n.want(model.OK, n.query(p, model.Liveness))
	n.want(model.OK, n.query(p, model.Readiness))
	n.setPort(1, "init")
	if said := n.snapshot().Condition(model.ConditionNetwork); !said.Holds || !strings.Contains(said.Message, "subnet manager") {
		t.Errorf("the condition is %+v", said)
	}
	n.port(1).Counters["symbol_error"] += 5000 // as the cable went in
	n.setPort(1, "active")
	n.wait(secondPoll)
	n.wantQuiet()
}

func TestAPortThatWasNeverUpIsUnused(t *testing.T) {
	for _, count := range []int{2, 5} { // more cards than GPUs, so one may be spare
		n := withNICs(t, count)
		n.setPort(1, "down")
		n.wantQuiet()
		if nics := n.snapshot().NICs; nics[0].IsUnused || !nics[1].IsUnused {
			t.Errorf("got %+v", nics)
		}
	}
}

func TestTheOneCardThatFallsShortOfAllItsLikeIsAProblemFromTheStart(t *testing.T) {
	for name, spoil := range map[string]func(*model.Port){
		"down": func(port *model.Port) { port.State = "down" },
		"slow": func(port *model.Port) { port.Gbps.Value = 200 },
	} {
		t.Run(name, func(t *testing.T) {
			n := withNICs(t, 4)
			spoil(n.port(2))
			n.poll()
			n.wantProblems()
			n.wait(nicUnlike.RaiseAfter)
			n.wantProblems("nic-unlike-others nic mlx5_2")
			n.observe(model.Clear{NIC: "mlx5_2"})
			n.reboot()
			n.poll()
			n.wantQuiet()
		})
	}
}

func TestTheManagementNICIsNotWatchedEvenOnceItsRouteHasGone(t *testing.T) {
	n := withNICs(t, 2)
	n.poll() // before DHCP
	n.reading.NICs[0].IsManagement = true
	n.count("symbol_error", 5000)
	n.reading.NICs[0].IsManagement, n.reading.HasDefaultRoute = false, false
	n.poll()
	n.restartAgent(func() {})
	n.setPort(0, "down")
	n.tracker.noteNICError(n.reading.NICs[0].PCI, true, "it broke", n.now.Boot)
	n.wantQuiet()
	n.wantNICs(model.Healthy)
}

func TestAnInterfaceThatMovesBetweenPodsIsNoOutage(t *testing.T) {
	n := withNICs(t, 1)
	nic := &n.reading.NICs[0]
	n.port(0).LinkLayer = "Ethernet"
	n.poll()
	for range manyDrops {
		nic.IsInterfaceAway, nic.IsInterfaceOff = true, false
		n.setPort(0, "down")
		n.setPort(0, "active")
		n.wait(moveGrace)
		nic.IsInterfaceAway, nic.IsInterfaceOff = false, true
		n.setPort(0, "down")
		n.wait(moveGrace)
		n.restartAgent(func() {})
		n.poll()
	}
	if got := n.snapshot().Episodes; len(got) > 0 {
		t.Fatalf("got %+v", got)
	}
	nic.IsInterfaceAway, nic.IsInterfaceOff = true, false
	n.poll()
	n.wait(moveGrace) // and in this pod it never comes up
	n.wantProblems("nic-port-down nic mlx5_0")
}

func TestWhatWasOnceUpOutlivesTheAgent(t *testing.T) {
	n := withNICs(t, 2)
	n.poll()
	n.restartAgent(func() {})
	n.wantNICs(model.Unseen, model.Unseen)
	n.port(1).Gbps.Value = 100
	n.setPort(0, "down")
	n.wantProblems("nic-port-down nic mlx5_0", "nic-slow nic mlx5_1")
	since := n.snapshot().Problems[0].Since
	n.restartAgent(func() { n.wait(time.Hour) })
	n.wantProblems("nic-port-down nic mlx5_0", "nic-slow nic mlx5_1")
	n.poll()
	if got := n.snapshot(); !got.Problems[0].Since.Equal(since) || len(got.Episodes) != 2 {
		t.Errorf("the restart made %+v of them", got.Episodes)
	}
}

func TestAfterARebootPortsGetTimeToComeUpAndThoseThatWereDownStaySo(t *testing.T) {
	n := withNICs(t, 3)
	n.poll()
	n.setPort(0, "down")
	n.reboot()
	all := n.reading.NICs
	n.reading.NICs = nil // the driver is not loaded yet
	n.poll()
	n.wait(time.Minute)
	n.wantProblems("nic-port-down nic mlx5_0")
	n.reading.NICs = all[:2]
	n.setPort(1, "down")
	n.wait(time.Minute)
	n.wantNICs(model.Failed, model.Unseen, model.Unseen)
	n.wait(bootGrace)
	n.poll()
	n.wait(secondPoll)
	n.wantProblems("nic-port-down nic mlx5_0", "nic-port-down nic mlx5_1", "nic-missing nic mlx5_2")
}

func TestNICsWithNewNamesOrAddressesAreTheSameOnes(t *testing.T) {
	n := withNICs(t, 2)
	n.setPort(1, "down")
	n.reading.NICs[0].Name, n.reading.NICs[1].Name = "mlx5_1", "mlx5_0"
	n.poll()
	n.wantQuiet()
	n.reboot()
	n.reading.NICs[0].PCI, n.reading.NICs[1].PCI = "0001:00:00.0", "0002:00:00.0"
	n.poll()
	n.wantQuiet()
	n.wantNICs(model.Healthy, model.Healthy)
}

func TestOnlyANICThatIsReallyGoneHasVanished(t *testing.T) {
	n := withNICs(t, 2)
	n.poll()
	both := n.reading.NICs
	n.setPort(1, "") // a failed read
	n.wantQuiet()
	n.wantNICs(model.Healthy, model.Unseen)
	n.setPort(1, "active")

	n.reading.NICs, n.reading.Lent = both[:1], []model.PCIFunction{both[1].PCI}
	n.poll()
	n.wantQuiet()
	n.reading.Lent = nil
	n.poll()
	n.wantProblems()
	n.wait(secondPoll)
	n.wantProblems("nic-missing nic mlx5_1")

	n.set(model.RDMA, model.SourceDown)
	n.wait(time.Hour)
	n.wantNICs(model.Unseen, model.Failed)
	n.poll()
	n.observe(model.Clear{NIC: "mlx5_1"})
	n.wantQuiet()
	n.wantNICs(model.Healthy)
}

func TestThreeLostLinksInAnHourAreFlappingHoweverTheyAreSeen(t *testing.T) {
	seen := func(n *fabricNode) {
		n.setPort(0, "down")
		n.setPort(0, "active")
		n.wait(secondPoll)
	}
	for name, drop := range map[string]func(*fabricNode){
		"by state and counter": seen,
		"between two polls":    func(n *fabricNode) { n.count(model.LinkDowned, 1) },
		"while the agent is away": func(n *fabricNode) {
			n.restartAgent(func() {})
			n.count(model.LinkDowned, 1)
		},
		"with a stuck counter": func(n *fabricNode) {
			n.setPort(0, "down")
			n.port(0).Counters[model.LinkDowned]--
			n.setPort(0, "active")
			n.wait(secondPoll)
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := withNICs(t, 1)
			n.poll()
			for _, pause := range []time.Duration{dropWindow, nicErrors.ClearAfter, nicErrors.ClearAfter} {
				drop(n)
				n.wait(pause)
				n.wantProblems()
			}
			drop(n)
			n.wantProblems("nic-flapping nic mlx5_0")
			n.wait(dropWindow)
			n.wantProblems()
		})
	}
}

func TestOnlyCountersThatRiseFastAreAProblem(t *testing.T) {
	n := withNICs(t, 1)
	n.count("symbol_error", 60_000) // from before the agent
	n.port(0).Counters["symbol_error"], n.port(0).Counters[model.LinkDowned] = 0, 0
	n.poll()
	for range 3 {
		n.count("symbol_error", 120)
		n.wait(time.Hour)
	}
	n.set(model.RDMA, model.SourceDown)
	n.count("port_rcv_errors", 5000) // over who knows how long
	n.wantProblems()

	n.count("local_ack_timeout_err", 61)
	n.wantProblems("nic-retries nic mlx5_0")
	if n.snapshot().Condition(model.ConditionNetwork).Holds {
		t.Error("what a tenant can cause sets the node's condition")
	}
	n.count("symbol_error", 100)
	n.count("symbol_error", 21)
	n.wantProblems("nic-errors nic mlx5_0", "nic-retries nic mlx5_0")
	n.wait(nicErrors.ClearAfter)
	n.wantProblems()
}

func TestACounterHasOneLimitHoweverOftenItIsRead(t *testing.T) {
	n := withNICs(t, 1)
	n.count("port_rcv_errors", 0)
	rise := func(perSecond uint64, seconds ...uint64) {
		for _, pause := range seconds {
			n.reading.Previous = n.now.Boot
			n.wait(time.Duration(pause-3) * time.Second) // a poll takes the rest
			n.count("port_rcv_errors", perSecond*pause)
		}
	}
	rise(9, 64, 16, 16, 16, 16, 64) // the limit is ten
	n.wantProblems()
	rise(11, 64)
	n.wantProblems("nic-errors nic mlx5_0")
}

func TestAProblemTouchesThoseWhoWereGivenTheNICOrHaveItOpen(t *testing.T) {
	n := withNICs(t, 2)
	n.reading.NICs[0].Aliases = []string{"0000:80:00.2", "mlx5_9"}
	claim := func(name, device string) model.NICClaim {
		ref := n.start(name).ref()
		ref.UID = "" // the kubelet gives none
		return model.NICClaim{Container: ref, Device: device}
	}
	n.observe(model.NICClaims{claim("virtual", "0000:80:00.2"), claim("pool", ""), claim("other", "mlx5_1")})
	opener, stale := n.start("opener"), n.start("stale")
	n.start("bystander", whole(0))
	n.poll()
	n.observe(model.NICUsers{At: n.now.Boot, ByName: map[string][]model.Process{"mlx5_0": {stale.process}}})
	n.wait(time.Hour)
	n.setPort(0, "down")
	n.observe(model.NICUsers{At: n.now.Boot, ByName: map[string][]model.Process{"mlx5_9": {opener.process}}})
	n.remove(opener)
	n.observe(model.NICUsers{At: n.now.Boot})
	n.setPort(0, "active")
	n.wait(secondPoll)
	n.reboot()

	var got []string
	episode := n.snapshot().Episodes[0]
	for _, touched := range episode.Containers {
		got = append(got, fmt.Sprint(touched.Pod, " ", touched.UID != "", " ", touched.IsGone))
	}
	if want := []string{"virtual true false", "pool true false", "opener true true"}; !slices.Equal(got, want) || episode.Lasts() {
		t.Errorf("got %q until %s, want %q", got, episode.Until, want)
	}
}

func TestADriversFatalLineFailsItsNICForAWhile(t *testing.T) {
	n := withNICs(t, 2)
	n.poll()
	n.tracker.noteNICError(n.reading.NICs[1].PCI, true, "its firmware has stopped", n.now.Boot)
	n.wantProblems("nic-fatal-error nic mlx5_1")
	n.wait(nicFatal.ClearAfter)
	n.wantProblems()
}
