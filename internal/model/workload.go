package model

import (
	"net/netip"
	"time"
)

// A ContainerRef names a container. The UID is the pod's, and is empty where
// pods go by name alone.
type ContainerRef struct {
	Namespace, Pod, UID, Container string
}

func (c ContainerRef) String() string {
	if c.Pod == "" {
		return "pod " + c.UID
	}
	return c.Namespace + "/" + c.Pod + "/" + c.Container
}

// Allocations is the kubelet's answer to who holds which device.
type Allocations struct {
	Asked  Uptime // when the question was put
	Claims []Claim
	// SameUntil is a time up to which, since its last answer, the kubelet is known to have
	// handed out no device. It is zero if there is none.
	SameUntil Uptime
	// MayBeShort marks the answer of a kubelet that may still be starting.
	MayBeShort bool
	// Offered lists the devices that the plugin calls healthy, busy or free.
	// It is nil if the kubelet did not say.
	Offered []DeviceID
	// Registration is nil in the same case.
	Registration *Registration
}

// A Claim is one device given to one container.
type Claim struct {
	Container ContainerRef
	Device    DeviceID
}

// A DeviceID is the kubelet's name for a device, and what that name says. At
// most one of UUID, Minor and InstanceUUID is set; with none, it is unresolved.
type DeviceID struct {
	Resource string // "nvidia.com/gpu", or a DRA driver
	ID       string

	UUID         string
	Minor        Optional[int]
	InstanceUUID string

	// A MIG device may instead go by its GPU and its numbers or its placement.
	GPUInstance, ComputeInstance Optional[int]
	ProfileID, Start             Optional[int]

	// Annotated marks an ID that says nothing of the GPU granted: the pod's
	// annotation does.
	Annotated bool
	// Replica marks an ID that does not keep others off the same silicon.
	Replica bool
}

// DRADriver is the Resource of a GPU that was handed out through DRA.
const DRADriver = "gpu.nvidia.com"

// IsDRA reports whether the device came from a DRA driver, and not a device plugin.
func (d DeviceID) IsDRA() bool { return d.Resource == DRADriver }

// A Pod is what the API server says of a pod on this node.
type Pod struct {
	Namespace, Name, UID string
	Owner                Owner
	Finished             bool
	Containers           []Container // those that its status lists
	Addresses            []netip.Addr
	// Granted holds, by container, the UUIDs that a sharing scheduler wrote on the pod.
	Granted map[string][]string
	// Fractional marks a pod that a scheduler put on a GPU which another pod holds
	// for it, as KAI does. Only NVML shows which GPU that is.
	Fractional bool
	// PluginTrouble says why a device plugin's pod is not running, or last ended.
	PluginTrouble string
}

// DRAGrants is what a pod's ResourceClaims give each of its containers. The kubelet
// lists more: all of a claim's devices for each container that uses any of them,
// and those with admin access, which are only monitored.
type DRAGrants struct {
	PodUID string
	// Devices holds device names ("gpu-0") by container. A container that gets none
	// has an empty list, and one whose claims could not all be read has no entry.
	Devices map[string][]string
}

func (DRAGrants) observation() {}

// PodGone says that a pod was deleted.
type PodGone struct {
	UID string
}

// PodList names every pod of the node. Any other was deleted unseen.
type PodList struct {
	UIDs map[string]bool
}

// An Owner is the workload that a pod belongs to. It is empty for a bare pod.
type Owner struct {
	APIVersion, Kind, Name, UID string
	// Deployment names the Deployment behind a ReplicaSet.
	Deployment string
}

func (o Owner) String() string {
	switch {
	case o.Deployment != "":
		return "Deployment/" + o.Deployment
	case o.Kind == "":
		return ""
	default:
		return o.Kind + "/" + o.Name
	}
}

// A Container is one of a pod's containers, init containers included.
type Container struct {
	Name string
	// Runs holds the previous and the current run, as far as there are any.
	Runs []Run
	// ProbeWithin is how soon the kubelet should have run gpuwitness-probe in it a
	// few times. It is zero if it has no such probe, or is not being probed now.
	ProbeWithin time.Duration
}

// A Run is one start of one container. Its times are whole seconds.
type Run struct {
	ContainerID string
	Started     time.Time
	Finished    time.Time // zero while it runs
}

// Node is what the API server says of this node.
type Node struct {
	Scheduling Scheduling
	// MPS says that the device plugin shares this node's GPUs through MPS.
	MPS bool
	// PausedBy is the label, as "key=value", by which the GPU Operator or a repair asks that
	// nothing hold the driver. It is empty if there is none.
	PausedBy string
}
