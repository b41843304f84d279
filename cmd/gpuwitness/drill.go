package main

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/display"
)

func newDrillCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "drill [NAMESPACE/POD[/CONTAINER]]",
		Short: "Raise a pretend fault, to prove the chain from agent to restart",
		Long: "Raise a pretend fault, to prove the chain from agent to restart.\n\n" +
			"The named container's probe fails, so the kubelet really restarts it, once. Nothing else is\n" +
			"touched: no other run, no GPU's record, no condition and no remedy. With no pod, the drill\n" +
			"only writes an Event on the node.",
		Example: "  kubectl exec -n gpuwitness AGENT-POD -- gpuwitness drill serving/chat-0",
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
				"fails its probe for up to", lasts.String()+".")
			display.Line(cmd.OutOrStdout(), "`kubectl describe pod -n", target.Namespace, target.Pod+"` should show GPUDrill, Unhealthy and one restart.",
				"If it shows no restart, run `gpuwitness-probe check` in the container.")
		}
		printWarnings(cmd, answer.Warnings)
		return nil
	}
	return cmd
}
