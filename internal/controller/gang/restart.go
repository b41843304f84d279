package gang

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/fnv"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/retry"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

const (
	// parallelWrites is how many requests one gang has under way. More would crowd out the Lease's renewal on a slow server.
	parallelWrites = 16
	writeTimeout   = 15 * time.Second
	// ownersTime is what an owner gets to restart a gang, after the hit pod's grace period.
	// It needs that pod to end, and a process that hangs in the driver never does.
	ownersTime = time.Minute
	// signalLife is well past NCCL's timeout. A job that still runs by then has regrouped by itself.
	signalLife = 30 * time.Minute
)

// The reasons of the answer.
const (
	restarted   = "Restarted"
	leftToOwner = "LeftToOwner"
	noGang      = "NoGang"
	refused     = "Refused"
)

// An answer ends the work on a signal. As an error, it is one that no retry would change.
type answer struct{ reason, message string }

func (a answer) Error() string { return a.message }

// handle takes a signal as far as it can go now.
func (r *restarter) handle(ctx context.Context, hit *corev1.Pod, p *progress) error {
	if time.Now().Before(p.ownerHasUntil) {
		return nil
	}
	err := r.restart(ctx, hit, p)
	var a answer
	if !errors.As(err, &a) {
		return err
	}
	err = r.setConditions(ctx, hit, corev1.PodCondition{
		Type: api.PodGangRestart, Reason: a.reason, Message: a.message, LastProbeTime: metav1.NewTime(p.signal.written),
	})
	if p.isAnswered = err == nil; p.isAnswered {
		r.log.Info("gang", "namespace", hit.Namespace, "pod", hit.Name, "reason", a.reason, "detail", a.message)
	}
	return err
}

// restart returns the answer, or nil while the owner is given its time.
func (r *restarter) restart(ctx context.Context, hit *corev1.Pod, p *progress) error {
	s := p.signal
	switch {
	case s.fault.IsZero():
		return answer{refused, "The signal was not written as an agent writes it, or the pod's managedFields were removed."}
	case hit.Status.Phase == corev1.PodSucceeded:
		return answer{noGang, "The pod has succeeded."}
	case has(hit, api.PodGangPeer):
		return answer{restarted, "The gang was already being restarted for another pod's fault."}
	}
	if p.ownerHasUntil.IsZero() {
		now, err := r.serverTime(ctx, hit)
		if err != nil {
			return err
		}
		if now.Sub(s.written) > signalLife {
			return answer{refused, "The controller was away for too long, and the job may have recovered."}
		}
	}
	g, err := r.gangOf(ctx, hit, s.cause)
	if err != nil {
		return err
	}
	message := s.explain(hit, g.rankOf(hit))
	pods := s.reached(g, hit, r.podsIn(hit.Namespace), message)

	// Any rank's end can take the others with it, so all are marked before one is stopped.
	// The dead come first, since their Job is about to count them.
	isAlive := func(pod *corev1.Pod) bool { return !isFinished(pod) }
	dead, living := slices.DeleteFunc(slices.Clone(pods), isAlive), slices.DeleteFunc(slices.Clone(pods), isFinished)
	mark := func(pod *corev1.Pod) error { return r.setConditions(ctx, pod, s.marks(hit, pod, message)...) }
	_, deadErr := each(dead, mark)
	living, markErr := each(living, mark)

	isOwnersTurn := g.restartsItself && p.ownerHasUntil.IsZero()
	if isOwnersTurn {
		living = slices.DeleteFunc(living, func(pod *corev1.Pod) bool { return pod.UID != hit.UID || !g.awaitsFailure })
	}
	_, endErr := each(living, func(pod *corev1.Pod) error { return r.expire(ctx, pod) })
	if err := cmp.Or(deadErr, markErr, endErr); err != nil {
		return err
	}

	peers := slices.DeleteFunc(pods, func(pod *corev1.Pod) bool {
		earlier, wasTold := conditionOf(pod, api.PodGangPeer)
		return pod.UID == hit.UID || wasTold && earlier.Message != message
	})
	r.announce(ctx, g, hit, s, peers, message)
	if isOwnersTurn {
		grace := ptr.Deref(hit.Spec.TerminationGracePeriodSeconds, corev1.DefaultTerminationGracePeriodSeconds)
		p.ownerHasUntil = time.Now().Add(time.Duration(min(grace, 1<<31))*time.Second + ownersTime)
		return nil
	}
	return answer{restarted, fmt.Sprintf("The other pods of %s/%s were ended too.", g.owner.Kind, g.owner.Name)}
}

// serverTime reads the API server's clock, from the managed fields of a dry run.
func (r *restarter) serverTime(ctx context.Context, pod *corev1.Pod) (time.Time, error) {
	const manager = "gpuwitness-gang-clock"
	patch := fmt.Appendf(nil, `{"status":{"conditions":[{"type":%q,"status":"Unknown"}]}}`, api.PodGangRestart)
	options := metav1.PatchOptions{DryRun: []string{metav1.DryRunAll}, FieldManager: manager}
	rehearsed, err := r.core.Pods(pod.Namespace).Patch(ctx, pod.Name, types.StrategicMergePatchType, patch, options, "status")
	if err != nil {
		return time.Time{}, err
	}
	return writtenBy(rehearsed, manager), nil
}

