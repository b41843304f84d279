package blackbox

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

const (
	namespace = "ml"
	container = "main"
	// The ages of a run that was there for every fault, and of one that has just begun.
	oldRun, newRun = "age=3600", "age=0"
	patience       = 90 * time.Second
)

// A node is a simulated node, and once started, the real agent on it.
type node struct {
	*simnode.Node
	t       *testing.T
	program string // that has the agent command
	url     string
	agent   *exec.Cmd
	log     string // of the latest start
}

func newNode(t *testing.T, options simnode.Options) *node {
	t.Helper()
	t.Parallel()
	return serialNode(t, options)
}

// serialNode is for a test that must not run beside others.
func serialNode(t *testing.T, options simnode.Options) *node {
	t.Helper()
	return &node{Node: simnode.ForTest(t, options), t: t, program: "gpuwitness", log: filepath.Join(t.TempDir(), "agent.log")}
}

func (n *node) must(err error) {
	n.t.Helper()
	if err != nil {
		n.t.Fatal(err)
	}
}

// addPod admits a pod that holds devices, and returns the pid of its process.
func (n *node) addPod(name string, devices ...string) (pid int) {
	n.t.Helper()
	n.must(n.Kubelet.AddPod(simnode.Pod{Namespace: namespace, Name: name, Containers: []simnode.Container{{Name: container, Devices: devices}}}))
	return n.startProcess(name)
}

func (n *node) startProcess(pod string) (pid int) {
	n.t.Helper()
	pid, err := n.StartProcess(simnode.Process{PodUID: simnode.PodUID(namespace, pod), Started: clock.Uptime() - 5*time.Second})
	n.must(err)
	return pid
}

var listening = regexp.MustCompile(`"msg":"starting".*"listen":"([^"]+)"`)

// start runs the agent, and waits until it serves. Later flags override earlier ones.
func (n *node) start(flags ...string) {
	n.t.Helper()
	n.launch(flags...)
	n.awaitListening()
}

func (n *node) launch(flags ...string) {
	n.t.Helper()
	log, err := os.Create(n.log)
	n.must(err)
	defer log.Close()
	n.agent = command(context.Background(), n.program, slices.Concat([]string{"agent", "--listen=127.0.0.1:0"}, n.AgentFlags(), flags)...)
	n.agent.Stderr = log
	n.must(n.agent.Start())
	n.t.Cleanup(n.stop)
}

func (n *node) awaitListening() {
	n.t.Helper()
	n.await("the agent to listen", func() bool {
		match := listening.FindStringSubmatch(n.logged())
		if match != nil {
			n.url = "http://" + match[1]
		}
		return match != nil
	})
}

// startReady also waits until the kubelet's source and those named have started.
func (n *node) startReady(sources []string, flags ...string) {
	n.t.Helper()
	n.start(flags...)
	for _, name := range append(sources, "podresources") {
		n.awaitStart(name)
	}
}

// awaitStart goes by the log, since a driver is ok for only seconds where a GPU is due for a reset.
func (n *node) awaitStart(source string) {
	n.t.Helper()
	n.await(source+" to start", func() bool { return strings.Contains(n.logged(), `"msg":"source is ok","source":"`+source+`"`) })
}

var bothSources = []string{"kmsg", "nvml"}

// stop ends the agent, which must go quietly. With -race, a race makes it exit 66.
func (n *node) stop() {
	if n.agent.ProcessState != nil {
		return
	}
	_ = n.agent.Process.Signal(syscall.SIGCONT)
	_ = n.agent.Process.Signal(syscall.SIGTERM)
	if err := n.agent.Wait(); err != nil {
		n.t.Errorf("the agent ended with %v", err)
	}
	if n.t.Failed() {
		n.t.Logf("the agent's log:\n%s", n.logged())
	}
}

// kill ends the agent as a crash does. A race would not show in its exit code.
func (n *node) kill() {
	n.t.Helper()
	n.must(n.agent.Process.Kill())
	_ = n.agent.Wait() // the signal is checked instead
	status, _ := n.agent.ProcessState.Sys().(syscall.WaitStatus)
	if status.Signal() != syscall.SIGKILL || strings.Contains(n.logged(), "DATA RACE") {
		n.t.Fatalf("the agent ended with %v:\n%s", n.agent.ProcessState, n.logged())
	}
}

func (n *node) logged() string {
	text, _ := os.ReadFile(n.log)
	return string(text)
}

