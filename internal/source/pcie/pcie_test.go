package pcie

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

const (
	root, upstream, downstream, gpu = "0000:15:01.0", "0000:16:00.0", "0000:17:00.0", "0000:19:00.0"
	ownRoot, lone                   = "0000:3a:01.2", "0000:3b:00.0"
)

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// newTree has one GPU behind a switch, and one on a root port of its own.
func newTree(t *testing.T) (simnode.Sysfs, *Source) {
	t.Helper()
	tree := simnode.Sysfs(t.TempDir())
	must(t, tree.AddPCI(simnode.AsGPU, root, upstream, downstream, gpu), tree.AddPCI(simnode.AsGPU, ownRoot, lone))
	return tree, New(string(tree))
}

func devicesOf(t *testing.T, s *Source) []model.BusDevice {
	t.Helper()
	look := s.look()
	if len(look.News) != 1 {
		t.Fatalf("got %+v, want one reading", look)
	}
	return look.News[0].(model.BusReading).Devices
}

func TestOnlyGPUsSwitchesAndPhysicalNICsAreWatchedWithThePortsAboveThem(t *testing.T) {
	tree, s := newTree(t)
	must(t,
		tree.AddPCI(simnode.AsSwitch, "0000:05:00.0"),
		tree.AddPCI(simnode.AsNVMe, root, upstream, "0000:17:01.0", "0000:1a:00.0"),
		tree.AddPCI(simnode.Files{"vendor": "0x10de", "class": "0x040300"}, ownRoot, "0000:3b:00.1"), // a GPU's audio
		tree.AddNIC(simnode.NIC{Name: "mlx5_0", Path: []string{"0000:4a:01.0", "0000:4b:00.1"}}),
		tree.AddNIC(simnode.NIC{Name: "mlx5_9", Path: []string{"0000:4a:01.0", "0000:4b:00.2"}, Parent: "0000:4b:00.1"}),
		tree.AddPCI(simnode.AsNVMe, "0000:5d:00.0"),
	)
	s.Include("0000:5d:00") // the driver's word stands
	var got []string
	for _, device := range devicesOf(t, s) {
		got = append(got, fmt.Sprint(device.Kind, " ", device.Address, device.Ports))
	}
	want := []string{
		"nvswitch 0000:05:00.0[]", "gpu 0000:19:00.0[0000:17:00.0 0000:16:00.0 0000:15:01.0]", "gpu 0000:3b:00.0[0000:3a:01.2]",
		"nic 0000:4b:00.1[0000:4a:01.0]", "gpu 0000:5d:00.0[]",
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
	if look := s.look(); len(look.News) > 0 || look.State != model.SourceOK || look.Detail != "" {
		t.Errorf("with nothing new, it gave %+v", look)
	}
}

func TestARootPortsTotalCountsOnlyWhereNoOtherDeviceCouldHaveSentIt(t *testing.T) {
	tree, s := newTree(t)
	received := simnode.Files{"aer_rootport_total_err_fatal": "2"}
	oldKernel := simnode.Files{"aer_dev_correctable": "Receiver Error 2\r\nBad TLP 5\r\nTOTAL_ERR_COR 7\r"}
	must(t, tree.Set(simnode.PCIDir(root), received), tree.Set(simnode.PCIDir(ownRoot), received), tree.Set(simnode.PCIDir(upstream), oldKernel))
	devices := devicesOf(t, s)
	if behindSwitch, alone := devices[0].Received[model.PCIeFatal], devices[1].Received[model.PCIeFatal]; behindSwitch.Known || alone.Value != 2 {
		t.Errorf("got %v behind the switch and %v alone", behindSwitch, alone)
	}
	if got := devices[0].Links[2].Errors[model.PCIeCorrected]; got.Value != 7 {
		t.Errorf("the switch has %v corrected errors, want 7", got)
	}
}

func TestAWidthIsBelievedOnlyOfALinkThatIsAwakeAndAnswers(t *testing.T) {
	for name, test := range map[string]struct {
		files simnode.Files
		want  int
	}{
		"narrow":    {simnode.Files{"current_link_width": "4"}, 4},
		"idle":      {simnode.Files{"current_link_width": "4", "current_link_speed": "2.5 GT/s PCIe"}, 0},
		"suspended": {simnode.Files{"current_link_width": "4", "power/runtime_status": "suspended"}, 0},
		"no power":  {simnode.Files{"current_link_width": "63", "current_link_speed": "Unknown"}, 0},
		"virtual":   {simnode.Files{"current_link_width": "0"}, 0},
	} {
		tree, s := newTree(t)
		must(t, tree.Set(simnode.PCIDir(lone), test.files))
		if got := devicesOf(t, s)[1].Links[0].Width; got.Value != test.want || got.Known != (test.want > 0) {
			t.Errorf("%s: got %v, want %d", name, got, test.want)
		}
	}
	tree, s := newTree(t)
	must(t, tree.Set(simnode.PCIDir(ownRoot), simnode.Files{"max_link_width": "8"}))
	if got := devicesOf(t, s)[1].Links[0].MaxWidth; got.Value != 8 {
		t.Errorf("in a slot of 8 lanes, it could have %v", got)
	}
}

func TestTheSourceSaysWhatItCannotSee(t *testing.T) {
	want := func(s *Source, state model.SourceState, words string) {
		t.Helper()
		if look := s.look(); look.State != state || !strings.Contains(look.Detail, words) || state == model.SourceDown && len(look.News) > 0 {
			t.Errorf("got %+v, want %s and %q", look, state, words)
		}
	}
	want(New(t.TempDir()), model.SourceOff, "--sys-root")

	tree := simnode.Sysfs(t.TempDir())
	s := New(string(tree))
	must(t, tree.AddPCI(simnode.AsNVMe, "0000:01:00.0"))
	want(s, model.SourceOff, "no GPU")
	must(t, tree.AddPCI(simnode.AsGPU, gpu))
	for name := range simnode.AER(0, 0, 0) {
		must(t, os.Remove(filepath.Join(string(tree), simnode.PCIDir(gpu), name)))
	}
	want(s, model.SourceOK, "no AER counters for 1 of 1")
	must(t, os.RemoveAll(filepath.Join(string(tree), "bus")))
	want(s, model.SourceDown, "bus/pci/devices")
}
