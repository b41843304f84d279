package nvml

import (
	"cmp"
	"context"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// DCGM is the source that asks this node's DCGM host engine, through a child
// process, for the GPUs, their Xids and their health. It remembers from one
// Watch to the next which Xids it has reported, so calls must not overlap.
type DCGM struct {
	// Engine is the host engine's HOST:PORT.
	Engine string
	// Path is the path of libdcgm.so.4. If it is empty, the library is searched for.
	Path string

	// These are as for Library.
	Program         string
	Period, Silence time.Duration

	samples sampleLog
}

// Watch runs one child, as Library's does.
func (d *DCGM) Watch(ctx context.Context, report func(model.Observation)) error {
	path, err := findDCGM(d.Path)
	if err != nil {
		return err
	}
	c, err := startChild(d.Program, "dcgm", "--library", path, "--engine", d.Engine, "--period", cmp.Or(d.Period, defaultPeriod).String())
	if err != nil {
		return err
	}
	d.samples.reconnect()
	r := &relay{source: model.DCGM, report: report, samples: &d.samples}
	return r.run(ctx, c, d.Silence)
}

// IsEngineAddress reports whether address has the form of DCGM.Engine.
func IsEngineAddress(address string) bool {
	host, port, err := net.SplitHostPort(address)
	if err != nil || host == "" || strings.ContainsAny(host, "/$ \t\r\n") {
		return false
	}
	number, err := strconv.ParseUint(port, 10, 16)
	return err == nil && number > 0
}
