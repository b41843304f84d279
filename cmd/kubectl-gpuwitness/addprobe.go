package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/gpuwitness/gpuwitness/internal/inject"
	"github.com/gpuwitness/gpuwitness/internal/version"
)

func newAddProbeCommand() *cobra.Command {
	var options inject.Options
	cmd := &cobra.Command{
		Use:   "add-probe [flags] < MANIFEST",
		Short: "Add the probe to the GPU containers of a manifest",
		Long: `Reads YAML or JSON on standard input, and writes it with the gpuwitness probe added
to each container that asks for a GPU. It needs no cluster.

An httpGet or exec probe that is there is folded in, and goes on deciding as before.
Comments, order and indentation stay, and a second run changes nothing. What it
has to leave alone, it names on standard error.`,
		Example: `  kubectl gpuwitness add-probe --image registry.example.com/gpuwitness:0.2.0 < server.yaml | kubectl apply -f -
  kustomize build overlays/prod | kubectl gpuwitness add-probe --readiness`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) > 0 && args[0] != "-" || len(args) > 1 {
				return fmt.Errorf("add-probe reads standard input: kubectl gpuwitness add-probe < %s", args[0])
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := options.Validate(); err != nil {
				return err
			}
			if file, ok := cmd.InOrStdin().(*os.File); ok && term.IsTerminal(int(file.Fd())) {
				return errors.New("add-probe reads a manifest on standard input: kubectl gpuwitness add-probe < FILE")
			}
			result, err := inject.Filter(cmd.InOrStdin(), options)
			if err != nil {
				return fmt.Errorf("standard input: %w", err)
			}
			return result.Print(cmd.OutOrStdout(), cmd.ErrOrStderr())
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&options.Image, "image", "gpuwitness:"+version.Version,
		"the gpuwitness image, which the init container copies the probe from")
	flags.StringSliceVar(&options.PullSecrets, "image-pull-secret", nil, "for a private image, the `name` of a Secret in the pod's namespace")
	flags.StringVar(&options.InstallerSize, "installer-size", inject.SizeAuto,
		"the init container's CPU and memory: small (for VPA), workload (for a LimitRange's minimum), or auto (workload only in a Guaranteed pod)")
	flags.StringVar(&options.FailOn, "fail-on", "", "which faults fail the probe: fatal, hardware, any or none (default: the pod's, its namespace's or the agent's setting)")
	flags.BoolVar(&options.Readiness, "readiness", false, "also keep the container unready while its GPU is failed")
	flags.IntVar(&options.Port, "agent-port", 0, "the agent's port, if it is not 9479")
	flags.BoolVar(&options.AssignedUser, "assigned-user", false,
		"give the init container no runAsUser, for a platform that assigns one, as OpenShift does")
	completeFlag(cmd, "fail-on", oneOf("fatal", "hardware", "any", "none"))
	completeFlag(cmd, "installer-size", oneOf(inject.SizeAuto, inject.SizeSmall, inject.SizeWorkload))
	return cmd
}
