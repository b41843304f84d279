package main

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/fleet"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

type historyFlags struct {
	since, gpu string
	nodes      []string
	everywhere bool
}

func newHistoryCommand(kubectl *genericclioptions.ConfigFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "history [NODE | POD | TYPE/NAME]",
		Short: "List GPU incidents, with the worst GPUs ranked",
		Example: `  kubectl gpuwitness history                      # the whole fleet
  kubectl gpuwitness history gpu-17 --gpu 2 --since 30d
  kubectl gpuwitness history -n ml job/train`,
		Args:              cobra.MaximumNArgs(2),
		ValidArgsFunction: completeNames(kubectl, cluster.Nodes),
	}
	var flags historyFlags
	format := show.AddOutputFlag(cmd)
	cmd.Flags().StringVar(&flags.since, "since", "7d", "Only those since a `time`, or this long ago: 90m, 30d, 2026-01-02T15:04:05Z")
	cmd.Flags().StringVar(&flags.gpu, "gpu", "", "Only those of a `GPU`: its UUID, index or PCI address")
	cmd.Flags().StringSliceVar(&flags.nodes, "node", nil, "Only those on these `nodes`")
	cmd.Flags().BoolVarP(&flags.everywhere, "all-namespaces", "A", false, "Look in every namespace, which is the default without -n or a workload")
	completeFlag(cmd, "node", completeNames(kubectl, cluster.Nodes))
	completeFlag(cmd, "since", cobra.FixedCompletions([]string{"1h", "24h", "7d", "30d"}, cobra.ShellCompDirectiveNoFileComp))
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		now := time.Now()
		filter, err := flags.filter(now)
		if err != nil {
			return err
		}
		client, err := cluster.Connect(kubectl, cmd.ErrOrStderr())
		if err != nil {
			return err
		}
		if err := flags.narrow(cmd.Context(), client, &filter, strings.Join(args, "/")); err != nil {
			return err
		}
		history, err := fleet.Recall(cmd.Context(), client, filter)
		if err != nil {
			return err
		}
		if format.IsData() {
			return show.Data(cmd.OutOrStdout(), format, history)
		}
		view := fleet.View{Printer: show.NewPrinter(cmd.OutOrStdout()), Wide: format.IsWide(), Now: now}
		view.History(history)
		return view.Err()
	}
	return cmd
}

func (f historyFlags) filter(now time.Time) (filter fleet.Filter, err error) {
	var ok bool
	if filter.Since, ok = api.ParseSince(strings.TrimSpace(f.since), now); !ok {
		return filter, fmt.Errorf("--since %q is neither a duration such as 90m or 3d, nor a time such as 2026-01-02T15:04:05Z", f.since)
	}
	if filter.Since.After(now) {
		return filter, fmt.Errorf("--since %s is in the future", f.since)
	}
	if filter.Nodes, err = nodeNames(f.nodes); err != nil {
		return filter, fmt.Errorf("--node: %w", err)
	}
	filter.GPU = strings.TrimSpace(f.gpu)
	return filter, fleet.CheckGPU(filter.GPU)
}

// narrow adds the namespace and the subject. Incidents belong to nodes, and many
// hit no pod, so the context's namespace applies only to a workload.
func (f historyFlags) narrow(ctx context.Context, client *cluster.Client, filter *fleet.Filter, subject string) (err error) {
	var kind, name string
	if subject != "" {
		if kind, name, err = historySubject(ctx, client, subject); err != nil {
			return err
		}
	}
	isWorkload := kind != "" && kind != "Node" && kind != "Namespace"
	if (client.NamespaceIsExplicit || isWorkload) && !f.everywhere {
		filter.Namespace = client.Namespace
	}
	switch {
	case isWorkload:
		filter.Workload, err = fleet.FindWorkload(ctx, client, filter.Namespace, kind, name)
	case kind == "Node":
		filter.Nodes = append(filter.Nodes, name)
	case kind == "Namespace":
		filter.Namespace = name
	}
	return err
}

// historySubject takes a bare name for a node's if there is one, and else for a pod's.
func historySubject(ctx context.Context, client *cluster.Client, subject string) (kind, name string, err error) {
	typeName, name, hasType := strings.Cut(strings.ToLower(strings.TrimSpace(subject)), "/")
	if typeName == "" || hasType && (name == "" || strings.Contains(name, "/")) {
		return "", "", fmt.Errorf("%q is not a node, a pod or TYPE/NAME, such as job/train", subject)
	}
	if hasType {
		mapping, err := client.Kind(typeName)
		if err != nil {
			return "", "", err
		}
		return mapping.GroupVersionKind.Kind, name, nil
	}
	var found cluster.Objects
	if err := client.Read(ctx, &found, cluster.Nodes.Named(typeName)); err != nil || len(found.Nodes) == 0 {
		return "Pod", typeName, err
	}
	return "Node", typeName, nil
}
