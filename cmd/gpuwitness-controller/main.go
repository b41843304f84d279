// Command gpuwitness-controller runs once in a cluster, beside the agents.
package main

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/gpuwitness/gpuwitness/internal/controller"
	"github.com/gpuwitness/gpuwitness/internal/version"
)

func main() {
	if err := newCommand().Execute(); err != nil {
		fmt.Fprintln(os.Stderr, "gpuwitness-controller:", err)
		os.Exit(1)
	}
}

func newCommand() *cobra.Command {
	var config controller.Config
	var kubeconfig string
	cmd := &cobra.Command{
		Use:     "gpuwitness-controller",
		Short:   "Restart gangs, keep the fleet's GPU incidents, and repair failed GPUs if asked to",
		Version: version.Version, Args: cobra.NoArgs, SilenceUsage: true, SilenceErrors: true,
		RunE: func(cmd *cobra.Command, _ []string) error {
			rules := &clientcmd.ClientConfigLoadingRules{ExplicitPath: kubeconfig}
			cluster, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, nil).ClientConfig()
			if clientcmd.IsEmptyConfig(err) {
				return errors.New("there is no cluster to work on: run in a pod, or give a --kubeconfig that names one")
			} else if err != nil {
				return fmt.Errorf("--kubeconfig: %w", err)
			}
			config.Log = slog.New(slog.NewJSONHandler(cmd.ErrOrStderr(), nil))
			ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM)
			defer stop()
			return controller.Run(ctx, cluster, config)
		},
	}
	flags, repair := cmd.Flags(), &config.Repair
	flags.StringVar(&kubeconfig, "kubeconfig", "", "a kubeconfig `file`, in place of the pod's service account")
	flags.StringVar(&config.Namespace, "namespace", "gpuwitness", "the `namespace` of the agents, and so of the Leases and the Jobs")
	flags.StringVar(&config.PodName, "pod-name", "", "this pod's `name`, with which it leads again at once after a crash")
	flags.StringVar(&config.MetricsListen, "metrics-listen", "", "the `address` of /metrics (default: none)")
	flags.StringVar(&config.HealthListen, "health-listen", "", "the `address` of /healthz (default: none)")
	flags.BoolVar(&config.Gangs, "gangs", true, "end the other pods of a job whose pod asks for on-fault: restart-gang and is hit")
	flags.DurationVar(&config.Retention.Age, "keep-for", 90*24*time.Hour, "how long an incident is kept after it has ended")
	flags.IntVar(&config.Retention.Count, "keep-incidents", 10_000, "the most incidents that are kept, unless more than that still last")
	flags.StringVar(&repair.Mode, "repair", "off", "`whether` to repair failed GPUs: off, dry-run or on")
	flags.StringVar(&repair.Budget, "remedy-budget", "1", "the most `nodes` under remedy or repair at once: a number, or a percentage of the GPU nodes")
	flags.BoolVar(&repair.StatusTaint, "remedy-status-taint", false, "taint with the key that does not keep the cluster autoscaler from adding a node")
	flags.BoolVar(&repair.DrainNode, "drain-node", false, "move all of a node's GPU pods for every repair, and not only for a reboot")
	flags.StringVar(&repair.ResetJob, "reset-job", "", "a `file` with the Job that resets a GPU")
	flags.StringVar(&repair.RebootJob, "reboot-job", "", "a `file` with the Job that has a node rebooted")
	flags.StringVar(&repair.ReplaceJob, "replace-job", "", "a `file` with the Job that has a GPU or its node replaced")
	flags.StringVar(&repair.AcceptanceJob, "acceptance-job", "", "a `file` with the Job that tests a GPU before it returns to service")
	return cmd
}
