package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

// A program is the agent or a peer: how to start it, and how to see what it knows.
type program struct {
	name   string
	secure bool
	// files are its executables, the one to start first. That is "" if it was not given.
	files   func(options) []string
	command func(*bench, context.Context, *instance) (*exec.Cmd, error)
	// ready passes once it watches the log.
	ready func(*instance, context.Context) error
	// counted passes once it has dealt with all that was told.
	counted func(*instance, context.Context) error
	// stormShare divides the length of its storms.
	stormShare int
}

var (
	witness  = agentProgram("gpuwitness", options.built, (*bench).agentCommand)
	withDCGM = agentProgram("gpuwitness with DCGM", options.built, (*bench).dcgmCommand)
	release  = agentProgram("the release", options.released, (*bench).releaseCommand)

	npd = &program{
		name: "NPD", files: func(o options) []string { return []string{o.npd} },
		command: (*bench).npdCommand, ready: (*instance).npdCounted, counted: (*instance).npdCounted, stormShare: 1,
	}
	gpud = &program{
		name: "gpud", secure: true, files: func(o options) []string { return []string{o.gpud} },
		command: (*bench).gpudCommand, ready: (*instance).gpudCounted, counted: (*instance).gpudCounted, stormShare: 100,
	}
)

func agentProgram(name string, pathOf func(options, string) string, command func(*bench, context.Context, *instance) (*exec.Cmd, error)) *program {
	return &program{
		name: name, command: command, ready: (*instance).agentReady, counted: (*instance).agentCounted, stormShare: 1,
		files: func(o options) []string { return []string{pathOf(o, "gpuwitness"), pathOf(o, "gpuwitness-driver")} },
	}
}

// available returns those of the programs that can run.
func (b *bench) available(programs ...*program) []*program {
	return slices.DeleteFunc(programs, func(p *program) bool { return p.files(b.options)[0] == "" })
}

// An instance is a program that runs on a rig.
type instance struct {
	*program
	*process
	*asker
	rig  *rig
	path string // of its own copy
}

// launch starts a program, and waits until it is ready. It runs a copy, since
// processes that shared a file would each be charged a part of its pages.
func (b *bench) launch(ctx context.Context, p *program, r *rig) (*instance, error) {
	address, err := freeAddress(ctx)
	if err != nil {
		return nil, err
	}
	files := p.files(b.options)
	if said, err := exec.CommandContext(ctx, "cp", slices.Concat([]string{"--remove-destination"}, files, []string{r.Dir})...).CombinedOutput(); err != nil {
		return nil, fmt.Errorf("copy %s: %w: %s", p.name, err, said)
	}
	i := &instance{program: p, asker: &asker{address: address, secure: p.secure}, rig: r, path: r.path(filepath.Base(files[0]))}
	cmd, err := p.command(b, ctx, i)
	if err != nil {
		return nil, err
	}
	if i.process, err = startProcess(cmd, i.path+".log"); err != nil {
		return nil, err
	}
	if err := i.await(ctx, 5*time.Millisecond, func() error { return i.ready(i, ctx) }); err != nil {
		i.stop()
		return nil, fmt.Errorf("start %s: %w", i.name, err)
	}
	return i, nil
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
	return use(i)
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

func (b *bench) agentCommand(ctx context.Context, i *instance) (*exec.Cmd, error) {
	args := slices.Concat([]string{"agent"}, i.rig.AgentFlags(), []string{"--listen=" + i.address, "--node-name=" + i.rig.name})
	if b.cluster == nil {
		return exec.CommandContext(ctx, i.path, args...), nil
	}
	args = append(args, "--kube=on", "--kubeconfig="+i.rig.kubeconfig())
	return exec.CommandContext(ctx, i.path, args...), b.cluster.writeAgentConfig(ctx, i.rig)
}

func (b *bench) dcgmCommand(ctx context.Context, i *instance) (*exec.Cmd, error) {
	cmd, err := b.agentCommand(ctx, i)
	cmd.Args = append(cmd.Args, i.rig.DCGMFlags()...)
	return cmd, err
}

// releaseCommand does without --cri-socket for a release that has no such flag, and so looks for no runtime.
func (b *bench) releaseCommand(ctx context.Context, i *instance) (*exec.Cmd, error) {
	const flag = "--cri-socket"
	help, helpErr := exec.CommandContext(ctx, i.path, "agent", "--help").CombinedOutput()
	cmd, err := b.agentCommand(ctx, i)
	if !bytes.Contains(help, []byte(flag)) {
		cmd.Args = slices.DeleteFunc(cmd.Args, func(arg string) bool { return strings.HasPrefix(arg, flag) })
	}
	return cmd, errors.Join(helpErr, err)
}

// agentReady wants every source that is on to work, and the agent to know all of its node.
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
	holders := 0
	for _, gpu := range node.GPUs {
		holders += len(gpu.Holders)
	}
	_, watchesNICs := node.Sources["rdma"]
	if want := i.rig.size; len(node.GPUs) != gpusPerNode || holders != want.holders || watchesNICs && len(node.NICs) != want.nics {
		return fmt.Errorf("it knows %d GPUs, %d holders and %d NICs, on a node with %+v", len(node.GPUs), holders, len(node.NICs), want)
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

func (b *bench) npdCommand(ctx context.Context, i *instance) (*exec.Cmd, error) {
	r := i.rig
	rules, exporter := r.path("npd.json"), "--enable-k8s-exporter=false"
	if b.cluster != nil {
		exporter = "--apiserver-override=https://" + b.cluster.address + "?inClusterConfig=false&auth=" + b.cluster.adminConfig
	}
	return withKmsg(ctx, r.Kmsg(), i.path, "--config.system-log-monitor="+rules, exporter, "--hostname-override="+r.name,
		"--port=0", "--prometheus-port="+portOf(i.address)), os.WriteFile(rules, []byte(npdRules), 0o600)
}

func (i *instance) npdCounted(ctx context.Context) error {
	got, err := i.get(ctx, "/metrics")
	if count, found := sumSeries(got.body, "problem_counter", `reason="Xid"`); err == nil && (!found || count != i.rig.told.total()) {
		return fmt.Errorf("NPD counted %d Xids, not %d", count, i.rig.told.total())
	}
	return err
}

func (b *bench) gpudCommand(ctx context.Context, i *instance) (*exec.Cmd, error) {
	cmd := withKmsg(ctx, i.rig.Kmsg(), i.path, "run", "--listen-address="+i.address, "--data-dir="+i.rig.path("data"),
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
