package incidents

import (
	"cmp"
	"context"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// sync makes at most one request for an object. It returns when the next is due, or zero.
func (w *Writer) sync(ctx context.Context, o object, snapshot *model.Snapshot) (time.Time, error) {
	stored, grounds := w.stored[o.name], ""
	if o.spec.IsGPUFailure() {
		grounds = groundsOf(snapshot, o.spec)
	}
	var due time.Time
	hasNewGrounds := false
	if stored != nil {
		w.remember(o.name, stored.spec)
		stored.grounds = cmp.Or(stored.grounds, grounds)
		if hasNewGrounds = grounds != "" && grounds != stored.grounds; !hasNewGrounds && equality.Semantic.DeepEqual(o.spec, stored.spec) {
			return due, nil
		}
		due = stored.writtenAt.Add(periodBetween(stored.spec, o.spec))
	} else if !lasts(o.spec) && w.written[o.name] == wroteEnded {
		return due, nil
	}
	if rejected := w.rejected[o.name]; rejected != nil {
		due = rejected.NotBefore
	}
	if time.Now().Before(due) {
		return due, nil
	}
	if !w.limiter.Allow() {
		return time.Now().Add(kube.WritePeriod), nil
	}
	if o.spec.IsGPUFailure() && (o.spec.Evidence == "" || hasNewGrounds) {
		o.spec.Evidence = evidenceOf(snapshot, o.spec)
	}
	return w.write(ctx, o, grounds)
}

func periodBetween(before, after v1alpha1.Spec) time.Duration {
	isUrgent := before.Progress != after.Progress || before.State != after.State || before.Action != after.Action ||
		before.NodeUID != after.NodeUID || after.IsGPUFailure() && lasts(before) != lasts(after)
	if isUrgent {
		return urgentPeriod
	}
	return detailPeriod
}

func (w *Writer) write(ctx context.Context, o object, grounds string) (time.Time, error) {
	var err error
	exists := w.stored[o.name] != nil
	switch {
	case exists:
		err = w.client.patch(ctx, o)
	case lasts(o.spec) || w.written[o.name] == "":
		err = w.client.create(ctx, o)
	default:
		return time.Now(), w.fetch(ctx, o)
	}
	switch {
	case apierrors.IsAlreadyExists(err):
		return time.Now(), w.fetch(ctx, o)
	case exists && apierrors.IsNotFound(err):
		delete(w.stored, o.name)
		return time.Now(), nil
	case apierrors.IsInvalid(err), apierrors.IsBadRequest(err): // which must not hold up the others
		if w.rejected[o.name] == nil {
			w.log.Warn("the API server rejects a GPUIncident", "name", o.name, "error", err)
			w.rejected[o.name] = &kube.Retry{}
		}
		w.rejected[o.name].Failed(err, kube.MaxBackoff)
		return w.rejected[o.name].NotBefore, nil
	case err != nil:
		return time.Time{}, err
	}
	w.stored[o.name] = &storedObject{spec: o.spec, grounds: grounds, writtenAt: time.Now()}
	w.retry, w.isRefused = kube.Retry{}, false
	delete(w.rejected, o.name)
	w.remember(o.name, o.spec)
	return time.Time{}, nil
}

// fetch looks for an object that may exist though the list did not show it.
func (w *Writer) fetch(ctx context.Context, o object) error {
	spec, err := w.client.get(ctx, o.name)
	switch {
	case err == nil:
		w.stored[o.name] = &storedObject{spec: spec}
	case apierrors.IsNotFound(err):
		w.remember(o.name, o.spec)
	default:
		return err
	}
	return nil
}
