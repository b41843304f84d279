package fleet

import (
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// mostNames is how many names a sentence has room for.
const mostNames = 3

func nameOf(gpu api.GPU) model.GPUName {
	name := cluster.NameOfGPU(gpu.UUID, gpu.Index)
	name.PCI = model.PCI(gpu.PCI)
	return name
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
