package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

const podsPerNode = 4

// plugin times the kubectl plugin on a large cluster in which every GPU is taken,
// one node has a problem, and one more pod waits.
func (b *bench) plugin(ctx context.Context) error {
	if b.cluster == nil {
		return nil
	}
	if err := b.renewCluster(ctx, false); err != nil {
		return err
	}
	log.Printf("  storing %d Nodes and %d Pods", b.nodes, b.nodes*podsPerNode)
	waiting := b.cluster.templates.pendingPod(b.nodes)
	var objects []storable
	for n := range b.nodes {
		objects = append(objects, b.cluster.templates.fullNode(n, n == b.nodes-1)...)
	}
	if err := b.cluster.store(ctx, append(objects, waiting)); err != nil {
		return err
	}
	if err := b.cluster.awaitCached(ctx, waiting.Name); err != nil {
		return err
	}
	pause(ctx, 4*b.settle) // the API server is still busy with what it has taken in

	scale := fmt.Sprintf("%s Nodes and %s Pods", number(float64(b.nodes)), number(float64(b.nodes*podsPerNode)))
	var failures []error
	for _, command := range [...]struct {
		args []string
		says string
	}{
		{[]string{"status"}, fullNodeName(b.nodes - 1)},
		{[]string{"why", waiting.Name}, simnode.GPUResource},
	} {
		took, rss, err := b.timePlugin(ctx, command.args, command.says)
		name := "`kubectl gpuwitness " + command.args[0] + "`"
		b.report.add(
			row{name + ", " + scale, duration, took[witness], release.name, took[release], target{ratioAtMost: 0.5}},
			row{name + ", peak RSS", byteSize, rss[witness], release.name, rss[release], target{atMost: new(250.0 * mebibyte)}},
		)
		failures = append(failures, err)
	}
	return errors.Join(failures...)
}

// timePlugin has our plugin and the release's take turns.
func (b *bench) timePlugin(ctx context.Context, args []string, says string) (took, rss map[*program]figure, err error) {
	const name = "kubectl-gpuwitness"
	paths := map[*program]string{witness: b.built(name), release: b.released(name)}
	took, rss = map[*program]figure{}, map[*program]figure{}
	for round := range b.rounds {
		log.Printf("  round %d: %s", round+1, strings.Join(args, " "))
		for _, p := range [...]*program{witness, release} {
			if paths[p] == "" {
				continue
			}
			run, err := b.weighed(ctx, slices.Concat([]string{paths[p]}, args, []string{"--kubeconfig=" + b.cluster.adminConfig})...)
			if err == nil && !bytes.Contains(run.output, []byte(says)) {
				err = fmt.Errorf("%s of %s does not name %s: %.1000s", args[0], p.name, says, run.output)
			}
			if err != nil {
				return nil, nil, err
			}
			took[p], rss[p] = took[p].with(run.seconds), rss[p].with(run.peakRSS)
		}
	}
	return took, rss, nil
}

func fullNodeName(n int) string { return fmt.Sprintf("full-%04d", n) }

// fullNode returns a Node with the agent's conditions, and Pods that hold all its GPUs.
func (t *templates) fullNode(n int, hasProblem bool) []storable {
	node := t.newNode(fullNodeName(n))
	problem := corev1.NodeCondition{Type: api.NodeGPUProblem, Status: corev1.ConditionFalse}
	if hasProblem {
		problem.Status, problem.Reason, problem.Message = corev1.ConditionTrue, api.ReasonFailed, "GPU 0 has failed."
	}
	node.Status.Conditions = append(node.Status.Conditions, problem, corev1.NodeCondition{Type: api.NodePluginProblem, Status: corev1.ConditionFalse})
	objects := []storable{node}
	for number := range podsPerNode {
		pod := t.newPod(node.Name, number, true)
		share, resources := *resource.NewQuantity(gpusPerNode/podsPerNode, resource.DecimalSI), pod.Spec.Containers[0].Resources
		resources.Limits[simnode.GPUResource], resources.Requests[simnode.GPUResource] = share, share
		objects = append(objects, pod)
	}
	return objects
}

// pendingPod has the condition that a scheduler would give it.
func (t *templates) pendingPod(nodes int) *corev1.Pod {
	pod := t.newPod("waiting", 0, true)
	pod.Spec.NodeName = ""
	pod.Status = corev1.PodStatus{Phase: corev1.PodPending, Conditions: []corev1.PodCondition{{
		Type: corev1.PodScheduled, Status: corev1.ConditionFalse, Reason: corev1.PodReasonUnschedulable, LastTransitionTime: pod.CreationTimestamp,
		Message: fmt.Sprintf("0/%[1]d nodes are available: %[1]d Insufficient %[2]s. "+
			"preemption: 0/%[1]d nodes are available: %[1]d No preemption victims found for incoming pod.", nodes, simnode.GPUResource),
	}}}
	return pod
}
