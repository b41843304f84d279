package kube

import (
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// A store takes a reflector's objects and passes them on. It keeps only their
// UIDs, to tell which are gone when they are listed again.
type store[Object metav1.Object] struct {
	changed func(Object)
	gone    func(uid string)
	uids    map[string]bool
}

func newStore[Object metav1.Object](changed func(Object), gone func(uid string)) *store[Object] {
	return &store[Object]{changed: changed, gone: gone, uids: map[string]bool{}}
}

func (s *store[Object]) Add(item any) error { return s.Update(item) }

func (s *store[Object]) Update(item any) error {
	object, ok := item.(Object)
	if !ok {
		return fmt.Errorf("unexpected %T", item)
	}
	s.uids[string(object.GetUID())] = true
	s.changed(object)
	return nil
}

func (s *store[Object]) Delete(item any) error {
	if object, ok := item.(Object); ok {
		delete(s.uids, string(object.GetUID()))
		s.gone(string(object.GetUID()))
	}
	return nil
}

func (s *store[Object]) Replace(items []any, _ string) error {
	for _, item := range items {
		if object, ok := item.(Object); ok {
			delete(s.uids, string(object.GetUID()))
		}
	}
	for uid := range s.uids {
		s.gone(uid)
	}
	clear(s.uids)
	for _, item := range items {
		if err := s.Update(item); err != nil {
			return err
		}
	}
	return nil
}

func (s *store[Object]) Resync() error { return nil }
