package main

import (
	"cmp"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/audit"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// An audit that cannot run at all exits with 1, as any command does.
const (
	errAuditFound      exitCode = 2
	errAuditIncomplete exitCode = 3
)

func newAuditCommand(kubectl *genericclioptions.ConfigFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "audit",
		Short: "Check that the GPU pool is fenced and watched",
		Long: `Checks the GPU nodes' taints, the pods that get past them, the agents, which pods a fault
would restart, and what would block a drain. It changes nothing.

Exit status: 0 nothing found at the threshold, 1 could not run, 2 found something,
3 found nothing but could not read all that it needs.`,
		Example: `  kubectl gpuwitness audit
  kubectl gpuwitness audit -n serving                  # one namespace's workloads
  kubectl gpuwitness audit --threshold error --skip taint-key-mismatch
  ` + audit.SaveCommand + ` | kubectl gpuwitness audit -f -`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	format := show.AddOutputFlag(cmd)
	files := cmd.Flags().StringSliceP("filename", "f", nil, "Audit the objects saved in this `file` (- for standard input), and not a cluster")
	everywhere := cmd.Flags().BoolP("all-namespaces", "A", false, "Audit the nodes and every namespace, which is the default without -n")
	skip := cmd.Flags().StringSlice("skip", nil, "Leave out these `checks`")
	least := cmd.Flags().String("threshold", string(audit.Warning),
		"The least `severity` that gives exit status 2: error, warning, note or none")
	completeFlag(cmd, "skip", oneOf(audit.CheckNames()...))
	completeFlag(cmd, "threshold", oneOf("error", "warning", "note", "none"))
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		threshold, err := audit.ParseThreshold(*least)
		if err != nil {
			return fmt.Errorf("--threshold: %w", err)
		}
		options := audit.Options{Now: time.Now()}
		if options.Skip, err = audit.ParseChecks(*skip); err != nil {
			return fmt.Errorf("--skip: %w", err)
		}
		if !*everywhere {
			options.Namespace = *kubectl.Namespace
		}
		var report *audit.Report
		var client *cluster.Client
		if len(*files) > 0 {
			report, err = audit.Files(*files, cmd.InOrStdin(), options)
		} else if client, err = cluster.Connect(kubectl, cmd.ErrOrStderr()); err == nil {
			report, err = audit.Cluster(cmd.Context(), client, options)
		}
		if err != nil {
			return err
		}
		err = show.Print(cmd.OutOrStdout(), format, report, func(p *show.Printer) { report.Print(p, format.IsWide()) })
		return cmp.Or(err, auditStatus(report, threshold))
	}
	return cmd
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
