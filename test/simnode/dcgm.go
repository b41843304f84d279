package simnode

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"
)

// EngineAddress is the only address at which the stand-in for DCGM finds a host
// engine. Nothing listens there: the library reads the node's files.
const EngineAddress = "simnode.invalid:5555"

// The files in the sim directory that only the stand-in for DCGM reads.
const (
	engineState = "engine"
	sampleStore = "samples"
)

// loggedStore holds the Xids in the kernel log that the engine reads there, by
// lines of "gpu code stamp".
const loggedStore = "logged"

// Blank is a value by which DCGM means that it has none.
const Blank = 0x7ffffffffffffff0

// DCGMLibrary returns the path of the stand-in for DCGM.
func (n *Node) DCGMLibrary() string { return n.path("lib", "libdcgm.so.4") }

// DCGMFlags returns the flags that point the agent at the node's host engine.
func (n *Node) DCGMFlags() []string {
	return []string{"--dcgm=" + EngineAddress, "--dcgm-library=" + n.DCGMLibrary()}
}

func (n *Node) createDCGM(withoutSymbols []string) error {
	library, err := dcgmStandIn.compile(withoutSymbols)
	if err != nil {
		return err
	}
	return errors.Join(
		replaceFile(n.DCGMLibrary(), library),
		replaceFile(n.path("sim", sampleStore), nil),
		replaceFile(n.path("sim", loggedStore), nil),
		state{"address": EngineAddress}.write(n.path("sim", engineState)),
	)
}

// StopEngine breaks every connection to the host engine, and refuses new ones.
// The engine keeps its samples, as one that is only out of reach does.
func (n *Node) StopEngine() error {
	return n.tellLibrary(engineState, func(s state) {
		s.next("generation")
		s["stopped"] = "1"
	})
}

// StartEngine undoes StopEngine and BlindEngine.
func (n *Node) StartEngine() error {
	return n.tellLibrary(engineState, func(s state) { s["stopped"], s["blind"] = "0", "0" })
}

// RestartEngine breaks every connection, and starts an engine with no samples. That
// reads the whole kernel log again (DcgmKmsgReader.cpp, run). It works each stamp out
// anew from two clocks (GetTimeSinceEpochFromMonoticTs), so they all move by shift.
func (n *Node) RestartEngine(shift time.Duration) error {
	logged, err := os.ReadFile(n.path("sim", loggedStore))
	if err != nil {
		return err
	}
	errs := []error{n.StopEngine(), replaceFile(n.path("sim", sampleStore), nil), n.set(engineState, "blind", "0")}
	for line := range strings.Lines(string(logged)) {
		var xid Xid
		var stamp int64
		_, err := fmt.Sscan(line, &xid.GPU, &xid.Code, &stamp)
		errs = append(errs, err, n.storeLogged(xid, time.UnixMicro(stamp).Add(shift)))
	}
	return errors.Join(append(errs, n.set(engineState, "stopped", "0"))...)
}

func (n *Node) hasEngine() bool {
	_, err := os.Stat(n.path("sim", engineState))
	return err == nil
}

// engineReadsLog shows the engine a line of the kernel log. It takes three codes
// from there, and dates them by the log's clock (DcgmKmsgReader.cpp).
func (n *Node) engineReadsLog(xid Xid, logged time.Time) error {
	if !n.hasEngine() || !slices.Contains([]int{fallenOffBus, gspTimeout, gspError}, xid.Code) {
		return nil
	}
	kernel, err := readState(n.path("sim", kernelState))
	if err != nil {
		return err
	}
	stamp := logged.Add(kernel.logClockAhead())
	line := fmt.Sprintln(xid.GPU, xid.Code, stamp.UnixMicro())
	return errors.Join(appendFile(n.path("sim", loggedStore), line), n.storeLogged(xid, stamp))
}

// storeLogged stops the engine's calls to the driver at any 119, even a replayed one
// (DcgmCacheManager.cpp, EventThreadMain).
func (n *Node) storeLogged(xid Xid, stamp time.Time) error {
	err := n.StoreSample(Sample{GPU: xid.GPU, Value: int64(xid.Code), Stamp: stamp})
	if err == nil && xid.Code == gspTimeout {
		return n.BlindEngine()
	}
	return err
}

// storeXid gives the engine so many of NVML's events for an Xid.
func (n *Node) storeXid(xid Xid, events int, first time.Time) error {
	var samples []Sample
	for i := range events {
		stamp := first.Add(time.Duration(i) * time.Microsecond)
		samples = append(samples, Sample{GPU: xid.GPU, MIG: xid.MIG, Value: int64(xid.Code), Stamp: stamp})
	}
	return n.StoreSample(samples...)
}

// BlindEngine makes every reading blank, as a real engine does after Xid 119.
func (n *Node) BlindEngine() error { return n.set(engineState, "blind", "1") }

// ForgetField makes the engine one that is too old to know this field.
func (n *Node) ForgetField(id int) error {
	return n.set(engineState, "unknown.field", strconv.Itoa(id))
}

// A Sample is one value of DCGM's Xid field.
type Sample struct {
	GPU   int
	MIG   *Instance // nil for the GPU; with NoInstance as its compute instance, for a GPU instance
	Value int64
	Stamp time.Time
}

// NoInstance stands where an Xid names no instance.
const NoInstance = math.MaxUint32

// StoreSample gives the host engine samples, as they are.
func (n *Node) StoreSample(samples ...Sample) error {
	var lines []byte
	for _, sample := range samples {
		instance := Instance{NoInstance, NoInstance}
		if sample.MIG != nil {
			instance = *sample.MIG
		}
		lines = fmt.Appendln(lines, sample.GPU, instance.GPUInstance, instance.ComputeInstance, sample.Value, sample.Stamp.UnixMicro())
	}
	err := appendFile(n.path("sim", sampleStore), string(lines))
	if errors.Is(err, fs.ErrNotExist) {
		return errors.New("this node has no DCGM: create it with --dcgm")
	}
	return err
}

// An Alert is what one of DCGM's health watches says, in dcgm_structs.h's numbers.
type Alert struct {
	Watch   uint32 // a DCGM_HEALTH_WATCH_ bit
	Code    int    // a DCGM_FR_ code
	Failing bool   // false for a warning
	Message string
}

// SetAlerts replaces what the health watches say of a GPU.
func (n *Node) SetAlerts(index int, alerts ...Alert) error {
	return n.changeGPU(index, func(s state) {
		s["alert.count"] = strconv.Itoa(len(alerts))
		for i, alert := range alerts {
			s[partKey("alert", i, "watch")] = fmt.Sprint(alert.Watch)
			s[partKey("alert", i, "code")] = strconv.Itoa(alert.Code)
			s[partKey("alert", i, "message")] = alert.Message
			s[partKey("alert", i, "failing")] = "0"
			if alert.Failing {
				s[partKey("alert", i, "failing")] = "1"
			}
		}
	})
}
