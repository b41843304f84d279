package health

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// boardWith returns the readings of an idle GPU that has 18 NVLinks.
func boardWith(linksUp, lanes int) model.Readings {
	r := model.Readings{Fabric: model.Some(model.FabricCompleted), PCIe: model.PCIeLink{
		Generation: model.Some(5), MaxGeneration: model.Some(5), Width: model.Some(lanes), MaxWidth: model.Some(16),
	}}
	for i := range 18 {
		r.NVLinks = append(r.NVLinks, model.NVLink{Index: i, Up: i < linksUp})
	}
	return r
}

func newNodeOf(t tb, readings model.Readings) *node {
	n := newNode(t)
	for i := range n.devices {
		n.devices[i].Readings = readings
	}
	n.read()
	return n
}

func (n *node) wantShortfall(part string) {
	n.t.Helper()
	if gpu := n.gpu(0); gpu.State != model.Failed || !strings.Contains(gpu.Shortfall, part) || !slices.Contains(gpu.Reasons, gpu.Shortfall) {
		n.t.Fatalf("GPU 0 is %s (%q), with the shortfall %q; want %q", gpu.State, gpu.Reasons, gpu.Shortfall, part)
	}
}

func TestAGPUThatReturnsWithLessStaysFailedUntilItIsWhole(t *testing.T) {
	whole := boardWith(18, 16)
	joining, pending := whole, whole
	joining.Fabric, pending.Repairs.Pending = model.Some(model.FabricInProgress), model.Some(true)
	ways := map[string]func(*node){
		"reload":  func(n *node) { n.observe(model.DriverLoaded{At: n.now.Boot}) },
		"reboot":  (*node).reboot,
		"replace": func(n *node) { n.devices[0].UUID = "GPU-new"; n.reboot() },
	}
	for way, comeBack := range ways {
		for lack, readings := range map[string]model.Readings{
			"4 of its 18 NVLinks": boardWith(14, 16), "4 lanes instead of 16": boardWith(18, 4), "not joined": joining, "memory repair": pending,
		} {
			t.Run(way+" "+lack, func(t *testing.T) {
				n := newNodeOf(t, whole)
				n.xid(0, 95, nil)
				n.devices[0].Readings = readings
				comeBack(n)
				n.watch(2 * time.Second)
				n.wantShortfall("not yet verified")
				n.watch(6 * time.Minute)
				n.restartAgent(func() {})
				n.wantShortfall(lack)
				if incident := n.snapshot().Incidents[0]; !incident.Lasts {
					t.Fatalf("got %+v", incident)
				}

				n.devices[0].Readings = whole
				n.watch(2 * time.Second)
				wellAt := n.now.Wall
				n.watch(2 * time.Minute)
				n.reboot()
				n.read()
				n.wantGPU(0, model.Healthy, model.NoAction)
				if incident := n.snapshot().Incidents[0]; incident.Lasts || !incident.Until.Equal(wellAt) {
					t.Fatalf("it ended at %s, want %s", incident.Until, wellAt)
				}
			})
		}
	}
}

func TestWhatIsNormalIsNoShortfall(t *testing.T) {
	asleep, mig := boardWith(18, 8), boardWith(0, 16)
	asleep.PCIe.Generation, mig.MIG, mig.Fabric = model.Some(1), true, model.Some(model.FabricNotStarted)
	for name, readings := range map[string][2]model.Readings{
		"an idle link":             {boardWith(18, 16), asleep},
		"MIG":                      {boardWith(18, 16), mig},
		"links that were never up": {boardWith(12, 16), boardWith(12, 16)},
		"a narrow slot":            {boardWith(18, 8), boardWith(18, 8)},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNodeOf(t, readings[0])
			n.xid(0, 79, nil)
			n.devices[0].Readings = readings[1]
			n.reboot()
			n.read()
			n.wantGPU(0, model.Healthy, model.NoAction)
		})
	}
}

func TestAShortfallRestartsNothingAndClearAcceptsItForGood(t *testing.T) {
	n := newNodeOf(t, boardWith(18, 16))
	n.xid(0, 79, nil)
	n.devices[0].Readings = boardWith(14, 4)
	n.reboot()
	n.start("test", whole(0))
	n.watch(time.Minute)
	n.wantShortfall("falls short")
	n.wantFailed()

	n.observe(model.Clear{GPU: uuid(0)})
	n.watch(time.Minute)
	n.reboot()
	n.watch(10 * time.Minute)
	n.wantGPU(0, model.Healthy, model.NoAction)
}

