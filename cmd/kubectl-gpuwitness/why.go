package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/ras"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/saved"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/why"
)

func newWhyCommand(kubectl *genericclioptions.ConfigFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "why (POD | TYPE/NAME | -f FILE)",
		Short: "Say which layer broke a GPU pod, workload or node, and what to do",
		Long: `Says why a pod waits, fails to start, crashes, is harmed or will not go; for a workload,
also which pod failed first, or which rank the others wait for; for a node, what is wrong
and which pods that touches. It only reads, and exits 0 whenever it gave an answer.`,
		Example: `  kubectl gpuwitness why -n serving chat-0
  kubectl gpuwitness why job/train
  kubectl gpuwitness why node/gpu-17
  kubectl get pod,events,nodes -o yaml > saved.yaml    # then, with no cluster:
  kubectl gpuwitness why -f saved.yaml --logs chat-0.log
  kubectl gpuwitness why job/train -f saved.yaml --logs logs/    # with a POD.log for each pod`,
		ValidArgsFunction: completeSubject(kubectl),
	}
	format := show.AddOutputFlag(cmd)
	files := cmd.Flags().StringArrayP("filename", "f", nil, "Read saved objects from a `file`, a directory or - in place of a cluster; repeatable")
	logFile := cmd.Flags().String("logs", "", "Read the container's log from a `file` or -, or each pod's from POD.log in a directory")
	askNCCL := cmd.Flags().Bool("ask-nccl", false, "Ask a hanging job's NCCL which rank is missing or behind. A query has crashed jobs")
	ncclVersion := cmd.Flags().String("nccl-version", "", "The job's `version` of NCCL, for --ask-nccl, if its logs do not say")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		q, err := why.ParseQuestion(args, *files)
		if err != nil {
			return err
		}
		if *logFile == "-" && slices.Contains(*files, "-") {
			return errors.New("only one of -f and --logs can read standard input")
		}
		q.AskNCCL, q.NCCLVersion = *askNCCL, *ncclVersion
		if err := checkNCCLFlags(q, *files); err != nil {
			return err
		}
		if err := readGivenLogs(cmd, &q, *logFile); err != nil {
			return err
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

func checkNCCLFlags(q why.Question, files []string) error {
	switch {
	case q.AskNCCL && len(files) > 0:
		return errors.New("--ask-nccl needs the running job, so it cannot go with -f")
	case q.NCCLVersion == "":
		return nil
	case !q.AskNCCL:
		return errors.New("--nccl-version is only for --ask-nccl")
	}
	if err := ras.CheckVersion(q.NCCLVersion); err != nil {
		return fmt.Errorf("--nccl-version: %w", err)
	}
	return nil
}

func readGivenLogs(cmd *cobra.Command, q *why.Question, path string) (err error) {
	if path == "" {
		return nil
	}
	if info, statErr := os.Stat(path); statErr == nil && info.IsDir() && path != "-" {
		q.Logs, err = saved.ReadLogs(path, cmd.ErrOrStderr())
		return err
	}
	if q.Log, err = saved.ReadLog(path, cmd.InOrStdin()); err == nil && q.Log == "" {
		cmd.PrintErrf("Warning: the log in %s is empty. After a restart, `kubectl logs --previous` has the run that ended.\n", saved.Name(path))
	}
	return err
}

// completeSubject offers pods and types, and after a type the names of its objects.
func completeSubject(kubectl *genericclioptions.ConfigFlags) cobra.CompletionFunc {
	types := []string{"pod/", "job/", "deployment/", "statefulset/", "daemonset/", "replicaset/", "cronjob/", "node/"}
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

// namesOfType returns TYPE/NAME for each object of a type.
func namesOfType(ctx context.Context, kubectl *genericclioptions.ConfigFlags, typeName string) []string {
	client, err := cluster.Connect(kubectl, io.Discard)
	if err != nil {
		return nil
	}
	mapping, err := client.Kind(typeName)
	if err != nil {
		return nil
	}
	kind := cluster.OfResource(mapping.Resource)
	if mapping.GroupVersionKind.Kind == "Node" {
		kind = cluster.Nodes
	}
	return show.Each(namesOf(ctx, client, kind), func(name string) string { return typeName + "/" + name })
}
