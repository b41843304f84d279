package rdma

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/source/sysfs"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

const first, second = "0000:18:00.0", "0000:40:00.0"

// A node has the NICs mlx5_0 and mlx5_1, and a clock of its own.
type node struct {
	*Source
	simnode.Sysfs
	t   *testing.T
	now model.Uptime
}

func newNode(t *testing.T) *node {
	t.Helper()
	source := &Source{SysRoot: t.TempDir(), ProcRoot: t.TempDir(), HasProblem: func() bool { return false }}
	source.LookUp = func(pid int) *model.Process {
		return &model.Process{PID: pid, PodUID: map[int]string{10: "a", 11: "a", 12: "b"}[pid]}
	}
	n := &node{source, simnode.Sysfs(source.SysRoot), t, time.Hour}
	n.must(n.AddNIC(simnode.NIC{Name: "mlx5_0", Path: []string{first}}), n.AddNIC(simnode.NIC{Name: "mlx5_1", Path: []string{second}, Interface: "ens1"}))
	return n
}

func (n *node) must(errs ...error) {
	n.t.Helper()
	if err := errors.Join(errs...); err != nil {
		n.t.Fatal(err)
	}
}

func (n *node) remove(path string) { n.must(os.RemoveAll(filepath.Join(n.SysRoot, path))) }

func (n *node) lookAfter(d time.Duration) sysfs.Look {
	n.now += d
	return n.look(n.now)
}

func (n *node) reading() model.NICReading {
	n.lookAfter(fullPeriod)
	return *n.last
}

func TestAPortIsReadAsTheKernelWordsIt(t *testing.T) {
	n := newNode(t)
	efa := simnode.Files{"link_layer": "Unknown", "rate": "2.5 Gb/sec (1X SDR)", "counters/symbol_error": "N/A (no PMA)", "hw_counters/rx_drops": "7"}
	n.must(n.Set(simnode.PortDir("mlx5_0"), efa), n.Set(simnode.PortDir("mlx5_1"), simnode.PortDown))
	nics := n.reading().NICs
	want := []model.Port{{
		Number: 1, State: "active", Physical: "linkup", LinkLayer: "Unknown", Gbps: model.Some(2.5),
		Counters: map[string]uint64{"link_downed": 0, "port_rcv_errors": 0, "local_ack_timeout_err": 0, "rx_drops": 7},
	}, {Number: 1, State: "down", Physical: "polling", LinkLayer: "InfiniBand"}}
	if diff := cmp.Diff(want, slices.Concat(nics[0].Ports, nics[1].Ports)); diff != "" || nics[0].PCI != first {
		t.Errorf("the first is at %q; %s", nics[0].PCI, diff)
	}
}

func TestAnIdlePollReadsNoCounterAndAPortThatGoesDownIsNewsAtOnce(t *testing.T) {
	n := newNode(t)
	n.reading()
	reads := 0
	n.counters.readFile = func(path string) ([]byte, error) { reads++; return os.ReadFile(path) }
	if look := n.lookAfter(periods.Alert); reads > 0 || len(look.News) > 0 {
		t.Errorf("it read %d counters, and gave %+v", reads, look)
	}
	n.must(n.Set(simnode.PortDir("mlx5_0"), simnode.Files{"counters/port_xmit_data": "123456"}))
	if look := n.lookAfter(fullPeriod); reads == 0 || len(look.News) > 0 {
		t.Errorf("with mere traffic it read %d counters, and gave %+v", reads, look)
	}
	n.must(n.Set(simnode.PortDir("mlx5_0"), simnode.PortDown))
	if look := n.lookAfter(periods.Alert); len(look.News) == 0 || n.last.NICs[0].Ports[0].IsUp() {
		t.Errorf("it gave %+v", look)
	}
	if n.last.At-n.last.Previous != periods.Alert {
		t.Errorf("the reading of %v is said to follow one of %v", n.last.At, n.last.Previous)
	}
}

