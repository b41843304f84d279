package nvml

import (
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"testing"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

func TestInformationLeavesOutWhatTheDriverDoesNotKnow(t *testing.T) {
	const pci = "0000:3b:00"
	for text, want := range map[string]model.Device{
		"Model: \t\t NVIDIA L4\nGPU UUID: \t GPU-1f\nVideo BIOS: \t 95.04\nBus Location: \t 0000:3b:00.0\nDevice Minor: \t 2\n": {
			PCI: pci, Model: "NVIDIA L4", UUID: "GPU-1f", VBIOS: "95.04", Minor: model.Some(2),
		},
		"Model: \t\t Unknown\nGPU UUID: \t GPU-????????-????\nVideo BIOS: \t ??.??\n": {PCI: pci},
	} {
		if got := parseInformation(pci, text); !reflect.DeepEqual(got, want) {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
}

func TestAReloadedModuleChangesTheListing(t *testing.T) {
	files := DriverFiles{ProcRoot: t.TempDir(), SysRoot: t.TempDir()}
	load := func() listing {
		version, draft := files.versionFile(), filepath.Join(files.SysRoot, "draft")
		if err := errors.Join(os.MkdirAll(filepath.Dir(version), 0o755), os.WriteFile(draft, []byte("570.158.01\n"), 0o644), os.Rename(draft, version)); err != nil {
			t.Fatal(err)
		}
		return files.list()
	}
	if !files.list().equal(listing{}) {
		t.Error("a node without a driver has a listing")
	}
	first := load()
	if !first.equal(files.list()) {
		t.Error("the listing changed by itself")
	}
	if first.equal(load()) {
		t.Error("a reload of the same version went unnoticed")
	}
}
