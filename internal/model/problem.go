package model

import (
	"strings"
	"time"
)

// A Layer is a part of the stack, with an owner of its own.
type Layer string

// The layers, in the order that a pod passes through them.
const (
	LayerScheduler    Layer = "scheduler"
	LayerDevicePlugin Layer = "device-plugin"
	LayerKubelet      Layer = "kubelet"
	LayerApplication  Layer = "application"
	LayerHardware     Layer = "hardware"
	// LayerNetwork is the RDMA NICs, and the cables and switches behind them.
	LayerNetwork Layer = "network"
	// LayerMonitoring is gpuwitness itself.
	LayerMonitoring Layer = "monitoring"
)

// A Check is one kind of lasting trouble. A source declares its checks beside itself,
// and everything that shows problems goes by these fields alone.
type Check struct {
	Code  string // stable, such as "nvlink-down"
	Layer Layer
	// State and Action are what it makes of its subject. Healthy leaves a GPU's state alone.
	State  State
	Action Action

	// It must show in every result for RaiseAfter to become a problem, and in none
	// for ClearAfter to end, so that a value near its limit does not flap.
	RaiseAfter, ClearAfter time.Duration
	SurvivesReboot         bool

	// Event is the reason of a Warning on the node, which is renewed while the problem
	// lasts unless EventOnce is set. A GPU's state has Events of its own.
	Event     string
	EventOnce bool
	// Condition is the type of a node condition that is True while the problem lasts.
	Condition string
}

// SubjectKind says what sort of thing has a problem.
type SubjectKind string

// The kinds of subject.
const (
	SubjectGPU  SubjectKind = "gpu"
	SubjectNIC  SubjectKind = "nic"
	SubjectPod  SubjectKind = "pod"
	SubjectNode SubjectKind = "node"
)

// A Subject is what a problem is about: a GPU by its ID, a NIC or the node by its name, or a pod by its UID.
type Subject struct {
	Kind SubjectKind
	ID   string
}

// A Problem is a check that fails for one subject. Unlike a fault, it is true for a while.
type Problem struct {
	Check
	Subject Subject
	// Message says what is wrong and what to do. It names no pod, since anyone may read it.
	Message string
	Since   time.Time

	// Headline goes before Message in an Event, which has no code and subject beside it.
	Headline string
	// Private follows Message for those who may know the names of pods.
	Private string
	// Reason is one CamelCase word, for the check's Condition.
	Reason string
	// Pod names a subject that is a pod, if it is known. Like Private, it is not for everyone.
	Pod ContainerRef
}

// Explain returns Message and Private as one text.
func (p Problem) Explain() string { return strings.TrimSpace(p.Message + " " + p.Private) }

// A Result is what one look says of one check. If Failing is false, only the check
// and the subject matter.
type Result struct {
	Problem
	Failing bool
}

// Results is how a source reports its checks. One that it leaves out stays as it was.
type Results struct {
	At      Uptime
	Results []Result
}

func (Results) observation() {}
