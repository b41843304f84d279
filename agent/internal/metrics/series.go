package metrics

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A family is one metric's name, and what its series have in common.
type family struct {
	name, help string
	kind       prometheus.ValueType
}

func gauge(name, help string) *family {
	return &family{"gpuwitness_" + name, help, prometheus.GaugeValue}
}

func counter(name, help string) *family {
	return &family{"gpuwitness_" + name, help, prometheus.CounterValue}
}

// labels alternates names and values.
type labels []string

func (l labels) with(more ...string) labels { return append(l[:len(l):len(l)], more...) }

// gpuLabels spells a GPU as dcgm-exporter does, so that the two join.
func gpuLabels(device model.Device) labels {
	var index, file, busID string
	if device.Index.Known {
		index = strconv.Itoa(device.Index.Value)
	}
	if device.Minor.Known {
		file = fmt.Sprint("nvidia", device.Minor.Value)
	}
	if device.PCI != "" {
		busID = strings.ToUpper(strings.Repeat("0", max(len("00000000:3b:00")-len(device.PCI), 0)) + device.PCI.BusID())
	}
	return labels{"gpu", index, "UUID", device.UUID, "pci_bus_id", busID, "device", file, "modelName", device.Model}
}

// A scrape collects series. Without pod labels, those of several containers are
// one, which has the highest of their values.
type scrape struct {
	State
	podLabels bool
	series    map[seriesKey]series
}

type seriesKey struct {
	*family
	labels string
}

type series struct {
	labels labels
	value  float64
}

func (s *scrape) containerLabels(ref model.ContainerRef) labels {
	if !s.podLabels {
		return nil
	}
	return labels{"namespace", ref.Namespace, "pod", ref.Pod, "container", ref.Container}
}

func (s *scrape) set(f *family, l labels, value float64) {
	key := seriesKey{f, strings.Join(l, "\x00")}
	s.series[key] = series{l, max(value, s.series[key].value)}
}

func (s *scrape) flag(f *family, l labels, isTrue bool) {
	if isTrue {
		s.set(f, l, 1)
	} else {
		s.set(f, l, 0)
	}
}

func (s *scrape) send(out chan<- prometheus.Metric) {
	for key, one := range s.series {
		var names, values []string
		for i := 0; i < len(one.labels); i += 2 {
			names, values = append(names, one.labels[i]), append(values, strings.ToValidUTF8(one.labels[i+1], "?"))
		}
		desc := prometheus.NewDesc(key.name, key.help, names, nil)
		out <- prometheus.MustNewConstMetric(desc, key.kind, one.value, values...)
	}
}
