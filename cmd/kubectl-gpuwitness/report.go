package main

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/fleet"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/report"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

func newReportCommand(kubectl *genericclioptions.ConfigFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "report",
		Short: "Sum up GPU-hours lost, time to recover and the GPUs to replace",
		Example: `  kubectl gpuwitness report
  kubectl gpuwitness report --since 30d -o markdown > month.md   # with each RMA's evidence`,
		Args: cobra.NoArgs, ValidArgsFunction: cobra.NoFileCompletions,
	}
	formats := []string{"json", "yaml", "csv", "markdown", "wide"}
	output := cmd.Flags().StringP("output", "o", "", "Output `format`: "+strings.Join(formats, ", "))
	since := cmd.Flags().String("since", "7d", "From a `time`, or this long ago: 24h, 30d, 2026-01-02T15:04:05Z")
	completeFlag(cmd, "output", oneOf(formats...))
	completeFlag(cmd, "since", oneOf("24h", "7d", "30d"))
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		format := show.Format(strings.ToLower(strings.TrimSpace(*output)))
		if format != "" && !slices.Contains(formats, string(format)) {
			return fmt.Errorf("-o %q is not one of %s", *output, strings.Join(formats, ", "))
		}
		now := time.Now()
		window, err := fleet.HistoryOptions{Since: *since}.Filter(now)
		if err != nil {
			return err
		}
		client, err := cluster.Connect(kubectl, cmd.ErrOrStderr())
		if err != nil {
			return err
		}
		answer, err := report.Read(cmd.Context(), client, window.Since, now)
		if err != nil {
			return err
		}
		switch format {
		case "csv":
			return answer.WriteCSV(cmd.OutOrStdout())
		case "markdown":
			return answer.WriteMarkdown(cmd.OutOrStdout())
		default:
			return show.Print(cmd.OutOrStdout(), &format, answer, func(p *show.Printer) { answer.Print(p, format.IsWide()) })
		}
	}
	return cmd
}
