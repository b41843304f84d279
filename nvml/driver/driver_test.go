//go:build cgo

package driver_test

import (
	"bufio"
	"context"
	"errors"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/prometheus/procfs"
	"go.uber.org/goleak"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/nvml"
	"github.com/gpuwitness/gpuwitness/nvml/driver"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

// patience bounds waits that end at once unless something is broken.
const patience = time.Minute

const period = 50 * time.Millisecond

// TestMain lets the test binary be its own gpuwitness-driver.
func TestMain(m *testing.M) {
	if len(os.Args) > 1 && !strings.HasPrefix(os.Args[1], "-") {
		os.Exit(driver.Main(os.Args[1:]))
	}
	goleak.VerifyTestMain(m)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func self(t *testing.T) string {
	t.Helper()
	path, err := os.Executable()
	must(t, err)
	return path
}

// A watch is one call of a source's Watch, through the real binding.
type watch struct {
	t       *testing.T
	reports chan model.Observation // closed when Watch has returned err
	err     error
	cancel  func()
}

func startWatch(t *testing.T, library nvml.Library) *watch {
	t.Helper()
	library.Program, library.Period = self(t), period
	return start(t, &library)
}

func start(t *testing.T, source model.Source) *watch {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	w := &watch{t: t, reports: make(chan model.Observation, 10000), cancel: cancel}
	go func() {
		defer close(w.reports)
		w.err = source.Watch(ctx, func(o model.Observation) { w.reports <- o })
	}()
	t.Cleanup(func() {
		cancel()
		_ = w.end()
	})
	return w
}

// watchNode returns once events are registered.
func watchNode(t *testing.T, node *simnode.Node) *watch {
	t.Helper()
	w := startWatch(t, nvml.Library{Path: node.Library()})
	if status := next[model.SourceStatus](w); status.State != model.SourceOK {
		t.Fatalf("status = %+v, want ok", status)
	}
	return w
}

// end waits for Watch to return.
func (w *watch) end() error {
	for range w.reports { //nolint:revive // draining
	}
	return w.err
}

// next skips to the next observation of one type.
func next[T model.Observation](w *watch) T {
	w.t.Helper()
	return until(w, func(T) bool { return true })
}

func until[T model.Observation](w *watch, wanted func(T) bool) (found T) {
	w.t.Helper()
	for observation := range w.reports {
		if candidate, ok := observation.(T); ok && wanted(candidate) {
			return candidate
		}
	}
	w.t.Fatalf("Watch ended before the wanted %T: %v", found, w.err)
	return found
}

func wantError(t *testing.T, err error, words ...string) {
	t.Helper()
	if err == nil || strings.Contains(err.Error(), "\n") {
		t.Fatalf("error = %v, want one line", err)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Errorf("error %q lacks %q", err, word)
		}
	}
}

func devicesOf(node *simnode.Node) []model.Device {
	var devices []model.Device
	for _, gpu := range node.GPUs {
		devices = append(devices, model.Device{
			PCI: model.PCI(gpu.PCI), UUID: gpu.UUID, Index: model.Some(gpu.Index), Minor: model.Some(gpu.Minor),
			Model: gpu.Model, Serial: gpu.Serial, VBIOS: gpu.VBIOS,
		})
	}
	return devices
}

func lost(device model.Device) model.Device {
	device.Lost, device.InstancesUnknown, device.UsersUnknown = true, true, true
	return device
}

func wantDevices(t *testing.T, inventory model.Inventory, want []model.Device) {
	t.Helper()
	if diff := cmp.Diff(want, inventory.Devices, cmpopts.IgnoreFields(model.Device{}, "Readings")); diff != "" {
		t.Errorf("devices (-want +got):\n%s", diff)
	}
}

// childOf finds this process's child that has loaded the node's library.
func childOf(t *testing.T, node *simnode.Node) procfs.Proc {
	t.Helper()
	processes, err := procfs.AllProcs()
	must(t, err)
	for _, process := range processes {
		stat, _ := process.Stat()
		if args, _ := process.CmdLine(); stat.PPID == os.Getpid() && slices.Contains(args, node.Library()) {
			return process
		}
	}
	t.Fatal("no child is running")
	return procfs.Proc{}
}

func wantReaped(t *testing.T, child procfs.Proc) {
	t.Helper()
	if stat, err := child.Stat(); err == nil {
		t.Errorf("Watch returned while its child was in state %s", stat.State)
	}
}

func TestInventoryNamesEveryGPUBeforeTheSourceIsOK(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 10})
	before := clock.Uptime()
	w := startWatch(t, nvml.Library{Path: node.Library()})

	first := next[model.Observation](w)
	inventory, ok := first.(model.Inventory)
	if !ok {
		t.Fatalf("first observation = %+v, want an inventory", first)
	}
	wantDevices(t, inventory, devicesOf(node))
	if inventory.Source != model.NVML || inventory.DriverVersion != simnode.DriverVersion {
		t.Errorf("inventory is from %q, driver %q", inventory.Source, inventory.DriverVersion)
	}
	if inventory.Began < before || inventory.Began > clock.Uptime() {
		t.Errorf("Began = %v, want between %v and now", inventory.Began, before)
	}
	if got, want := next[model.Observation](w), (model.SourceStatus{Source: model.NVML, State: model.SourceOK}); got != want {
		t.Errorf("second observation = %+v, want %+v", got, want)
	}
}