func (n *node) await(what string, holds func() bool) {
	n.t.Helper()
	tick := time.NewTicker(20 * time.Millisecond)
	defer tick.Stop()
	for deadline := time.Now().Add(patience); !holds(); <-tick.C {
		if time.Now().After(deadline) {
			n.t.Fatalf("gave up waiting for %s", what)
		}
	}
}

type answer struct {
	status        int
	verdict, body string
}

func (n *node) get(path string) answer {
	n.t.Helper()
	request, err := http.NewRequestWithContext(n.t.Context(), http.MethodGet, n.url+path, nil)
	n.must(err)
	response, err := http.DefaultClient.Do(request)
	n.must(err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	n.must(err)
	return answer{response.StatusCode, response.Header.Get("X-Gpuwitness-Verdict"), string(body)}
}

func (n *node) gpus() (gpus api.GPUs) {
	n.t.Helper()
	n.must(json.Unmarshal([]byte(n.get("/gpus").body), &gpus))
	return gpus
}

// gpu returns what /gpus says of a simulated GPU, or nothing.
func (n *node) gpu(index int) api.GPU {
	n.t.Helper()
	for _, gpu := range n.gpus().GPUs {
		if gpu.UUID == n.GPUs[index].UUID {
			return gpu
		}
	}
	return api.GPU{}
}

func (n *node) incidents(query string) []api.Incident {
	n.t.Helper()
	var listed api.Incidents
	n.must(json.Unmarshal([]byte(n.get("/incidents?"+query).body), &listed))
	return listed.Incidents
}

func (n *node) awaitSource(name, state string) (source api.Source) {
	n.t.Helper()
	n.await(name+" to be "+state, func() bool {
		var listed struct{ Sources map[string]api.Source }
		n.must(json.Unmarshal([]byte(n.get("/gpus").body), &listed))
		source = listed.Sources[name]
		return source.State == state && source.Detail != "starting"
	})
	return source
}

func (n *node) awaitXids(index, code, count int) {
	n.t.Helper()
	n.await(fmt.Sprintf("%d of Xid %d on GPU %d", count, code, index), func() bool { return n.gpu(index).Xids[code] == count })
}

// probe asks check, "live" or "ready", about a pod's container.
func (n *node) probe(check, pod string, parameters ...string) answer {
	n.t.Helper()
	return n.get(fmt.Sprintf("/probe/%s?namespace=%s&pod=%s&container=%s&%s", check, namespace, pod, container, strings.Join(parameters, "&")))
}

// awaitFailure waits for a pod's old run to fail, and returns the reason.
func (n *node) awaitFailure(pod string) (reason string) {
	n.t.Helper()
	n.await(pod+" to fail its probe", func() bool {
		got := n.probe("live", pod, oldRun)
		reason = got.body
		return got.status == http.StatusServiceUnavailable && got.verdict == "fail"
	})
	return reason
}

// raiseUnnamed fails a pod by a fault that names no process. An agent that is held
// up around one rightly spares the pod, and then gets another.
func (n *node) raiseUnnamed(pod string, xid simnode.Xid) (faults int) {
	n.t.Helper()
	wasSpared := func() bool {
		found := n.incidents("gpu=" + n.GPUs[xid.GPU].UUID)
		return len(found) == 1 && found[0].Count == faults && found[0].Doubt == "not-watching"
	}
	n.await(pod+" to fail its probe", func() bool {
		if faults == 0 || wasSpared() {
			n.must(n.Raise(xid))
			faults++
		}
		return n.probe("live", pod, oldRun).verdict == "fail"
	})
	return faults
}

func (n *node) want(verdict, check, pod string, parameters ...string) {
	n.t.Helper()
	status := http.StatusOK
	if verdict == "fail" {
		status = http.StatusServiceUnavailable
	}
	if got := n.probe(check, pod, parameters...); got.verdict != verdict || got.status != status {
		n.t.Errorf("/probe/%s of %s with %v = %+v, want %s", check, pod, parameters, got, verdict)
	}
}

func wantContains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("want %q in:\n%s", part, text)
		}
	}
}

// command keeps this machine's own cluster and settings out of a program's way.
func command(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, filepath.Join(bin, program), args...)
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "GORACE=atexit_sleep_ms=0"}
	return cmd
}

// output runs a program to its end.
func output(t *testing.T, cmd *exec.Cmd) (stdout, stderr string, exitCode int) {
	t.Helper()
	var out, errOut bytes.Buffer
	cmd.Stdout, cmd.Stderr = &out, &errOut
	if err := cmd.Run(); err != nil && !errors.As(err, new(*exec.ExitError)) {
		t.Fatal(err)
	}
	return out.String(), errOut.String(), cmd.ProcessState.ExitCode()
}
