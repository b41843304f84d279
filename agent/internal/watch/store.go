package watch

import (
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// A store takes a reflector's objects and passes them on. It keeps none.
type store[Object metav1.Object] struct {
	changed func(Object)
	gone    func(uid string)
	listed  func(uids map[string]bool)
}

func (s store[Object]) Add(item any) error { return s.Update(item) }

func (s store[Object]) Update(item any) error {
	object, ok := item.(Object)
	if !ok {
		return fmt.Errorf("unexpected %T", item)
	}
	s.changed(object)
	return nil
}

func (s store[Object]) Delete(item any) error {
	if object, ok := item.(Object); ok {
		s.gone(string(object.GetUID()))
	}
	return nil
}

func (s store[Object]) Replace(items []any, _ string) error {
	uids := map[string]bool{}
	for _, item := range items {
		if object, ok := item.(Object); ok {
			uids[string(object.GetUID())] = true
			s.changed(object)
		}
	}
	s.listed(uids)
	return nil
}

func (s store[Object]) Resync() error { return nil }
