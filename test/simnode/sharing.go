package simnode

import (
	"cmp"
	"fmt"
	"strconv"
)

const maxMIG = 7 // MAX_MIG in the library

// A MIGDevice is one part of a partitioned GPU.
type MIGDevice struct {
	Instance
	UUID      string
	Profile   string
	ProfileID int
	Start     int // the first memory slice
}

// SplitMIG partitions a GPU into up to seven 1g.10gb devices, and returns them.
func (n *Node) SplitMIG(index, count int) ([]MIGDevice, error) {
	var devices []MIGDevice
	for i := range count {
		devices = append(devices, MIGDevice{
			Instance: Instance{GPUInstance: uint32(7 + i)},
			UUID:     "MIG-" + uuidOf(fmt.Sprint("mig ", index, i)),
			Profile:  "1g.10gb", ProfileID: 19, Start: i,
		})
	}
	return devices, n.SetMIG(index, devices...)
}

// SetMIG replaces a GPU's MIG layout. With no devices, it turns MIG off.
func (n *Node) SetMIG(index int, devices ...MIGDevice) error {
	if len(devices) > maxMIG {
		return fmt.Errorf("a GPU has at most %d MIG devices, not %d", maxMIG, len(devices))
	}
	return n.changeGPU(index, func(s state) {
		s[string(migCount)] = strconv.Itoa(len(devices))
		for slot, device := range devices {
			s[partKey("mig", slot, "uuid")] = device.UUID
			s[partKey("mig", slot, "model")] = s["model"] + " MIG " + device.Profile
			s[partKey("mig", slot, "profile")] = device.Profile
			s[partKey("mig", slot, "gi")] = fmt.Sprint(device.GPUInstance)
			s[partKey("mig", slot, "ci")] = fmt.Sprint(device.ComputeInstance)
			s[partKey("mig", slot, "profile.id")] = strconv.Itoa(device.ProfileID)
			s[partKey("mig", slot, "start")] = strconv.Itoa(device.Start)
		}
	})
}

// A Context is a way of using a GPU. NVML has a list of processes for each.
type Context string

// The zero Context means Compute.
const (
	Compute   Context = "compute"
	Graphics  Context = "graphics"
	MPSClient Context = "mps"
)

// A User is a process with a context on a GPU.
type User struct {
	PID         int
	Context     Context
	MemoryBytes uint64 // 0 if the driver does not say
}

// SetUsers replaces the processes that run on a GPU.
func (n *Node) SetUsers(index int, users ...User) error {
	return n.changeGPU(index, func(s state) {
		for _, list := range []Context{Compute, Graphics, MPSClient} {
			delete(s, string(list)+".count")
		}
		for _, user := range users {
			list := string(cmp.Or(user.Context, Compute))
			i := s.next(list+".count") - 1
			s[partKey(list, i, "pid")] = strconv.Itoa(user.PID)
			s[partKey(list, i, "memory")] = strconv.FormatUint(user.MemoryBytes, 10)
			if user.MemoryBytes == 0 {
				delete(s, partKey(list, i, "memory"))
			}
		}
	})
}
