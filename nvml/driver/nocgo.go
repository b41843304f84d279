//go:build !cgo

package driver

import (
	"errors"
	"time"

	"github.com/gpuwitness/gpuwitness/nvml/internal/wire"
)

func watchNVML(string, string, time.Duration, func(wire.Message)) error {
	return errors.New("gpuwitness-driver was built without cgo and cannot load NVML: build it with CGO_ENABLED=1 and gcc")
}
