package controller

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/pager"
)

// newPagingInformer slims each page of a list before it asks for the next. Where the API
// server cannot stream a list, an ordinary informer holds all of it whole for a moment.
func newPagingInformer(source toolscache.ListerWatcher, example runtime.Object, resync time.Duration, indexers toolscache.Indexers) toolscache.SharedIndexInformer {
	whole := toolscache.ToListerWatcherWithContext(source)
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		page, err := whole.ListWithContext(ctx, options)
		if err != nil {
			return nil, err
		}
		return page, meta.EachListItem(page, slimInPlace)
	})
	return toolscache.NewSharedIndexInformer(&toolscache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, _ metav1.ListOptions) (runtime.Object, error) {
			// The informer asks for version 0, with which the server ignores the limit.
			list, _, err := pages.List(ctx, metav1.ListOptions{})
			return list, err
		},
		WatchFuncWithContext: whole.WatchWithContext,
	}, example, resync, indexers)
}

func slimInPlace(object runtime.Object) error {
	if node, isNode := object.(*corev1.Node); isNode {
		*node = *slimNode(node)
		return nil
	}
	_, err := slim(object)
	return err
}
