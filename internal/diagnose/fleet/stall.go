package fleet

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
)

const (
	controllerKey, controllerName = "app.kubernetes.io/name", "gpuwitness-controller"
	controllerLabel               = controllerKey + "=" + controllerName
)

// A Stall says that the controller does no work.
type Stall struct {
	Summary string   `json:"summary"`
	Fix     []string `json:"fix"`
}

// stallOf returns nil for a controller that works, and for none where nothing needs one.
// It trusts pods only if they are all there, and only in a namespace of the agents.
func stallOf(objects *cluster.Objects, agents map[string]cluster.Agent, repairs []Repair, now time.Time) *Stall {
	const cost = " Agents go on, but no repair does."
	namespaces := map[string]bool{cluster.UsualNamespace: true}
	for _, agent := range agents {
		namespaces[agent.Pod.Namespace] = true
	}
	var pods []*corev1.Pod
	for i := range objects.Pods {
		if pod := &objects.Pods[i]; namespaces[pod.Namespace] && pod.Labels[controllerKey] == controllerName {
			pods = append(pods, pod)
		}
	}
	isUp := func(pod *corev1.Pod) bool {
		return capacity.IsReady(pod) || now.Sub(pod.CreationTimestamp.Time) < startupGrace
	}
	// One that works calls a repair stuck at its deadline.
	isNeglected := func(r Repair) bool {
		const slack = 5 * time.Minute
		return !r.IsStuck && !r.IsPaused && !r.Deadline.IsZero() && now.Sub(r.Deadline) > slack
	}
	fix := []string{"# Set the chart's controller.enabled=true, or see why its Deployment has no pod:", "kubectl describe deployment -A -l " + controllerLabel}
	if len(pods) > 0 {
		fix = []string{logsOf(pods[0])}
	}
	switch knowsPods := !objects.CouldNotRead(cluster.Pods); {
	case knowsPods && len(pods) > 0 && !slices.ContainsFunc(pods, isUp):
		return &Stall{"No pod of it is ready." + cost, fix}
	case knowsPods && len(pods) == 0 && len(repairs) > 0:
		return &Stall{"It has no pod." + cost, fix}
	case slices.ContainsFunc(repairs, isNeglected):
		return &Stall{"A repair is past its deadline, and the controller has not noticed." + cost, fix}
	default:
		return nil
	}
}
