package main

import (
	"context"
	"fmt"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

// The ages, in seconds, of a run that was there all along and of its successor.
const (
	oldRun = 3600
	newRun = 0
)

// tour shows an application's fault, a hardware fault, a network problem and a hung rank.
func (d *demo) tour(ctx context.Context) error {
	sharedGPU, lostGPU := d.chat.gpus[0], d.trainer.gpus[1]
	return runSteps(ctx,
		d.awaitSources,
		say("The agent says whether each container is live and ready. On a cluster, a protected one that is not live is restarted."),

		say("\n1. A BUG. Two pods share GPU %d, and one reads a bad address (Xid 31). Only that one needs a restart.", sharedGPU),
		d.raise(simnode.Xid{GPU: sharedGPU, Code: 31, PID: d.chat.pid}),
		d.probe(d.chat, "live", oldRun, "fail"),
		d.probe(d.notebook, "live", oldRun, "ok"),

		say("\n2. A DEAD GPU. GPU %d falls off the bus (Xid 79). Its holder needs one restart, and is then not ready.", lostGPU),
		d.raise(simnode.Xid{GPU: lostGPU, Code: 79}),
		d.probe(d.trainer, "live", oldRun, "fail"),
		d.probe(d.trainer, "live", newRun, "ok"),
		d.probe(d.trainer, "ready", newRun, "fail"),
		d.ask("incidents", "(culprit)", "(victim)"),

		say("\n3. A NETWORK PROBLEM. An InfiniBand port goes down. That is reported, with its pods, and restarts nothing."),
		d.unplugNIC,
		d.probe(d.trainer, "live", newRun, "ok"),
		d.ask("gpus", "port 1 down"),

		say("\n4. A HUNG RANK. Rank 2 of four hangs, and only the others log errors. The logs are a real PyTorch job's, on CPUs."),
		d.show("kubectl-gpuwitness", []string{"why", "job/train", "-f", "test/demo/hung-job.yaml", "--logs", "test/pytorch/testdata/sleep-in-4-pods"},
			"Rank 2 in pod train-2", "rank-never-joined"),

		say("\nEvery answer was as expected. To raise faults yourself, run make demo-up."),
	)
}

// stayUp prints commands to try, and waits.
func (d *demo) stayUp(ctx context.Context) error {
	if err := runSteps(ctx, d.awaitSources, d.ask("gpus", d.trainer.pod)); err != nil {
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
