package probe

import (
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

func TestAFaultFailsTheProbeWithItsReason(t *testing.T) {
	for _, verb := range []model.ProbeKind{model.Liveness, model.Readiness} {
		c := newContainer(t)
		c.agentSays(hit)
		if got, want := c.run(string(verb), "--fail-on=Any"), (result{exitFailed, xid31 + "\n", ""}); got != want {
			t.Errorf("got %+v, want %+v", got, want)
		}
		want := []model.Query{{
			Check:  verb,
			Who:    model.ContainerRef{UID: ownUID, Container: "server"},
			Age:    model.Some(90 * time.Second),
			FailOn: model.FailOnAny,
		}}
		if diff := cmp.Diff(want, c.questions(), byAddress); diff != "" {
			t.Errorf("questions (-want +got):\n%s", diff)
		}
	}
}

func TestOnlyItsOwnAgeIsSent(t *testing.T) {
	own, none := model.Some(90*time.Second), model.Optional[time.Duration]{}
	for flags, want := range map[string]model.Query{
		"--container server":                  {Who: model.ContainerRef{UID: ownUID, Container: "server"}, Age: own},
		"--container trainer":                 {Who: model.ContainerRef{UID: ownUID, Container: "trainer"}, Age: none},
		"--namespace ml --pod vllm-0":         {Who: model.ContainerRef{Namespace: "ml", Pod: "vllm-0", Container: "server"}, Age: own},
		"--namespace ml --pod vllm-1":         {Who: model.ContainerRef{Namespace: "ml", Pod: "vllm-1", Container: "server"}, Age: none},
		"--namespace ml --pod vllm-1 --age 7": {Who: model.ContainerRef{Namespace: "ml", Pod: "vllm-1", Container: "server"}, Age: model.Some(7 * time.Second)},
	} {
		c := newContainer(t)
		c.agentSays(healthy)
		c.run(strings.Fields("live "+flags)...).want(t, exitOK, "no fault", "")
		want.Check = model.Liveness
		if diff := cmp.Diff([]model.Query{want}, c.questions(), byAddress); diff != "" {
			t.Errorf("%s (-want +got):\n%s", flags, diff)
		}
	}
}

func TestAWholePodIsAskedAboutOnlyFromOutsideAnyPod(t *testing.T) {
	c := newContainer(t)
	c.agentSays(hit)
	c.setMounts()
	c.run("live", "--namespace=ml", "--pod=other").want(t, exitFailed, xid31, "")
	c.run("live", "--namespace=ml", "--pod=vllm-0").want(t, exitOK, "", "pass --container")
	c.env["KUBERNETES_SERVICE_HOST"] = "set by the kubelet"
	c.run("live", "--namespace=ml", "--pod=other").want(t, exitOK, "", "pass --container")
}

func TestNotKnowingNeverKills(t *testing.T) {
	agent := func(handler http.HandlerFunc) func(*container) {
		return func(c *container) { c.env[hostVariable] = listen(c.t, handler) }
	}
	for name, test := range map[string]struct {
		upset   func(*container)
		flags   []string
		warning string
	}{
		"no address":            {upset: func(c *container) { clear(c.env) }, warning: "status.hostIP"},
		"an unexpanded address": {flags: []string{"--agent=http://$(HOST_IP):9479"}, warning: "not expanded"},
		"a bad address":         {flags: []string{"--agent=ftp://node"}, warning: "want an address such as"},
		"a crashed agent":       {upset: agent(hangUp), warning: "no answer from the agent"},
		"a frozen agent":        {upset: agent(hang), flags: []string{"--timeout=20ms"}, warning: "within 20ms"},
		"an older agent":        {upset: agent(answer(400)), warning: "upgrade it"},
		"someone else's 503":    {upset: agent(answer(503)), warning: "no verdict"},
		"someone else's 200":    {upset: agent(answer(200)), warning: "no verdict"},
		"a blind agent": {
			upset: func(c *container) { c.agentSays(model.Verdict{Outcome: model.Unknown, Reason: "blind"}) }, warning: "blind",
		},
		"the header without the status": {warning: "no verdict", upset: agent(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set(verdictHeader, "fail")
		})},
		"a redirect": {warning: "302", upset: func(c *container) {
			agent(http.RedirectHandler(c.env[hostVariable]+"/probe/live", http.StatusFound).ServeHTTP)(c)
		}},
		"no identity": {upset: func(c *container) { c.setMounts() }, warning: "which pod"},
		"no /proc":    {upset: func(c *container) { c.procDir = c.t.TempDir() }, warning: "which pod"},
		"no container name": {
			upset: func(c *container) { c.setMounts(mount("/pods/"+ownUID+"/etc-hosts", "/etc/hosts")) }, warning: "which container",
		},
		"a stuck /proc":       {upset: stickMountinfo, flags: []string{"--timeout=20ms"}, warning: "within 20ms"},
		"a panic":             {upset: func(c *container) { c.getenv = nil }, warning: "bug"},
		"an unknown flag":     {flags: []string{"--failon=any"}, warning: "unknown flag --failon"},
		"a bad value":         {flags: []string{"--fail-on=all"}, warning: "--fail-on"},
		"a timeout of zero":   {flags: []string{"--timeout=0s"}, warning: "positive duration"},
		"a bad --also":        {flags: []string{"--also=localhost:8000"}, warning: "want a URL"},
		"a pod, no namespace": {flags: []string{"--pod=p"}, warning: "go together"},
		"a command, no --":    {flags: []string{"curl"}, warning: "put -- before"},
	} {
		t.Run(name, func(t *testing.T) {
			c := newContainer(t)
			c.agentSays(hit)
			if test.upset != nil {
				test.upset(c)
			}
			args := append([]string{"live"}, test.flags...)
			c.run(args...).want(t, exitOK, "", test.warning)
			c.run(append(args, "--", "false")...).want(t, exitFailed, "false failed", test.warning)
		})
	}
}

