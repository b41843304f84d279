package main

import (
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"runtime"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/gpuwitness/gpuwitness/agent"
)

func newAgentCommand() *cobra.Command {
	config := agent.DefaultConfig()
	cmd := &cobra.Command{
		Use:   "agent",
		Short: "Watch this node's GPUs, answer probes and write Events",
		Long: "Watch this node's GPUs, answer probes and write Events.\n\n" +
			"Each flag is also a variable of the environment: --fail-on is GPUWITNESS_FAIL_ON.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := applyEnvironment(cmd.Flags()); err != nil {
				return err
			}
			if os.Getenv("GOMAXPROCS") == "" {
				runtime.GOMAXPROCS(2) // a GPU node has hundreds of processors, which belong to its workloads
			}
			config.Log = slog.New(slog.NewJSONHandler(cmd.ErrOrStderr(), nil))
			ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM)
			defer stop()
			return agent.Run(ctx, config)
		},
	}
	flag := func(value *string, name, usage string) { cmd.Flags().StringVar(value, name, *value, usage) }
	flag(&config.NodeName, "node-name", "this node's `name` in Kubernetes")
	flag(&config.Listen, "listen", "the `address` to serve HTTP on")
	cmd.Flags().BoolVar(&config.Standby, "standby", false, "wait for the agent that has the state directory or the port to stop, and then take over")
	flag(&config.Kube, "kube", "`whether` to use the API server: auto, on or off")
	flag(&config.Kubeconfig, "kubeconfig", "a kubeconfig `file`, in place of the pod's service account")
	flag(&config.PodResourcesDir, "pod-resources-dir", "the `directory` of the kubelet's podresources socket")
	flag(&config.DevicePluginsDir, "device-plugins-dir", "the kubelet's device-plugins `directory`")
	flag(&config.Kmsg, "kmsg", "the kernel log: the device, the `path` of a file or FIFO in its format, or off")
	flag(&config.NVMLLibrary, "nvml-library", "the `path` of libnvidia-ml.so.1, or off (default: searched for)")
	flag(&config.DriverRoot, "driver-root", "the only `directory` under which to search for the driver's libraries")
	flag(&config.DCGM, "dcgm", "the `HOST:PORT` of this node's DCGM host engine, or off")
	flag(&config.DCGMLibrary, "dcgm-library", "the `path` of libdcgm.so.4 (default: searched for)")
	flag(&config.ProcRoot, "proc-root", "the `directory` of the host's /proc")
	flag(&config.SysRoot, "sys-root", "the `directory` of the host's /sys")
	flag(&config.StateDir, "state-dir", "the agent's own `directory`; one agent may use it at a time")
	flag(&config.Policy, "policy", "a YAML `file` that overrides the action of some codes")
	flag(&config.FailOn, "fail-on", "`which` faults fail a run whose probe, pod and namespace do not say: fatal, any, hardware or none")
	flag(&config.OnFault, "on-fault", "`what` to do about a failed run whose pod and namespace do not say: none, restart, evict or ignore")
	flag(&config.CRISocket, "cri-socket", "the `path` of the container runtime's socket, or off (default: searched for)")
	flag(&config.RepairCondition, "repair-condition",
		"one more Node condition, as `TYPE=STATUS` while a GPU is failed, such as AcceleratedHardwareReady=False")
	flag(&config.Remedy, "remedy",
		"`what` to do, with commas between: taint and evict for a failed GPU, and taint-degraded for slow hardware (default: nothing)")
	cmd.Flags().BoolVar(&config.RemedyDryRun, "remedy-dry-run", false, "only report, as Events, what --remedy and on-fault would do")
	cmd.Flags().BoolVar(&config.RemedyStatusTaint, "remedy-status-taint", false, "taint with keys that do not keep the cluster autoscaler from adding a node")
	flag(&config.RemedyBudget, "remedy-budget", "the most `nodes` that may be under remedy at once: a number, or a percentage of the GPU nodes")
	cmd.Flags().BoolVar(&config.MetricsPodLabels, "metrics-pod-labels", config.MetricsPodLabels,
		"name namespaces, pods and containers in /metrics, for the node and for callers with the token")
	flag(&config.MetricsTokenFile, "metrics-token-file",
		"a `file` with the bearer token that shows pod names in /metrics to callers off the node")
	return cmd
}

// applyEnvironment fills in the flags that the command line left out.
func applyEnvironment(flags *pflag.FlagSet) (err error) {
	flags.VisitAll(func(flag *pflag.Flag) {
		name := "GPUWITNESS_" + strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))
		value := strings.TrimSpace(os.Getenv(name))
		if flag.Changed || value == "" || err != nil {
			return
		}
		if setErr := flag.Value.Set(value); setErr != nil {
			err = fmt.Errorf("%s: %w", name, setErr)
		}
	})
	return err
}
