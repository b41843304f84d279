package blackbox

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

type object interface {
	metav1.Object
	runtime.Object
}

// A collection lists and watches the objects of one kind. An object's version is its place among the changes.
type collection[T object] struct {
	kind string

	mu      sync.Mutex
	byName  map[string]T
	changes []T
	changed chan struct{}
	refusal int // a status, in place of any answer
}

func newCollection[T object](kind string) *collection[T] {
	return &collection[T]{kind: kind, byName: map[string]T{}, changed: make(chan struct{})}
}

func (c *collection[T]) put(item T) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.putLocked(item)
}

func (c *collection[T]) putLocked(item T) {
	item.GetObjectKind().SetGroupVersionKind(corev1.SchemeGroupVersion.WithKind(c.kind))
	item.SetResourceVersion(strconv.Itoa(len(c.changes) + 1))
	c.byName[item.GetName()], c.changes = item, append(c.changes, item)
	close(c.changed)
	c.changed = make(chan struct{})
}

func (c *collection[T]) get(name string) T {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.byName[name]
}

func (c *collection[T]) edit(name string, change func(T)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	item, _ := c.byName[name].DeepCopyObject().(T)
	change(item)
	c.putLocked(item)
}

func (c *collection[T]) refuse(status int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.refusal = status
}

func (c *collection[T]) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	c.mu.Lock()
	items, version, refusal := slices.Collect(maps.Values(c.byName)), len(c.changes), c.refusal
	c.mu.Unlock()
	if refusal != 0 {
		w.WriteHeader(refusal)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	if !r.URL.Query().Has("watch") {
		text, _ := json.Marshal(items)
		fmt.Fprintf(w, `{"apiVersion": "v1", "kind": "%sList", "metadata": {"resourceVersion": "%d"}, "items": %s}`, c.kind, version, text)
		return
	}
	if asked, err := strconv.Atoi(r.FormValue("resourceVersion")); err == nil {
		version = asked
	}
	for {
		c.mu.Lock()
		news, changed := c.changes[version:], c.changed
		c.mu.Unlock()
		for _, item := range news {
			text, _ := json.Marshal(item)
			fmt.Fprintf(w, `{"type": "MODIFIED", "object": %s}`+"\n", text)
		}
		version += len(news)
		_ = http.NewResponseController(w).Flush() // if the caller has gone, its context ends
		select {
		case <-r.Context().Done():
			return
		case <-changed:
		}
	}
}
