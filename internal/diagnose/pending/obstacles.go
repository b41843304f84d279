package pending

import (
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
)

// A kind is a way in which a node can be unfit for a pod.
type kind int

const (
	// These say that the node is not one that the pod is meant for. Each narrows
	// the nodes that the next is asked about.
	notSelected kind = iota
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
	notReady
	underPressure
	cordoned
	repelled
	skewed
	portTaken
	stranded
	short
	busy
)

// An obstacle keeps the pod off a node. Some kinds are about a resource.
type obstacle struct {
	kind     kind
	resource corev1.ResourceName
}

func (k kind) isLasting() bool { return k <= affinityUnmet }

// isFault says that something is broken, which is worth saying wherever it is found.
func (k kind) isFault() bool { return gpuFailed <= k && k <= unhealthy }

// isRoutine says that a healthy cluster has this every day.
func (k kind) isRoutine() bool { return k == busy || k == cordoned }

// A group is the nodes that share an obstacle, those with fewest obstacles first.
type group struct {
	obstacle
	nodes []*candidate
}

// explainers words each kind of obstacle.
var explainers = map[kind]func(*inquiry, group) finding.Finding{
	notSelected:     (*inquiry).explainSelector,
	noGPUs:          (*inquiry).explainNoGPUs,
	unknownResource: (*inquiry).explainUnknownResource,
	tooFewGPUs:      (*inquiry).explainTooFewGPUs,
	tainted:         (*inquiry).explainTaints,
	tooSmall:        (*inquiry).explainTooSmall,
	volumeElsewhere: (*inquiry).explainVolumeElsewhere,
	noTopologyLabel: (*inquiry).explainNoTopologyLabel,
	affinityUnmet:   (*inquiry).explainAffinity,
	gpuFailed:       (*inquiry).explainFailedGPU,
	pluginDown:      (*inquiry).explainPluginDown,
	pluginAbsent:    (*inquiry).explainPluginAbsent,
	unhealthy:       (*inquiry).explainUnhealthy,
	notReady:        (*inquiry).explainNotReady,
	underPressure:   (*inquiry).explainPressure,
	cordoned:        (*inquiry).explainCordon,
	repelled:        (*inquiry).explainAntiAffinity,
	skewed:          (*inquiry).explainSkew,
	portTaken:       (*inquiry).explainPorts,
	stranded:        (*inquiry).explainStranded,
	short:           (*inquiry).explainShortage,
	busy:            (*inquiry).explainBusy,
}

func (q *inquiry) explain(g group) finding.Finding { return explainers[g.kind](q, g) }

// CauseSilent is the cause for a pod that no scheduler has tried.
const CauseSilent = "scheduler-silent"

// The other causes of findings. They are promised: docs/reference.md lists each.
const (
	causeInUse          = "gpus-in-use"
	causeFragmented     = "gpus-fragmented"
	causeStranded       = "gpus-stranded"
	causeTooLarge       = "request-too-large"
	causeWrongResource  = "wrong-resource-name"
	causeNoGPUsOffered  = "no-gpus-offered"
	causeNoGPUNodes     = "no-gpu-nodes"
	causeNoNodes        = "no-nodes"
	causePluginDown     = "device-plugin-down"
	causePluginAbsent   = "device-plugin-not-registered"
	causeUnhealthy      = "devices-unhealthy"
	causeGPUFailed      = "gpu-failed"
	causeFewGPUs        = "insufficient-gpu"
	causeLittleCPU      = "insufficient-cpu"
	causeLittleMemory   = "insufficient-memory"
	causeLittleOther    = "insufficient-resource"
	causeTooManyPods    = "too-many-pods"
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
	causeClaimUnmet     = "dra-claim-unallocated"
	causeGated          = "scheduling-gated"
	causeRefused        = "scheduler-refused"
	causeNominated      = "node-nominated"
	causeScalingUp      = "scaling-up"
	causeScaleUpFailed  = "scale-up-failed"
	causeNoScaleUp      = "no-scale-up"
	causeFitsNow        = "fits-now"
	causeQuota          = "quota-exceeded"
	causeQuotaNeeds     = "quota-needs-requests"
	causeNotCreated     = "pod-creation-refused"
)
