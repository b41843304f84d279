// Command bench measures what a user feels of the built programs, beside the last release and their peers.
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

// A measure adds rows to the report.
type measure struct {
	name string
	run  func(*bench, context.Context) error
	// limit is far more than it takes at the usual sizes, unless something is broken.
	limit time.Duration
}

var measures = []measure{
	{"idle", (*bench).idle, 3 * time.Minute},
	{"growth", (*bench).growth, 3 * time.Minute},
	{"flood", (*bench).flood, 3 * time.Minute},
	{"storm", (*bench).storm, 5 * time.Minute},
	{"plugin", (*bench).plugin, 6 * time.Minute},
	{"gang", (*bench).gang, 4 * time.Minute},
	{"controller", (*bench).controller, 6 * time.Minute},
	{"signal", (*bench).signal, 8 * time.Minute},
}

type options struct {
	bin, release, npd, gpud, tools, manifest string

	only   []string
	rounds int
	keep   bool

	lines, floodLines, nodes int
	settle, idleFor          time.Duration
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
	flags.StringVar(&o.release, "release", "", "directory of the last release's built programs")
	flags.StringVar(&o.npd, "npd", "", "path of node-problem-detector (needs root)")
	flags.StringVar(&o.gpud, "gpud", "", "path of gpud (needs root)")
	flags.StringVar(&o.tools, "tools", filepath.Join(cmp.Or(os.Getenv("E2E_TOOLS"), "/opt/gpuwitness-e2e"), "bin"), "directory of etcd, kube-apiserver, kubectl and helm, or \"\" to do without")
	flags.StringVar(&o.manifest, "manifest", "deploy/gpuwitness.yaml", "the manifest that gives the agent its rights")
	flags.StringSliceVar(&o.only, "only", names, "measures to take")
	flags.BoolVar(&o.keep, "keep", false, "keep the directory of logs and state")
	flags.DurationVar(&o.settle, "settle", 5*time.Second, "rest before memory is read")
	flags.DurationVar(&o.idleFor, "idle", 2*time.Minute, "idle: length of all rounds together; growth takes a quarter of it")
	counts := []struct {
		value      *int
		name       string
		usual, min int
		usage      string
	}{
		{&o.rounds, "rounds", 3, 1, "times that each program takes its turn"},
		{&o.lines, "lines", 200_000, 1000, "storm: records in one storm; each waits in 4 KiB of memory"},
		{&o.floodLines, "flood-lines", 1_000_000, 1000, "flood: Xids in all"},
		{&o.nodes, "nodes", 5000, 1, "plugin, gang and controller: Node objects, with four Pods or two incidents each"},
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
	for flag, path := range map[string]string{"--release": o.released("gpuwitness"), "--npd": o.npd, "--gpud": o.gpud} {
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

// released returns the path of one of the release's programs, or "" if none was given.
func (o options) released(name string) string {
	if o.release == "" {
		return ""
	}
	path, _ := filepath.Abs(filepath.Join(o.release, name)) // as in built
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
		if err := b.take(ctx, m); err != nil {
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

// take holds a measure to its limit, beyond any rest that --idle asks for.
func (b *bench) take(ctx context.Context, m measure) error {
	limit := m.limit
	if m.name == "idle" || m.name == "growth" {
		limit += b.idleFor
	}
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("it took over %s", limit))
	defer cancel()
	return errors.Join(m.run(b, ctx), context.Cause(ctx))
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
	for _, peer := range [...][2]string{{"release", b.release}, {"npd", b.npd}, {"gpud", b.gpud}} {
		if peer[1] == "" {
			b.report.note("Nothing is compared with `--%s`, which did not run.", peer[0])
		}
	}
	for _, tool := range [...]string{"etcd", "kube-apiserver", "kubectl"} {
		if _, err := exec.LookPath(filepath.Join(b.tools, tool)); err != nil || b.tools == "" {
			b.report.note("Skipped API requests, `plugin`, `gang` and `controller`, since `--tools` has no %s. "+
				"Nothing had an API server, and without one NPD does next to nothing.", tool)
			return nil //nolint:nilerr // the rest can run
		}
	}
	if slices.Equal(b.only, []string{"signal"}) {
		return nil // it has a cluster of its own
	}
	return b.renewCluster(ctx, false)
}

// renewCluster gives the run an API server that holds no node.
func (b *bench) renewCluster(ctx context.Context, yields bool) (err error) {
	b.cluster.stop()
	log.Print("starting etcd and kube-apiserver")
	ctx, cancel := context.WithTimeout(ctx, 3*time.Minute)
	defer cancel()
	b.cluster, err = startCluster(ctx, b.options, filepath.Join(b.dir, "cluster-"+rand.Text()), yields)
	return err
}
