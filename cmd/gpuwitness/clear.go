package main

import (
	"cmp"
	"errors"

	"github.com/spf13/cobra"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/display"
)

func newClearCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "clear GPU... | --all",
		Short: "Tell this node's agent that a GPU is well again, or gone for good",
		Long: "Tell this node's agent that a GPU is well again, or gone for good.\n\n" +
			"A GPU goes by its index, UUID or PCI address. Its incidents are kept, a run that has failed\n" +
			"stays failed, and trouble that the GPU's readings still show comes back.",
		Example: "  kubectl exec -n gpuwitness AGENT-POD -- gpuwitness clear 3",
	}
	admin := addStateDirFlag(cmd)
	all := cmd.Flags().Bool("all", false, "clear every GPU of the node")
	cmd.RunE = func(cmd *cobra.Command, names []string) error {
		if *all == (len(names) > 0) {
			return errors.New("give either the GPUs to clear (index, UUID or PCI address, as `gpuwitness gpus` lists them) or --all")
		}
		answer, err := admin().Clear(cmd.Context(), api.ClearRequest{GPUs: names, All: *all})
		if err != nil {
			return err
		}
		for _, gpu := range answer.GPUs {
			now := "now " + cmp.Or(gpu.Now, "forgotten, since the driver does not list it")
			if gpu.Now == gpu.Was {
				now = "still " + gpu.Now
			}
			display.Line(cmd.OutOrStdout(), gpu.Name, "was", gpu.Was+", and is", now+".")
		}
		printWarnings(cmd, answer.Warnings)
		return nil
	}
	return cmd
}
