// Command bench measures the built programs from outside, beside their peers.
// docs/architecture.md has the main figures and their methods.
package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/pflag"
)

// A measure adds rows or a table to the report.
type measure struct {
	name string
	run  func(*bench, context.Context) error
}

var measures = []measure{
	{"latency", (*bench).latency},
	{"storm", (*bench).storm},
	{"flood", (*bench).flood},
	{"idle", (*bench).idle},
	{"probe", (*bench).probe},
	{"scan", (*bench).scan},
	{"start", (*bench).start},
	{"growth", (*bench).growth},
	{"fleet", (*bench).fleet},
	{"plugin", (*bench).plugin},
}

type options struct {
	bin, npd, gpud, tools, manifest string

	only   []string
	rounds int
	keep   bool

	starts, lines, floodLines, scanMiB int
	agents, nodes                      int
	settle, idleFor                    time.Duration
}

// A bench is one run of the harness.
type bench struct {
	options
	dir     string
	cluster *cluster // nil if there is no API server
	rigs    int      // made so far
	report  report
}

func main() {
	log.SetFlags(log.Ltime)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx)
	stop()
	if err != nil {
		if !errors.Is(err, errAlreadySaid) {
			fmt.Fprintln(os.Stderr, "bench:", err)
		}
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	if len(os.Args) > 1 && os.Args[1] == withKmsgVerb {
		return execWithKmsg(os.Args[2], os.Args[3:])
	}
	opts, err := parseOptions(os.Args[1:])
	if errors.Is(err, pflag.ErrHelp) {
		return nil
	} else if err != nil {
		return err
	}
	if os.Getenv(isolatedVariable) == "" && canIsolate(ctx) {
		return runIsolated(ctx)
	}
	b := &bench{options: opts}
	if b.dir, err = os.MkdirTemp("", "bench"); err != nil {
		return err
	}
	if b.keep {
		log.Print("logs and state stay in ", b.dir)
	} else {
		defer os.RemoveAll(b.dir)
	}
	return b.run(ctx)
}

func parseOptions(args []string) (options, error) {
	var o options
	var names []string
	for _, m := range measures {
		names = append(names, m.name)
	}
	flags := pflag.NewFlagSet("bench", pflag.ContinueOnError)
	flags.StringVar(&o.bin, "bin", "bin", "directory of the built programs")
	flags.StringVar(&o.npd, "npd", "", "path of node-problem-detector (needs root)")
	flags.StringVar(&o.gpud, "gpud", "", "path of gpud (needs root)")
	flags.StringVar(&o.tools, "tools", filepath.Join(cmp.Or(os.Getenv("E2E_TOOLS"), "/opt/gpuwitness-e2e"), "bin"), "directory of etcd, kube-apiserver and kubectl")
	flags.StringVar(&o.manifest, "manifest", "deploy/gpuwitness.yaml", "the manifest that gives the agent its rights")
	flags.StringSliceVar(&o.only, "only", names, "measures to take")
	flags.BoolVar(&o.keep, "keep", false, "keep the directory of logs and state")
	flags.DurationVar(&o.settle, "settle", 5*time.Second, "rest before memory is read")
	flags.DurationVar(&o.idleFor, "idle", 2*time.Minute, "idle: length of all rounds together")
	counts := []struct {
		value      *int
		name       string
		usual, min int
		usage      string
	}{
		{&o.rounds, "rounds", 3, 1, "times that each program takes its turn"},
		{&o.starts, "starts", 8, 1, "latency: starts of each program in a round, with 8 faults each"},
		{&o.lines, "lines", 200_000, 1000, "storm: records in one storm; each waits in 4 KiB of memory"},
		{&o.floodLines, "flood-lines", 1_000_000, 1000, "flood: Xids in all"},
		{&o.scanMiB, "scan-mib", 1024, 8, "scan: size of the log"},
		{&o.agents, "agents", 500, 1, "fleet: agents"},
		{&o.nodes, "nodes", 5000, 1, "plugin: Node objects, with four Pods each"},
	}
	for _, count := range counts {
		flags.IntVar(count.value, count.name, count.usual, count.usage)
	}
	if err := flags.Parse(args); err != nil {
		return o, err
	}
	if flags.NArg() > 0 {
		return o, fmt.Errorf("%q is not a flag: choose measures with --only", flags.Arg(0))
	}
	for _, count := range counts {
		if *count.value < count.min {
			return o, fmt.Errorf("--%s is %d: give at least %d", count.name, *count.value, count.min)
		}
	}
	if o.idleFor <= 0 {
		return o, fmt.Errorf("--idle is %s: give a time such as 30s", o.idleFor)
	}
	for _, name := range o.only {
		if !slices.Contains(names, name) {
			return o, fmt.Errorf("--only: no measure %q: there are %s", name, strings.Join(names, ", "))
		}
	}
	return o, o.checkPrograms()
}