func TestOnlyTheNICOfThePreferredDefaultRouteIsForManagement(t *testing.T) {
	const heading = "Iface\tDestination\tGateway \tFlags\tRefCnt\tUse\tMetric\tMask\t\tMTU\tWindow\tIRTT\n"
	route := func(via, metric string) string {
		return via + "\t00000000\t0100000A\t0003\t0\t0\t" + metric + "\t00000000\t0\t0\t0\n"
	}
	subnet := "ib-mlx5_0\t0000A8C0\t00000000\t0001\t0\t0\t0\t00FFFFFF\t0\t0\t0\n"
	zero := strings.Repeat("0", 32)
	ipv6 := func(via, metric string) string {
		return strings.Join([]string{zero, "00", zero, "00", zero, metric, "00000001", "00000000", "00000003", via}, " ") + "\n"
	}
	for name, files := range map[string]simnode.Files{
		"plain":            {"1/net/route": heading + subnet + strings.TrimSpace(route("ens1", "0"))},
		"a route per rail": {"1/net/route": heading + route("ib-mlx5_0", "1001") + strings.TrimSpace(route("ens1", "100"))},
		"a VLAN on a bond": {"1/net/route": heading + strings.TrimSpace(route("bond0.7", "0"))},
		"no host pids":     {"net/route": heading + strings.TrimSpace(route("ens1", "0"))},
		"only IPv6":        {"1/net/route": strings.TrimSpace(heading + subnet), "1/net/ipv6_route": ipv6("lo", "00000000") + ipv6("ens1", "00000400")},
	} {
		n := newNode(t)
		n.must(simnode.Sysfs(n.ProcRoot).Set("", files),
			n.Link("class/net/bond0.7/lower_bond0", "class/net/bond0"), n.Link("class/net/bond0/lower_ens1", "class/net/ens1"))
		nics := n.reading().NICs
		if nics[0].IsManagement || !nics[1].IsManagement || nics[1].Ports[0].Counters != nil || !strings.Contains(n.status.Detail, "default route: mlx5_1") {
			t.Errorf("%s: got %+v, %q", name, nics, n.status.Detail)
		}
	}
}

func TestAnInterfaceThatIsInAPodIsToldFromOneThatIsSetDown(t *testing.T) {
	n := newNode(t)
	n.remove("class/infiniband/mlx5_0/device/net/ib-mlx5_0")
	for flags, isOff := range map[string]bool{"0x1002": true, "0x1003": false} {
		n.must(n.Set("class/infiniband/mlx5_1/device/net/ens1", simnode.Files{"flags": flags}))
		if nics := n.reading().NICs; !nics[0].IsInterfaceAway || nics[1].IsInterfaceAway || nics[1].IsInterfaceOff != isOff {
			t.Errorf("with %s, got %#v", flags, nics)
		}
	}
}

func TestAVirtualFunctionIsOnlyAnotherNameForItsCard(t *testing.T) {
	n := newNode(t)
	const virtual, subfunction = "0000:18:00.2", "devices/pci0000:00/" + first + "/mlx5_core.sf.2"
	n.must(
		n.AddNIC(simnode.NIC{Name: "mlx5_7", Path: []string{virtual}, Parent: first}), n.Link("devices/pci0000:00/"+first+"/virtfn0", simnode.PCIDir(virtual)),
		n.Set(subfunction, simnode.Files{"sfnum": "2"}), n.Link("class/infiniband/mlx5_8/device", subfunction),
	)
	if nics := n.reading().NICs; len(nics) != 2 || !slices.Equal(nics[0].Aliases, []string{virtual, "mlx5_7", "mlx5_8"}) || len(nics[1].Aliases) > 0 {
		t.Errorf("got %+v", nics)
	}
}

