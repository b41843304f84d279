//go:build cgo

package driver

import (
	"encoding/binary"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A reader makes one round of calls about one GPU. A call that fails costs only
// its own reading, but the way it fails can say something of the GPU.
type reader struct {
	lib           library
	gpu           nvml.Device
	driverVersion string
	answered      func() // called for each call that succeeds

	last       nvml.Return
	lost       bool
	needsReset bool
	// failures counts the calls that failed, other than for what is not there.
	failures int
	// lacksRecovery says that the GPU or its driver has no recovery action.
	lacksRecovery bool
}

func (r *reader) note(result nvml.Return) (ok bool) {
	r.last = result
	r.lost = r.lost || result == nvml.ERROR_GPU_IS_LOST
	r.needsReset = r.needsReset || result == nvml.ERROR_RESET_REQUIRED
	switch {
	case result == nvml.SUCCESS:
		r.answered()
	case !r.absent():
		r.failures++
	}
	return result == nvml.SUCCESS
}

// absent reports whether the last call asked for something that is not there.
func (r *reader) absent() bool {
	return r.last == nvml.ERROR_NOT_SUPPORTED || r.last == nvml.ERROR_FUNCTION_NOT_FOUND || r.last == nvml.ERROR_NOT_FOUND
}

// try makes one call, unless the GPU has turned out to be lost.
func try[T any](r *reader, symbol string, get func() (T, nvml.Return)) (value T, ok bool) {
	if r.lost {
		return value, false
	}
	value, result := call(r.lib, symbol, get)
	return value, r.note(result)
}

// ask is try for a value that goes into the model.
func ask[T comparable](r *reader, symbol string, get func() (T, nvml.Return)) model.Optional[T] {
	return known(try(r, symbol, get))
}

// fields reads several numbers in one call. Each has a result of its own.
func (r *reader) fields(fields ...nvml.FieldValue) []model.Optional[uint64] {
	numbers := make([]model.Optional[uint64], len(fields))
	fill := func() (struct{}, nvml.Return) { return struct{}{}, r.gpu.GetFieldValues(fields) }
	if _, ok := try(r, "nvmlDeviceGetFieldValues", fill); !ok {
		return numbers
	}
	for i, field := range fields {
		if r.note(nvml.Return(field.NvmlReturn)) {
			numbers[i] = numberIn(field)
		}
	}
	return numbers
}

func numberIn(field nvml.FieldValue) model.Optional[uint64] {
	switch nvml.ValueType(field.ValueType) {
	case nvml.VALUE_TYPE_UNSIGNED_SHORT:
		return model.Some(uint64(binary.NativeEndian.Uint16(field.Value[:])))
	case nvml.VALUE_TYPE_UNSIGNED_INT, nvml.VALUE_TYPE_SIGNED_INT:
		return model.Some(uint64(binary.NativeEndian.Uint32(field.Value[:])))
	case nvml.VALUE_TYPE_UNSIGNED_LONG, nvml.VALUE_TYPE_UNSIGNED_LONG_LONG, nvml.VALUE_TYPE_SIGNED_LONG_LONG:
		return model.Some(binary.NativeEndian.Uint64(field.Value[:]))
	default:
		return model.Optional[uint64]{}
	}
}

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
