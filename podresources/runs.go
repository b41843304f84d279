package podresources

import (
	"github.com/prometheus/procfs"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// RunStarts returns, by container ID, the time by which each of a pod's running containers
// had begun, its pause container among them. That is the start of the oldest process, which
// is also what a probe goes by. It is empty for a pod whose processes a sandbox hides.
//
// It reads every process of the node, so it is for the rare time that this matters.
func RunStarts(procRoot, podUID string) map[string]model.Uptime {
	fs, err := procfs.NewFS(procRoot)
	if err != nil {
		return nil
	}
	procs, _ := fs.AllProcs() // none, if it cannot be listed
	starts := map[string]model.Uptime{}
	for _, proc := range procs {
		process := LookUp(procRoot, proc.PID)
		if process == nil || process.PodUID != podUID || process.ContainerID == "" {
			continue
		}
		by := process.Started + tick // /proc rounds down
		if known, ok := starts[process.ContainerID]; !ok || by < known {
			starts[process.ContainerID] = by
		}
	}
	return starts
}
