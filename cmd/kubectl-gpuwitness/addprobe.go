package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/gpuwitness/gpuwitness/internal/inject"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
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
		Example: `  kubectl gpuwitness add-probe --image registry.example.com/gpuwitness:0.1.0 < server.yaml | kubectl apply -f -
  kustomize build overlays/prod | kubectl gpuwitness add-probe --readiness`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) > 0 && args[0] != "-" || len(args) > 1 {
				return fmt.Errorf("add-probe reads standard input: kubectl gpuwitness add-probe < %s", args[0])
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := checkProbeOptions(options); err != nil {
				return err
			}
			return addProbe(cmd, options)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&options.Image, "image", "gpuwitness:"+version.Version, "the gpuwitness image, which the init container copies the probe from")
	flags.StringVar(&options.FailOn, "fail-on", "", "which faults fail the probe: fatal, hardware, any or none (default: the agent's setting)")
	flags.BoolVar(&options.Readiness, "readiness", false, "also keep the container unready while its GPU is failed")
	flags.IntVar(&options.Port, "agent-port", 0, "the agent's port, if it is not 9479")
	flags.BoolVar(&options.AssignedUser, "assigned-user", false, "give the init container no runAsUser, for a platform that assigns one, as OpenShift does")
	_ = cmd.RegisterFlagCompletionFunc("fail-on", cobra.FixedCompletions([]string{"fatal", "hardware", "any", "none"}, cobra.ShellCompDirectiveNoFileComp))
	return cmd
}

func checkProbeOptions(options inject.Options) error {
	if options.FailOn != "" {
		if _, err := model.ParseFailOn(options.FailOn); err != nil {
			return fmt.Errorf("--fail-on: %w", err)
		}
	}
	if options.Port < 0 || options.Port > 65535 {
		return fmt.Errorf("--agent-port is %d; want 1 to 65535", options.Port)
	}
	if options.Image == "" || strings.ContainsFunc(options.Image, unicode.IsSpace) {
		return fmt.Errorf("--image is %q; want a name such as registry.example.com/gpuwitness:%s", options.Image, version.Version)
	}
	return nil
}

func addProbe(cmd *cobra.Command, options inject.Options) error {
	if file, ok := cmd.InOrStdin().(*os.File); ok && term.IsTerminal(int(file.Fd())) {
		return errors.New("add-probe reads a manifest on standard input: kubectl gpuwitness add-probe < FILE")
	}
	result, err := inject.Filter(cmd.InOrStdin(), options)
	if err != nil {
		return fmt.Errorf("standard input: %w", err)
	}
	if result.GPUContainers == 0 {
		result.Warnings = append(result.Warnings, "no container in the input asks for a GPU, so nothing was changed")
	}
	for _, warning := range result.Warnings {
		fmt.Fprintln(cmd.ErrOrStderr(), "warning:", plain.Line(warning))
	}
	_, err = io.WriteString(cmd.OutOrStdout(), result.Text)
	return err
}
