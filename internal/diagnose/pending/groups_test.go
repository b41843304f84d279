package pending

import (
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

// kueueWorkload has the QuotaReserved condition that Kueue's workload controller and flavor assigner write.
func kueueWorkload(owner, message string) string {
	return fmt.Sprintf(`{apiVersion: kueue.x-k8s.io/v1beta2, kind: Workload, metadata: {name: w, namespace: ml, ownerReferences: [{kind: %s, name: train}]},
 spec: {queueName: team}, status: {conditions: [{type: QuotaReserved, status: "False", reason: Pending, message: %q}]}}`, owner, message)
}

func TestKueueIsAskedWhyItHoldsAPodOrAJob(t *testing.T) {
	const flavors = "couldn't assign flavors to pod set main: "
	job := []corev1.ObjectReference{{Kind: "Job", Namespace: "ml", Name: "train"}}
	for message, want := range map[string]string{
		flavors + "insufficient unused quota for nvidia.com/gpu in flavor h100, 3 more needed":                 "scheduler queue-quota|waits for quota in the queue team|3 more needed",
		flavors + "insufficient quota for nvidia.com/gpu in flavor h100, request > maximum capacity (32 > 16)": "scheduler queue-quota|Waiting will not help",
		flavors + "resource rdma/ib unavailable in ClusterQueue":                                               "scheduler queue-unusable",
		flavors + "flavor spot doesn't match node affinity":                                                    "scheduler queue-waiting|node affinity",
		"LocalQueue team doesn't exist":                                                                        "scheduler queue-unusable|workloads.kueue.x-k8s.io/w",
		"ClusterQueue research is inactive":                                                                    "scheduler queue-unusable",
	} {
		gated := wait{spec: "schedulingGates: [{name: kueue.x-k8s.io/admission}]", objects: []string{kueueWorkload("Pod", message)}}
		wantFirst(t, gated.explain(t, everyPod).Findings, want)
		wantFirst(t, Queued(job, load(t, kueueWorkload("Job", message))), want)
		if found := Queued(job, load(t, kueueWorkload("RayJob", message))); len(found) > 0 {
			t.Errorf("a Job is given another's Workload: %+v", found)
		}
	}
	byEvents := load(t, event("Job", "train", "CreatedWorkload", "Created Workload: ml/w"), event("Workload", "w", "Pending", flavors+"insufficient unused quota for cpu"))
	wantFirst(t, Queued(job, byEvents), "scheduler queue-quota")
}

// The messages have the shapes of Volcano's gang and proportion plugins, of KAI's status updater, and of the coscheduling plugin.
func TestABatchSchedulersRefusalLeadsToThePodGroupAndItsQueue(t *testing.T) {
	const (
		inVolcano, inKAI = "annotations: {scheduling.k8s.io/group-name: g}", "annotations: {pod-group-name: g}"
		notReady         = "pod group is not ready, 4 Pending, 4 minAvailable; Pending: 4 Unschedulable"
	)
	volcano := func(status string) string {
		return "{apiVersion: scheduling.volcano.sh/v1beta1, kind: PodGroup, metadata: {name: g, namespace: ml}, spec: {queue: team}, status: {" + status + "}}"
	}
	kai := func(reason, message string) string {
		return fmt.Sprintf(`{apiVersion: scheduling.run.ai/v2alpha2, kind: PodGroup, metadata: {name: g, namespace: ml}, spec: {queue: team},
 status: {schedulingConditions: [{type: UnschedulableOnNodePool, status: "True", reason: %s, message: %q}]}}`, reason, message)
	}
	a, noQuota := node("a", "4"), event("PodGroup", "g", "Unschedulable", "queue resource quota insufficient: insufficient nvidia.com/gpu")
	waits := []wait{
		{name: "Volcano's quota", meta: inVolcano, said: notReady, objects: []string{a, volcano("phase: Pending"), noQuota}, want: "scheduler queue-quota|queues.scheduling.volcano.sh/team|!scheduler-refused"},
		{name: "by its Event alone", meta: inVolcano, said: notReady, objects: []string{noQuota}, want: "scheduler queue-quota"},
		{name: "not once it is in the queue", meta: inVolcano, said: notReady, objects: []string{a, volcano("phase: Inqueue"), noQuota}, want: "scheduler gang-waiting|alone would fit on a|!quota insufficient"},
		{name: "a peer does not fit", meta: inVolcano, said: "Pod ml/train can possibly be assigned to a, once minAvailable is satisfied", objects: []string{a}, want: "scheduler gang-waiting"},
		{name: "this pod does not", meta: inVolcano, said: notReady, objects: []string{node("a", "1"), running("big", "a", gpus(1))}, want: "scheduler gpus-in-use|gang-waiting"},
		{
			name: "too few pods", meta: inVolcano, said: notReady, want: "scheduler gang-incomplete|minMember",
			objects: []string{a, volcano(`conditions: [{type: Unschedulable, status: "True", message: "Not enough valid tasks for gang-scheduling, valid: 2, min: 4"}]`)},
		},
		{name: "KAI's quota", meta: inKAI, said: "Unable to schedule pod", objects: []string{a, kai("OverLimit", "team quota has reached the allowable limit of GPUs.")}, want: "scheduler queue-quota|queues.scheduling.run.ai/team"},
		{name: "KAI's queue", meta: inKAI, objects: []string{a, kai("QueueDoesNotExist", "Queue 'team' does not exist")}, want: "scheduler queue-unusable|!scheduler-silent"},
		{name: "by KAI's Event on the pod", objects: []string{event("Pod", "train", "Unschedulable", "Non-preemptible workload is over quota.")}, want: "scheduler queue-quota"},
		{name: "KAI's gang", meta: inKAI, said: "Resources were found for 3 pods while 4 are required for gang scheduling.", want: "scheduler gang-waiting"},
		{name: "words that are not known", meta: inKAI, said: "something new", want: "scheduler scheduler-refused|podgroups.scheduling.run.ai/g"},
		{name: "coscheduling", meta: "labels: {scheduling.x-k8s.io/pod-group: g}", said: "0/3 nodes are available: pre-filter pod train cannot find enough sibling pods, current pods number: 1, minMember of group: 2.", want: "scheduler gang-incomplete"},
	}
	for i := range waits {
		waits[i].spec = gpus(1) + ", schedulerName: batch"
	}
	wantEach(t, everyPod, waits)
}

func TestTheAgentsTaintsAreKnownUnderEitherKey(t *testing.T) {
	const portDown = `conditions: [{type: GPUNetworkProblem, status: "True", message: mlx5_1 is down.}]`
	for i := range api.FailedTaints {
		wantEach(t, everyPod, []wait{
			{name: "failed", said: anyTaint, objects: []string{node("a", "4", taint(api.FailedTaints[i]))}, want: "hardware gpu-failed|!patch"},
			{name: "degraded", said: anyTaint, objects: []string{node("a", "4", taint(api.DegradedTaints[i]))}, want: "hardware node-degraded|why node/a|!patch"},
			{name: "for a port", said: anyTaint, objects: []string{node("a", "4", taint(api.DegradedTaints[i]), portDown)}, want: "network node-degraded|mlx5_1"},
			{name: "in the message", said: "1 node(s) had untolerated taint {" + api.DegradedTaints[i] + ": }", want: "hardware node-degraded"},
		})
	}
}

func TestWhatTheSchedulerBlamesIsNotRuledOut(t *testing.T) {
	wantEach(t, everyPod, []wait{
		{name: "its profile", said: "1 node(s) didn't match scheduler-enforced node affinity", objects: []string{node("a", "4")}, want: "scheduler selector-mismatch"},
	})
}
