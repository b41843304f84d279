// Package conditions writes the node's conditions, and the condition of each pod that
// a fault hit through no fault of its own.
package conditions

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"time"

	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

const (
	// These bound the writes for a flapping GPU, or against another writer of the same condition.
	nodeBurst      = 10
	nodePeriod     = 5 * time.Second
	maxNodeBackoff = 16 * time.Second
	// unknownGrace is how long a problem's condition stays True once nothing is known
	// either way. That outlasts a restart, but not a node's move from a plugin to DRA.
	unknownGrace = 15 * time.Minute

	reasonNoFailure = "NoGPUFailure"
)

// A problemCondition is a node condition that checks name. A problem makes it True,
// and this says what it reads while there is none.
type problemCondition struct {
	name            corev1.NodeConditionType
	reason, message string
	// isWell tells good news from not having looked yet, as just after a start.
	isWell func(*model.Snapshot) bool
}

// problemConditions are on the node from the start. One that is missing here appears
// with its first problem.
var problemConditions = []problemCondition{{
	name: api.NodePluginProblem, reason: "NoDevicePluginProblem", message: "No problem with the device plugin is known.",
	isWell: func(snapshot *model.Snapshot) bool { return snapshot.Plugin.State == model.PluginRegistered },
}, {
	name: api.NodeGPUDegraded, reason: "NoGPUDegraded", message: "No GPU is known to be degraded.",
}, {
	name: api.NodeNetworkProblem, reason: "NoNetworkProblem", message: "No problem with an RDMA NIC is known.",
}}

// A NodeWriter makes the node's conditions match the latest snapshot. It remembers
// nothing of what it wrote, and compares with what the watch shows.
type NodeWriter struct {
	cluster *watch.Watcher
	repair  RepairCondition
	log     *slog.Logger
	limiter *rate.Limiter
	retry   kube.Retry

	conditions []problemCondition
	started    time.Time
	knownAt    map[corev1.NodeConditionType]time.Time // when each was last known to be good or bad
}

// NewNodeWriter returns a writer of the node's conditions.
func NewNodeWriter(cluster *watch.Watcher, repair RepairCondition, log *slog.Logger) *NodeWriter {
	return &NodeWriter{
		cluster: cluster, repair: repair, log: log, limiter: rate.NewLimiter(rate.Every(nodePeriod), nodeBurst),
		conditions: slices.Clone(problemConditions), started: time.Now(), knownAt: map[corev1.NodeConditionType]time.Time{},
	}
}

// Write patches the conditions that differ, and returns when to run again.
func (w *NodeWriter) Write(ctx context.Context, snapshot *model.Snapshot) time.Time {
	now, node := time.Now(), w.cluster.Node()
	if node == nil {
		return time.Time{}
	}
	changes := w.changes(snapshot, node.Status.Conditions, now)
	switch {
	case len(changes) == 0:
		return time.Time{}
	case !w.retry.IsDue():
		return w.retry.NotBefore
	case !w.limiter.Allow():
		return now.Add(time.Second)
	}
	var patch conditionPatch
	patch.Status.Conditions = changes
	if err := w.cluster.PatchNode(ctx, types.StrategicMergePatchType, patch, "status"); err != nil {
		if w.retry.Failures == 0 && ctx.Err() == nil {
			w.log.Warn("cannot write the node's conditions; the agent needs patch on nodes/status", "error", err)
		}
		w.retry.Failed(err, maxNodeBackoff)
		return w.retry.NotBefore
	}
	w.retry = kube.Retry{}
	return time.Time{}
}

// A desired is what a condition ought to say.
type desired struct {
	isBad bool
	// isSure is false for good news that may be mere ignorance.
	isSure          bool
	reason, message string
}

func gpuFailures(snapshot *model.Snapshot) desired {
	if failed := snapshot.FailedGPUs(); len(failed) > 0 {
		return desired{true, true, api.ReasonFailed, model.ExplainFailures(failed)}
	}
	return desired{false, snapshot.RulesOutFailure(), reasonNoFailure, "No GPU is known to have failed."}
}

// fromProblems goes by the gravest problem that names the condition.
func (w *NodeWriter) fromProblems(condition problemCondition, snapshot *model.Snapshot, now time.Time) desired {
	said := snapshot.Condition(string(condition.name))
	if said.Holds {
		w.knownAt[condition.name] = now
		return desired{true, true, said.Reason, said.Message}
	}
	isWell := said.IsSure && (condition.isWell == nil || condition.isWell(snapshot))
	if isWell {
		w.knownAt[condition.name] = now
	}
	isLongUnknown := now.Sub(cmp.Or(w.knownAt[condition.name], w.started)) > unknownGrace
	return desired{false, isWell || isLongUnknown, condition.reason, condition.message}
}

func (w *NodeWriter) addConditionsOf(problems []model.Problem) {
	for _, problem := range problems {
		name := corev1.NodeConditionType(problem.Condition)
		if name != "" && !slices.ContainsFunc(w.conditions, func(c problemCondition) bool { return c.name == name }) {
			w.conditions = append(w.conditions, problemCondition{name: name, reason: "NoProblem", message: "No problem is known."})
		}
	}
}

// changes returns the conditions that should replace, or join, the current ones.
func (w *NodeWriter) changes(snapshot *model.Snapshot, current []corev1.NodeCondition, now time.Time) (changes []corev1.NodeCondition) {
	consider := func(name corev1.NodeConditionType, badIsTrue bool, want desired) {
		next := corev1.NodeCondition{
			Type: name, Status: corev1.ConditionFalse, Reason: want.reason, Message: plain.Cut(want.message, kube.MaxMessage),
			LastHeartbeatTime: metav1.NewTime(now), LastTransitionTime: metav1.NewTime(now),
		}
		if want.isBad == badIsTrue {
			next.Status = corev1.ConditionTrue
		}
		if i := slices.IndexFunc(current, func(c corev1.NodeCondition) bool { return c.Type == name }); i >= 0 {
			old := current[i]
			isSame := old.Status == next.Status && old.Reason == next.Reason && old.Message == next.Message
			// A repair condition may have a second writer, which we overrule only to turn it bad.
			isForeign := name == w.repair.Type && old.Reason != api.ReasonFailed && old.Reason != reasonNoFailure
			turnsBad := want.isBad && old.Status != next.Status
			if isSame || !want.isSure || isForeign && !turnsBad {
				return
			}
			if old.Status == next.Status {
				next.LastTransitionTime = old.LastTransitionTime // repairers time their wait from it
			}
		}
		changes = append(changes, next)
	}
	gpus := gpuFailures(snapshot)
	consider(api.NodeGPUProblem, true, gpus)
	w.addConditionsOf(snapshot.Problems)
	for _, condition := range w.conditions {
		consider(condition.name, true, w.fromProblems(condition, snapshot, now))
	}
	if w.repair.Type != "" {
		consider(w.repair.Type, w.repair.BadIsTrue, gpus)
	}
	return changes
}

// A conditionPatch merges by type, and so leaves the conditions of others alone.
type conditionPatch struct {
	Status struct {
		Conditions []corev1.NodeCondition `json:"conditions"`
	} `json:"status"`
}
