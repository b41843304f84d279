package blackbox

import (
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

// order runs a command on the node's admin socket, and returns all that it printed.
func (n *node) order(wantExit int, args ...string) string {
	n.t.Helper()
	cmd := command(n.t.Context(), "gpuwitness", args...)
	cmd.Env = append(cmd.Env, "GPUWITNESS_STATE_DIR="+n.StateDir())
	stdout, stderr, code := output(n.t, cmd)
	if code != wantExit || code != 0 && strings.Count(stdout+stderr, "\n") != 1 {
		n.t.Fatalf("gpuwitness %v: exit %d, want %d:\n%s%s", args, code, wantExit, stdout, stderr)
	}
	return stdout + stderr
}

func (n *node) sigkill() {
	n.t.Helper()
	n.must(n.agent.Process.Kill())
	_ = n.agent.Wait() // it says "killed"
}

func (n *node) awaitState(index int, state string) {
	n.t.Helper()
	n.await(fmt.Sprintf("GPU %d to be %s", index, state), func() bool { return n.gpu(index).State == state })
}

func TestClearEndsAFailureForGood(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 3, LogFile: true})
	n.addPod("trainer", n.GPUs[1].UUID)
	n.startReady(bothSources)
	for index := range n.GPUs {
		n.must(n.Raise(simnode.Xid{GPU: index, Code: 48, Via: simnode.ViaLog}))
		n.awaitState(index, "failed")
	}

	wantContains(t, n.order(1, "clear", "0", "7"), `no GPU "7"`, "GPU 2 "+n.GPUs[2].UUID)
	wantContains(t, n.order(0, "clear", "1", strings.ToLower(n.GPUs[1].UUID), n.GPUs[2].BusID()),
		"GPU 1 "+n.GPUs[1].UUID+" was failed, and is now healthy.\nGPU 2 "+n.GPUs[2].UUID+" was failed, and is now healthy.\n")
	wantContains(t, n.logged(), `"GPU cleared"`, fmt.Sprintf(`"by":"uid %d, pid `, os.Getuid()))

	n.sigkill() // which leaves the socket behind
	wantContains(t, n.order(1, "clear", "0"), "no agent listens", "--state-dir")
	n.startReady(bothSources)
	for index, want := range []string{"failed", "healthy", "healthy"} {
		if got := n.gpu(index).State; got != want {
			t.Errorf("after a restart GPU %d is %s, want %s", index, got, want)
		}
	}
	n.want("fail", "live", "trainer", oldRun)
	n.want("ok", "ready", "trainer", newRun)
	wantContains(t, n.order(0, "clear", "--all"), "was failed, and is now healthy", "was healthy, and is still healthy")
}

func TestClearWarnsOfTroubleThatComesBack(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 1})
	n.must(n.SetReadings(0, simnode.Readings{simnode.RemapFailed: 1}))
	n.startReady(bothSources)
	wantContains(t, n.order(0, "clear", "0"), "Warning: at the last reading of GPU 0, row remapping had failed")
	n.awaitState(0, "failed")
}

func TestOrdersTakeOnlyThePrivateSocket(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 1})
	dir := filepath.Join(n.StateDir(), strings.Repeat("long", 40))
	n.startReady(bothSources, "--state-dir="+dir)
	n.order(0, "clear", "--all", "--state-dir", dir)

	socket := filepath.Join(dir, "admin.sock")
	info, err := os.Stat(socket)
	n.must(err)
	if info.Mode() != fs.ModeSocket|0o600 {
		t.Errorf("the socket's mode is %v", info.Mode())
	}
	for _, route := range []string{"/clear", "/release"} {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, n.url+route, strings.NewReader("{}"))
		n.must(err)
		response, err := http.DefaultClient.Do(request)
		n.must(err)
		n.must(response.Body.Close())
		if response.StatusCode != http.StatusNotFound {
			t.Errorf("POST %s on the TCP port: %s", route, response.Status)
		}
	}

	n.stop()
	if _, err := os.Stat(socket); err == nil {
		t.Error("the socket outlived the agent")
	}
}

func TestAgentWorksWithoutItsSocket(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 1})
	n.addPod("chat", n.GPUs[0].UUID)
	// Permissions would not keep root from making one.
	n.must(os.MkdirAll(filepath.Join(n.StateDir(), "admin.sock", "in the way"), 0o700))
	n.startReady(bothSources)

	wantContains(t, n.logged(), "no admin socket")
	wantContains(t, n.order(1, "clear", "0"), "no agent listens", "able to write")
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 48}))
	n.awaitFailure("chat")
}

func TestWrongOrderGetsOneLine(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 1})
	n.startReady(bothSources)
	for args, want := range map[string]string{
		"clear":                     "or --all",
		"clear 0 --all":             "or --all",
		"release --for=0":           "from 1s to 24h",
		"release --for=25h":         "from 1s to 24h",
		"release --for=soon":        "--for",
		"release --for=1m --resume": "either",
		"clear 0 --state-dir=" + filepath.Join(n.Dir, "missing"): "no agent listens",
	} {
		wantContains(t, n.order(1, strings.Fields(args)...), want)
	}
}
