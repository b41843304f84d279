package pending

import (
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
)

// A failureKind is a way in which a node can be unfit for a pod.
type failureKind int

const (
	// These say that the node is not one that the pod is meant for. Each narrows
	// the nodes that the next is asked about.
	notSelected failureKind = iota
	noGPUs
	unknownResource
	tooFewGPUs
	tainted
	tooSmall
	volumeElsewhere
	noTopologyLabel
	affinityUnmet

	// These are a node's state today. Among equals, the earlier is named first.
	gpuFailed
	pluginDown
	pluginAbsent
	unhealthy
	degraded
	notReady
	underPressure
	cordoned
	antiAffinityUnmet
	skewed
	portTaken
	stranded
	short
	gpusInUse
)

// A filterFailure is a reason that keeps the pod off a node. Some kinds are about a resource.
type filterFailure struct {
	kind     failureKind
	resource corev1.ResourceName
}

func (k failureKind) isPermanent() bool { return k <= affinityUnmet }

// isFault says that something is broken, which is worth saying wherever it is found.
func (k failureKind) isFault() bool { return gpuFailed <= k && k <= unhealthy }

// isRoutine says that a healthy cluster has this every day.
func (k failureKind) isRoutine() bool { return k == gpusInUse || k == cordoned }

// A group is the nodes that share a failure, those with fewest failures first.
type group struct {
	filterFailure
	nodes []*candidate
}

// explainers explains each kind of failure.
var explainers = map[failureKind]func(*analyzer, group) finding.Finding{
	notSelected:       (*analyzer).explainSelector,
	noGPUs:            (*analyzer).explainNoGPUs,
	unknownResource:   (*analyzer).explainUnknownResource,
	tooFewGPUs:        (*analyzer).explainTooFewGPUs,
	tainted:           (*analyzer).explainTaints,
	tooSmall:          (*analyzer).explainTooSmall,
	volumeElsewhere:   (*analyzer).explainVolumeElsewhere,
	noTopologyLabel:   (*analyzer).explainNoTopologyLabel,
	affinityUnmet:     (*analyzer).explainAffinity,
	gpuFailed:         (*analyzer).explainFailedGPU,
	pluginDown:        (*analyzer).explainPluginDown,
	pluginAbsent:      (*analyzer).explainPluginAbsent,
	unhealthy:         (*analyzer).explainUnhealthy,
	degraded:          (*analyzer).explainDegraded,
	notReady:          (*analyzer).explainNotReady,
	underPressure:     (*analyzer).explainPressure,
	cordoned:          (*analyzer).explainCordon,
	antiAffinityUnmet: (*analyzer).explainAntiAffinity,
	skewed:            (*analyzer).explainSkew,
	portTaken:         (*analyzer).explainPorts,
	stranded:          (*analyzer).explainStranded,
	short:             (*analyzer).explainShortage,
	gpusInUse:         (*analyzer).explainGPUsInUse,
}

func (a *analyzer) explain(g group) finding.Finding { return explainers[g.kind](a, g) }

// CauseSilent is the cause for a pod that no scheduler has tried.
const CauseSilent = "scheduler-silent"

// The causes that several places refer to. All causes are promised: docs/reference.md lists each.
const (
	causeInUse          = "gpus-in-use"
	causeFragmented     = "gpus-fragmented"
	causeTooLarge       = "request-too-large"
	causeNoGPUNodes     = "no-gpu-nodes"
	causeNoNodes        = "no-nodes"
	causePluginDown     = "device-plugin-down"
	causeGPUFailed      = "gpu-failed"
	causeDegraded       = "node-degraded"
	causeFewGPUs        = "insufficient-gpu"
	causeLittleCPU      = "insufficient-cpu"
	causeLittleMemory   = "insufficient-memory"
	causeTaint          = "untolerated-taint"
	causeSelector       = "selector-mismatch"
	causeProduct        = "gpu-product-mismatch"
	causeAffinity       = "pod-affinity"
	causeAntiAffinity   = "pod-anti-affinity"
	causeSpread         = "topology-spread"
	causePorts          = "host-port-in-use"
	causeCordoned       = "node-cordoned"
	causeNotReady       = "node-not-ready"
	causePressure       = "node-under-pressure"
	causeVolumeUnbound  = "volume-unbound"
	causeVolumeConflict = "volume-conflict"
	causeClaimMissing   = "dra-claim-missing"
	causeFitsNow        = "fits-now"
	causeRefused        = "scheduler-refused"
)
