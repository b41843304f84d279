package controller

import (
	"context"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	toolscache "k8s.io/client-go/tools/cache"
)

func TestAServerThatCannotStreamIsReadInPagesThatAreSlimmedInTurn(t *testing.T) {
	pageOf := func(name, next string) *corev1.NodeList {
		node := corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}, Status: corev1.NodeStatus{Images: make([]corev1.ContainerImage, 50)}}
		return &corev1.NodeList{ListMeta: metav1.ListMeta{Continue: next}, Items: []corev1.Node{node}}
	}
	pages := map[string]*corev1.NodeList{"": pageOf("a", "more"), "more": pageOf("b", "")}
	informer := newPagingInformer(&toolscache.ListWatch{
		ListWithContextFunc: func(_ context.Context, options metav1.ListOptions) (runtime.Object, error) {
			if options.Limit == 0 || options.ResourceVersion != "" {
				t.Errorf("the server would answer %+v with everything", options)
			}
			if options.Continue != "" && pages[""].Items[0].Status.Images != nil {
				t.Error("the first page is still whole")
			}
			return pages[options.Continue], nil
		},
		WatchFuncWithContext: func(_ context.Context, options metav1.ListOptions) (watch.Interface, error) {
			if options.SendInitialEvents != nil {
				return nil, apierrors.NewBadRequest("lists are not streamed")
			}
			return watch.NewFake(), nil
		},
	}, &corev1.Node{}, 0, nil)
	go informer.RunWithContext(t.Context())
	toolscache.WaitForCacheSync(t.Context().Done(), informer.HasSynced)
	if names := informer.GetStore().ListKeys(); len(names) != 2 {
		t.Errorf("the cache has %q", names)
	}
}
