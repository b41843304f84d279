package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpuwitness/gpuwitness/agent"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/display"
)

func newClearCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "clear GPU|NIC... | --all",
		Short: "Tell this node's agent that a GPU or a NIC is well again, or gone for good",
		Long: "Tell this node's agent that a GPU or a NIC is well again, or gone for good.\n\n" +
			"A GPU goes by its index, UUID or PCI address. Its incidents are kept, a run that has failed\n" +
			"stays failed, and trouble that the GPU's readings still show comes back.\n\n" +
			"A NIC goes by its name or PCI address. Its ports are taken to be as they should: one that is\n" +
			"down counts as unused from then on, and a slow one's rate as its usual rate.",
		Example: "  gpuwitness clear 3\n  kubectl gpuwitness clear NODE 3   # from anywhere",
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
		for _, gpu := range append(answer.GPUs, answer.NICs...) {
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

func newDrillCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "drill [NAMESPACE/POD[/CONTAINER]]",
		Short: "Raise a pretend fault, to prove the chain from agent to restart",
		Long: "Raise a pretend fault, to prove the chain from agent to restart.\n\n" +
			"If on-fault or its probe protects the container, it really restarts, once. Nothing else is\n" +
			"touched: no other run, no GPU's record, no condition and no remedy. With no pod, the drill\n" +
			"only writes an Event on the node.",
		Example: "  gpuwitness drill serving/chat-0\n  kubectl gpuwitness drill -n serving chat-0   # from anywhere",
		Args:    cobra.MaximumNArgs(1),
	}
	admin := addStateDirFlag(cmd)
	lasts := cmd.Flags().Duration("for", 5*time.Minute, "how long the run stays failed if nothing restarts it")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		request := api.DrillRequest{For: *lasts}
		if len(args) == 1 {
			names := strings.Split(args[0], "/")
			if len(names) < 2 || len(names) > 3 || slices.Contains(names, "") {
				return fmt.Errorf("%q is not NAMESPACE/POD or NAMESPACE/POD/CONTAINER, as `gpuwitness gpus` lists holders", args[0])
			}
			request.Namespace, request.Pod, request.Container = names[0], names[1], strings.Join(names[2:], "")
		}
		answer, err := admin().Drill(cmd.Context(), request)
		if err != nil {
			return err
		}
		if target := answer.Container; target.Pod == "" {
			display.Line(cmd.OutOrStdout(), "Drill raised on no pod. `kubectl describe node` should show the Event GPUDrill.")
		} else {
			display.Line(cmd.OutOrStdout(), "Drill raised: the current run of", display.ContainerName(target),
				"counts as hit for up to", lasts.String()+".")
			display.Line(cmd.OutOrStdout(), "`kubectl describe pod -n", target.Namespace, target.Pod+"` should show GPUDrill and one restart.",
				"If it shows no restart, run `kubectl gpuwitness audit`, or with a probe `gpuwitness-probe check` in the container.")
		}
		printWarnings(cmd, answer.Warnings)
		return nil
	}
	return cmd
}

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

// addStateDirFlag returns a function that names the agent which the flag means.
func addStateDirFlag(cmd *cobra.Command) func() api.Admin {
	usual := agent.DefaultConfig().StateDir
	dir := cmd.Flags().String("state-dir", "",
		"the agent's state `directory`, where its admin socket is (default $GPUWITNESS_STATE_DIR, or "+usual+")")
	return func() api.Admin {
		return api.Admin{StateDir: cmp.Or(*dir, strings.TrimSpace(os.Getenv("GPUWITNESS_STATE_DIR")), usual)}
	}
}

func printWarnings(cmd *cobra.Command, warnings []string) {
	for _, warning := range warnings {
		display.Line(cmd.ErrOrStderr(), "Warning:", warning)
	}
}