func (o options) checkPrograms() error {
	if _, err := exec.LookPath(o.built("gpuwitness")); err != nil {
		return fmt.Errorf("--bin: %w: run make build", err)
	}
	for flag, path := range map[string]string{"--npd": o.npd, "--gpud": o.gpud} {
		if _, err := exec.LookPath(path); path != "" && err != nil {
			return fmt.Errorf("%s: %w", flag, err)
		}
	}
	return nil
}

// built returns the path of one of our programs.
func (o options) built(name string) string {
	path, _ := filepath.Abs(filepath.Join(o.bin, name)) // without a working directory, it is not found
	return path
}

// run goes on past a measure that fails, so that a long run is not lost.
func (b *bench) run(ctx context.Context) error {
	began, load := time.Now(), loadAverage()
	if err := b.prepare(ctx); err != nil {
		return err
	}
	defer func() { b.cluster.stop() }() // the last one
	var failures []error
	for _, m := range measures {
		if !slices.Contains(b.only, m.name) || ctx.Err() != nil {
			continue
		}
		log.Print(m.name)
		shown := len(b.report.rows)
		if err := m.run(b, ctx); err != nil {
			log.Printf("%s failed: %v", m.name, err)
			b.report.note("`%s` failed, and its figures are missing.", m.name)
			failures = append(failures, fmt.Errorf("%s: %w", m.name, err))
		}
		for _, r := range b.report.rows[shown:] {
			log.Print("  ", strings.Join(r.cells(), " | "))
		}
	}
	fmt.Printf("\n%s; load %.1f before the run. Rounds: %d. The run took %s.\n", hardware(), load, b.rounds, time.Since(began).Round(time.Second))
	b.report.write(os.Stdout)
	return errors.Join(append(failures, ctx.Err())...)
}

// prepare finds out what can run here, and notes what cannot.
func (b *bench) prepare(ctx context.Context) error {
	if os.Getenv(isolatedVariable) != "" {
		if err := raiseLoopback(); err != nil {
			return err
		}
	} else {
		b.npd, b.gpud = "", ""
		b.report.note("Skipped the peers: they run only in namespaces of their own, which takes root.")
	}
	for _, peer := range [...][2]string{{"npd", b.npd}, {"gpud", b.gpud}} {
		if peer[1] == "" {
			b.report.note("No comparison with %s: it did not run (`--%[1]s PATH`).", peer[0])
		}
	}
	for _, tool := range [...]string{"etcd", "kube-apiserver", "kubectl"} {
		if _, err := exec.LookPath(filepath.Join(b.tools, tool)); err != nil {
			b.report.note("Skipped Events, API traffic, `fleet` and `plugin`, and ran with no API connection: %s has no %s.", b.tools, tool)
			return nil //nolint:nilerr // the rest can run
		}
	}
	if slices.Equal(b.only, []string{"scan"}) {
		return nil
	}
	return b.renewCluster(ctx, true)
}

// renewCluster gives the run an API server that holds no node.
func (b *bench) renewCluster(ctx context.Context, yields bool) (err error) {
	b.cluster.stop()
	log.Print("starting etcd and kube-apiserver")
	b.cluster, err = startCluster(ctx, b.options, filepath.Join(b.dir, "cluster-"+rand.Text()), yields)
	return err
}
