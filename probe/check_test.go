package probe

import (
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpuwitness/gpuwitness/internal/version"

	"github.com/google/go-cmp/cmp"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

func TestCheckShowsWhatItFound(t *testing.T) {
	c := newContainer(t)
	c.agentSays(hit)
	got := c.run("check", "--", "true")
	want := strings.Join([]string{
		"ok       container        server in the pod with UID " + ownUID,
		"ok       age              1m30s",
		"ok       termination log  " + c.terminationLog,
		"ok       agent            " + c.env[hostVariable],
		"ok       live             FAILS: " + xid31,
		"ok       ready            FAILS: " + xid31,
		"ok       application      true exited with status 0",
		"",
		"The probe is wired up.\n",
	}, "\n")
	if diff := cmp.Diff(want, got.stdout); diff != "" || got.status != exitOK {
		t.Errorf("status %d (-want +got):\n%s", got.status, diff)
	}
}

func TestCheckFailsWithTheCure(t *testing.T) {
	for cure, upset := range map[string]func(*container){
		"status.hostIP":          func(c *container) { clear(c.env) },
		"its pod runs":           func(c *container) { c.env[hostVariable] = listen(t, hangUp) },
		"pass --namespace":       func(c *container) { c.setMounts() },
		"failureThreshold":       func(c *container) { os.RemoveAll(filepath.Join(c.procDir, "1")) },
		"terminationMessagePath": func(c *container) { os.Remove(c.terminationLog) },
		"localhost:9479/gpus":    func(c *container) { c.agentSays(model.Verdict{Outcome: model.Unknown}) },
	} {
		c := newContainer(t)
		c.agentSays(healthy)
		upset(c)
		c.run("check").want(t, exitFailed, cure, "")
	}
}

func TestCheckIsStrictWhereTheProbeIsLenient(t *testing.T) {
	c := newContainer(t)
	c.agentSays(healthy)
	c.run("check", "--failon=any").want(t, exitUsage, "", "unknown flag --failon")
	c.run("check", "--", "/no/such/check").want(t, exitFailed, "cannot start", "")
	c.env[hostVariable] = listen(t, hang)
	c.run("check", "--timeout=20ms").want(t, exitFailed, "no answer from the agent", "")
}

func TestHelpAndTheManualNameEveryFlag(t *testing.T) {
	c := newContainer(t)
	c.run("version").want(t, exitOK, "gpuwitness-probe "+version.Version+"\n", "")
	c.run("--version").want(t, exitOK, "gpuwitness-probe "+version.Version+"\n", "")
	help, manual := c.run("live", "--help").stdout, readFile(t, "../docs/probe.md")
	new(options).flagSet().VisitAll(func(f *flag.Flag) {
		if !strings.Contains(help, "--"+f.Name+" ") || !strings.Contains(manual, "`--"+f.Name) {
			t.Errorf("--%s is missing from the help or from docs/probe.md", f.Name)
		}
	})
}