func TestLibraryIsFoundUnderTheDriverRoot(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 2})
	must(t, os.Symlink("/lib", node.Dir+"/lib64"))
	wantDevices(t, next[model.Inventory](startWatch(t, nvml.Library{DriverRoot: node.Dir})), devicesOf(node))
}

func TestXidsArriveInsideTheirWindowsAndOldOnesDoNot(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{})
	must(t, node.Raise(simnode.Xid{GPU: 1, Code: 48}))
	w := watchNode(t, node)

	for _, xid := range []simnode.Xid{
		{GPU: 1, Code: 31},
		{GPU: 7, Code: 999},
		{GPU: 0, Code: 94, MIG: &simnode.Instance{GPUInstance: 5, ComputeInstance: 0}},
	} {
		before := clock.Uptime()
		must(t, node.Raise(xid))
		after := clock.Uptime()
		got := next[model.Fault](w)
		want := model.Fault{
			Signal: model.Signal{Kind: model.Xid, Code: xid.Code},
			Source: model.NVML, PCI: model.PCI(node.GPUs[xid.GPU].PCI), Window: got.Window,
		}
		if xid.MIG != nil {
			want.GPUInstance, want.ComputeInstance = model.Some(5), model.Some(0)
		}
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("fault (-want +got):\n%s", diff)
		}
		if got.Window.After > after || got.Window.By < before {
			t.Errorf("window %+v misses the Xid, raised between %v and %v", got.Window, before, after)
		}
	}
}

func TestAFloodLosesNoXid(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 1})
	w := watchNode(t, node)
	const flood = 2000
	for i := range flood {
		must(t, node.Raise(simnode.Xid{Code: 100 + i, Via: simnode.ViaNVML}))
	}
	for i := range flood {
		if got := next[model.Fault](w).Code; got != 100+i {
			t.Fatalf("got Xid %d, want %d", got, 100+i)
		}
	}
}

func TestAFrozenChildGivesAWideWindow(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 1})
	w := watchNode(t, node)
	child := childOf(t, node)
	must(t, syscall.Kill(child.PID, syscall.SIGSTOP))
	var status syscall.WaitStatus
	_, err := syscall.Wait4(child.PID, &status, syscall.WUNTRACED, nil)
	must(t, err)

	frozen := clock.Uptime()
	must(t, node.Raise(simnode.Xid{Code: 31}))
	must(t, node.Raise(simnode.Xid{Code: 43}))
	thawed := clock.Uptime()
	must(t, syscall.Kill(child.PID, syscall.SIGCONT))
	for range 2 {
		if window := next[model.Fault](w).Window; window.After > frozen || window.By < thawed {
			t.Errorf("window %+v does not span the freeze from %v to %v", window, frozen, thawed)
		}
	}
}

