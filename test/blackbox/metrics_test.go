package blackbox

import (
	"strconv"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

// samples returns the values of a metric's series that have all the labels.
func (n *node) samples(name string, labels ...string) (values []float64) {
	n.t.Helper()
	for line := range strings.Lines(n.get("/metrics").body) {
		matches := strings.HasPrefix(line, "gpuwitness_"+name+"{")
		for _, label := range labels {
			key, value, _ := strings.Cut(label, "=")
			matches = matches && strings.Contains(strings.Replace(line, "{", ",", 1), ","+key+"="+strconv.Quote(value))
		}
		if matches {
			value, err := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndexByte(line, ' '):]), 64)
			n.must(err)
			values = append(values, value)
		}
	}
	return values
}

func (n *node) awaitSample(want float64, name string, labels ...string) {
	n.t.Helper()
	n.await(name+" with "+strings.Join(labels, ","), func() bool {
		values := n.samples(name, labels...)
		return len(values) == 1 && values[0] == want
	})
}

func TestMetricsTellWhichGPUAndContainerWereHit(t *testing.T) {
	n := newNode(t, simnode.Options{})
	pid := n.addPod("chat", n.GPUs[2].UUID+"::0")
	n.addPod("neighbour", n.GPUs[2].UUID+"::1")
	n.addPod("train", n.GPUs[4].UUID, n.GPUs[5].UUID)
	cluster := n.startAPIServer(nil, runningPod("chat", nil), runningPod("neighbour", nil), runningPod("train", nil))
	n.startReady(allSources, cluster.flags...)
	n.awaitSample(0, "xids_total", "gpu=2", "xid=31")
	began := float64(time.Now().Unix() - 1)

	n.must(n.Raise(simnode.Xid{GPU: 2, Code: 31, PID: pid}))
	n.must(n.Raise(simnode.Xid{GPU: 5, Code: 79}))
	n.awaitFailure("chat")
	n.awaitFailure("train")

	n.awaitSample(1, "xids_total", "xid=31", "gpu=2", "UUID="+n.GPUs[2].UUID, "pci_bus_id=00000000:4C:00.0", "device=nvidia"+strconv.Itoa(n.GPUs[2].Minor), "hostname="+simnode.Name)
	n.awaitSample(1, "gpu_state", "gpu=5", "state=failed")
	n.awaitSample(0, "gpu_state", "gpu=5", "state=healthy")
	n.awaitSample(1, "gpu_state", "gpu=2", "state=healthy")
	n.awaitSample(1, "gpu_action", "gpu=5", "action=reboot-node")
	n.awaitSample(1, "container_faulted", "namespace=ml", "pod=chat", "container=main")
	n.awaitSample(0, "container_faulted", "pod=neighbour")
	n.awaitSample(1, "container_faulted", "pod=train", "gpu=5")
	n.awaitSample(0, "container_faulted", "pod=train", "gpu=4")
	n.awaitSample(1, "source_up", "source=kmsg")
	n.awaitSample(0, "blind")
	for name, labels := range map[string][][]string{
		"last_incident_timestamp_seconds":        {{"gpu=2", "cause=Xid 31", "layer=application"}, {"gpu=5", "cause=Xid 79", "layer=hardware", "action=reboot-node"}},
		"container_last_fault_timestamp_seconds": {{"pod=chat", "role=culprit", "layer=application"}, {"pod=train", "role=victim", "layer=hardware"}},
	} {
		for _, series := range labels {
			if at := n.samples(name, series...); len(at) != 1 || at[0] < began {
				t.Errorf("%s with %v is %v, want one time after %v", name, series, at, began)
			}
		}
		if all := n.samples(name); len(all) != len(labels) {
			t.Errorf("%s has %d series, want %d", name, len(all), len(labels))
		}
	}
	if off := n.samples("source_up", "source=dcgm"); len(off) != 0 {
		t.Errorf("a source that is off is shown as %v", off)
	}
	n.awaitSample(2, "probes_total", "check=live", "verdict=fail")
}

func TestMetricsNameNoPodWhenToldNotTo(t *testing.T) {
	n := newNode(t, simnode.Options{})
	pid := n.addPod("chat", n.GPUs[2].UUID+"::0")
	n.addPod("neighbour", n.GPUs[2].UUID+"::1")
	cluster := n.startAPIServer(nil, runningPod("chat", nil), runningPod("neighbour", nil))
	n.startReady(allSources, append(cluster.flags, "--metrics-pod-labels=false")...)
	n.must(n.Raise(simnode.Xid{GPU: 2, Code: 31, PID: pid}))

	n.awaitSample(1, "container_faulted", "gpu=2")
	for _, name := range []string{"chat", "neighbour", "namespace=", "container="} {
		if text := n.get("/metrics").body; strings.Contains(text, name) {
			t.Errorf("%q is in:\n%s", name, text)
		}
	}
}

func TestProbeThatNeverArrivesIsReported(t *testing.T) {
	n := newNode(t, simnode.Options{})
	pods := []corev1.Pod{runningPod("heard", nil), runningPod("cut-off", nil), runningPod("unprobed", nil)}
	for _, pod := range pods[:2] {
		pod.Spec.Containers[0].LivenessProbe = &corev1.Probe{
			ProbeHandler: corev1.ProbeHandler{Exec: &corev1.ExecAction{Command: []string{"/gpuwitness/gpuwitness-probe", "live"}}},
		}
	}
	cluster := n.startAPIServer(nil, pods...)
	n.startReady(allSources, cluster.flags...)
	n.probe("live", "heard")

	n.await("GPUProbeSilent", func() bool { return len(cluster.eventsOn("cut-off", "GPUProbeSilent")) == 1 })
	n.awaitSample(1, "probe_silent") // and no second series
	if events := append(cluster.eventsOn("heard", ""), cluster.eventsOn("unprobed", "")...); len(events) > 0 {
		t.Errorf("got %+v", events)
	}
	n.probe("live", "cut-off")
	if left := n.samples("probe_silent"); len(left) > 0 {
		t.Errorf("after its probe arrived, it is still %v", left)
	}
}
