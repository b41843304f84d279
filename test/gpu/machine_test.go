//go:build gpu

package gpu

import (
	"bufio"
	"cmp"
	"errors"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

// patience bounds waits that end at once unless something is broken.
const patience = time.Minute

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	tick, deadline := time.Tick(100*time.Millisecond), time.After(patience)
	for !holds() {
		select {
		case <-tick:
		case <-deadline:
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// requireGPU skips the test, before it has touched anything, where there is no GPU.
func requireGPU(t *testing.T) {
	t.Helper()
	if _, err := exec.LookPath("nvidia-smi"); err != nil {
		t.Skip("no NVIDIA GPU here: nvidia-smi is not on PATH")
	}
	if out, err := exec.CommandContext(t.Context(), "nvidia-smi", "--list-gpus").CombinedOutput(); err != nil {
		t.Skipf("no NVIDIA GPU here: nvidia-smi says %q", strings.TrimSpace(string(out)))
	}
}

// askSMI returns nvidia-smi's rows by field. What a GPU does not report is empty.
func askSMI(t *testing.T, query string, fields ...string) (rows []map[string]string) {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), "nvidia-smi", query+"="+strings.Join(fields, ","), "--format=csv,noheader,nounits").Output()
	if err != nil {
		t.Fatalf("nvidia-smi %s: %v: %s", query, err, out)
	}
	for line := range strings.Lines(string(out)) {
		row := map[string]string{}
		for i, value := range strings.SplitN(strings.TrimSpace(line), ", ", len(fields)) {
			if !strings.HasPrefix(value, "[") && value != "N/A" {
				row[fields[i]] = value
			}
		}
		rows = append(rows, row)
	}
	return rows
}

// idleGPU returns a GPU on which a fault can disturb nobody.
func idleGPU(t *testing.T) (uuid string) {
	t.Helper()
	users := askSMI(t, "--query-compute-apps", "gpu_uuid")
	for _, gpu := range askSMI(t, "--query-gpu", "uuid", "mig.mode.current") {
		isBusy := slices.ContainsFunc(users, func(user map[string]string) bool { return user["gpu_uuid"] == gpu["uuid"] })
		if !isBusy && gpu["mig.mode.current"] != "Enabled" {
			return gpu["uuid"]
		}
	}
	t.Skip("every GPU is in use or in MIG mode, and this test raises faults only on an idle, whole one")
	return ""
}

// A kernelLog counts new Xid lines without the product's parser.
type kernelLog struct {
	path string
	fd   int
	text []byte
}

// openKernelLog returns nil if the log cannot be read. It never writes to it.
func openKernelLog(t *testing.T) *kernelLog {
	t.Helper()
	path := cmp.Or(os.Getenv("GPUWITNESS_KMSG"), "/dev/kmsg")
	if path == "off" {
		return nil
	}
	fd, err := syscall.Open(path, syscall.O_RDONLY|syscall.O_NONBLOCK|syscall.O_CLOEXEC, 0)
	if err != nil {
		t.Logf("cannot read %s (%v), so only NVML is tested: run as root for both", path, err)
		return nil
	}
	t.Cleanup(func() { _ = syscall.Close(fd) })
	if _, err := syscall.Seek(fd, 0, io.SeekEnd); err != nil {
		t.Fatalf("skip to the end of %s: %v", path, err)
	}
	return &kernelLog{path: path, fd: fd}
}

// xids returns how often each code was logged for a GPU since the log was opened.
func (k *kernelLog) xids(t *testing.T, pci string) map[int]int {
	t.Helper()
	buffer := make([]byte, 16<<10)
	for {
		n, err := syscall.Read(k.fd, buffer)
		if n == 0 || errors.Is(err, syscall.EAGAIN) {
			break
		}
		if err != nil {
			t.Fatalf("read %s: %v", k.path, err)
		}
		k.text = append(k.text, buffer[:n]...)
	}
	counts := map[int]int{}
	for _, match := range regexp.MustCompile(`;NVRM: Xid \(PCI:`+pci+`[^)]*\): (\d+),`).FindAllSubmatch(k.text, -1) {
		code, _ := strconv.Atoi(string(match[1]))
		counts[code]++
	}
	return counts
}

// An agent is the built program, with no Kubernetes around it.
type agent struct{ client *api.Client }

func startAgent(t *testing.T, log *kernelLog) agent {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil || listener.Close() != nil {
		t.Fatalf("find a free port: %v", err)
	}
	address, empty, kmsg := listener.Addr().String(), t.TempDir(), "off"
	if log != nil {
		kmsg = log.path
	}
	cmd := exec.CommandContext(t.Context(), "../../bin/gpuwitness", "agent", "--listen="+address, "--kmsg="+kmsg, "--kube=off",
		"--pod-resources-dir="+empty, "--device-plugins-dir="+empty, "--state-dir="+t.TempDir())
	cmd.Stderr, cmd.WaitDelay = t.Output(), 10*time.Second
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	if err := cmd.Start(); err != nil {
		t.Fatalf("%v: run this test with `make test-gpu`", err)
	}
	t.Cleanup(func() { _ = cmd.Wait() }) // the test's context has ended it

	client, err := api.NewClient(address)
	if err != nil {
		t.Fatal(err)
	}
	eventually(t, "the agent reads the driver", func() bool {
		node, err := client.GPUs(t.Context())
		return err == nil && node.Sources["nvml"].State == "ok" && (log == nil || node.Sources["kmsg"].State == "ok") &&
			slices.ContainsFunc(node.GPUs, func(gpu api.GPU) bool { return !gpu.ReadAt.IsZero() })
	})
	return agent{client}
}

func (a agent) node(t *testing.T) api.GPUs {
	t.Helper()
	node, err := a.client.GPUs(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	return node
}

func (a agent) gpu(t *testing.T, uuid string) api.GPU {
	t.Helper()
	gpus := a.node(t).GPUs
	i := slices.IndexFunc(gpus, func(gpu api.GPU) bool { return gpu.UUID == uuid })
	if i < 0 {
		t.Fatalf("the agent does not list %s: %+v", uuid, gpus)
	}
	return gpus[i]
}

func buildLauncher(t *testing.T) (path string) {
	t.Helper()
	path = filepath.Join(t.TempDir(), "launch")
	if out, err := exec.CommandContext(t.Context(), "gcc", "-Wall", "-o", path, "testdata/launch.c", "-ldl").CombinedOutput(); err != nil {
		t.Fatalf("compile the launcher: %v\n%s", err, out)
	}
	return path
}

// runBadKernel returns once the kernel has faulted. Its process lives until the
// test ends.
func runBadKernel(t *testing.T, launcher, kernel, uuid string) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), launcher, "testdata/faults.ptx", kernel)
	cmd.Env, cmd.Stderr = append(os.Environ(), "CUDA_VISIBLE_DEVICES="+uuid), t.Output()
	stdin, stdinErr := cmd.StdinPipe()
	stdout, stdoutErr := cmd.StdoutPipe()
	cmd.Cancel, cmd.WaitDelay = stdin.Close, patience
	if err := errors.Join(stdinErr, stdoutErr, cmd.Start()); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cmd.Wait() }) // it has said all that matters
	said, _ := bufio.NewReader(stdout).ReadString('\n')
	if !strings.HasPrefix(said, "faulted") {
		t.Fatalf("%s did not fault", kernel)
	}
	t.Log(kernel, strings.TrimSpace(said))
}
