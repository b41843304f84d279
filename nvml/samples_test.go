package nvml

import (
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/nvml/internal/wire"
)

const sampledGPU model.PCI = "0000:3b:00"

// An engineClock is a sampleLog and the wall clock of its node. Tests give times
// in seconds on the boot clock.
type engineClock struct {
	log    sampleLog
	booted time.Duration
}

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }

func connectedAt(at float64) *engineClock {
	e := &engineClock{booted: 500_000 * time.Hour}
	e.read(at)
	return e
}

func (e *engineClock) sample(code int, at float64) wire.Sample {
	return wire.Sample{PCI: sampledGPU, Code: code, Stamp: e.booted + seconds(at)}
}

func (e *engineClock) read(at float64, samples ...wire.Sample) []model.Fault {
	return e.log.add(wire.Samples{Began: seconds(at), Ended: seconds(at), Booted: e.booted, Swept: []model.PCI{sampledGPU}, Xids: samples})
}

// wantWindows takes each fault's After and By, and wants none to be historic.
func wantWindows(t *testing.T, faults []model.Fault, want ...[2]float64) {
	t.Helper()
	var got [][2]float64
	for _, fault := range faults {
		got = append(got, [2]float64{fault.Window.After.Seconds(), fault.Window.By.Seconds()})
		if fault.Historic {
			t.Errorf("%+v is historic", fault)
		}
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("windows (-want +got):\n%s", diff)
	}
}

func TestALateSampleOfAFloodKeepsTheFloodsStart(t *testing.T) {
	e := connectedAt(90)
	for at := 100.0; at < 200; at += 1.25 {
		wantWindows(t, e.read(at+0.25, e.sample(13, at)), [2]float64{98.5, at})
	}
	wantWindows(t, e.read(203, e.sample(13, 202)), [2]float64{200.5, 202})
}

func TestAStepOfTheWallClockLosesAndRepeatsNothing(t *testing.T) {
	for _, step := range []time.Duration{time.Minute, -time.Minute, 5 * time.Hour, -5 * time.Hour} {
		e := connectedAt(90)
		earlier := e.sample(31, 99)
		wantWindows(t, e.read(100, earlier), [2]float64{97.5, 99})
		before := e.sample(48, 102)
		e.booted += step
		after := e.sample(63, 105)
		wantWindows(t, e.read(106, earlier, before), [2]float64{100.5, 102})
		wantWindows(t, e.read(106, earlier, before, after), [2]float64{103.5, 105})

		// A clock that went back comes to the old stamps again.
		later := 106 + max(-step.Seconds(), 0)
		e.read(later - 60)
		wantWindows(t, e.read(later, earlier, before))
	}
}

func TestASmallStepWidensTheWindowBothWays(t *testing.T) {
	e := connectedAt(100)
	sample := e.sample(31, 104)
	e.booted += 2 * time.Second
	wantWindows(t, e.read(105, sample), [2]float64{100.5, 104})
}

func TestAnOldSampleThatShowsLateIsHistory(t *testing.T) {
	e := connectedAt(10_000)
	onOtherGPU := e.sample(79, 7000)
	onOtherGPU.PCI = "0000:4c:00"
	faults := e.read(10_001, e.sample(48, 7000), onOtherGPU)

	// A step back brings older samples within the horizon.
	older := e.sample(119, 5000)
	e.booted -= time.Hour
	faults = append(faults, e.read(10_002, older)...)
	if len(faults) != 3 || !faults[0].Historic || !faults[1].Historic || !faults[2].Historic {
		t.Errorf("faults = %+v, want three historic ones", faults)
	}
}

func TestARestartedEnginesReplayIsNoNewFault(t *testing.T) {
	for name, test := range map[string]struct {
		later        float64
		jitter, step time.Duration
	}{
		"at once":                   {later: 1, jitter: time.Microsecond},
		"after days":                {later: 500_000, jitter: -time.Microsecond},
		"after a step of the clock": {later: 60, step: 3 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			e := connectedAt(100)
			sample := e.sample(120, 199)
			wantWindows(t, e.read(200, sample), [2]float64{197.5, 199})
			e.read(200 + test.later)

			e.log.reconnect()
			e.booted += test.step
			sample.Stamp += test.jitter + test.step
			wantWindows(t, e.read(201+test.later, sample))
		})
	}
}

func TestAReplayOfWhatWasNeverSeenIsHistoryEvenIfItComesLate(t *testing.T) {
	e := connectedAt(50_000)
	e.read(60_000)
	e.log.reconnect()
	wantWindows(t, e.read(60_010, e.sample(79, 60_005)), [2]float64{60_003.5, 60_005}) // of the gap
	faults := e.read(60_011, e.sample(120, 7000), e.sample(119, 55_000))
	if len(faults) != 2 || !faults[0].Historic || !faults[1].Historic {
		t.Errorf("faults = %+v, want two historic ones", faults)
	}

	e.read(60_020)
	wantWindows(t, e.read(60_021, e.sample(120, 8000)), [2]float64{60_018.5, 60_021})
}

func TestAnXidOnAGPUAndItsInstanceIsTheInstances(t *testing.T) {
	e := connectedAt(100)
	onGPU := e.sample(94, 101)
	onInstance := onGPU
	onInstance.GPUInstance = model.Some(7)
	if faults := e.read(102, onGPU, onInstance); len(faults) != 1 || faults[0].GPUInstance != model.Some(7) {
		t.Errorf("faults = %+v, want one on instance 7", faults)
	}
}

func TestSamplesAreForgottenOnceNoReadingHoldsThem(t *testing.T) {
	e := connectedAt(100)
	latest := e.sample(31, 102)
	e.read(103, e.sample(13, 101), latest)
	wantWindows(t, e.read(100_000, latest))
	wantWindows(t, e.read(100_001, latest))
	if len(e.log.seen) != 1 {
		t.Errorf("remembered %v, want only the latest", e.log.seen)
	}
}

func TestOnlyHostAndPortIsAnEngineAddress(t *testing.T) {
	for address, want := range map[string]bool{
		"localhost:5555": true, "192.0.2.7:5555": true, "[::1]:5555": true,
		"": false, "on": false, "localhost": false, ":5555": false, "5555": false, "localhost:0": false, "localhost:70000": false,
		"localhost:dcgm": false, "tcp://localhost:5555": false, "$(NODE_IP):5555": false,
	} {
		if got := IsEngineAddress(address); got != want {
			t.Errorf("IsEngineAddress(%q) = %t", address, got)
		}
	}
}