func TestALostGPUKeepsItsNameAndHidesNoOther(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 3})
	w := watchNode(t, node)
	must(t, node.Raise(simnode.Xid{GPU: 1, Code: 79, Via: simnode.ViaNVML}))
	if fault := next[model.Fault](w); fault.Code != 79 || fault.PCI != model.PCI(node.GPUs[1].PCI) {
		t.Errorf("fault = %+v, want 79 on GPU 1", fault)
	}
	want := devicesOf(node)
	want[1] = lost(want[1])
	wantDevices(t, until(w, func(i model.Inventory) bool { return i.Devices[1].Lost }), want)

	// The neighbour's windows must move on too, or its faults could hit no new run.
	for lost, after := clock.Uptime(), model.Uptime(0); after < lost; {
		must(t, node.Raise(simnode.Xid{GPU: 2, Code: 31}))
		after = next[model.Fault](w).Window.After
	}

	must(t, node.FailGPU(1, simnode.EveryCall, simnode.UnknownError))
	changed := clock.Uptime()
	wantDevices(t, until(w, func(i model.Inventory) bool { return i.Began > changed }), want)

	must(t, node.HealGPU(1))
	wantDevices(t, until(w, func(i model.Inventory) bool { return !i.Devices[1].Lost }), devicesOf(node))
}

func TestAGPULostFromTheStartIsHeardOnceItAnswers(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 2})
	must(t, node.LoseGPU(0))
	w := startWatch(t, nvml.Library{Path: node.Library()})
	wantDevices(t, next[model.Inventory](w), devicesOf(node)[1:])
	if status := next[model.SourceStatus](w); status.State != model.SourceOK || !strings.Contains(status.Detail, "GPU 0 (GPU is lost)") {
		t.Errorf("status = %+v, want ok with a word on GPU 0", status)
	}

	must(t, node.HealGPU(0))
	until(w, func(status model.SourceStatus) bool { return status.Detail == "" })
	must(t, node.Raise(simnode.Xid{GPU: 0, Code: 13}))
	if fault := next[model.Fault](w); fault.PCI != model.PCI(node.GPUs[0].PCI) {
		t.Errorf("fault = %+v, want one on GPU 0", fault)
	}
}

func TestALostGPUKeepsItsNameForTheNextChild(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 2})
	library := &nvml.Library{Path: node.Library(), Program: self(t), Period: period}
	first := start(t, library)
	next[model.Inventory](first)
	first.cancel()
	_ = first.end()

	must(t, node.LoseGPU(0))
	if got := next[model.Inventory](start(t, library)).Devices[0]; !got.Lost || got.UUID != node.GPUs[0].UUID {
		t.Errorf("got %+v, want GPU 0 as lost", got)
	}
}

func TestAGPUThatGivesOnlyErrorsHasNotAnswered(t *testing.T) {
	t.Parallel()
	naming := []string{"nvmlDeviceGetHandleByIndex_v2", "nvmlDeviceGetPciInfo_v3", "nvmlDeviceGetUUID"}
	for name, test := range map[string]struct {
		result    simnode.Return
		stillWork []string
	}{
		"nothing works":  {simnode.UnknownError, nil},
		"its name works": {simnode.UnknownError, naming},
		"calls time out": {simnode.Timeout, naming},
	} {
		t.Run(name, func(t *testing.T) {
			node := simnode.ForTest(t, simnode.Options{GPUs: 2})
			w := watchNode(t, node)
			for _, function := range test.stillWork {
				must(t, node.FailGPU(0, function, 0))
			}
			must(t, node.FailGPU(0, simnode.EveryCall, test.result))
			must(t, node.FailGPU(1, "nvmlDeviceGetPowerUsage", simnode.UnknownError))
			changed := clock.Uptime()
			want := devicesOf(node)
			want[0].Unresponsive, want[0].InstancesUnknown, want[0].UsersUnknown = true, true, true
			wantDevices(t, until(w, func(i model.Inventory) bool { return i.Began > changed }), want)

			must(t, node.HealGPU(0))
			until(w, func(i model.Inventory) bool { return !i.Devices[0].Unresponsive })
		})
	}
}

