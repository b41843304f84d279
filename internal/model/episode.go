package model

import (
	"slices"
	"time"
)

// An Episode is one problem of the hardware or the network from its start to its end,
// with the containers that it touched. It is kept after the problem has ended.
type Episode struct {
	Problem
	Until time.Time // zero while it lasts
	// GPU is the subject's whole name, if the subject is a GPU.
	GPU   GPUName
	Board Board
	// NIC is the subject's address, if the subject is a NIC.
	NIC        PCIFunction
	Containers []Touched
}

// Touched is a container that held a GPU or a NIC, or had the NIC open, while it had a problem.
type Touched struct {
	ContainerRef
	Owner Owner
	// IsGone says that its pod has been deleted or has finished since.
	IsGone bool
}

// Lasts reports whether the problem is still there, or the GPU that it failed is still failed.
func (e Episode) Lasts() bool { return e.Until.IsZero() }

// IsContinuedBy reports whether next is the same problem later on. Its subject may have gained a UUID, or another name.
func (e Episode) IsContinuedBy(next Episode) bool {
	isSameDevice := e.GPU.PCI != "" && e.GPU.PCI == next.GPU.PCI || e.NIC != "" && e.NIC == next.NIC
	return e.Code == next.Code && e.Since.Equal(next.Since) && (e.Subject == next.Subject || isSameDevice)
}

// Touches reports whether it touched a pod. An empty namespace or name matches all.
func (e Episode) Touches(namespace, pod string) bool {
	return slices.ContainsFunc(e.Containers, func(c Touched) bool {
		return (namespace == "" || c.Namespace == namespace) && (pod == "" || c.Pod == pod)
	})
}
