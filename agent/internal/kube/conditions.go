package kube

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

const (
	// These bound a flapping GPU, and a quarrel with another writer.
	conditionBurst  = 10
	conditionPeriod = 5 * time.Second
	// pluginMemory is how long a plugin that was down counts as down once its state
	// is unknown. That outlasts a restart, but not a node's move to DRA.
	pluginMemory = 15 * time.Minute

	reasonNoFailure = "NoGPUFailure"
)

// A RepairCondition is a copy of GPUProblem under the name that a node repairer
// knows. The zero value is none.
type RepairCondition struct {
	Type corev1.NodeConditionType
	// BadIsTrue says which status calls for a repair.
	BadIsTrue bool
}

// ParseRepairCondition reads TYPE=STATUS, where STATUS is the bad one.
func ParseRepairCondition(text string) (RepairCondition, error) {
	if text = strings.TrimSpace(text); text == "" {
		return RepairCondition{}, nil
	}
	name, status, _ := strings.Cut(text, "=")
	name, status = strings.TrimSpace(name), strings.ToLower(strings.TrimSpace(status))
	if status != "true" && status != "false" || len(validation.IsQualifiedName(name)) > 0 {
		return RepairCondition{}, fmt.Errorf("%q is not TYPE=True or TYPE=False: give the condition as it reads on a broken node, such as AcceleratedHardwareReady=False", text)
	}
	for _, taken := range [...]corev1.NodeConditionType{
		corev1.NodeReady, corev1.NodeMemoryPressure, corev1.NodeDiskPressure, corev1.NodePIDPressure, corev1.NodeNetworkUnavailable,
		api.NodeGPUProblem, api.NodePluginProblem,
	} {
		if strings.EqualFold(name, string(taken)) {
			return RepairCondition{}, fmt.Errorf("%s is already written by Kubernetes or by the agent: choose another type, such as AcceleratedHardwareReady=False", taken)
		}
	}
	return RepairCondition{corev1.NodeConditionType(name), status == "true"}, nil
}

// NodeConditions makes the node's conditions match the latest snapshot. It
// remembers nothing of what it wrote, and compares with what the watch shows.
type NodeConditions struct {
	client  *Client
	repair  RepairCondition
	log     *slog.Logger
	limiter *rate.Limiter
	retry   Retry

	pluginKnownAt time.Time
}

// NewNodeConditions returns a writer of the node's conditions.
func NewNodeConditions(client *Client, repair RepairCondition, log *slog.Logger) *NodeConditions {
	return &NodeConditions{
		client: client, repair: repair, log: log, pluginKnownAt: time.Now(),
		limiter: rate.NewLimiter(rate.Every(conditionPeriod), conditionBurst),
	}
}

// Write patches the conditions that differ, and returns when to look again.
func (w *NodeConditions) Write(ctx context.Context, snapshot *model.Snapshot) time.Time {
	now, node := time.Now(), w.client.Node()
	if snapshot.Plugin.State != model.PluginUnknown {
		w.pluginKnownAt = now
	}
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
	if err := w.client.patchNodeConditions(ctx, changes); err != nil {
		if w.retry.Failures == 0 && ctx.Err() == nil {
			w.log.Warn("cannot write the node's conditions; the agent needs patch on nodes/status", "error", err)
		}
		w.retry.Failed(err, longestRetry)
		return w.retry.NotBefore
	}
	w.retry = Retry{}
	return time.Time{}
}

// A finding is what a condition ought to say.
type finding struct {
	isBad bool
	// isSure is false for good news that may be mere ignorance.
	isSure          bool
	reason, message string
}

func gpuFinding(snapshot *model.Snapshot) finding {
	if failed := snapshot.FailedGPUs(); len(failed) > 0 {
		return finding{true, true, api.ReasonFailed, model.ExplainFailures(failed)}
	}
	return finding{false, snapshot.RulesOutFailure(), reasonNoFailure, "No GPU is known to have failed."}
}

func pluginFinding(plugin model.Plugin, unknownFor time.Duration) finding {
	if plugin.State == model.PluginDown {
		return finding{true, true, cmp.Or(plugin.Cause, "DevicePluginDown"), plugin.Explain()}
	}
	isSure := plugin.State == model.PluginRegistered || unknownFor > pluginMemory
	return finding{false, isSure, "NoDevicePluginProblem", "No problem with the device plugin is known."}
}

func (w *NodeConditions) changes(snapshot *model.Snapshot, shown []corev1.NodeCondition, now time.Time) (changes []corev1.NodeCondition) {
	consider := func(name corev1.NodeConditionType, badIsTrue bool, found finding) {
		next := corev1.NodeCondition{
			Type: name, Status: corev1.ConditionFalse, Reason: found.reason, Message: plain.Cut(found.message, longestMessage),
			LastHeartbeatTime: metav1.NewTime(now), LastTransitionTime: metav1.NewTime(now),
		}
		if found.isBad == badIsTrue {
			next.Status = corev1.ConditionTrue
		}
		if i := slices.IndexFunc(shown, func(c corev1.NodeCondition) bool { return c.Type == name }); i >= 0 {
			old := shown[i]
			isSame := old.Status == next.Status && old.Reason == next.Reason && old.Message == next.Message
			// A repair condition may have a second writer, whose bad news is not ours to take back.
			isForeign := name == w.repair.Type && old.Reason != api.ReasonFailed && old.Reason != reasonNoFailure
			if isSame || !found.isSure || isForeign && (!found.isBad || old.Status == next.Status) {
				return
			}
			if old.Status == next.Status {
				next.LastTransitionTime = old.LastTransitionTime // repairers time their wait from it
			}
		}
		changes = append(changes, next)
	}
	gpus := gpuFinding(snapshot)
	consider(api.NodeGPUProblem, true, gpus)
	consider(api.NodePluginProblem, true, pluginFinding(snapshot.Plugin, now.Sub(w.pluginKnownAt)))
	if w.repair.Type != "" {
		consider(w.repair.Type, w.repair.BadIsTrue, gpus)
	}
	return changes
}

// A conditionPatch merges by type, and so leaves the conditions of others alone.
type conditionPatch[Condition corev1.NodeCondition | corev1.PodCondition] struct {
	Metadata struct {
		// UID makes the API server refuse a namesake.
		UID types.UID `json:"uid,omitempty"`
	} `json:"metadata"`
	Status struct {
		Conditions []Condition `json:"conditions"`
	} `json:"status"`
}

func (c *Client) patchNodeConditions(ctx context.Context, conditions []corev1.NodeCondition) error {
	var patch conditionPatch[corev1.NodeCondition]
	patch.Status.Conditions = conditions
	body, err := json.Marshal(patch)
	if err != nil {
		return err
	}
	return c.patchNode(ctx, types.StrategicMergePatchType, body, "status")
}

func (c *Client) patchNode(ctx context.Context, kind types.PatchType, patch []byte, subresource ...string) error {
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	var node corev1.Node
	err := c.rest.Patch(kind).Resource("nodes").Name(c.node).SubResource(subresource...).Body(patch).MaxRetries(0).Do(ctx).Into(&node)
	if err == nil {
		c.seen.wroteNode(&node)
	}
	return err
}
