package conditions

import (
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// repeatWindow is well past a Job's longest back-off and a slow start.
const repeatWindow = time.Hour

// IsRepeat reports whether a gang's pod was last hit on a GPU that had just cost its
// job an earlier pod. Were that free too, the job could return there for ever.
func IsRepeat(snapshot *model.Snapshot, pods map[string]watch.Pod, pod watch.Pod) bool {
	if pod.Policy.OnFault != api.OnFaultRestartGang || pod.Owner.Name == "" || pod.IsMarked {
		return false
	}
	isItself := func(hit model.Involvement) bool { return hit.UID == pod.UID && hit.Role == model.Victim }
	// By name, since a JobSet makes its Jobs anew.
	isForerunner := func(hit model.Involvement) bool {
		other, isHere := pods[hit.UID]
		isSameJob := hit.Namespace == pod.Namespace && hit.Owner.Kind == pod.Owner.Kind && hit.Owner.Name == pod.Owner.Name
		return hit.Role == model.Victim && hit.UID != pod.UID && isSameJob && (!isHere || other.IsEnding)
	}
	var latest *model.Incident
	for _, incident := range snapshot.Incidents {
		if !incident.Drill && slices.ContainsFunc(incident.Containers, isItself) && (latest == nil || incident.Serial > latest.Serial) {
			latest = incident
		}
	}
	if latest == nil {
		return false
	}
	return slices.ContainsFunc(snapshot.Incidents, func(earlier *model.Incident) bool {
		if earlier.Drill || earlier.GPU.PCI != latest.GPU.PCI || earlier.Serial > latest.Serial || latest.First.Sub(earlier.Last) > repeatWindow {
			return false
		}
		before := earlier.Containers
		if i := slices.IndexFunc(before, isItself); i >= 0 {
			before = before[:i]
		}
		return slices.ContainsFunc(before, isForerunner)
	})
}
