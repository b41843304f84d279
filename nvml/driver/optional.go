package driver

import "github.com/gpuwitness/gpuwitness/internal/model"

// known returns value if ok, and otherwise nothing.
func known[T comparable](value T, ok bool) model.Optional[T] {
	if !ok {
		return model.Optional[T]{}
	}
	return model.Some(value)
}

type integer interface {
	~int | ~int32 | ~int64 | ~uint32 | ~uint64
}

// as converts a number that may be missing.
func as[To, From integer](number model.Optional[From]) model.Optional[To] {
	return known(To(number.Value), number.Known)
}

// asFlag reads a number that may be missing as a flag.
func asFlag[From integer](number model.Optional[From]) model.Optional[bool] {
	return known(number.Value != 0, number.Known)
}

// sum adds up the numbers that are known, if any is.
func sum(numbers ...model.Optional[uint64]) (total model.Optional[uint64]) {
	for _, number := range numbers {
		total = known(total.Value+number.Value, total.Known || number.Known)
	}
	return total
}
