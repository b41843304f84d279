package main

import (
	"fmt"
	"math/rand/v2"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

const (
	gpusPerNode = 8
	// A storm's application faults are on the first GPUs. It ends with a
	// contained error on the last.
	stormyGPUs = 6
	lastGPU    = 7

	hardwareXid = 95
	// closingXid fails its container, and needs no reset. While one is due the
	// agent's children let go of the driver, and their memory would not be counted.
	closingXid = 94

	// How many lines there are for each Xid.
	allXid   = 1
	mixedLog = 10
)

// A tally counts Xids by GPU and code.
type tally map[xidOn]int

type xidOn struct{ gpu, code int }

func (t tally) total() (sum int) {
	for _, count := range t {
		sum += count
	}
	return sum
}

// A script makes up a node's kernel messages, the same ones on every node, and
// counts the Xids among them.
type script struct {
	gpus   []simnode.GPU
	random *rand.Rand
	told   tally
}

func newScript(gpus []simnode.GPU) *script {
	return &script{gpus: gpus, random: rand.New(rand.NewPCG(1, 2)), told: tally{}}
}

// pidOf returns the process of the holder with this number.
func pidOf(holder int) int { return 52000 + holder }

func (s *script) xid(gpu, code int, detail string) string {
	s.told[xidOn{gpu, code}]++
	return fmt.Sprintf("NVRM: Xid (PCI:%s): %d, pid=%d, name=python3, %s", s.gpus[gpu].PCI, code, pidOf(gpu), detail)
}

func (s *script) hardwareFault(gpu int) string {
	return s.xid(gpu, hardwareXid, fmt.Sprintf(
		"An uncorrectable double bit error (DBE) has been detected on GPU in the framebuffer at partition %d, subpartition 1.", s.random.IntN(8)))
}

// applicationFault varies the GPU, code and details, so that lines do not repeat.
func (s *script) applicationFault() string {
	n := s.random.IntN
	switch gpu := n(stormyGPUs); n(8) {
	case 0, 1:
		return s.xid(gpu, 13, fmt.Sprintf("Graphics SM Warp Exception on (GPC %d, TPC %d, SM %d): Out Of Range Address", n(8), n(9), n(2)))
	case 2, 3:
		return s.xid(gpu, 31, fmt.Sprintf("channel 0x%08x, intr 00000000. MMU Fault: ENGINE GRAPHICS GPC%d GPCCLIENT_T1_%d faulted @ 0x7f%02x_%05x000. "+
			"Fault is of type FAULT_PDE ACCESS_TYPE_VIRT_READ", n(64), n(8), n(16), n(1<<8), n(1<<20)))
	case 4:
		return s.xid(gpu, 43, fmt.Sprintf("channel 0x%08x", n(4096)))
	default:
		return s.xid(gpu, 45, fmt.Sprintf("channel 0x%08x", n(4096)))
	}
}

// chatter has the shapes of what else a busy node logs. Each takes two numbers.
var chatter = [...]string{
	"cni0: port %d(veth%08x) entered forwarding state",
	"IPv6: ADDRCONF(NETDEV_CHANGE): cali%d%08x: link becomes ready",
	`audit: type=1400 audit(1767225600.120:%d): apparmor="DENIED" operation="ptrace" profile="cri-containerd.apparmor.d" pid=%d comm="ps" requested_mask="read"`,
	"mlx5_core 0000:5e:00.0: mlx5_cmd_out_err:808:(pid %d): ACCESS_REG(0x805) op_mod(0x1) failed, status bad parameter(0x3), syndrome (0x%x)",
	"python3[%d]: segfault at 0 ip 00007f%010x sp 00007ffc1b2e4d10 error 4 in libc.so.6",
	"nfs: server 10.0.4.%d not responding, still trying (%d)",
	"TCP: request_sock_TCP: Possible SYN flooding on port %d. Sending cookies. (%d)",
}

// line returns an Xid once in so many lines, and otherwise chatter.
func (s *script) line(linesPerXid int) string {
	if s.random.IntN(linesPerXid) == 0 {
		return s.applicationFault()
	}
	return fmt.Sprintf(chatter[s.random.IntN(len(chatter))], s.random.IntN(250), s.random.IntN(1<<22))
}

func (s *script) storm(lines, linesPerXid int) []string {
	messages := make([]string, 0, lines)
	for range lines - 1 {
		messages = append(messages, s.line(linesPerXid))
	}
	return append(messages, s.xid(lastGPU, closingXid, "channel 0x00000008"))
}
