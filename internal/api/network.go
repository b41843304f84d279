package api

import (
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// AnnotationProblem is on each GPUNetworkDown, GPUNetworkDegraded and GPUNetworkRecovered Event. It
// holds the Episode as JSON. On a Pod, it names only that pod's containers.
const AnnotationProblem = "gpuwitness.io/problem"

// A NIC is an RDMA device that jobs may use. Its states are those of a GPU.
type NIC struct {
	Name    string   `json:"name"`
	PCI     string   `json:"pci"` // with the function; empty for a device in software
	State   string   `json:"state"`
	Reasons []string `json:"reasons"`
	// Unused says that none of its ports has ever been seen up.
	Unused bool   `json:"unused,omitempty"`
	Ports  []Port `json:"ports"`
	// Holders were given it. While it has a problem, those that have it open are listed too.
	Holders []Container `json:"holders"`
}

// A Port is one of a NIC's ports, as last read.
type Port struct {
	Number        int      `json:"number"`
	State         string   `json:"state"`
	PhysicalState string   `json:"physicalState,omitempty"`
	LinkLayer     string   `json:"linkLayer,omitempty"`
	Gbps          *float64 `json:"gbps,omitempty"`
}

// An Episode is a problem of the hardware or the network, which may have ended.
type Episode struct {
	Problem
	Until    time.Time `json:"until,omitzero"` // left out while it lasts
	GPUIndex *int      `json:"gpuIndex,omitempty"`
	PCI      string    `json:"pci,omitempty"`
	// Containers held the GPU or the NIC, or had the NIC open, at some time while it lasted.
	Containers []Container `json:"containers"`
}

func nicOf(nic model.NIC, audience Audience) NIC {
	answer := NIC{
		Name: nic.Name, PCI: string(nic.PCI), State: nic.State.String(), Reasons: append([]string{}, nic.Reasons...),
		Unused: nic.IsUnused, Ports: []Port{}, Holders: []Container{},
	}
	for _, port := range nic.Ports {
		answer.Ports = append(answer.Ports, Port{port.Number, port.State, port.Physical, port.LinkLayer, port.Gbps.Pointer()})
	}
	for _, holder := range nic.Holders {
		answer.Holders = append(answer.Holders, containerOf(holder, model.Owner{}, audience))
	}
	return answer
}

// EpisodeOf returns an episode as /incidents shows it.
func EpisodeOf(episode model.Episode, audience Audience) Episode {
	answer := Episode{
		Problem: problemOf(episode.Problem, audience), Until: timestamp(episode.Until),
		GPUIndex: episode.GPU.Index.Pointer(), PCI: string(episode.GPU.PCI), Containers: []Container{},
	}
	if episode.NIC != "" {
		answer.PCI = string(episode.NIC)
	}
	for _, touched := range episode.Containers {
		answer.Containers = append(answer.Containers, containerOf(touched.ContainerRef, touched.Owner, audience))
	}
	return answer
}