func TestACounterThatTheDeviceRefusesIsNotAskedForAgain(t *testing.T) {
	for failure, want := range map[syscall.Errno]int{syscall.EINVAL: 1, syscall.EIO: 2} {
		n := newNode(t)
		reads := 0
		n.counters.readFile = func(path string) ([]byte, error) {
			if strings.HasSuffix(path, "mlx5_1/ports/1/counters/symbol_error") {
				reads++
				return nil, &fs.PathError{Op: "read", Path: path, Err: failure}
			}
			return os.ReadFile(path)
		}
		for range retryAfter/fullPeriod + 2 {
			n.reading()
		}
		if reads != want || n.status.State != model.SourceOK || !strings.HasSuffix(n.status.Detail, "counters: mlx5_1") {
			t.Errorf("%v: it was read %d times, want %d; %+v", failure, reads, want, n.status)
		}
	}
}

func TestTheSourceSaysWhatItCannotSee(t *testing.T) {
	n := newNode(t)
	want := func(state model.SourceState, words string) sysfs.Look {
		t.Helper()
		look := n.lookAfter(fullPeriod)
		if look.State != state || !strings.Contains(look.Detail, words) {
			t.Errorf("got %+v, want %s and %q", look, state, words)
		}
		return look
	}
	n.must(n.Set(simnode.PortDir("mlx5_1"), simnode.Files{"counters/link_downed": "255"}))
	want(model.SourceOK, "resets it: mlx5_1")
	n.remove(simnode.PortDir("mlx5_0") + "/state")
	want(model.SourceOK, "cannot be read: mlx5_0")

	n.remove("class/infiniband")
	n.must(n.Set("class", simnode.Files{"infiniband": "not a directory"}))
	if look := want(model.SourceDown, "not a directory"); len(look.News) > 0 {
		t.Errorf("a failed read gave %+v", look.News)
	}
	n.remove("class/infiniband")
	if want(model.SourceOff, "has no device"); len(n.last.NICs) > 0 {
		t.Errorf("with the driver unloaded it has %+v", n.last.NICs)
	}
	n.remove("class")
	want(model.SourceDown, "--sys-root")
}

func TestADeviceIsLentOnlyWhereNamespacesAreExclusiveOrAMachineHasIt(t *testing.T) {
	n := newNode(t)
	n.remove("class/infiniband/mlx5_0")
	n.must(n.Link("devices/pci0000:00/"+first+"/driver", "bus/pci/drivers/mlx5_core"))
	for mode, want := range map[string][]model.PCIFunction{"Y": nil, "N": {first}} {
		n.must(n.Set("module/ib_core/parameters", simnode.Files{"netns_mode": mode}))
		if got := n.reading().Lent; !slices.Equal(got, want) {
			t.Errorf("with netns_mode=%s, %v are lent", mode, got)
		}
	}
	n.remove("module")
	n.must(n.Link("bus/pci/drivers/vfio-pci/"+first, simnode.PCIDir(first)))
	if got := n.reading().Lent; !slices.Equal(got, []model.PCIFunction{first}) {
		t.Errorf("under vfio-pci, %v are lent", got)
	}
}

func TestThePodsThatHaveAVanishedDeviceOpenAreFoundOnceEach(t *testing.T) {
	n := newNode(t)
	for pid, file := range map[string]string{
		"9": "/dev/infiniband/uverbs-mlx5_0", "10": "/dev/infiniband/uverbs-mlx5_0 (deleted)", "11": "/dev/infiniband/uverbs-mlx5_0", "12": "/tmp/uverbs-mlx5_0",
	} {
		n.must(os.MkdirAll(filepath.Join(n.ProcRoot, pid, "fd"), 0o755), os.Symlink(file, filepath.Join(n.ProcRoot, pid, "fd/5")))
	}
	n.reading()
	n.remove("class/infiniband/mlx5_0")
	n.remove("class/infiniband_verbs/uverbs-mlx5_0")
	n.reading()
	n.HasProblem = func() bool { return true }
	want := []model.Observation{model.NICUsers{At: n.now + usersPeriod, ByName: map[string][]model.Process{"mlx5_0": {{PID: 10, PodUID: "a"}}}}}
	if diff := cmp.Diff(want, n.lookAfter(usersPeriod).News); diff != "" {
		t.Error(diff)
	}
}
