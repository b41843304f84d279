package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
)

const (
	controllerName = "gpuwitness-controller"
	controllerUser = "system:serviceaccount:gpuwitness:" + controllerName
	repairBudget   = "1%"
	// quietTime is short, since with no repair under way the controller has only an hourly timer.
	quietTime = 20 * time.Second
	// budgetWait outlasts the period at which a repair that waits asks for a slot.
	budgetWait = 12 * time.Second
	// sweepWait outlasts the delay of its first sweep for surplus incidents.
	sweepWait = 6 * time.Second
)

// A controllerRun is the real controller, with repair on and the chart's rights, in a cluster with no agents.
type controllerRun struct {
	*cluster
	process *process
	trail   *auditTrail
	nodes   int
}

// controller weighs it on a large cluster with a long history, and then fails a GPU on every node.
func (b *bench) controller(ctx context.Context) error {
	if b.cluster == nil {
		return nil
	}
	if err := b.renewCluster(ctx, false); err != nil {
		return err
	}
	c := &controllerRun{cluster: b.cluster, nodes: b.nodes}
	log.Printf("  storing %d Nodes and %d incidents", b.nodes, b.nodes*incidentsPerNode)
	if err := c.applyChart(ctx, filepath.Join(filepath.Dir(b.manifest), "chart")); err != nil {
		return err
	}
	if err := c.storeHistory(ctx); err != nil {
		return err
	}
	if err := c.start(ctx, b.built(controllerName)); err != nil {
		return err
	}
	defer c.process.end(syscall.SIGKILL)

	scale := fmt.Sprintf("Controller, %s Nodes and %s incidents: ", number(float64(b.nodes)), number(float64(b.nodes*incidentsPerNode)))
	add := func(measure string, unit unit, value float64, atMost *float64) {
		b.report.add(row{measure: scale + measure, unit: unit, ours: figure{}.with(value), target: target{atMost: atMost}})
	}
	renewals, others, err := c.rest(ctx)
	if err != nil {
		return err
	}
	used, err := c.process.usage()
	if err != nil {
		return err
	}
	add("peak RSS", byteSize, used.peak, new(256.0*mebibyte))
	add("requests in "+duration(quietTime.Seconds())+" at rest", number, float64(others), new(0.0))
	add("renewals of its Lease meanwhile", number, float64(renewals), nil)

	log.Print("  a fault on every node")
	most, took, err := c.failEveryNode(ctx)
	if err != nil {
		return err
	}
	if used, err = c.process.usage(); err != nil {
		return err
	}
	add("most nodes out after a fault on each, with a budget of "+repairBudget, number, float64(most), new(float64(max(b.nodes/100, 1))))
	add("time until each fault has its step", duration, took.Seconds(), nil)
	add("peak RSS by then", byteSize, used.peak, new(256.0*mebibyte))
	return nil
}

// applyChart applies it over the plain manifest. Nothing here starts their pods.
func (c *controllerRun) applyChart(ctx context.Context, chart string) error {
	rendered := c.path("rendered")
	helm := exec.CommandContext(ctx, filepath.Join(c.tools, "helm"), "template", "gpuwitness", chart,
		"--namespace=gpuwitness", "--kube-version=1.34.0", "--set=repair.enabled=true", "--output-dir="+rendered)
	if said, err := helm.CombinedOutput(); err != nil {
		return fmt.Errorf("render %s: %w: %s", chart, err, said)
	}
	apply := exec.CommandContext(ctx, filepath.Join(c.tools, "kubectl"), "--kubeconfig="+c.adminConfig, "--cache-dir="+c.path("cache"),
		"apply", "--server-side", "--force-conflicts", "--validate=false", "--recursive", "--filename="+rendered)
	if said, err := apply.CombinedOutput(); err != nil {
		return fmt.Errorf("apply %s: %w: %s", chart, err, said)
	}
	return nil
}

func (c *controllerRun) start(ctx context.Context, program string) (err error) {
	if c.trail, err = c.followAudit(); err != nil {
		return err
	}
	c.process, err = c.runController(ctx, program, "--repair=on", "--remedy-budget="+repairBudget)
	return err
}

// runController starts it with a token of its own account.
func (c *cluster) runController(ctx context.Context, program string, flags ...string) (*process, error) {
	granted, err := callFor[authenticationv1.TokenRequest](ctx, c, http.MethodPost,
		"/api/v1/namespaces/gpuwitness/serviceaccounts/"+controllerName+"/token", []byte("{apiVersion: authentication.k8s.io/v1, kind: TokenRequest}"))
	if err != nil {
		return nil, err
	}
	kubeconfig := c.path("controller.kubeconfig")
	if err := c.writeKubeconfig(kubeconfig, granted.Status.Token); err != nil {
		return nil, err
	}
	return startProcess(exec.CommandContext(ctx, program, append(flags, "--kubeconfig="+kubeconfig)...), c.path("controller.log"))
}

func isRenewal(e auditEntry) bool {
	return e.ObjectRef.Resource == "leases" && e.ObjectRef.Name == controllerName
}

// rest counts the requests that follow the controller's start. An incident of no node shows when its cache is full.
func (c *controllerRun) rest(ctx context.Context) (renewals, others int, err error) {
	orphan := newIncident("gone", "orphan", nil)
	if err := c.store(ctx, []storable{orphan}); err != nil {
		return 0, 0, err
	}
	err = c.process.await(ctx, time.Second, func() error {
		return errors.Join(c.trail.update(), wantAtLeast("incidents whose node was found gone", c.answered(), 1))
	})
	if err != nil {
		return 0, 0, err
	}
	pause(ctx, sweepWait)
	if c.trail, err = c.followAudit(); err != nil {
		return 0, 0, err
	}
	pause(ctx, quietTime)
	err = c.trail.update()
	renewals = c.trail.count(func(e auditEntry) bool { return isRequest(e) && isRenewal(e) })
	return renewals, c.trail.count(isRequest) - renewals, err
}

// answered counts the incidents whose status the controller has written.
func (c *controllerRun) answered() int {
	written := map[string]bool{}
	for _, e := range c.trail.entries {
		if e.Verb == "update" && e.ObjectRef.Resource == "gpuincidents" && e.ResponseStatus.Code == http.StatusOK {
			written[e.ObjectRef.Name] = true
		}
	}
	return len(written)
}

// failEveryNode returns how many nodes the controller took out, and when each fault had its step.
// No agent answers, so none comes back.
func (c *controllerRun) failEveryNode(ctx context.Context) (out int, took time.Duration, err error) {
	began := time.Now()
	for n := range c.nodes {
		if err := c.store(ctx, []storable{newIncident(fullNodeName(n), "now", nil)}); err != nil {
			return 0, 0, err
		}
	}
	err = c.process.await(ctx, time.Second, func() error {
		return errors.Join(c.trail.update(), wantAtLeast("faults with a step", c.answered(), c.nodes))
	})
	if err != nil {
		return 0, 0, err
	}
	took = time.Since(began)
	pause(ctx, budgetWait)

	patched := map[string]bool{}
	err = c.trail.update()
	for _, e := range c.trail.entries {
		if e.Verb == "patch" && e.ObjectRef.Resource == "nodes" && e.ResponseStatus.Code == http.StatusOK {
			patched[e.ObjectRef.Name] = true
		}
	}
	return len(patched), took, errors.Join(err, wantAtLeast("nodes taken out", len(patched), max(c.nodes/100, 1)))
}

func wantAtLeast(what string, got, want int) error {
	if got < want {
		return fmt.Errorf("%d %s, of %d", got, what, want)
	}
	return nil
}
