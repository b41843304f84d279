// Package simnode simulates a GPU node in one directory, so that the real agent
// can run with no GPU, no cluster and no root. It needs only Go and gcc.
//
// What the driver shows is kept in files, so several processes may act on one
// node. The kubelet lives in the process that starts it.
package simnode

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"testing"
)

// Name is the name of every simulated node.
const Name = "simnode"

// Options says what kind of node to create. The zero value has eight GPUs.
type Options struct {
	GPUs int
	// GeForce makes them consumer cards in place of H100s on NVSwitches. They have
	// no serial number, ECC, MIG, NVLink or recovery action, and slow PCIe when idle.
	GeForce bool
	// Driver is the driver's version, by default DriverVersion. The README says how
	// older ones differ.
	Driver string
	// LogFile makes the kernel log a regular file, which keeps what is written
	// while no agent reads. By default it is a FIFO, which does not.
	LogFile bool
	// NoDriverFiles leaves out what the kernel module shows in /proc and /sys.
	NoDriverFiles bool
	// WithoutSymbols lists functions to leave out of the NVML library.
	WithoutSymbols []string
	// DCGM adds DCGM's library and a running host engine. See DCGMFlags.
	DCGM bool
	// WithoutDCGMSymbols lists functions to leave out of that library.
	WithoutDCGMSymbols []string
}

// A Node is a simulated node. Its methods are safe for concurrent use.
type Node struct {
	Dir     string
	GPUs    []GPU
	Kubelet *Kubelet // stopped until its Start is called
}

// Create makes a node in dir, which must be empty or missing.
func Create(dir string, options Options) (*Node, error) {
	count := cmp.Or(options.GPUs, 8)
	if count < 1 || count > maxGPUs {
		return nil, fmt.Errorf("a node has 1 to %d GPUs, not %d", maxGPUs, count)
	}
	if entries, _ := os.ReadDir(dir); len(entries) > 0 {
		return nil, fmt.Errorf("%s is not empty: remove it, or choose another directory", dir)
	}
	library, err := nvmlStandIn.compile(options.WithoutSymbols)
	if err != nil {
		return nil, err
	}
	n, err := newNode(dir, count, options.GeForce)
	if err != nil {
		return nil, err
	}
	for _, sub := range []string{n.path("sim"), n.PodResourcesDir(), n.DevicePluginsDir(), n.path("sys/class"), n.path("sys/bus/pci/devices"), n.StateDir()} {
		if err := os.MkdirAll(sub, 0o755); err != nil {
			return nil, err
		}
	}
	version := cmp.Or(options.Driver, DriverVersion)
	err = errors.Join(replaceFile(n.Library(), library), n.createLog(options.LogFile), n.createProc(), n.createDriver(options.GeForce, version))
	if err == nil && !options.NoDriverFiles {
		err = n.createDriverFiles(version)
	}
	if err == nil && options.DCGM {
		err = n.createDCGM(options.WithoutDCGMSymbols)
	}
	if err != nil {
		return nil, err
	}
	return n, nil
}

// Open returns the node that Create made in dir.
func Open(dir string) (*Node, error) {
	driver, err := readState(filepath.Join(dir, "sim", driverState))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%s holds no simulated node: make one with simnode init", dir)
	} else if err != nil {
		return nil, err
	}
	count, err := strconv.Atoi(driver["count"])
	if err != nil {
		return nil, fmt.Errorf("the node in %s is damaged: %w", dir, err)
	}
	return newNode(dir, count, driver["geforce"] == "true")
}

// ForTest creates a node with a running kubelet, and removes it after the test.
func ForTest(tb testing.TB, options Options) *Node {
	tb.Helper()
	dir, err := os.MkdirTemp("", "simnode") //nolint:usetesting // TempDir's names can be too long for a socket
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { _ = os.RemoveAll(dir) })
	n, err := Create(dir, options)
	if err != nil {
		tb.Fatal(err)
	}
	if err := n.Kubelet.Start(); err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(n.Kubelet.Stop)
	return n
}

func newNode(dir string, count int, geForce bool) (*Node, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	n := &Node{Dir: dir}
	for index := range count {
		n.GPUs = append(n.GPUs, newGPU(index, count, geForce))
	}
	n.Kubelet = newKubelet(n)
	return n, nil
}

// AgentFlags returns the flags that point `gpuwitness agent` at this node. The
// caller adds --listen.
func (n *Node) AgentFlags() []string {
	return []string{
		"--kube=off",
		"--cri-socket=off", // or it would look for this machine's
		"--node-name=" + Name,
		"--kmsg=" + n.Kmsg(),
		"--nvml-library=" + n.Library(),
		"--pod-resources-dir=" + n.PodResourcesDir(),
		"--device-plugins-dir=" + n.DevicePluginsDir(),
		"--proc-root=" + n.ProcRoot(),
		"--sys-root=" + n.SysRoot(),
		"--state-dir=" + n.StateDir(),
	}
}

// Kmsg returns the path of the kernel log.
func (n *Node) Kmsg() string { return n.path("kmsg") }

// Library returns the path of the stand-in for NVML.
func (n *Node) Library() string { return n.path("lib", "libnvidia-ml.so.1") }

// PodResourcesDir returns the directory of the kubelet's podresources socket.
func (n *Node) PodResourcesDir() string { return n.path("pod-resources") }

// DevicePluginsDir returns the directory of the kubelet's device checkpoint.
func (n *Node) DevicePluginsDir() string { return n.path("device-plugins") }

// ProcRoot returns the stand-in for /proc.
func (n *Node) ProcRoot() string { return n.path("proc") }

// SysRoot returns the stand-in for /sys.
func (n *Node) SysRoot() string { return n.path("sys") }

// StateDir returns a directory for the agent's own state.
func (n *Node) StateDir() string { return n.path("state") }

func (n *Node) path(elements ...string) string {
	return filepath.Join(n.Dir, filepath.Join(elements...))
}
