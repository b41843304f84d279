package main

import (
	"cmp"
	"fmt"
	"net/url"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/display"
)

// runWithAgent gives cmd the flag --agent, and has it call run with a client of that agent.
func runWithAgent(cmd *cobra.Command, run func(client *api.Client, args []string) error) {
	address := cmd.Flags().String("agent", "", "the agent's `URL` (default $GPUWITNESS_HOST, or this machine's)")
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		client, err := api.NewClient(cmp.Or(*address, os.Getenv("GPUWITNESS_HOST"), "127.0.0.1"))
		if err != nil {
			return fmt.Errorf("--agent: %w", err)
		}
		return run(client, args)
	}
}

func newGPUsCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "gpus", Short: "List a node's GPUs, their health and their holders", Args: cobra.NoArgs}
	output := addOutputFlag(cmd, "table")
	runWithAgent(cmd, func(client *api.Client, _ []string) error {
		answer, err := client.GPUs(cmd.Context())
		if err != nil {
			return err
		}
		if output.isJSON() {
			return display.JSON(cmd.OutOrStdout(), answer)
		}
		return display.GPUs(cmd.OutOrStdout(), answer)
	})
	return cmd
}

func newIncidentsCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "incidents", Short: "List a node's GPU incidents, newest first", Args: cobra.NoArgs}
	output := addOutputFlag(cmd, "table")
	filters := map[string]*string{
		"since":     cmd.Flags().String("since", "", "only those since a `time`, or this long ago: 90m, 3d"),
		"gpu":       cmd.Flags().String("gpu", "", "only those of a `GPU`: its UUID, index or PCI address"),
		"namespace": cmd.Flags().StringP("namespace", "n", "", "only those that involve this `namespace`"),
		"pod":       cmd.Flags().String("pod", "", "only those that involve this `pod`"),
		"limit":     cmd.Flags().String("limit", "", "at most this `number` of them (default 1000)"),
	}
	runWithAgent(cmd, func(client *api.Client, _ []string) error {
		query := url.Values{}
		for name, value := range filters {
			if *value != "" {
				query.Set(name, *value)
			}
		}
		answer, err := client.Incidents(cmd.Context(), query)
		if err != nil {
			return err
		}
		if output.isJSON() {
			return display.JSON(cmd.OutOrStdout(), answer)
		}
		if answer.Truncated {
			defer display.Line(cmd.ErrOrStderr(), "There are older incidents too: raise --limit, or add filters.")
		}
		if err := display.Incidents(cmd.OutOrStdout(), answer.Incidents); err != nil {
			return err
		}
		return display.Episodes(cmd.OutOrStdout(), answer.Problems)
	})
	return cmd
}

func newReportCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "report GPU",
		Short: "Write what an RMA ticket needs to know of one GPU",
		Long: "Write what an RMA ticket needs to know of one GPU, even one that no longer answers.\n" +
			"It names no pod. Run it on the node, or the log lines are withheld.",
		Example: "  gpuwitness report 2 > ticket.md\n  gpuwitness report -o json 0000:3b:00.0",
		Args:    oneArgument("the GPU's UUID, index, PCI address or serial"),
	}
	output := addOutputFlag(cmd, "markdown")
	runWithAgent(cmd, func(client *api.Client, args []string) error {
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
		if output.isJSON() {
			return display.JSON(cmd.OutOrStdout(), report)
		}
		return display.Report(cmd.OutOrStdout(), report)
	})
	return cmd
}
