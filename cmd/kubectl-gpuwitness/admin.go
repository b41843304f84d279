package main

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/fleet"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// A remote is a command that runs its namesake in a node's agent, by pods/exec.
type remote struct {
	cmd            *cobra.Command
	kubectl        *genericclioptions.ConfigFlags
	agentNamespace string
}

// newRemote puts the command's Short before its Long, and the rights that it needs after.
func newRemote(kubectl *genericclioptions.ConfigFlags, cmd *cobra.Command) *remote {
	r := &remote{cmd: cmd, kubectl: kubectl}
	cmd.Long = strings.TrimSpace(cmd.Short+".\n\n"+cmd.Long) + "\n\nIt needs list on pods and create on pods/exec in the agents' namespace."
	cmd.Flags().StringVar(&r.agentNamespace, "agent-namespace", "", "The agents' `namespace` (default gpuwitness, or else the only one with agents)")
	completeFlag(cmd, "agent-namespace", completeNames(kubectl, cluster.Namespaces))
	return r
}

func (r *remote) connect() (*cluster.Client, error) {
	return cluster.Connect(r.kubectl, r.cmd.ErrOrStderr())
}

// run prints what the command prints, as text. flags may depend on the agent. No operand is taken for a flag.
func (r *remote) run(node string, flags func(cluster.Agent) []string, operands ...string) error {
	selection, err := fleet.Select([]string{node}, "")
	if err != nil {
		return err
	}
	client, err := r.connect()
	if err != nil {
		return err
	}
	agent, err := client.TrustedAgent(r.cmd.Context(), selection.Nodes[0], strings.TrimSpace(r.agentNamespace))
	if err != nil {
		return err
	}
	stdout, stderr, err := client.Exec(r.cmd.Context(), agent, slices.Concat([]string{r.cmd.Name()}, flags(agent), []string{"--"}, operands)...)
	printLines(r.cmd.OutOrStdout(), stdout)
	printLines(r.cmd.ErrOrStderr(), stderr)
	return err
}

func withFlags(flags ...string) func(cluster.Agent) []string {
	return func(cluster.Agent) []string { return flags }
}

func printLines(out io.Writer, text string) {
	for line := range strings.Lines(text) {
		fmt.Fprintln(out, plain.Line(strings.TrimSuffix(line, "\n")))
	}
}

// completeNode completes only the first argument.
func completeNode(kubectl *genericclioptions.ConfigFlags) cobra.CompletionFunc {
	return func(cmd *cobra.Command, given []string, typed string) ([]string, cobra.ShellCompDirective) {
		if len(given) > 0 {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return completeNames(kubectl, cluster.Nodes)(cmd, given, typed)
	}
}

func oneNode(cmd *cobra.Command, args []string) error {
	if len(args) != 1 {
		return fmt.Errorf("give one node: see `%s --help`", cmd.CommandPath())
	}
	return nil
}

func newClearCommand(kubectl *genericclioptions.ConfigFlags) *cobra.Command {
	r := newRemote(kubectl, &cobra.Command{
		Use:   "clear NODE (GPU|NIC... | --all)",
		Short: "Tell a node's agent that a GPU or a NIC is well again, or gone for good",
		Long: "A GPU goes by its index, UUID or PCI address, and a NIC by its name or PCI address.\n" +
			"Incidents are kept, and trouble that the readings still show comes back.",
		Example:           "  kubectl gpuwitness clear gpu-17 3\n  kubectl gpuwitness clear gpu-17 mlx5_0",
		ValidArgsFunction: completeNode(kubectl),
	})
	all := r.cmd.Flags().Bool("all", false, "Clear every GPU of the node")
	r.cmd.RunE = func(_ *cobra.Command, args []string) error {
		if len(args) == 0 || *all == (len(args) > 1) {
			return errors.New("give a node, and then either the GPUs or NICs to clear or --all: `kubectl gpuwitness gpus NODE` lists them")
		}
		return r.run(args[0], withFlags("--all="+strconv.FormatBool(*all)), args[1:]...)
	}
	return r.cmd
}

func newReleaseCommand(kubectl *genericclioptions.ConfigFlags) *cobra.Command {
	r := newRemote(kubectl, &cobra.Command{
		Use:     "release NODE [--for DURATION | --resume]",
		Short:   "Have a node's agent let go of the driver for a while, as a GPU's reset needs",
		Example: "  kubectl gpuwitness release gpu-17\n  kubectl gpuwitness release gpu-17 --resume",
		Args:    oneNode, ValidArgsFunction: completeNode(kubectl),
	})
	var request api.ReleaseRequest
	r.cmd.Flags().DurationVar(&request.For, "for", 10*time.Minute, "How long to let go for, from 1s to 24h")
	r.cmd.Flags().BoolVar(&request.Resume, "resume", false, "End a release now")
	r.cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if request.Resume && cmd.Flags().Changed("for") {
			return errors.New("give either --for or --resume")
		}
		if err := request.Check(); err != nil {
			return err
		}
		if request.Resume {
			return r.run(args[0], withFlags("--resume"))
		}
		return r.run(args[0], withFlags("--for="+request.For.String()))
	}
	return r.cmd
}

func newGPUsCommand(kubectl *genericclioptions.ConfigFlags) *cobra.Command {
	r := newRemote(kubectl, &cobra.Command{
		Use:     "gpus NODE",
		Short:   "Show a node's GPUs, NICs and sources as its agent sees them",
		Example: "  kubectl gpuwitness gpus gpu-17",
		Args:    oneNode, ValidArgsFunction: completeNode(kubectl),
	})
	r.cmd.RunE = func(_ *cobra.Command, args []string) error {
		return r.run(args[0], func(agent cluster.Agent) []string { return []string{"--agent=" + agent.Address()} })
	}
	return r.cmd
}
