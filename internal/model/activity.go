package model

// An Activity is what a GPU is doing, as far as its gauges tell. It is empty if they do not.
type Activity string

// The activities.
const (
	Idle    Activity = "idle"
	Working Activity = "working"
	// Spinning is a kernel that runs and does nothing, as one does that waits in a collective.
	Spinning Activity = "spinning"
)

// CodeStalled is the problem of a pod whose GPUs have long done nothing but spin.
const CodeStalled = "gpu-stalled"

// These are percentages. Public reports of hangs show 100% utilisation at 14% to 28% of the
// power limit. Even gpu-burn keeps memory only 7% busy, so that threshold must be low.
const (
	idleUtilization     = 5
	spinningUtilization = 98
	spinningPower       = 30
	spinningMemory      = 1
)

// Activity says nothing under MIG, for which NVML has no utilisation.
func (r Readings) Activity() Activity {
	switch {
	case r.MIG || !r.Utilization.Known || !r.PowerMilliwatts.Known || r.PowerLimitMilliW.Value == 0:
		return ""
	case r.Utilization.Value.GPU <= idleUtilization:
		return Idle
	case r.Utilization.Value.GPU >= spinningUtilization && r.Utilization.Value.Memory <= spinningMemory &&
		r.PowerMilliwatts.Value*100 <= spinningPower*r.PowerLimitMilliW.Value:
		return Spinning
	default:
		return Working
	}
}

// Utilization is the percentage of the last moment in which a kernel ran, and in which memory was read or written.
type Utilization struct {
	GPU, Memory int
}
