package main

import (
	"context"
	"errors"
	"fmt"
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

// A question is what why was asked.
type question struct {
	typeName, name string
	files          []string
	log            string
}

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
		q, err := parseQuestion(args, *files)
		if err != nil {
			return err
		}
		if *logFile == "-" && slices.Contains(q.files, "-") {
			return errors.New("only one of -f and --logs can read standard input")
		}
		if *logFile != "" {
			if q.log, err = saved.ReadLog(*logFile, cmd.InOrStdin()); err != nil {
				return err
			}
			if q.log == "" {
				cmd.PrintErrf("Warning: the log in %s is empty. After a restart, `kubectl logs --previous` has the run that ended.\n", saved.Name(*logFile))
			}
		}
		ask := q.askCluster
		if len(q.files) > 0 {
			ask = q.askFiles
		}
		answer, err := ask(cmd, kubectl)
		if err != nil {
			return err
		}
		if format.IsData() {
			return show.Data(cmd.OutOrStdout(), format, answer)
		}
		out := show.NewPrinter(cmd.OutOrStdout())
		why.Print(out, answer, format.IsWide())
		return out.Err()
	}
	return cmd
}

// parseQuestion takes POD, TYPE/NAME or TYPE NAME, as kubectl does.
func parseQuestion(args, files []string) (question, error) {
	q := question{typeName: "pod", files: files}
	if len(args) == 0 {
		if len(files) == 0 {
			return q, errors.New("name a pod, or a workload such as job/train, or give saved objects with -f")
		}
		return q, nil
	}
	parts := strings.Split(strings.ToLower(strings.TrimSpace(strings.Join(args, "/"))), "/")
	if len(parts) > 2 || slices.Contains(parts, "") {
		return q, fmt.Errorf("%q is not one POD or TYPE/NAME, such as job/train; a namespace goes after -n", strings.Join(args, " "))
	}
	if q.name = parts[len(parts)-1]; len(parts) == 2 {
		q.typeName = parts[0]
	}
	return q, nil
}

func (q question) askCluster(cmd *cobra.Command, kubectl *genericclioptions.ConfigFlags) (why.Answer, error) {
	client, err := cluster.Connect(kubectl, cmd.ErrOrStderr())
	if err != nil {
		return why.Answer{}, err
	}
	target, facts, err := why.Gather(cmd.Context(), client, q.typeName, q.name, q.log)
	if err != nil {
		return why.Answer{}, err
	}
	answer, err := why.Explain(target, facts)
	if errors.Is(err, why.ErrNotFound) {
		err = fmt.Errorf("there is no %s %q in namespace %s, and no trace of one: check the name and -n", strings.ToLower(target.Kind), q.name, target.Namespace)
		if slices.Contains(facts.Unread, "pods in namespace "+target.Namespace+": forbidden") {
			err = fmt.Errorf("you may not read pods in namespace %s: check -n, or ask for the role `view` there", target.Namespace)
		} else if len(facts.Unread) > 0 {
			err = fmt.Errorf("%w (could not read %s)", err, strings.Join(answer.Unread, "; "))
		}
	}
	for i, found := range answer.Findings {
		answer.Findings[i].Fix = client.WithClusterFlags(found.Fix)
	}
	return answer, err
}

// askFiles heeds -n, and nothing else of a kubeconfig.
func (q question) askFiles(cmd *cobra.Command, kubectl *genericclioptions.ConfigFlags) (why.Answer, error) {
	contents, err := saved.Read(q.files, cmd.InOrStdin())
	if err != nil {
		return why.Answer{}, err
	}
	facts := &why.Facts{Objects: contents.Objects, Others: contents.Others, DeviceClasses: contents.DeviceClasses, GivenLog: q.log}
	target := why.Target{Namespace: *kubectl.Namespace}
	if q.name != "" {
		target, err = why.Find(q.typeName, *kubectl.Namespace, q.name, facts)
	}
	var answer why.Answer
	if err == nil {
		answer, err = why.Explain(target, facts)
	}
	if errors.Is(err, why.ErrNotFound) {
		err = q.notInFiles(*kubectl.Namespace, contents)
	}
	return answer, err
}

func (q question) notInFiles(namespace string, contents saved.Contents) error {
	var files, pods []string
	for _, file := range q.files {
		files = append(files, saved.Name(file))
	}
	for _, pod := range contents.Pods {
		pods = append(pods, pod.Namespace+"/"+pod.Name)
	}
	wanted := q.typeName
	if q.name != "" {
		wanted += fmt.Sprintf(" %q", q.name)
	}
	if namespace != "" && len(pods) > 0 {
		wanted += " of namespace " + namespace
	}
	missing := fmt.Sprintf("there is no %s in %s", wanted, strings.Join(files, " or "))
	for _, event := range contents.Events {
		if owner := event.InvolvedObject; event.Reason == "FailedCreate" && len(pods) == 0 {
			return fmt.Errorf("%s, but its Events say that a pod could not be created: ask about %s/%s", missing, strings.ToLower(owner.Kind), owner.Name)
		}
	}
	if len(pods) == 0 {
		return fmt.Errorf("%s: save it with `kubectl get pod,events,nodes -o yaml`", missing)
	}
	return fmt.Errorf("%s; the pods there are %s", missing, show.Some(pods, 5))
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
	for i := range names {
		names[i] = typeName + "/" + names[i]
	}
	return names
}
