package simnode

import (
	"crypto/sha256"
	"fmt"
	"strconv"
	"strings"
)

// DriverVersion is the version of the simulated driver, unless Options.Driver is set.
const DriverVersion = "595.45.04"

const maxGPUs = 64 // MAX_GPUS in the library

// A GPU is the identity of one simulated GPU. It depends only on the index and
// on the number of GPUs.
type GPU struct {
	Index  int
	Minor  int // differs from Index, unless the node has one GPU
	UUID   string
	PCI    string // as Xid lines spell it, "0000:3b:00"
	Model  string
	Serial string
	VBIOS  string
	NUMA   int64 // as the device plugin tells the kubelet
}

// BusID returns the address as lspci prints it.
func (g GPU) BusID() string { return g.PCI + ".0" }

func newGPU(index, count int, geForce bool) GPU {
	buses := [...]int{0x19, 0x3b, 0x4c, 0x5d, 0x9b, 0xbb, 0xcb, 0xdb}
	gpu := GPU{
		Index:  index,
		Minor:  (index + 1) % count,
		UUID:   "GPU-" + uuidOf("gpu "+strconv.Itoa(index)),
		PCI:    fmt.Sprintf("%04x:%02x:00", index/len(buses), buses[index%len(buses)]),
		Model:  "NVIDIA H100 80GB HBM3",
		Serial: strconv.Itoa(1650000012000 + 37*index),
		VBIOS:  "96.00.99.00.01",
	}
	if geForce {
		gpu.Model, gpu.Serial, gpu.VBIOS = "NVIDIA GeForce RTX 4090", "", "95.02.3C.40.1B"
	}
	return gpu
}

// uuidOf returns a UUID that looks random, and is the same for the same seed.
func uuidOf(seed string) string {
	sum := sha256.Sum256([]byte(seed))
	return fmt.Sprintf("%x-%x-%x-%x-%x", sum[:4], sum[4:6], sum[6:8], sum[8:10], sum[10:16])
}

// FindGPU returns the GPU with this index or UUID.
func (n *Node) FindGPU(name string) (GPU, error) {
	for _, gpu := range n.GPUs {
		if name == strconv.Itoa(gpu.Index) || strings.EqualFold(name, gpu.UUID) {
			return gpu, nil
		}
	}
	return GPU{}, fmt.Errorf("no GPU %q: give an index from 0 to %d, or a UUID from simnode gpus", name, len(n.GPUs)-1)
}

func (n *Node) gpu(index int) (GPU, error) { return n.FindGPU(strconv.Itoa(index)) }
