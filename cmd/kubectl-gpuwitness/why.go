package main

import (
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/saved"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/why"
)

func newWhyCommand(kubectl *genericclioptions.ConfigFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "why (POD | TYPE/NAME | -f FILE)",
		Short: "Say which layer broke a GPU pod or workload, and what to do",
		Long: `Says why a pod waits, fails to start, crashes, is harmed or will not go; for a workload,
also which pod failed first. It only reads, and exits 0 whenever it gave an answer.`,
		Example: `  kubectl gpuwitness why -n serving chat-0
  kubectl gpuwitness why job/train
  kubectl get pod,events,nodes -o yaml > saved.yaml    # then, with no cluster:
  kubectl gpuwitness why -f saved.yaml --logs chat-0.log`,
		ValidArgsFunction: completeSubject(kubectl),
	}
	format := show.AddOutputFlag(cmd)
	files := cmd.Flags().StringArrayP("filename", "f", nil, "Read saved objects from a `file`, a directory or - in place of a cluster; repeatable")
	logFile := cmd.Flags().String("logs", "", "Read the container's log from a `file` or -")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		q, err := why.ParseQuestion(args, *files)
		if err != nil {
			return err
		}
		if *logFile == "-" && slices.Contains(*files, "-") {
			return errors.New("only one of -f and --logs can read standard input")
		}
		if *logFile != "" {
			if q.Log, err = saved.ReadLog(*logFile, cmd.InOrStdin()); err != nil {
				return err
			}
			if q.Log == "" {
				cmd.PrintErrf("Warning: the log in %s is empty. After a restart, `kubectl logs --previous` has the run that ended.\n", saved.Name(*logFile))
			}
		}
		var answer why.Answer
		var client *cluster.Client
		if len(*files) > 0 { // of a kubeconfig's flags, only -n applies
			answer, err = q.AskFiles(*kubectl.Namespace, cmd.InOrStdin())
		} else if client, err = cluster.Connect(kubectl, cmd.ErrOrStderr()); err == nil {
			answer, err = q.AskCluster(cmd.Context(), client)
		}
		if err != nil {
			return err
		}
		return show.Print(cmd.OutOrStdout(), format, answer, func(p *show.Printer) { why.Print(p, answer, format.IsWide()) })
	}
	return cmd
}

// completeSubject offers pods and types, and after a type the names of its objects.
func completeSubject(kubectl *genericclioptions.ConfigFlags) cobra.CompletionFunc {
	types := []string{"pod/", "job/", "deployment/", "statefulset/", "daemonset/", "replicaset/", "cronjob/"}
	return func(cmd *cobra.Command, given []string, typed string) ([]string, cobra.ShellCompDirective) {
		typeName, _, hasType := strings.Cut(typed, "/")
		switch {
		case len(given) > 0 || cmd.Flags().Changed("filename"):
			return nil, cobra.ShellCompDirectiveNoFileComp
		case hasType:
			return offer(namesOfType(cmd.Context(), kubectl, typeName), nil, typed)
		}
		pods, directive := completeNames(kubectl, cluster.Pods)(cmd, nil, typed)
		matching, _ := offer(slices.Clone(types), nil, typed)
		if len(pods) == 0 {
			directive |= cobra.ShellCompDirectiveNoSpace
		}
		return append(pods, matching...), directive
	}
}

// namesOfType returns TYPE/NAME for each object of a type, or nothing if it cannot.
func namesOfType(ctx context.Context, kubectl *genericclioptions.ConfigFlags, typeName string) []string {
	const patience = 5 * time.Second
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	client, err := cluster.Connect(kubectl, io.Discard)
	if err != nil {
		return nil
	}
	mapping, err := client.Kind(typeName)
	if err != nil {
		return nil
	}
	names, _ := client.Names(ctx, cluster.OfResource(mapping.Resource).In(client.Namespace))
	return show.Each(names, func(name string) string { return typeName + "/" + name })
}
