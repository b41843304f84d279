package main

import (
	"context"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

// A program is the agent or a peer: how to start it, and how to see what it knows.
type program struct {
	name    string
	secure  bool
	command func(*bench, context.Context, *rig, string) (*exec.Cmd, error)
	// ready passes once it watches the log.
	ready func(*instance, context.Context) error
	// shows passes once a GPU's first hardware fault, the latest told, is visible.
	shows func(i *instance, ctx context.Context, gpu int) error
	// counted passes once it has dealt with all that was told.
	counted func(*instance, context.Context) error
	// stormShare divides the length of its storms.
	stormShare int
}

var (
	witness = &program{
		name: "gpuwitness", command: (*bench).agentCommand, ready: (*instance).agentReady, counted: (*instance).agentCounted, stormShare: 1,
		shows: func(i *instance, ctx context.Context, gpu int) error { return i.wantVerdict(ctx, gpu, "fail") },
	}
	npd = &program{
		name: "NPD", command: (*bench).npdCommand, ready: (*instance).npdCounted, counted: (*instance).npdCounted, stormShare: 1,
		shows: func(i *instance, ctx context.Context, _ int) error { return i.npdCounted(ctx) },
	}
	gpud = &program{
		name: "gpud", secure: true, command: (*bench).gpudCommand, ready: (*instance).gpudCounted, counted: (*instance).gpudCounted, stormShare: 100,
		shows: func(i *instance, ctx context.Context, _ int) error { return i.gpudCounted(ctx) },
	}
)

// programs returns those that can run, the agent first.
func (b *bench) programs() []*program {
	all := []*program{witness}
	if b.npd != "" {
		all = append(all, npd)
	}
	if b.gpud != "" {
		all = append(all, gpud)
	}
	return all
}

// An instance is a program that runs on a rig.
type instance struct {
	*program
	*process
	*asker
	rig       *rig
	whenReady usage
}

// launch starts a program, and does not wait for it.
func (b *bench) launch(ctx context.Context, p *program, r *rig) (*instance, error) {
	address, err := freeAddress(ctx)
	if err != nil {
		return nil, err
	}
	cmd, err := p.command(b, ctx, r, address)
	if err != nil {
		return nil, err
	}
	started, err := startProcess(cmd, r.path(p.name+".log"))
	return &instance{program: p, process: started, asker: &asker{address: address, secure: p.secure}, rig: r}, err
}

func (i *instance) stop() {
	i.close()
	i.end(syscall.SIGKILL) // a child of the agent follows at once
}

// runOn lends use a program that is ready.
func (b *bench) runOn(ctx context.Context, p *program, r *rig, use func(*instance) error) error {
	i, err := b.launch(ctx, p, r)
	if err != nil {
		return err
	}
	defer i.stop()
	if err := i.awaitReady(ctx); err != nil {
		return err
	}
	return use(i)
}

func (i *instance) awaitReady(ctx context.Context) (err error) {
	if err := i.await(ctx, 5*time.Millisecond, func() error { return i.ready(i, ctx) }); err != nil {
		return fmt.Errorf("start %s: %w", i.name, err)
	}
	i.whenReady, err = i.usage()
	return err
}

// runFresh is runOn with a new node of the usual size.
func (b *bench) runFresh(ctx context.Context, p *program, use func(*instance) error) error {
	r, err := b.newRig(ctx, usualSize)
	if err != nil {
		return err
	}
	defer r.close()
	return b.runOn(ctx, p, r, use)
}

func (b *bench) agentCommand(ctx context.Context, r *rig, address string) (*exec.Cmd, error) {
	args := append(append([]string{"agent"}, r.AgentFlags()...), r.DCGMFlags()...)
	args = append(args, "--listen="+address, "--node-name="+r.name)
	if b.cluster != nil {
		if err := b.cluster.writeAgentConfig(ctx, r, b.cluster.address); err != nil {
			return nil, err
		}
		args = append(args, "--kube=on", "--kubeconfig="+r.kubeconfig())
	}
	return exec.CommandContext(ctx, b.built("gpuwitness"), args...), nil
}

// agentReady wants every source that is on to work, and every GPU to have a holder.
func (i *instance) agentReady(ctx context.Context) error {
	node, err := getJSON[api.GPUs](ctx, i.asker, "/gpus")
	if err != nil {
		return err
	}
	for _, source := range append(slices.Collect(maps.Values(node.Sources)), node.Journal) {
		if source.State == "down" {
			return fmt.Errorf("a source is down: %+v, journal %+v", node.Sources, node.Journal)
		}
	}
	held := 0
	for _, gpu := range node.GPUs {
		held += min(len(gpu.Holders), 1)
	}
	if held != gpusPerNode {
		return fmt.Errorf("%d GPUs have holders, not %d", held, gpusPerNode)
	}
	return nil
}

func (i *instance) wantVerdict(ctx context.Context, holder int, want string) error {
	got, err := i.get(ctx, i.rig.probePath(holder))
	if err == nil && got.verdict != want {
		return fmt.Errorf("the verdict is %s, not %s: %s", got.verdict, want, got.body)
	}
	return err
}

// agentCounted wants the exact count of each code on each GPU.
func (i *instance) agentCounted(ctx context.Context) error {
	node, err := getJSON[api.GPUs](ctx, i.asker, "/gpus")
	counted := tally{}
	for index, gpu := range node.GPUs {
		for code, count := range gpu.Xids {
			counted[xidOn{index, code}] = count
		}
	}
	if err == nil && !maps.Equal(counted, i.rig.told) {
		return fmt.Errorf("the agent counted %v, not %v", counted, i.rig.told)
	}
	return err
}

// npdRules is the least that makes it count Xids.
const npdRules = `{"plugin": "kmsg", "logPath": "/dev/kmsg", "lookback": "5m", "bufferSize": 10, "source": "kernel-monitor",
	"metricsReporting": true, "conditions": [], "rules": [{"type": "temporary", "reason": "Xid", "pattern": "NVRM: Xid .*"}]}`

func (b *bench) npdCommand(ctx context.Context, r *rig, address string) (*exec.Cmd, error) {
	rules, exporter := r.path("npd.json"), "--enable-k8s-exporter=false"
	if b.cluster != nil {
		exporter = "--apiserver-override=https://" + b.cluster.address + "?inClusterConfig=false&auth=" + b.cluster.adminConfig
	}
	return withKmsg(ctx, r.Kmsg(), b.npd, "--config.system-log-monitor="+rules, exporter, "--hostname-override="+r.name,
		"--port=0", "--prometheus-port="+portOf(address)), os.WriteFile(rules, []byte(npdRules), 0o600)
}

func (i *instance) npdCounted(ctx context.Context) error {
	got, err := i.get(ctx, "/metrics")
	if count, found := sumSeries(got.body, "problem_counter", `reason="Xid"`); err == nil && (!found || count != i.rig.told.total()) {
		return fmt.Errorf("NPD counted %d Xids, not %d", count, i.rig.told.total())
	}
	return err
}

func (b *bench) gpudCommand(ctx context.Context, r *rig, address string) (*exec.Cmd, error) {
	cmd := withKmsg(ctx, r.Kmsg(), b.gpud, "run", "--listen-address="+address, "--data-dir="+r.path("gpud"),
		"--components=accelerator-nvidia-error-xid", "--enable-auto-update=false")
	cmd.Env = append(os.Environ(), "GPUD_NVML_MOCK_ALL_SUCCESS=true")
	return cmd, nil
}

// gpudCounted leaves out a storm's application faults, and looks at the one that
// closes it: gpud counts like Xids within a second as one.
func (i *instance) gpudCounted(ctx context.Context) error {
	got, err := i.get(ctx, "/metrics")
	if err != nil {
		return err
	}
	for _, code := range [...]int{hardwareXid, closingXid} {
		want := 0
		for gpu := range gpusPerNode {
			want += i.rig.told[xidOn{gpu, code}]
		}
		if count, _ := sumSeries(got.body, "accelerator_nvidia_xid_errors_total", fmt.Sprintf(`xid="%d"`, code)); count != want {
			return fmt.Errorf("gpud counted %d of Xid %d, not %d", count, code, want)
		}
	}
	return nil
}