func TestAMissingReadingCostsOnlyItself(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{
		GPUs:           2,
		WithoutSymbols: []string{"nvmlDeviceGetSerial", "nvmlErrorString", "nvmlDeviceGetSupportedEventTypes", "nvmlSystemGetDriverVersion"},
	})
	must(t, node.SetGPU(0, "minor", ""))
	must(t, node.DisableEvents(1))
	w := watchNode(t, node)
	want := devicesOf(node)
	want[0].Serial, want[1].Serial, want[0].Minor = "", "", model.Optional[int]{}
	wantDevices(t, next[model.Inventory](w), want)
}

func TestWithoutEventsTheSourceIsDownButStillListsGPUs(t *testing.T) {
	t.Parallel()
	for why, arrange := range map[string]struct {
		without []string
		change  func(*simnode.Node) error
	}{
		"Xid events are not supported":           {change: func(n *simnode.Node) error { return n.DisableEvents(0) }},
		"the library has no nvmlEventSetWait_v2": {without: []string{simnode.WaitCall}, change: (*simnode.Node).Heal},
		"cannot wait for events: Unknown Error":  {change: func(n *simnode.Node) error { return n.Fail(simnode.WaitCall, simnode.UnknownError) }},
	} {
		t.Run(why, func(t *testing.T) {
			node := simnode.ForTest(t, simnode.Options{GPUs: 1, WithoutSymbols: arrange.without})
			must(t, arrange.change(node))
			w := startWatch(t, nvml.Library{Path: node.Library()})
			status := until(w, func(status model.SourceStatus) bool { return status.State == model.SourceDown })
			wantError(t, errors.New(status.Detail), why, "--kmsg")
			wantDevices(t, next[model.Inventory](w), devicesOf(node))
		})
	}
}

func TestAFailedStartNamesCauseAndCure(t *testing.T) {
	t.Parallel()
	for _, test := range []struct {
		function    string
		result      simnode.Return
		cause, cure string
	}{
		{simnode.InitCall, simnode.DriverNotLoaded, "driver is not loaded", "nvidia-smi"},
		{simnode.InitCall, simnode.VersionMismatch, "kernel module's version", "--driver-root"},
		{simnode.InitCall, simnode.NoPermission, "no permission", "privileged"},
		{"nvmlDeviceGetCount_v2", simnode.UnknownError, "cannot count", "nvidia-smi"},
		{"nvmlDeviceGetHandleByIndex_v2", simnode.NoPermission, "no GPU answers", "privileged"},
	} {
		t.Run(test.cause, func(t *testing.T) {
			node := simnode.ForTest(t, simnode.Options{})
			must(t, node.Fail(test.function, test.result))
			wantError(t, startWatch(t, nvml.Library{Path: node.Library()}).end(), test.cause, test.cure)
		})
	}
}

func TestTheWrongLibraryIsRefused(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{LogFile: true, WithoutSymbols: []string{simnode.InitCall}})
	wantError(t, startWatch(t, nvml.Library{Path: node.Library()}).end(), "has no nvmlInit_v2", "--nvml-library")
	wantError(t, startWatch(t, nvml.Library{Path: node.Kmsg()}).end(), "cannot load NVML", node.Kmsg(), "--nvml-library")
}

func TestAnotherGPUAtAnIndexStartsNVMLAgain(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 1})
	w := watchNode(t, node)
	must(t, node.SetGPU(0, "uuid", "GPU-00000000-1111-2222-3333-444444444444"))
	wantError(t, w.end(), "GPUs have changed")
}

func TestACrashIsAnErrorAndTheNextChildWorks(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 1})
	w := watchNode(t, node)
	must(t, node.Crash("nvmlDeviceGetPowerUsage"))
	wantError(t, w.end(), "crashed", "SIGABRT")
	must(t, node.Heal())
	watchNode(t, node)
}

