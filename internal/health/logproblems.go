package health

import (
	"fmt"
	"math"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// The checks that only a line of the kernel log can fail. No line says that such trouble is
// over, so each ends when its lines have stopped for a while, or when the driver is loaded again.
var (
	iommuFaults = model.Check{Code: "iommu-faults", Layer: model.LayerHardware, State: model.Degraded, Action: model.Inspect, ClearAfter: time.Hour}
	// The kernel reports only ten hung tasks in a boot, so silence says little.
	driverChecks = map[model.FaultKind]model.Check{
		model.DriverHung:      driverCheck("driver-hung", 24*time.Hour),
		model.DriverCrashed:   driverCheck("driver-crashed", untilReload),
		model.UVMFatal:        driverCheck("uvm-fatal", untilReload),
		model.NVLinkDiscovery: driverCheck("nvlink-discovery-failed", time.Hour),
		model.LossReported:    lossReported,
		model.ResetRequired:   resetRequired,
		model.ProbeFailed:     driverCheck("probe-failed", time.Hour),
	}
	lossReported  = driverCheck("loss-reported", 10*time.Minute)
	resetRequired = driverCheck("reset-required", 10*time.Minute)
	// The driver's banner follows its probes, so that must not end this one.
	switchNotTaken = driverCheck("nvswitch-not-taken", untilReload)
)

const untilReload = time.Duration(math.MaxInt64)

// driverCheck declares trouble of the whole node. Its state and action are those of the fault.
func driverCheck(code string, clearAfter time.Duration) model.Check {
	return model.Check{
		Code: code, Layer: model.LayerHardware, ClearAfter: clearAfter,
		Event: "GPUDriverProblem", Condition: model.ConditionDegraded,
	}
}

// raiseFromLog makes a problem of an indirect fault that no other source would see.
func (t *Tracker) raiseFromLog(v assessment) {
	cause, at := v.cause, v.fault.Window.By
	message := fmt.Sprintf("%s: %s %s", cause.Title(), cause.Meaning, cause.Kind.Advice(cause.Action))
	check, isDrivers := driverChecks[cause.Kind]
	if v.fault.Part == model.PCISwitch && cause.Kind == model.ProbeFailed {
		check, message = switchNotTaken, fmt.Sprintf("NVSwitch %s: %s", v.fault.Address, message)
	}
	switch {
	case len(v.gpus) == 1 && cause.Kind == model.IOMMUFault:
		t.report(v.gpus[0].problems, resultOf(iommuFaults, true, message), at)
	case len(v.gpus) == 0 && isDrivers:
		check.State, check.Action = max(cause.State, model.Degraded), cause.Action
		result := resultOf(check, true, message)
		result.Headline, result.Reason = "The NVIDIA driver is in trouble.", "DriverProblem"
		t.report(t.problems, result, at)
	}
}

// checkLogProblems ends those that have been quiet for long enough, or that a GPU's state now explains.
func (t *Tracker) checkLogProblems() {
	for _, g := range t.gpus {
		t.ageLogProblem(g.problems, iommuFaults)
	}
	for _, check := range driverChecks {
		t.ageLogProblem(t.problems, check)
	}
	if (t.problems.has(lossReported) || t.problems.has(resetRequired)) && t.hasGPUToRecover() {
		t.endLogProblem(lossReported)
		t.endLogProblem(resetRequired)
	}
}

func (t *Tracker) ageLogProblem(set problemSet, check model.Check) {
	if known := set[keyOf(check)]; known != nil {
		known.isHidden = t.inHistory // a later line of the history may end it
		t.report(set, resultOf(check, false, ""), t.now.Boot)
	}
}

func (t *Tracker) endLogProblem(check model.Check) {
	t.changed = t.changed || t.problems.has(check)
	delete(t.problems, keyOf(check))
}

// endDriverProblems takes the driver's banner as the end of its old troubles.
func (t *Tracker) endDriverProblems(loaded model.Uptime) {
	for _, check := range driverChecks {
		t.endLogProblem(check)
	}
	const loading = time.Minute
	if known := t.problems[keyOf(switchNotTaken)]; known != nil && loaded-known.lastFailed > loading {
		t.endLogProblem(switchNotTaken)
	}
}
