package model

// Optional is a value that may be missing, as most of a GPU's readings can be.
type Optional[T comparable] struct {
	Value T
	Known bool
}

// Some returns an Optional that holds value.
func Some[T comparable](value T) Optional[T] { return Optional[T]{Value: value, Known: true} }

// OptionalOf returns what pointer points to, if anything.
func OptionalOf[T comparable](pointer *T) Optional[T] {
	if pointer == nil {
		return Optional[T]{}
	}
	return Some(*pointer)
}

// Pointer returns a pointer to a copy of the value, or nil. JSON wants that.
func (o Optional[T]) Pointer() *T {
	if !o.Known {
		return nil
	}
	return &o.Value
}
