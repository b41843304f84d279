// Command simnode creates a simulated GPU node and raises faults on it.
package main

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := newCommand().ExecuteContext(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "simnode:", err)
		os.Exit(1)
	}
}

func newCommand() *cobra.Command {
	root := &cobra.Command{
		Use:               "simnode",
		Short:             "A simulated GPU node, for testing gpuwitness",
		SilenceUsage:      true,
		SilenceErrors:     true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	for _, build := range []func(dir *string) *cobra.Command{initCommand, gpusCommand, pluginCommand, xidCommand} {
		var dir string
		command := build(&dir)
		command.Args = cobra.NoArgs
		command.Flags().StringVar(&dir, "dir", "", "the node's directory")
		require(command, "dir")
		root.AddCommand(command)
	}
	return root
}

func require(command *cobra.Command, flags ...string) {
	for _, flag := range flags {
		cobra.CheckErr(command.MarkFlagRequired(flag))
	}
}

// onNode makes a command's body out of something done to an existing node.
func onNode(dir *string, do func(*cobra.Command, *simnode.Node) error) func(*cobra.Command, []string) error {
	return func(command *cobra.Command, _ []string) error {
		node, err := simnode.Open(*dir)
		if err != nil {
			return err
		}
		return do(command, node)
	}
}

func initCommand(dir *string) *cobra.Command {
	command := &cobra.Command{Use: "init", Short: "Create a node (needs go and gcc)"}
	gpus := command.Flags().Int("gpus", 8, "how many GPUs")
	log := command.Flags().String("log", "fifo", "the kernel log: file, or fifo, which keeps nothing while no agent reads")
	dcgm := command.Flags().Bool("dcgm", false, "add lib/libdcgm.so.4, for an agent with --dcgm="+simnode.EngineAddress)
	command.RunE = func(*cobra.Command, []string) error {
		if *log != "file" && *log != "fifo" {
			return fmt.Errorf("--log is file or fifo, not %q", *log)
		}
		if *gpus < 1 {
			return fmt.Errorf("--gpus is at least 1, not %d", *gpus)
		}
		_, err := simnode.Create(*dir, simnode.Options{GPUs: *gpus, LogFile: *log == "file", DCGM: *dcgm})
		return err
	}
	return command
}

func gpusCommand(dir *string) *cobra.Command {
	return &cobra.Command{
		Use:   "gpus",
		Short: "Print each GPU's index, UUID and PCI address",
		RunE: onNode(dir, func(command *cobra.Command, node *simnode.Node) error {
			for _, gpu := range node.GPUs {
				fmt.Fprintln(command.OutOrStdout(), gpu.Index, gpu.UUID, gpu.BusID())
			}
			return nil
		}),
	}
}

func pluginCommand(dir *string) *cobra.Command {
	command := &cobra.Command{Use: "plugin", Short: "Offer the GPUs to a real kubelet"}
	kubeletDir := command.Flags().String("kubelet-dir", "/var/lib/kubelet", "the kubelet's root directory")
	replicas := command.Flags().Int("replicas", 1, "how many containers may share each GPU by time-slicing")
	command.RunE = onNode(dir, func(command *cobra.Command, node *simnode.Node) error {
		if *replicas < 0 || *replicas > 1000 {
			return fmt.Errorf("--replicas is 1 to 1000, not %d", *replicas)
		}
		return node.RunPlugin(command.Context(), *kubeletDir, *replicas, slog.Default())
	})
	return command
}

func xidCommand(dir *string) *cobra.Command {
	command := &cobra.Command{Use: "xid", Short: "Raise an Xid"}
	name := command.Flags().String("gpu", "", "the GPU's index or UUID")
	code := command.Flags().Int("code", 0, "the Xid; 79 also loses the GPU")
	pid := command.Flags().Int("pid", 0, "the process that the log line names")
	via := command.Flags().String("via", "both", "where it shows: log, nvml, both of those, dcgm or all")
	require(command, "gpu", "code")
	command.RunE = onNode(dir, func(_ *cobra.Command, node *simnode.Node) error {
		gpu, err := node.FindGPU(*name)
		if err != nil {
			return err
		}
		return node.Raise(simnode.Xid{GPU: gpu.Index, Code: *code, PID: *pid, Via: simnode.Via(*via)})
	})
	return command
}
