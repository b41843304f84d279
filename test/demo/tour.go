package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

// The ages, in seconds, of a run that was there all along and of its successor.
const (
	oldRun = 3600
	newRun = 0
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

// tour shows an application fault and a hardware fault.
func (d *demo) tour(ctx context.Context) error {
	lostGPU := d.trainer.gpus[1]
	return runSteps(ctx,
		d.awaitSources,
		say("1. Three pods hold GPUs, and all is well."),
		d.command("gpus"),
		d.probe(d.chat, "live", oldRun, "ok"),
		d.probe(d.notebook, "live", oldRun, "ok"),
		d.probe(d.trainer, "live", oldRun, "ok"),

		say(fmt.Sprintf("2. %s reads a bad address: Xid 31. Its liveness probe fails, and no other.", d.chat)),
		d.raise(simnode.Xid{GPU: d.chat.gpus[0], Code: 31, PID: d.chat.pid}),
		d.probe(d.chat, "live", oldRun, "fail"),
		d.probe(d.notebook, "live", oldRun, "ok"),
		d.probe(d.trainer, "live", oldRun, "ok"),
		say("   The kubelet would restart it once. The GPU is fine, so the next run is live and ready."),
		d.probe(d.chat, "live", newRun, "ok"),
		d.probe(d.chat, "ready", newRun, "ok"),

		say(fmt.Sprintf("3. GPU %d, held by %s, falls off the bus: Xid 79.", lostGPU, d.trainer)),
		d.raise(simnode.Xid{GPU: lostGPU, Code: 79}),
		d.probe(d.trainer, "live", oldRun, "fail"),
		d.probe(d.notebook, "live", oldRun, "ok"),
		say("   A restart cannot cure that. The next run is left alive, but is not ready."),
		d.probe(d.trainer, "live", newRun, "ok"),
		d.probe(d.trainer, "ready", newRun, "fail"),

		say("4. What the person on call sees."),
		d.showJSON(lostGPU),
		d.command("gpus"),
		d.command("incidents"),
		say("Every verdict was as expected. To raise faults yourself, run make demo-up."),
	)
}

// stayUp prints commands to try, and waits.
func (d *demo) stayUp(ctx context.Context) error {
	if err := runSteps(ctx, d.awaitSources, d.command("gpus")); err != nil {
		return err
	}
	xid := fmt.Sprintf("%s xid --dir %s", d.program("simnode"), d.node.Dir)
	curl := func(w workload, check string) string {
		return fmt.Sprintf("curl -i '%s%s'", d.agent.url, probePath(w, check, oldRun))
	}
	fmt.Printf("The agent is up. In another terminal, try:\n\n  curl %s/gpus\n", d.agent.url)
	fmt.Printf("\n  # An application fault in %s\n  %s --gpu %d --code 31 --pid %d\n  %s\n  %s\n",
		d.chat, xid, d.chat.gpus[0], d.chat.pid, curl(d.chat, "live"), curl(d.notebook, "live"))
	fmt.Printf("\n  # A GPU of %s falls off the bus\n  %s --gpu %d --code 79\n  %s\n",
		d.trainer, xid, d.trainer.gpus[1], curl(d.trainer, "ready"))
	fmt.Printf("\n  %s incidents --agent %s\n", d.program("gpuwitness"), d.agent.url)
	fmt.Printf("\nage is the seconds since the container started: age=0 asks for its next run.\n"+
		"The agent logs to %s. Ctrl-C stops it and removes the node.\n", d.agent.log)

	<-d.agent.exited
	if ctx.Err() == nil {
		return d.agent.withLog("the agent exited")
	}
	return nil
}

// report is the part of /gpus that the demo looks into.
type report struct {
	Sources map[string]struct{ State string }
	GPUs    []json.RawMessage
}

// awaitSources waits for all three, since /readyz is content with fewer.
func (d *demo) awaitSources(ctx context.Context) error {
	if _, err := d.agent.await(ctx, "/readyz", "200", func(a answer) bool { return a.status == http.StatusOK }); err != nil {
		return err
	}
	_, err := d.agent.await(ctx, "/gpus", "every source ok", func(a answer) bool {
		var r report
		return json.Unmarshal([]byte(a.body), &r) == nil &&
			r.Sources["kmsg"].State == "ok" && r.Sources["nvml"].State == "ok" && r.Sources["podresources"].State == "ok"
	})
	return err
}

// showJSON prints one failed GPU's part of /gpus.
func (d *demo) showJSON(index int) step {
	return func(ctx context.Context) error {
		var r report
		_, err := d.agent.await(ctx, "/gpus", fmt.Sprintf("GPU %d failed", index), func(a answer) bool {
			var gpu struct{ State string }
			return json.Unmarshal([]byte(a.body), &r) == nil && index < len(r.GPUs) &&
				json.Unmarshal(r.GPUs[index], &gpu) == nil && gpu.State == "failed"
		})
		if err != nil {
			return err
		}
		fmt.Printf("\n$ curl -s %s/gpus | jq '.gpus[%d]'\n", d.agent.url, index)
		out := json.NewEncoder(os.Stdout)
		out.SetIndent("", "  ")
		return out.Encode(r.GPUs[index])
	}
}

func say(text string) step {
	return func(context.Context) error {
		_, err := fmt.Printf("\n%s\n", text)
		return err
	}
}

func (d *demo) raise(xid simnode.Xid) step {
	return func(context.Context) error { return d.node.Raise(xid) }
}

// command shows and runs one of gpuwitness's commands.
func (d *demo) command(name string) step {
	return func(ctx context.Context) error {
		cmd := exec.CommandContext(ctx, d.program("gpuwitness"), name, "--agent", d.agent.url)
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		fmt.Printf("\n$ %s\n", cmd)
		if err := cmd.Run(); err != nil {
			return fmt.Errorf("%s: %w", cmd, err)
		}
		fmt.Println()
		return nil
	}
}

func probePath(w workload, check string, age int) string {
	return fmt.Sprintf("/probe/%s?namespace=%s&pod=%s&container=%s&age=%d", check, w.namespace, w.pod, w.container, age)
}

// probe waits for a verdict and prints it.
func (d *demo) probe(w workload, check string, age int, want string) step {
	return func(ctx context.Context) error {
		got, err := d.agent.await(ctx, probePath(w, check, age), want, func(a answer) bool { return a.verdict == want })
		if err != nil {
			return err
		}
		run := "this run"
		if age == newRun {
			run = "next run"
		}
		fmt.Printf("   %-21s  %s  %-5s  %d  %s\n", w, run, check, got.status, got.body)
		return nil
	}
}