// stickMountinfo makes reads of mountinfo block until the test ends.
func stickMountinfo(c *container) {
	path := filepath.Join(c.procDir, "self/mountinfo")
	_ = os.Remove(path)
	if err := unix.Mkfifo(path, 0o644); err != nil {
		c.t.Fatal(err)
	}
	writer, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		c.t.Fatal(err)
	}
	c.t.Cleanup(func() { writer.Close() })
}

func TestTheApplicationDecidesDespiteAMistake(t *testing.T) {
	c := newContainer(t)
	sick := listen(t, answer(500))
	for _, mistake := range []string{"liev", "", "live --nope", "live --nope value", "live ---x", "live --timeout=5"} {
		args := strings.Fields(mistake)
		c.run(args...).want(t, exitOK, "", "warning")
		c.run(append(args, "--also", sick)...).want(t, exitFailed, "answered 500", "warning")
	}
}

func TestAlsoJudgesAsTheKubeletDoes(t *testing.T) {
	secure := httptest.NewTLSServer(answer(200))
	defer secure.Close()
	sick := listen(t, answer(500))
	redirect := func(to string) string { return listen(t, http.RedirectHandler(to, http.StatusFound).ServeHTTP) }
	c := newContainer(t)
	c.agentSays(healthy)
	for _, test := range []struct {
		url    string
		status int
		says   string
	}{
		{listen(t, answer(204)), exitOK, "204"},
		{listen(t, answer(399)), exitOK, "399"},
		{listen(t, answer(400)), exitFailed, "400"},
		{secure.URL, exitOK, "200"},
		{listen(t, hangUp), exitFailed, "failed"},
		{redirect(sick), exitFailed, "500"},
		{redirect(strings.Replace(sick, "127.0.0.1", "localhost", 1)), exitOK, "302"},
		{redirect("/again"), exitFailed, "10 redirects"},
		{strings.Replace(sick, "://", "://user:secret@", 1), exitFailed, "user:xxxxx@"},
	} {
		c.run("live", "--also", secure.URL, "--also", test.url).want(t, test.status, test.says, "")
	}
}

func TestTheCommandIsJudgedAsTheKubeletDoes(t *testing.T) {
	c := newContainer(t)
	c.agentSays(healthy)
	c.run("live", "--", "sh", "-c", "exit 0", "--", "--nope").want(t, exitOK, "status 0", "")
	c.run("live", "--", "sh", "-c", "echo queue; echo stuck >&2; exit 3").want(t, exitFailed, "(exit status 3): queue stuck\n", "")
	c.run("live", "--", "/no/such/check").want(t, exitOK, "", "cannot start")
	c.run("ready", "--", "/no/such/check").want(t, exitFailed, "cannot start", "")
	if got := c.run("live", "--", "sh", "-c", "head -c 1000000 /dev/zero; false"); got.status != exitFailed || len(got.stdout) > maxReason+1 {
		t.Errorf("got status %d and %d bytes", got.status, len(got.stdout))
	}
}

