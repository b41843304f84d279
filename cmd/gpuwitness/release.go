package main

import (
	"errors"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/display"
)

func newReleaseCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "release [--for DURATION | --resume]",
		Short: "Have this node's agent let go of the driver for a while",
		Long: "Have this node's agent let go of the driver for a while, so that a GPU can be reset, MIG mode\n" +
			"changed or the module unloaded.\n\n" +
			"It returns once the agent no longer holds the driver. The kernel log is still read and probes\n" +
			"are still answered. The agent comes back by itself.",
		Example: "  gpuwitness release && nvidia-smi --gpu-reset -i 3 && gpuwitness release --resume",
		Args:    cobra.NoArgs,
	}
	admin := addStateDirFlag(cmd)
	var request api.ReleaseRequest
	cmd.Flags().DurationVar(&request.For, "for", 10*time.Minute, "how long to let go for, from 1s to 24h")
	cmd.Flags().BoolVar(&request.Resume, "resume", false, "end a release now")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if request.Resume && cmd.Flags().Changed("for") {
			return errors.New("give either --for or --resume")
		}
		if err := request.Check(); err != nil {
			return err
		}
		answer, err := admin().Release(cmd.Context(), request)
		if err != nil {
			return err
		}
		display.Line(cmd.OutOrStdout(), answer.Outcome)
		printWarnings(cmd, answer.Warnings)
		return nil
	}
	return cmd
}
