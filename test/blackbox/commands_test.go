package blackbox

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

func TestTablesNameTheGPUTheFaultAndTheContainer(t *testing.T) {
	n := newNode(t, simnode.Options{})
	n.addPod("trainer", n.GPUs[3].UUID)
	n.startReady(bothSources)
	n.must(n.Raise(simnode.Xid{GPU: 3, Code: 48}))
	n.await("the incident to name its victim", func() bool { return len(n.incidents("pod=trainer")) == 1 && n.gpu(3).State == "failed" })
	gpuwitness := func(args ...string) string {
		stdout, _, _ := output(t, command(t.Context(), "gpuwitness", append(args, "--agent", n.url)...))
		return strings.Join(strings.Fields(stdout), " ")
	}

	wantContains(t, gpuwitness("gpus"), "3 "+n.GPUs[3].UUID+" failed reset-gpu 48(x1) ml/trainer/main", "GPU 3 is failed: Xid 48", "kmsg ok")
	wantContains(t, gpuwitness("incidents", "--since=1h", "--gpu=3"), "3 Xid 48 (double-bit ECC error) 1 reset-gpu ml/trainer/main (victim)")
	wantContains(t, gpuwitness("incidents", "-n", "other"), "No incidents.")
	wantContains(t, gpuwitness("gpus", "-o", "json"), `"node": "simnode"`)
}

func TestProbeProgramFailsOnlyForAVerdict(t *testing.T) {
	n := newNode(t, simnode.Options{})
	pid := n.addPod("chat", n.GPUs[0].UUID)
	n.startReady(bothSources)
	live := func() (string, int) {
		stdout, stderr, code := output(t, command(t.Context(), "gpuwitness-probe", "live", "--agent", n.url, "--timeout=60s",
			"--namespace", namespace, "--pod", "chat", "--container", container, "--age=3600"))
		return stdout + stderr, code
	}
	if said, code := live(); code != 0 {
		t.Errorf("before the fault: exit %d, %s", code, said)
	}

	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 31, PID: pid}))
	n.awaitFailure("chat")
	if said, code := live(); code != 1 || !strings.HasPrefix(said, "Xid 31 on GPU 0") {
		t.Errorf("after the fault: exit %d, %s", code, said)
	}

	n.stop()
	if said, code := live(); code != 0 {
		t.Errorf("with no agent: exit %d, %s", code, said)
	}
}

func TestMalformedQueryNamesItsParameter(t *testing.T) {
	n := newNode(t, simnode.Options{})
	n.start()
	for path, parameter := range map[string]string{
		"/probe/live?uid=1&age=-1":        "age",
		"/probe/ready?uid=1&fail-on=some": "fail-on",
		"/probe/live?pod=chat":            "namespace",
		"/probe/live?scope=rack":          "scope",
		"/incidents?since=yesterday":      "since",
		"/incidents?gpu=1&gpu=2":          "gpu",
		"/incidents?node=a":               "node",
	} {
		if got := n.get(path); got.status != http.StatusBadRequest || !strings.Contains(got.body, parameter) {
			t.Errorf("%s = %+v, want a 400 that names %s", path, got, parameter)
		}
	}
}

func TestWrongSettingGetsOneLine(t *testing.T) {
	n := newNode(t, simnode.Options{})
	n.start()
	for _, test := range []struct{ arg, env, want string }{
		{arg: "--fail-on=sometimes", want: "fatal, any, hardware, none"},
		{env: "GPUWITNESS_FAIL_ON=sometimes", want: "--fail-on"},
		{arg: "--kube=maybe", want: "auto, on, off"},
		{arg: "--kube=on", want: "--kubeconfig"},
		{arg: "--kube=auto --kubeconfig=/no/such/file", want: "--kubeconfig /no/such/file"},
		{arg: "--listen=nonsense", want: "--listen nonsense"},
		{arg: "--listen=" + strings.TrimPrefix(n.url, "http://"), want: "already in use"},
		{arg: "--state-dir=" + n.StateDir(), want: "another agent"},
		{arg: "--state-dir=" + n.Library(), want: "not a directory"},
		{arg: "--remedy=drain", want: "taint, evict"},
		{arg: "--remedy=taint", want: "need the API server"},
		{arg: "--remedy-budget=-1", want: "--remedy-budget"},
		{env: "GPUWITNESS_REMEDY_DRY_RUN=perhaps", want: "GPUWITNESS_REMEDY_DRY_RUN"},
		{arg: "--repair-condition=Broken", want: "TYPE=True or TYPE=False"},
		{arg: "--kmsg=", want: "--kmsg is empty"},
		{arg: "--kmgs=off", want: "gpuwitness agent --help"},
	} {
		args := slices.Concat([]string{"agent", "--listen=127.0.0.1:0"}, n.AgentFlags(), []string{"--state-dir=" + t.TempDir()}, strings.Fields(test.arg))
		ctx, cancel := context.WithTimeout(t.Context(), patience) // an agent that takes the setting would run for ever
		t.Cleanup(cancel)
		cmd := command(ctx, "gpuwitness", args...)
		cmd.Env = append(cmd.Env, strings.Fields(test.env)...)
		if _, stderr, code := output(t, cmd); code != 1 || strings.Count(stderr, "\n") != 1 || !strings.Contains(stderr, test.want) {
			t.Errorf("%s%s: exit %d with %q, want one line with %q", test.arg, test.env, code, stderr, test.want)
		}
	}
}

func TestCurlGetsTheTableThatTheCommandPrints(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 2})
	n.addPod("chat", n.GPUs[1].UUID)
	n.startPlugin()
	n.startReady(bothSources)
	n.awaitPlugin("registered")

	table := n.get("/gpus?format=table").body
	if printed := n.order(0, "gpus", "--agent", n.url); table != printed {
		t.Errorf("curl gets\n%s\nand the command prints\n%s", table, printed)
	}
	wantContains(t, table, "HOLDERS", "ml/chat/main", "kmsg ok, nvml ok, dcgm off, podresources ok, kubernetes off, journal ok")
	if refusal := n.get("/gpus?format=yaml"); refusal.status != 400 || !strings.Contains(refusal.body, "use json or table") {
		t.Errorf("an unknown format gets %+v", refusal)
	}
}