func TestTheApplicationOutlastsTheGPUDeadline(t *testing.T) {
	c := newContainer(t)
	gaveUp := make(chan struct{})
	c.env[hostVariable] = listen(t, func(w http.ResponseWriter, r *http.Request) {
		hang(w, r)
		close(gaveUp)
	})
	slow := listen(t, func(http.ResponseWriter, *http.Request) {
		select {
		case <-gaveUp:
		case <-time.After(5 * time.Second): // the deadline came before the agent was reached
		}
	})
	c.run("live", "--timeout=200ms", "--also", slow).want(t, exitOK, "answered 200", "within 200ms")
}

func TestAHungApplicationHidesNoFailure(t *testing.T) {
	c := newContainer(t)
	hung := []string{"--also-timeout=1h", "--also", listen(t, hang), "--", "sleep", "3600"}
	c.agentSays(hit)
	if got, want := c.run(append([]string{"live"}, hung...)...), (result{exitFailed, xid31 + "\n", ""}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
	c.agentSays(healthy)
	c.run(append([]string{"live", "--also", listen(t, answer(500))}, hung...)...).want(t, exitFailed, "answered 500", "")
}

func TestAHungApplicationFails(t *testing.T) {
	c := newContainer(t)
	c.run("live", "--also-timeout=50ms", "--also", listen(t, hang)).want(t, exitFailed, "within 50ms", "")
	c.run("live", "--also-timeout=200ms", "--", "sh", "-c", "sleep 3600; true").want(t, exitFailed, "the application's check", "")
}

func TestTheTerminationLogGetsOnlyTheReasonForThisRestart(t *testing.T) {
	for name, test := range map[string]struct {
		verdict            model.Verdict
		args, before, want string
	}{
		"liveness":                    {hit, "live", "", xid31 + "\n"},
		"the application wrote first": {hit, "live", "out of memory", "out of memory"},
		"readiness":                   {hit, "ready", "", ""},
		"check":                       {hit, "check", "", ""},
		"another container":           {hit, "live --container trainer", "", ""},
		"a failure that may pass":     {healthy, "live -- false", "", ""},
	} {
		c := newContainer(t)
		c.agentSays(test.verdict)
		writeFile(t, c.terminationLog, test.before)
		c.run(strings.Fields(test.args)...)
		c.run(strings.Fields(test.args)...)
		if got := readFile(t, c.terminationLog); got != test.want {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}

func TestAMissingTerminationLogCostsOnlyAWarning(t *testing.T) {
	c := newContainer(t)
	c.agentSays(hit)
	if err := os.Remove(c.terminationLog); err != nil {
		t.Fatal(err)
	}
	c.run("live").want(t, exitFailed, xid31, "not in the termination log")
}

func TestAReasonStaysText(t *testing.T) {
	c := newContainer(t)
	c.env[hostVariable] = listen(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set(verdictHeader, "fail")
		w.WriteHeader(http.StatusServiceUnavailable)
		_, _ = io.WriteString(w, "one\n\x1b[2Jtwo\n")
	})
	c.run("live").want(t, exitFailed, `one\x0a\x1b[2Jtwo`+"\n", "")
}

func TestTheAgentsAddressTakesEveryUsualForm(t *testing.T) {
	for text, want := range map[string]string{
		"10.0.0.7":                 "http://10.0.0.7:9479",
		"10.0.0.7:80":              "http://10.0.0.7:80",
		"10.0.0.7,fd00::7":         "http://10.0.0.7:9479",
		"fd00::7":                  "http://[fd00::7]:9479",
		"fe80::7%eth0":             "http://[fe80::7%25eth0]:9479",
		"[fd00::7]":                "http://[fd00::7]:9479",
		"[fd00::7]:80":             "http://[fd00::7]:80",
		"node-1":                   "http://node-1:9479",
		"HTTP://node-1/":           "http://node-1:9479",
		"http://[fd00::7]:80":      "http://[fd00::7]:80",
		"http://node-1/probe/live": "",
		"node-1:99999":             "",
		"node-1:port":              "",
		":9479":                    "",
	} {
		if got, ok := parseAgent(text, defaultPort); ok != (want != "") || ok && got != want {
			t.Errorf("%q: got %q, %v; want %q", text, got, ok, want)
		}
	}
}
