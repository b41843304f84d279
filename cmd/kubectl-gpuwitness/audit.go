package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/audit"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/saved"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// An audit that cannot run at all exits with 1, as any command does.
const (
	errAuditFound      exitCode = 2
	errAuditIncomplete exitCode = 3
)

const saveForAudit = "kubectl get nodes,namespaces,pods,daemonsets,pdb -A -o json"

func newAuditCommand(kubectl *genericclioptions.ConfigFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "audit",
		Short: "Check that the GPU pool is fenced and watched",
		Long: `Checks the GPU nodes' taints, the pods that get past them, probes, agents, and what
would block a drain. It only reads.

Exit status: 0 nothing found at the threshold, 1 could not run, 2 found something,
3 found nothing but could not read all that it needs.`,
		Example: `  kubectl gpuwitness audit
  kubectl gpuwitness audit -n serving                  # one namespace's workloads
  kubectl gpuwitness audit --threshold error --skip taint-key-mismatch
  ` + saveForAudit + ` | kubectl gpuwitness audit -f -`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	format := show.AddOutputFlag(cmd)
	files := cmd.Flags().StringSliceP("filename", "f", nil, "Audit the objects saved in this `file` (- for standard input), and not a cluster")
	everywhere := cmd.Flags().BoolP("all-namespaces", "A", false, "Audit the nodes and every namespace, which is the default without -n")
	skip := cmd.Flags().StringSlice("skip", nil, "Leave out these `checks`")
	least := cmd.Flags().String("threshold", string(audit.Warning), "The least `severity` that gives exit status 2: error, warning, note or none")
	_ = cmd.RegisterFlagCompletionFunc("skip", cobra.FixedCompletions(audit.CheckNames(), cobra.ShellCompDirectiveNoFileComp))
	_ = cmd.RegisterFlagCompletionFunc("threshold", cobra.FixedCompletions([]string{"error", "warning", "note", "none"}, cobra.ShellCompDirectiveNoFileComp))
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		threshold, err := audit.ParseThreshold(*least)
		if err != nil {
			return fmt.Errorf("--threshold: %w", err)
		}
		options := audit.Options{Saved: len(*files) > 0, Now: time.Now()}
		if options.Skip, err = knownChecks(*skip); err != nil {
			return err
		}
		if !*everywhere {
			options.Namespace = *kubectl.Namespace
		}
		var report *audit.Report
		if options.Saved {
			report, err = auditFiles(cmd, *files, options)
		} else {
			report, err = auditCluster(cmd, kubectl, options)
		}
		if err != nil {
			return err
		}
		return cmp.Or(printAudit(cmd, report, format), auditStatus(report, threshold))
	}
	return cmd
}

func knownChecks(typed []string) (names []string, err error) {
	for _, name := range typed {
		name = strings.ToLower(strings.TrimSpace(name))
		if !slices.Contains(audit.CheckNames(), name) {
			return nil, fmt.Errorf("--skip: %q is not a check; they are %s", name, strings.Join(audit.CheckNames(), ", "))
		}
		names = append(names, name)
	}
	return names, nil
}

func auditFiles(cmd *cobra.Command, files []string, options audit.Options) (*audit.Report, error) {
	contents, err := saved.Read(files, cmd.InOrStdin())
	if err != nil {
		return nil, err
	}
	if len(contents.Nodes)+len(contents.Pods) == 0 {
		return nil, errors.New("the input has no nodes and no pods: save them with `" + saveForAudit + "`")
	}
	if !hasNamespace(&contents.Objects, options.Namespace) {
		return nil, fmt.Errorf("the input has nothing of namespace %q", options.Namespace)
	}
	return audit.Run(&contents.Objects, options), nil
}

// hasNamespace keeps a misspelt namespace, which has no findings, from passing.
func hasNamespace(objects *cluster.Objects, name string) bool {
	return name == "" ||
		slices.ContainsFunc(objects.Namespaces, func(n corev1.Namespace) bool { return n.Name == name }) ||
		slices.ContainsFunc(objects.Pods, func(p corev1.Pod) bool { return p.Namespace == name })
}

func auditCluster(cmd *cobra.Command, kubectl *genericclioptions.ConfigFlags, options audit.Options) (*audit.Report, error) {
	client, err := cluster.Connect(kubectl, cmd.ErrOrStderr())
	if err != nil {
		return nil, err
	}
	var objects cluster.Objects
	if err := client.Read(cmd.Context(), &objects, audit.Queries(options.Namespace)...); err != nil {
		return nil, err
	}
	if !hasNamespace(&objects, options.Namespace) && !objects.CouldNotRead(cluster.Namespaces) {
		return nil, fmt.Errorf("there is no namespace %q", options.Namespace)
	}
	report := audit.Run(&objects, options)
	report.Aim(client.Aim)
	return report, nil
}

func printAudit(cmd *cobra.Command, report *audit.Report, format *show.Format) error {
	if format.IsData() {
		return show.Data(cmd.OutOrStdout(), format, report)
	}
	printer := show.NewPrinter(cmd.OutOrStdout())
	report.Print(printer, format.IsWide())
	return printer.Err()
}

func auditStatus(report *audit.Report, threshold audit.Severity) error {
	switch {
	case report.Reaches(threshold):
		return errAuditFound
	case len(report.Incomplete) > 0:
		return errAuditIncomplete
	default:
		return nil
	}
}
