// Package controller does what one node cannot: it sees all pods of a job, outlives nodes,
// keeps the fleet's incidents within bounds, and holds the right to create the Jobs of a repair.
//
// Agents are complete without it, and all that it knows is in the cluster.
package controller

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/go-logr/logr"
	batchv1 "k8s.io/api/batch/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/client-go/kubernetes/scheme"
	coordinationv1 "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/controller/gang"
	"github.com/gpuwitness/gpuwitness/internal/controller/repair"
	"github.com/gpuwitness/gpuwitness/internal/version"
)

const (
	name = "gpuwitness-controller"
	// definitionPeriod is how often a cluster without the definition of GPUIncident is asked again.
	definitionPeriod = 30 * time.Second
)

// Config holds the controller's settings. Each field is the flag of the same name.
type Config struct {
	// Namespace holds its Lease, the budget's Leases and the Jobs of repairs.
	Namespace string
	// PodName lets a controller that crashed lead again at once. Without it, each start is a new candidate.
	PodName string
	// The two addresses are empty for none.
	MetricsListen, HealthListen string

	// Gangs needs the right to watch and patch pods.
	Gangs     bool
	Retention Retention
	Repair    repair.Config
	Log       *slog.Logger
}

// Run works whenever it is the leader, until ctx ends or it stops being that.
func Run(ctx context.Context, cluster *rest.Config, config Config) error {
	logger := logr.FromSlogHandler(config.Log.Handler())
	log.SetLogger(logger)
	klog.SetLogger(logger)
	repairs, err := config.Repair.Load(config.Namespace)
	if err != nil {
		return err
	}
	if err := config.Retention.check(); err != nil {
		return err
	}
	mgr, err := newManager(cluster, config)
	if err != nil {
		return fmt.Errorf("connect to the API server at %s: %w", cluster.Host, err)
	}
	err = mgr.Add(manager.RunnableFunc(func(ctx context.Context) error {
		if !awaitDefinition(ctx, mgr, config.Log) {
			return nil
		}
		if err := repairs.AddTo(ctx, mgr); err != nil {
			return err
		}
		return addRetention(mgr, config.Retention)
	}))
	if err != nil {
		return err
	}
	if config.Gangs {
		if err := gang.AddTo(mgr, config.Log); err != nil {
			return err
		}
	}
	config.Log.Info("starting", "version", version.Version, "namespace", config.Namespace, "gangs", config.Gangs, "repair", config.Repair.Mode)
	return mgr.Start(ctx)
}

func newManager(cluster *rest.Config, config Config) (manager.Manager, error) {
	cluster = rest.CopyConfig(cluster)
	cluster.UserAgent, cluster.QPS = name+"/"+version.Version, -1 // the API server's own fairness paces it
	types := runtime.NewScheme()
	if err := cmp.Or(scheme.AddToScheme(types), v1alpha1.AddToScheme(types)); err != nil {
		return nil, err
	}
	lock, err := newLock(cluster, config)
	if err != nil {
		return nil, err
	}
	mgr, err := manager.New(cluster, manager.Options{
		Scheme: types,
		Cache: cache.Options{
			DefaultTransform: slim,
			NewInformer:      newPagingInformer,
			ByObject:         map[client.Object]cache.ByObject{&batchv1.Job{}: {Namespaces: map[string]cache.Config{config.Namespace: {}}}},
		},
		Metrics:                server.Options{BindAddress: cmp.Or(config.MetricsListen, "0")},
		HealthProbeBindAddress: config.HealthListen,

		LeaderElection: true, LeaderElectionResourceLockInterface: lock, LeaderElectionReleaseOnCancel: true,
		LeaseDuration: new(15 * time.Second), RenewDeadline: new(renewDeadline), RetryPeriod: new(4 * time.Second),
	})
	if err != nil {
		return nil, err
	}
	return mgr, mgr.AddHealthzCheck("ping", healthz.Ping)
}

const renewDeadline = 10 * time.Second

func newLock(cluster *rest.Config, config Config) (resourcelock.Interface, error) {
	cluster = rest.CopyConfig(cluster)
	cluster.Timeout = renewDeadline / 2 // so that one request that hangs does not cost the lead
	leases, err := coordinationv1.NewForConfig(cluster)
	if err != nil {
		return nil, err
	}
	identity := resourcelock.ResourceLockConfig{Identity: cmp.Or(config.PodName, string(uuid.NewUUID()))}
	return resourcelock.New(resourcelock.LeasesResourceLock, config.Namespace, name, nil, leases, identity)
}

// awaitDefinition returns false if ctx ends first.
func awaitDefinition(ctx context.Context, mgr manager.Manager, log *slog.Logger) bool {
	for isFirst := true; ; isFirst = false {
		_, err := mgr.GetRESTMapper().KindFor(v1alpha1.Resource)
		if err == nil {
			return true
		}
		if isFirst {
			log.Warn("no incident is kept or repaired until the cluster has their definition: apply deploy/crds.yaml", "error", err)
		}
		select {
		case <-ctx.Done():
			return false
		case <-time.After(definitionPeriod):
		}
	}
}
