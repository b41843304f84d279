package main

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	typedv1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

const gangPeers = 256

// gang times a hardware fault's way from the log to the deadline of the last peer. It goes through
// the agent, the controller and the manifest's admission policies. The peers' nodes have no kubelet.
func (b *bench) gang(ctx context.Context) error {
	if b.cluster == nil {
		return nil
	}
	if err := b.renewCluster(ctx, false); err != nil {
		return err
	}
	const perNode = 100
	otherPods := 4 * b.nodes / perNode * perNode // as many as plugin has; they ask for nothing
	for n := range otherPods / perNode {
		if err := b.cluster.addNode(ctx, fmt.Sprint("other-", n), size{pods: perNode}); err != nil {
			return err
		}
	}
	controller, err := b.startController(ctx)
	if err != nil {
		return err
	}
	defer controller.end(syscall.SIGKILL)
	var took figure
	for range b.rounds {
		seconds, err := b.timeGang(ctx)
		if err != nil {
			return err
		}
		took = took.with(seconds)
	}
	used, err := controller.usage()
	if err != nil {
		return err
	}
	b.report.add(
		row{measure: fmt.Sprintf("Log line to the last of %d peers told to stop", gangPeers), unit: duration, ours: took, target: target{atMost: new(5.0)}},
		row{measure: fmt.Sprintf("Controller's peak memory, with %d other pods", otherPods), unit: byteSize, ours: figure{}.with(used.peak)},
	)
	return nil
}

// startController gives it its own account, and waits until it has seen all pods.
func (b *bench) startController(ctx context.Context) (*process, error) {
	c := b.cluster
	if err := c.apply(ctx, filepath.Join(filepath.Dir(b.manifest), "controller.yaml")); err != nil {
		return nil, err
	}
	started, err := c.runController(ctx, b.built(controllerName))
	if err != nil {
		return nil, err
	}
	err = started.await(ctx, 100*time.Millisecond, func() error {
		if text, err := os.ReadFile(started.log); err != nil || !strings.Contains(string(text), "watching for gangs") {
			return fmt.Errorf("the controller has not listed the pods: %s", text)
		}
		return nil
	})
	if err != nil {
		started.end(syscall.SIGKILL)
	}
	return started, err
}

func (b *bench) timeGang(ctx context.Context) (seconds float64, err error) {
	r, err := b.newRig(ctx, usualSize)
	if err != nil {
		return 0, err
	}
	defer r.close()
	if err := b.cluster.addGang(ctx, r.name); err != nil {
		return 0, err
	}
	err = b.runOn(ctx, witness, r, func(*instance) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		ranks, err := b.cluster.followJob(ctx, r.name)
		if err != nil {
			return err
		}
		if err := awaitRanks(ctx, ranks, func(*corev1.Pod) bool { return true }); err != nil {
			return err
		}
		pause(ctx, b.settle)
		logged := time.Now()
		if err := r.feed.write(ctx, r.feed.record(r.hardwareFault(0))); err != nil {
			return err
		}
		err = awaitRanks(ctx, ranks, isEndedForFree)
		seconds = time.Since(logged).Seconds()
		return err
	})
	return seconds, err
}

// followJob keeps a Job's pods until ctx ends. A plain watch would be cut off in a burst of changes.
func (c *cluster) followJob(ctx context.Context, name string) (cache.Store, error) {
	config, err := clientcmd.BuildConfigFromFlags("", c.adminConfig)
	if err != nil {
		return nil, err
	}
	config.ContentType = runtime.ContentTypeProtobuf
	core, err := typedv1.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	source := cache.NewFilteredListWatchFromClient(core.RESTClient(), "pods", podNamespace, func(options *metav1.ListOptions) {
		options.LabelSelector = batchv1.JobNameLabel + "=" + name
	})
	store := cache.NewStore(cache.MetaNamespaceKeyFunc)
	go cache.NewReflector(source, &corev1.Pod{}, store, 0).RunWithContext(ctx)
	return store, nil
}

func isEndedForFree(pod *corev1.Pod) bool {
	isFree := func(c corev1.PodCondition) bool { return c.Type == api.PodGPUFault }
	return pod.Spec.ActiveDeadlineSeconds != nil && slices.ContainsFunc(pod.Status.Conditions, isFree)
}

func awaitRanks(ctx context.Context, ranks cache.Store, passes func(*corev1.Pod) bool) error {
	return poll(ctx, 10*time.Millisecond, func() error {
		passed := 0
		for _, object := range ranks.List() {
			if pod, ok := object.(*corev1.Pod); ok && passes(pod) {
				passed++
			}
		}
		if passed <= gangPeers {
			return fmt.Errorf("only %d of the gang's pods have got there", passed)
		}
		return nil
	})
}

// addGang makes the holder of a node's first GPU rank 0 of a Job, whose other ranks have a node each.
func (c *cluster) addGang(ctx context.Context, node string) error {
	job, err := callFor[batchv1.Job](ctx, c, http.MethodPost, "/apis/batch/v1/namespaces/"+podNamespace+"/jobs", fmt.Appendf(nil,
		`{apiVersion: batch/v1, kind: Job, metadata: {name: %s}, spec: {completionMode: Indexed, completions: %d, parallelism: %[2]d,
		  template: {spec: {restartPolicy: Never, containers: [{name: main, image: trainer}]}}}}`, node, gangPeers+1))
	if err != nil {
		return err
	}
	for rank := range gangPeers + 1 {
		on := node
		if rank > 0 {
			on = fmt.Sprint(node, "-peer-", rank)
		}
		pod := c.templates.newPod(on, 0, true)
		pod.OwnerReferences = []metav1.OwnerReference{*metav1.NewControllerRef(&job, batchv1.SchemeGroupVersion.WithKind("Job"))}
		maps.Copy(pod.Labels, job.Spec.Template.Labels)
		pod.Labels[batchv1.JobCompletionIndexAnnotation] = strconv.Itoa(rank)
		pod.Annotations[batchv1.JobCompletionIndexAnnotation] = strconv.Itoa(rank)
		pod.Annotations[api.KeyOnFault], pod.Spec.RestartPolicy = string(api.OnFaultRestartGang), corev1.RestartPolicyNever
		if err := c.store(ctx, []storable{pod}); err != nil {
			return err
		}
	}
	return nil
}
