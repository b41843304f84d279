//go:build gpu

package gpu

import (
	"fmt"
	"math"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

func TestTheInventoryAndReadingsAgreeWithNvidiaSMI(t *testing.T) {
	requireGPU(t)
	a := startAgent(t, openKernelLog(t))
	rows := askSMI(t, "--query-gpu", "uuid", "index", "pci.bus_id", "serial", "vbios_version", "driver_version",
		"temperature.gpu", "enforced.power.limit", "memory.total", "pcie.link.width.max", "ecc.errors.uncorrected.aggregate.total", "name")
	node := a.node(t)
	if len(node.GPUs) != len(rows) {
		t.Errorf("the agent lists %d GPUs, and nvidia-smi %d", len(node.GPUs), len(rows))
	}
	for _, row := range rows {
		gpu := a.gpu(t, row["uuid"])
		for field, got := range map[string]string{
			"name": gpu.Model, "serial": gpu.Serial, "vbios_version": gpu.VBIOS, "driver_version": node.DriverVersion,
		} {
			if row[field] != "" && got != row[field] {
				t.Errorf("%s: %s is %q, and nvidia-smi says %q", gpu.UUID, field, got, row[field])
			}
		}
		if gpu.PCI == "" || !strings.HasSuffix(strings.ToLower(row["pci.bus_id"]), gpu.PCI+".0") {
			t.Errorf("%s: the address is %q, and nvidia-smi says %q", gpu.UUID, gpu.PCI, row["pci.bus_id"])
		}
		for field, reading := range map[string]struct{ value, tolerance float64 }{
			"index":                {number(gpu.Index), 0},
			"temperature.gpu":      {number(gpu.TemperatureCelsius), 10},
			"enforced.power.limit": {number(gpu.Power.LimitWatts), 1},
			"memory.total":         {number(gpu.Memory.TotalBytes) / (1 << 20), 1},
			"pcie.link.width.max":  {number(gpu.PCIe.MaxWidth), 0},

			"ecc.errors.uncorrected.aggregate.total": {number(gpu.ECC.AggregateUncorrected), 0},
		} {
			want, err := strconv.ParseFloat(row[field], 64)
			if agrees := math.Abs(reading.value-want) <= reading.tolerance; err == nil && !agrees {
				t.Errorf("%s: %s is %v, and nvidia-smi says %v", gpu.UUID, field, reading.value, want)
			}
		}
	}
}

// number is NaN for a missing reading, which agrees with nothing.
func number[Reading int | uint64](reading *Reading) float64 {
	if reading == nil {
		return math.NaN()
	}
	return float64(*reading)
}

func TestABadKernelIsOneApplicationFaultOnAHealthyGPU(t *testing.T) {
	requireGPU(t)
	uuid, launcher := idleGPU(t), buildLauncher(t)
	for _, kernel := range []string{"wild_global_store", "wild_shared_store", "deliberate_trap"} {
		t.Run(kernel, func(t *testing.T) {
			log := openKernelLog(t)
			a := startAgent(t, log)
			before := a.gpu(t, uuid)
			if before.State != "healthy" {
				t.Skipf("%s is %s already: %s", uuid, before.State, before.Reasons)
			}

			runBadKernel(t, launcher, kernel, uuid)
			eventually(t, "the agent counts Xid 13, 31 or 43", func() bool {
				added := xidsSince(before, a.gpu(t, uuid))
				return added[13]+added[31]+added[43] > 0
			})
			// The other source's word on the same fault needs time to be counted wrongly.
			echoed := time.Now().Add(3 * time.Second)
			eventually(t, "the agent has read the GPU again", func() bool { return a.gpu(t, uuid).ReadAt.After(echoed) })

			after := a.gpu(t, uuid)
			added := xidsSince(before, after)
			t.Log("the agent counted", added)
			if after.State != "healthy" {
				t.Errorf("the GPU is %s: %s", after.State, after.Reasons)
			}
			if log != nil {
				wantTheLogsCounts(t, added, log.xids(t, after.PCI))
			}
			wantOneApplicationIncident(t, a, uuid, added)
		})
	}
}

// wantTheLogsCounts allows for codes that only NVML reported. Its events come with
// the channels that end, and so may be more or fewer than the lines.
func wantTheLogsCounts(t *testing.T, counted, logged map[int]int) {
	t.Helper()
	for code, lines := range logged {
		if counted[code] != lines {
			t.Errorf("the agent counted Xid %d %d times, and the kernel logged it %d times", code, counted[code], lines)
		}
	}
}

func xidsSince(before, after api.GPU) map[int]int {
	added := map[int]int{}
	for code, count := range after.Xids {
		if count > before.Xids[code] {
			added[code] = count - before.Xids[code]
		}
	}
	return added
}

func wantOneApplicationIncident(t *testing.T, a agent, uuid string, xids map[int]int) {
	t.Helper()
	history, err := a.client.Incidents(t.Context(), url.Values{"gpu": {uuid}})
	if err != nil {
		t.Fatal(err)
	}
	incidents := slices.DeleteFunc(history.Incidents, func(i api.Incident) bool { return i.Historic })
	faults := 0
	for _, count := range xids {
		faults += count
	}
	if len(incidents) != 1 {
		t.Fatalf("%d incidents: %+v", len(incidents), incidents)
	}
	got := incidents[0]
	if fmt.Sprintln(got.Reach, got.Action, got.Count) != fmt.Sprintln("culprit restart-application", faults) {
		t.Errorf("want an application's %d faults, got %+v", faults, got)
	}
}
