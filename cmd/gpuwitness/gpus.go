package main

import (
	"github.com/spf13/cobra"

	"github.com/gpuwitness/gpuwitness/internal/display"
)

func newGPUsCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "gpus", Short: "List a node's GPUs, their health and their holders", Args: cobra.NoArgs}
	connect, output := addAgentFlag(cmd), addOutputFlag(cmd, "table")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		client, err := connect()
		if err != nil {
			return err
		}
		answer, err := client.GPUs(cmd.Context())
		if err != nil {
			return err
		}
		if output.isJSON {
			return display.JSON(cmd.OutOrStdout(), answer)
		}
		return display.GPUs(cmd.OutOrStdout(), answer)
	}
	return cmd
}
