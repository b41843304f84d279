package api

import (
	"fmt"
	"regexp"
	"strconv"
	"time"
)

// The pod conditions of on-fault: restart-gang.
const (
	// PodGangFault is the agent's signal that a fault has ended one of this pod's runs.
	PodGangFault = "gpuwitness.io/GangFault"
	// PodGangCulprit comes with any signal but a hardware fault's, for a Job to count.
	PodGangCulprit = "gpuwitness.io/GangCulprit"
	// PodGangRestart is the controller's answer to a signal.
	PodGangRestart = "gpuwitness.io/GangRestart"
	// PodGangPeer is on a pod that is ended for another's fault.
	PodGangPeer = "gpuwitness.io/GangPeer"
)

// ReasonGangRestarted is the reason of the controller's Event on each peer, and on the owner.
const ReasonGangRestarted = "GPUGangRestarted"

// GangSignalManager is the field manager of the signal and of nothing else, so that
// the pod's managed fields say when, by the API server's clock, it was written.
const GangSignalManager = "gpuwitness-gang-signal"

// A GangCause is the reason of PodGangFault, PodGangCulprit and PodGangPeer.
type GangCause string

// Only GangHardware makes a restart free.
const (
	GangHardware    GangCause = "HardwareFault"
	GangApplication GangCause = "ApplicationFault"
	GangRepeated    GangCause = "RepeatedFault" // the job has come back to a GPU that failed it
	GangDrill       GangCause = "Drill"
)

// WithFaultAge ends a signal's message with how long ago the fault was, rounded up.
// Unlike a time, that means the same on every machine.
func WithFaultAge(message string, age time.Duration) string {
	return fmt.Sprintf("%s age=%d", message, (max(age, 0)+time.Second-1)/time.Second)
}

var faultAge = regexp.MustCompile(` age=(\d{1,9})$`)

// ParseFaultAge finds what WithFaultAge added.
func ParseFaultAge(message string) (time.Duration, bool) {
	match := faultAge.FindStringSubmatch(message)
	if match == nil {
		return 0, false
	}
	seconds, _ := strconv.Atoi(match[1]) // it has only digits
	return time.Duration(seconds) * time.Second, true
}

// GangFields end the messages on a peer, and say whose fault it was ended for.
type GangFields struct {
	Pod, Rank, Node string
	GPUUUID         string // empty for a drill
}

func (g GangFields) String() string {
	return fmt.Sprintf("hit_pod=%s hit_rank=%s hit_node=%s hit_gpu=%s", g.Pod, g.Rank, g.Node, g.GPUUUID)
}

var gangFields = regexp.MustCompile(`\bhit_pod=(\S+) hit_rank=(\S*) hit_node=(\S*) hit_gpu=(\S*)$`)

// ParseGangFields finds the fields in a message.
func ParseGangFields(message string) (GangFields, bool) {
	match := gangFields.FindStringSubmatch(message)
	if match == nil {
		return GangFields{}, false
	}
	return GangFields{match[1], match[2], match[3], match[4]}, true
}
