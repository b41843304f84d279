package main

import (
	"time"

	"github.com/spf13/cobra"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/display"
)

func newReportCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "report GPU",
		Short: "Write what an RMA ticket needs to know of one GPU",
		Long: "Write what an RMA ticket needs to know of one GPU, even one that no longer answers.\n" +
			"It names no pod. Run it on the node, or the log lines are withheld.",
		Example: "  gpuwitness report 2 > ticket.md\n  gpuwitness report -o json 0000:3b:00.0",
		Args:    oneArgument("the GPU's UUID, index, PCI address or serial"),
	}
	connect, output := addAgentFlag(cmd), addOutputFlag(cmd, "markdown")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		client, err := connect()
		if err != nil {
			return err
		}
		node, err := client.GPUs(cmd.Context())
		if err != nil {
			return err
		}
		history, err := client.Incidents(cmd.Context(), nil)
		if err != nil {
			return err
		}
		report, err := api.ReportOf(args[0], node, history, time.Now())
		if err != nil {
			return err
		}
		if output.isJSON {
			return display.JSON(cmd.OutOrStdout(), report)
		}
		return display.Report(cmd.OutOrStdout(), report)
	}
	return cmd
}
