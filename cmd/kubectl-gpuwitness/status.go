package main

import (
	"time"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/fleet"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

func newStatusCommand(kubectl *genericclioptions.ConfigFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status [NODE...]",
		Short: "Show the GPU fleet on one screen, problems first",
		Example: `  kubectl gpuwitness status
  kubectl gpuwitness status gpu-17        # one node, with each GPU and who holds it
  kubectl gpuwitness status -l pool=h100 -o wide`,
		ValidArgsFunction: completeNames(kubectl, cluster.Nodes),
	}
	format := show.AddOutputFlag(cmd)
	selector := cmd.Flags().StringP("selector", "l", "", "Only the nodes with these `labels`, such as pool=h100")
	everywhere := cmd.Flags().BoolP("all-namespaces", "A", false, "Count waiting pods in every namespace, which is the default without -n")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		selection, err := fleet.Select(args, *selector)
		if err != nil {
			return err
		}
		client, err := cluster.Connect(kubectl, cmd.ErrOrStderr())
		if err != nil {
			return err
		}
		if client.NamespaceIsExplicit && !*everywhere {
			selection.Namespace = client.Namespace
		}
		now := time.Now()
		status, err := fleet.ReadStatus(cmd.Context(), client, selection, now)
		if err != nil {
			return err
		}
		return show.Print(cmd.OutOrStdout(), format, status, func(p *show.Printer) {
			isWide := format.IsWide() || len(args) > 0
			fleet.View{Printer: p, Wide: isWide, Now: now, WithClusterFlags: client.WithClusterFlags}.Status(status)
		})
	}
	return cmd
}