// explain takes no words from the agent, only fields.
func (s signal) explain(hit *corev1.Pod, rank string) string {
	const longest = 64
	fields, _ := model.ParseHitFields(s.message)
	at := api.GangFields{Pod: hit.Name, Rank: rank, Node: hit.Spec.NodeName, GPUUUID: plain.Cut(fields.GPUUUID, longest)}
	fault := "A fault"
	if fields.Signal.Kind != "" {
		fault = plain.Cut(fields.Signal.String(), longest)
	}
	where := fmt.Sprintf("rank %s (pod %s on node %s)", at.Rank, at.Pod, at.Node)
	what := fmt.Sprintf("%s on %s hit %s", fault, cmp.Or(at.GPUUUID, "a GPU"), where)
	switch s.cause {
	case api.GangHardware:
		what += ", which is not to blame"
	case api.GangRepeated:
		what += ". That GPU has failed this job before, so its failure counts"
	case api.GangDrill:
		what = "A drill ended " + where
	case api.GangApplication:
		what += ", and its failure counts"
	}
	return fmt.Sprintf("%s. The whole gang restarts, as on-fault asks. %s", what, at)
}

// marks returns the conditions that a pod still needs.
func (s signal) marks(hit, pod *corev1.Pod, message string) (marks []corev1.PodCondition) {
	if has(pod, api.PodGangCulprit) {
		return nil // or two culprits would each make the other's failure free
	}
	if pod.UID != hit.UID && !isSignalling(pod) && !has(pod, api.PodGangPeer) {
		marks = append(marks, corev1.PodCondition{Type: api.PodGangPeer, Reason: string(s.cause), Message: message})
	}
	if s.cause == api.GangHardware && !has(pod, api.PodGPUFault) {
		marks = append(marks, corev1.PodCondition{Type: api.PodGPUFault, Reason: "GangPeer", Message: message})
	}
	return marks
}

// each writes to many pods at once, and returns those for which that worked. One that fails holds up no other for long.
func each(pods []*corev1.Pod, write func(*corev1.Pod) error) (done []*corev1.Pod, err error) {
	var group errgroup.Group
	var mu sync.Mutex
	group.SetLimit(parallelWrites)
	isPassing := func(err error) bool { return !apierrors.IsForbidden(err) && !errors.Is(err, context.DeadlineExceeded) }
	for _, pod := range pods {
		group.Go(func() error {
			if err := retry.OnError(retry.DefaultBackoff, isPassing, func() error { return write(pod) }); err != nil {
				return fmt.Errorf("pod %s: %w", pod.Name, err)
			}
			mu.Lock()
			defer mu.Unlock()
			done = append(done, pod)
			return nil
		})
	}
	err = group.Wait()
	return done, err
}

func (r *restarter) setConditions(ctx context.Context, pod *corev1.Pod, conditions ...corev1.PodCondition) error {
	if len(conditions) == 0 {
		return nil
	}
	for i := range conditions {
		conditions[i].Status, conditions[i].LastTransitionTime = corev1.ConditionTrue, metav1.Now()
	}
	list, err := json.Marshal(conditions)
	if err != nil {
		return err
	}
	return r.patch(ctx, pod, fmt.Sprintf(`"status":{"conditions":%s}`, list), "status")
}

// expire has the kubelet stop a pod with its hooks and grace period, and fail it whatever its processes return.
func (r *restarter) expire(ctx context.Context, pod *corev1.Pod) error {
	if ptr.Deref(pod.Spec.ActiveDeadlineSeconds, 0) == 1 {
		return nil
	}
	return r.patch(ctx, pod, `"spec":{"activeDeadlineSeconds":1}`)
}

// patch changes this very pod, and never a namesake. One that is gone needs nothing.
func (r *restarter) patch(ctx context.Context, pod *corev1.Pod, field string, subresource ...string) error {
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	patch := fmt.Appendf(nil, `{"metadata":{"uid":%q},%s}`, pod.UID, field)
	_, err := r.core.Pods(pod.Namespace).Patch(ctx, pod.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{}, subresource...)
	return client.IgnoreNotFound(err)
}

// announce writes Events, since kubectl describe shows no condition's message. A repeat has the same names.
func (r *restarter) announce(ctx context.Context, g gang, hit *corev1.Pod, s signal, peers []*corev1.Pod, message string) {
	write := func(about corev1.ObjectReference) error {
		ctx, cancel := context.WithTimeout(ctx, writeTimeout)
		defer cancel()
		hash, now := fnv.New64a(), metav1.Now()
		fmt.Fprint(hash, about.UID, hit.UID, s.written.Unix())
		about.Namespace = hit.Namespace
		_, err := r.core.Events(hit.Namespace).Create(ctx, &corev1.Event{
			ObjectMeta:     metav1.ObjectMeta{Namespace: hit.Namespace, Name: fmt.Sprintf("gpuwitness-gang.%016x", hash.Sum64())},
			InvolvedObject: about, Type: corev1.EventTypeWarning, Reason: api.ReasonGangRestarted, Message: message,
			Source: corev1.EventSource{Component: "gpuwitness-controller"}, Count: 1, FirstTimestamp: now, LastTimestamp: now,
		}, metav1.CreateOptions{})
		if apierrors.IsAlreadyExists(err) {
			return nil
		}
		return err
	}
	ownerErr := write(corev1.ObjectReference{APIVersion: g.owner.APIVersion, Kind: g.owner.Kind, Name: g.owner.Name, UID: g.owner.UID})
	_, peersErr := each(peers, func(pod *corev1.Pod) error {
		return write(corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID})
	})
	if err := cmp.Or(ownerErr, peersErr); err != nil {
		r.log.Warn("cannot write a gang's Events", "namespace", hit.Namespace, "pod", hit.Name, "error", err)
	}
}
