package main

import (
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/fleet"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

func newHistoryCommand(kubectl *genericclioptions.ConfigFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "history [NODE | POD | TYPE/NAME]",
		Short: "List GPU incidents and problems, with the worst GPUs ranked",
		Example: `  kubectl gpuwitness history                      # the whole fleet
  kubectl gpuwitness history gpu-17 --gpu 2 --since 30d
  kubectl gpuwitness history -n ml job/train`,
		Args:              cobra.MaximumNArgs(2),
		ValidArgsFunction: completeNames(kubectl, cluster.Nodes),
	}
	var flags fleet.HistoryOptions
	format := show.AddOutputFlag(cmd)
	cmd.Flags().StringVar(&flags.Since, "since", "7d", "Only those since a `time`, or this long ago: 90m, 30d, 2026-01-02T15:04:05Z")
	cmd.Flags().StringVar(&flags.GPU, "gpu", "", "Only those of a `GPU`: its UUID, index or PCI address")
	cmd.Flags().StringSliceVar(&flags.Nodes, "node", nil, "Only those on these `nodes`")
	cmd.Flags().BoolVarP(&flags.AllNamespaces, "all-namespaces", "A", false, "Look in every namespace, which is the default without -n or a workload")
	completeFlag(cmd, "node", completeNames(kubectl, cluster.Nodes))
	completeFlag(cmd, "since", oneOf("1h", "24h", "7d", "30d"))
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		now := time.Now()
		filter, err := flags.Filter(now)
		if err != nil {
			return err
		}
		client, err := cluster.Connect(kubectl, cmd.ErrOrStderr())
		if err != nil {
			return err
		}
		if err := flags.Narrow(cmd.Context(), client, &filter, strings.Join(args, "/")); err != nil {
			return err
		}
		history, err := fleet.ReadHistory(cmd.Context(), client, filter)
		if err != nil {
			return err
		}
		return show.Print(cmd.OutOrStdout(), format, history, func(p *show.Printer) {
			fleet.View{Printer: p, Wide: format.IsWide(), Now: now}.History(history)
		})
	}
	return cmd
}
