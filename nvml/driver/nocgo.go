//go:build !cgo

package driver

import (
	"errors"

	"github.com/gpuwitness/gpuwitness/nvml/internal/wire"
)

var errNoCgo = errors.New("gpuwitness-driver was built without cgo and cannot load NVIDIA's libraries: build it with CGO_ENABLED=1 and gcc")

func watchNVML(options, func(wire.Message)) error { return errNoCgo }

func watchDCGM(options, func(wire.Message)) error { return errNoCgo }
