package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"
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
		selection, err := selectNodes(args, *selector)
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
		status, err := fleet.Survey(cmd.Context(), client, selection, now)
		if err != nil {
			return err
		}
		if format.IsData() {
			return show.Data(cmd.OutOrStdout(), format, status)
		}
		view := fleet.View{Printer: show.NewPrinter(cmd.OutOrStdout()), Wide: format.IsWide() || len(args) > 0, Now: now, Aim: client.WithClusterFlags}
		view.Status(status)
		return view.Err()
	}
	return cmd
}

func selectNodes(names []string, selector string) (selection fleet.Selection, err error) {
	if len(names) > 0 && selector != "" {
		return selection, errors.New("give either node names or -l, not both")
	}
	if _, err := labels.Parse(selector); err != nil {
		return selection, fmt.Errorf("-l %q is not a label selector: %w", selector, err)
	}
	selection.Labels = selector
	selection.Nodes, err = nodeNames(names)
	return selection, err
}

// nodeNames takes NAME, or node/NAME as `kubectl get nodes -o name` prints it.
func nodeNames(args []string) (names []string, err error) {
	for _, arg := range args {
		name := strings.ToLower(strings.TrimSpace(arg))
		if kind, rest, _ := strings.Cut(name, "/"); rest != "" && slices.Contains([]string{"node", "nodes", "no"}, kind) {
			name = rest
		}
		if len(validation.IsDNS1123Subdomain(name)) > 0 {
			return nil, fmt.Errorf("%q is not the name of a node", arg)
		}
		names = append(names, name)
	}
	slices.Sort(names)
	return slices.Compact(names), nil
}
