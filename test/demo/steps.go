package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

type step func(context.Context) error

func runSteps(ctx context.Context, steps ...step) error {
	for _, step := range steps {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

func say(format string, args ...any) step {
	return func(context.Context) error {
		_, err := fmt.Printf(format+"\n", args...)
		return err
	}
}

// A report is the part of /gpus that the demo looks into.
type report struct {
	Sources map[string]struct{ State string }
	NICs    []struct {
		State   string
		Holders []struct{ Pod string }
	}
}

func (d *demo) awaitReport(ctx context.Context, what string, wanted func(report) bool) error {
	_, err := d.agent.await(ctx, "/gpus", what, func(a answer) bool {
		var r report
		return json.Unmarshal([]byte(a.body), &r) == nil && wanted(r)
	})
	return err
}

// awaitSources waits for all that the demo uses, since /readyz is content with fewer.
func (d *demo) awaitSources(ctx context.Context) error {
	if _, err := d.agent.await(ctx, "/readyz", "200", func(a answer) bool { return a.status == http.StatusOK }); err != nil {
		return err
	}
	return d.awaitReport(ctx, "every source ok", func(r report) bool {
		isDown := func(source string) bool { return r.Sources[source].State != "ok" }
		return !slices.ContainsFunc([]string{"kmsg", "nvml", "podresources", "rdma"}, isDown)
	})
}

func (d *demo) raise(xid simnode.Xid) step {
	return func(context.Context) error { return d.node.Raise(xid) }
}

// unplugNIC takes the NIC's port down, and waits until the agent knows whom that touches.
func (d *demo) unplugNIC(ctx context.Context) error {
	if err := d.node.Sysfs().Set(simnode.PortDir(nic), simnode.PortDown); err != nil {
		return err
	}
	return d.awaitReport(ctx, "a failed NIC with its holder", func(r report) bool {
		return len(r.NICs) == 1 && r.NICs[0].State == "failed" && len(r.NICs[0].Holders) == 1
	})
}

// ask shows one of the commands that ask the agent.
func (d *demo) ask(command string, wants ...string) step {
	return d.show("gpuwitness", []string{command}, wants...)
}

// show runs a program, prints its output, and checks that this has each of wants.
func (d *demo) show(program string, args []string, wants ...string) step {
	return func(ctx context.Context) error {
		cmd := exec.CommandContext(ctx, d.program(program), args...)
		cmd.Env = append(os.Environ(), "GPUWITNESS_HOST="+d.agent.url)
		output, err := cmd.CombinedOutput()
		fmt.Printf("\n   $ %s\n", cmd)
		for line := range strings.Lines(string(output)) {
			fmt.Println(strings.TrimRight("   "+line, " \n"))
		}
		if err != nil {
			return fmt.Errorf("%s: %w", cmd, err)
		}
		for _, want := range wants {
			if !strings.Contains(string(output), want) {
				return fmt.Errorf("%s did not print %q", cmd, want)
			}
		}
		return nil
	}
}

func probePath(w workload, check string, age int) string {
	return fmt.Sprintf("/probe/%s?namespace=%s&pod=%s&container=%s&age=%d", check, w.namespace, w.pod, w.container, age)
}

// probe waits for a verdict, and prints it with the first sentence of its reason.
func (d *demo) probe(w workload, check string, age int, want string) step {
	return func(ctx context.Context) error {
		got, err := d.agent.await(ctx, probePath(w, check, age), want, func(a answer) bool { return a.verdict == want })
		if err != nil {
			return err
		}
		who := w.String()
		if age == newRun {
			who += ", restarted"
		}
		state := check
		if got.verdict == "fail" {
			state = "NOT " + strings.ToUpper(check)
		}
		reason, _, _ := strings.Cut(got.body, ". ")
		fmt.Printf("   %-32s  %-9s  %s\n", who, state, reason)
		return nil
	}
}