func TestANodeThatRebootsWithLessIsDegraded(t *testing.T) {
	n := newNodeOf(t, boardWith(18, 16))
	n.devices[0].Readings, n.devices[1].Readings = boardWith(14, 16), boardWith(0, 16)
	n.reboot()
	n.watch(time.Minute)
	n.wantGPU(1, model.Unseen, model.NoAction)
	n.devices[1].Readings = boardWith(18, 16) // it was only slow
	n.watch(2 * time.Minute)
	n.wantGPU(0, model.Degraded, model.Inspect)
	n.wantProblemCodes("came-back-short")
}

func TestTheDriversFilesDoNotPassForAVerification(t *testing.T) {
	for state, want := range map[model.SourceState]model.State{model.SourceDown: model.Failed, model.SourceOff: model.Healthy} {
		n := newNodeOf(t, boardWith(18, 16))
		n.xid(0, 79, nil)
		n.set(model.NVML, state)
		n.reboot()
		n.wait(time.Minute)
		n.observe(model.Inventory{Source: model.DriverFiles, Devices: n.devices})
		if got := n.gpu(0).State; got != want {
			t.Errorf("with NVML %s, it is %s", state, got)
		}
		n.wait(driverWait)
		n.wantGPU(0, model.Healthy, model.NoAction)
	}
}

func TestAGPUWaitsForADriverThatIsBuiltAfterItsReboot(t *testing.T) {
	n := newNodeOf(t, boardWith(18, 16))
	n.xid(0, 79, nil)
	n.set(model.NVML, model.SourceDown)
	n.reboot()
	n.wait(time.Minute)
	n.observe(model.Inventory{Source: model.DriverFiles, Devices: n.devices})
	n.wait(6 * time.Minute)
	n.wantShortfall("NVML has not read it")

	n.devices[0].Readings = boardWith(14, 16)
	n.set(model.NVML, model.SourceOK)
	n.watch(3 * time.Minute)
	n.wantShortfall("falls short: 4 of its 18 NVLinks")
}

func TestAGPUWaitsForTheNICsThatWereUpBeforeItsReboot(t *testing.T) {
	n := newNodeOf(t, boardWith(18, 16))
	readNICs := func(state string) {
		n.observe(model.NICReading{At: n.now.Boot, NICs: []model.NICDevice{
			{Name: "mlx5_0", PCI: "0000:20:00.0", Ports: []model.Port{{Number: 1, State: state}}},
			{Name: "mlx5_1", PCI: "0000:21:00.0", Ports: []model.Port{{Number: 1, State: "down"}}},
		}})
	}
	readNICs("active")
	n.xid(0, 79, nil)
	n.reboot()
	n.read()
	readNICs("down")
	n.wantShortfall("not yet verified: NIC mlx5_0 is not up at its former speed.")
	readNICs("active")
	n.wantGPU(0, model.Healthy, model.NoAction)
}

func TestEveryFailedGPUHasALastingIncidentOrEpisode(t *testing.T) {
	n := newNode(t)
	n.xid(0, 95, nil)
	n.snapshot()
	n.tracker.Save() // the incident goes with a lost journal, whose spare has the state
	n.restartAgent(func() {})
	episodes := n.snapshot().Episodes
	if len(episodes) != 1 || !episodes[0].Lasts() || episodes[0].State != model.Failed || episodes[0].Action != model.ResetGPU {
		t.Fatalf("got %+v", episodes)
	}
	n.reboot()
	n.read()
	if episodes := n.snapshot().Episodes; len(episodes) != 1 || episodes[0].Lasts() {
		t.Fatalf("got %+v", episodes)
	}
}

func TestASecondFailureIsASecondIncident(t *testing.T) {
	n := newNode(t)
	n.xid(0, 95, nil)
	n.observe(model.DriverLoaded{At: n.now.Boot})
	n.watch(4 * time.Second)
	n.xid(0, 95, nil)
	if all := n.snapshot().Incidents; len(all) != 2 || all[0].Lasts || !all[1].Lasts {
		t.Fatalf("got %+v", all)
	}
}
