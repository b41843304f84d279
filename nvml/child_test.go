package nvml

import (
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/nvml/internal/wire"
)

// These children are scripts, which misbehave as the real one cannot be made
// to. The tests of package driver run Library with the real one.

func scriptedLibrary(t *testing.T, script string) *Library {
	t.Helper()
	program := filepath.Join(t.TempDir(), childName)
	if err := os.WriteFile(program, []byte("#!/bin/sh\n"+script+"\n"), 0o755); err != nil {
		t.Fatal(err)
	}
	return &Library{Path: program, Program: program}
}

func TestABrokenChildIsOneLineOfError(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	for name, test := range map[string]struct{ script, want string }{
		"last line":     {`printf 'first\nlast \033[2J\n\n' >&2; exit 3`, `crashed (exit status 3; last \x1b[2J)`},
		"long line":     {`head -c 100000 /dev/zero | tr '\0' x >&2; exit 3`, "exit status 3; xxx"},
		"crash dump":    {`printf 'SIGSEGV: segmentation violation\nrax 0x0\n' >&2; exit 2`, "; SIGSEGV: segmentation violation)"},
		"half a line":   {`printf '{"event":'; kill -9 $$`, "crashed (signal: killed)"},
		"not JSON":      {`echo hello; exec cat`, "built with this gpuwitness"},
		"endless line":  {`exec cat /dev/zero`, "too long"},
		"own diagnosis": {`printf '%s\n' '{"failure":"two\nlines"}'; exec cat`, `two\x0alines`},
	} {
		t.Run(name, func(t *testing.T) {
			err := scriptedLibrary(t, test.script).Watch(t.Context(), func(model.Observation) {})
			if err == nil || !strings.Contains(err.Error(), test.want) || strings.Contains(err.Error(), "\n") || len(err.Error()) > 1000 {
				t.Errorf("Watch = %q, want one short line with %q", err, test.want)
			}
		})
	}
}

func TestAMissingChildIsNamed(t *testing.T) {
	library := scriptedLibrary(t, "")
	library.Program = ""
	err := library.Watch(t.Context(), func(model.Observation) {})
	if err == nil || !strings.Contains(err.Error(), "/gpuwitness-driver: no such file") || !strings.Contains(err.Error(), "beside gpuwitness") {
		t.Errorf("Watch = %v, want it to say where the child belongs", err)
	}
}

func TestASilentChildIsReapedBeforeWatchReturns(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	c, err := startChild("cat")
	if err != nil {
		t.Fatal(err)
	}
	r := &relay{}
	if err := c.follow(t.Context(), 10*time.Millisecond, r.forward); err == nil || !strings.Contains(err.Error(), "hung") {
		t.Errorf("follow = %v, want a hang", err)
	}
	c.stop(r.forwardFaults)
	if err := c.process.Kill(); err == nil {
		t.Error("the child was still there after stop")
	}
}

func TestXidsSentBeforeTheKillAreKept(t *testing.T) {
	library := scriptedLibrary(t, `printf '{"failure":"broken"}\n{"event":{"pci":"0000:3b:00","code":48}}\n'; exec cat`)
	var codes []int
	err := library.Watch(t.Context(), func(o model.Observation) {
		if fault, ok := o.(model.Fault); ok {
			codes = append(codes, fault.Code)
		}
	})
	if err == nil || len(codes) != 1 || codes[0] != 48 {
		t.Errorf("Watch = %v after Xids %v, want an error after Xid 48", err, codes)
	}
}

// A calm child's inventories are nearly as far apart as a hang is long.
func TestEveryRoundOfACalmChildIsASignOfLife(t *testing.T) {
	for name, round := range map[string]wire.Message{"NVML": {SameUsers: &model.SameUsers{}}, "DCGM": {Samples: &wire.Samples{}}} {
		synctest.Test(t, func(t *testing.T) {
			const rounds = int(2 * defaultSilence / defaultPeriod)
			c := &child{messages: make(chan wire.Message, rounds)}
			var wg sync.WaitGroup
			defer wg.Wait()
			wg.Go(func() {
				defer close(c.messages)
				for range rounds {
					time.Sleep(defaultPeriod)
					c.messages <- round
				}
			})
			if err := c.follow(t.Context(), defaultSilence, func(wire.Message) error { return nil }); err != nil {
				t.Errorf("%s: %v", name, err)
			}
		})
	}
}