func TestAHungChildIsKilled(t *testing.T) {
	t.Parallel()
	for _, function := range []string{"nvmlDeviceGetPowerUsage", simnode.WaitCall} {
		t.Run(function, func(t *testing.T) {
			node := simnode.ForTest(t, simnode.Options{GPUs: 2})
			w := startWatch(t, nvml.Library{Path: node.Library(), Silence: time.Second})
			next[model.Inventory](w)
			must(t, node.Hang(function))
			status := until(w, func(status model.SourceStatus) bool { return status.State == model.SourceDown })
			wantError(t, w.end(), "hung for 1s", status.Detail)
		})
	}
}

func TestAStartHasSixTimesAsLongAsAReading(t *testing.T) {
	t.Parallel()
	const silence = 500 * time.Millisecond
	node := simnode.ForTest(t, simnode.Options{GPUs: 2})
	must(t, node.Hang(simnode.InitCall))
	began := time.Now()
	wantError(t, startWatch(t, nvml.Library{Path: node.Library(), Silence: silence}).end(), "hung for 3s")
	if lasted := time.Since(began); lasted < 6*silence {
		t.Errorf("the child was killed after %v", lasted)
	}
}

func TestAHungChildThatKeepsConfidentialGPUsAliveIsWaitedFor(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 2})
	must(t, node.SetConfidential())
	must(t, node.SetReadings(1, simnode.Readings{simnode.Persistence: 0}))
	w := startWatch(t, nvml.Library{Path: node.Library(), Silence: 2 * time.Second})
	wantEqual(t, model.Attachment{Fragile: true}, next[model.Attachment](w))

	must(t, node.Hang("nvmlDeviceGetPowerUsage"))
	status := until(w, func(status model.SourceStatus) bool { return status.State == model.SourceDown })
	wantError(t, errors.New(status.Detail), "has hung", "confidential")
	must(t, node.Heal())
	wantEqual(t, model.SourceOK, next[model.SourceStatus](w).State)

	must(t, node.SetReadings(1, simnode.Readings{simnode.Persistence: 1}))
	wantEqual(t, model.Attachment{}, next[model.Attachment](w))
	next[model.Inventory](w)
}

func TestAHealthyChildOutlivesTheSilenceLimit(t *testing.T) {
	t.Parallel()
	const silence = 4 * time.Second
	node := simnode.ForTest(t, simnode.Options{GPUs: 2})
	w := startWatch(t, nvml.Library{Path: node.Library(), Silence: silence})
	first := next[model.Inventory](w)
	must(t, node.LoseGPU(1))
	until(w, func(i model.Inventory) bool { return i.Began > first.Began+silence*5/4 })
}

func TestCancellingReapsEvenAHungChild(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 1})
	w := watchNode(t, node)
	child := childOf(t, node)
	must(t, node.Hang(simnode.EveryCall))
	w.cancel()
	if err := w.end(); !errors.Is(err, context.Canceled) {
		t.Errorf("Watch = %v, want it cancelled", err)
	}
	wantReaped(t, child)
}

func TestAHungChildExitsWhenItsInputCloses(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 1})
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	child := exec.CommandContext(ctx, self(t), "nvml", "--library", node.Library())
	stdin, err := child.StdinPipe()
	must(t, err)
	stdout, err := child.StdoutPipe()
	must(t, err)
	must(t, child.Start())
	_, err = bufio.NewReader(stdout).ReadString('\n')
	must(t, err)
	must(t, node.Hang(simnode.EveryCall))
	must(t, stdin.Close())
	must(t, child.Wait())
}

func TestWrongArgumentsGetTheUsage(t *testing.T) {
	t.Parallel()
	for _, args := range [][]string{{"smi"}, {"nvml", "--period=0"}, {"nvml", "--nope"}, {"nvml", "extra"}, {"dcgm"}, {"dcgm", "--sys-root=/"}} {
		output, err := exec.CommandContext(t.Context(), self(t), args...).CombinedOutput()
		if err == nil || !strings.HasPrefix(string(output), "usage: gpuwitness-driver nvml") {
			t.Errorf("%q gave %q, %v", args, output, err)
		}
	}
}
