package fleet

import (
	"slices"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// mostNames is how many names a sentence has room for.
const mostNames = 3

func nameOf(gpu api.GPU) model.GPUName {
	return model.GPUName{UUID: gpu.UUID, PCI: model.PCI(gpu.PCI), Index: optional(gpu.Index)}
}

func gpuOf(incident *api.Incident) model.GPUName {
	name := model.GPUName{PCI: model.PCI(incident.PCI), Index: optional(incident.GPUIndex), Switch: incident.Switch}
	if strings.HasPrefix(incident.GPU, "GPU-") {
		name.UUID = incident.GPU
	}
	return name
}

func optional(index *int) model.Optional[int] {
	if index == nil {
		return model.Optional[int]{}
	}
	return model.Some(*index)
}

// actionNamed returns NoAction for the name of none.
func actionNamed(name string) model.Action {
	for action := model.ReplaceGPU; action > model.NoAction; action-- {
		if action.String() == name {
			return action
		}
	}
	return model.NoAction
}

// holdersOf names each pod once.
func holdersOf(gpus ...api.GPU) (pods []string) {
	for _, gpu := range gpus {
		for _, holder := range gpu.Holders {
			if holder.Pod != "" {
				pods = append(pods, holder.Namespace+"/"+holder.Pod)
			}
		}
	}
	slices.Sort(pods)
	return slices.Compact(pods)
}
