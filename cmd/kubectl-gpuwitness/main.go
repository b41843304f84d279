// Command kubectl-gpuwitness says which layer broke a GPU pod, and what to do.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"runtime/debug"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	_ "k8s.io/client-go/plugin/pkg/client/auth" // the logins that kubectl knows
	"k8s.io/klog/v2"

	"github.com/gpuwitness/gpuwitness/internal/plain"
	"github.com/gpuwitness/gpuwitness/internal/version"
)

// An exitCode ends the program with no error message, since the output has already explained it.
type exitCode int //nolint:errname // it is no failure of the program

func (c exitCode) Error() string { return fmt.Sprintf("exit code %d", int(c)) }

func main() {
	// client-go logs what it also returns, and details that are of no use to the user.
	klog.SetSlogLogger(slog.New(slog.DiscardHandler))
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(40) // by default, the heap would grow to twice what a large cluster takes
	}
	os.Exit(execute(context.Background(), commandLine(os.Args), os.Stdout, os.Stderr))
}

// execute runs a command line, and returns its exit code.
func execute(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	root := newRootCommand()
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)
	err := root.ExecuteContext(ctx)
	if code, ok := errors.AsType[exitCode](err); ok {
		return int(code)
	}
	if err != nil {
		fmt.Fprintln(stderr, "error:", plain.Line(strings.Join(strings.Fields(err.Error()), " ")))
		return 1
	}
	return 0
}

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "kubectl-gpuwitness",
		Short:         "Says which layer broke a GPU pod, and what to do",
		Annotations:   map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl gpuwitness"},
		Version:       version.Version,
		SilenceUsage:  true,
		SilenceErrors: true,
		// Its scripts would complete another program. kubectl runs the completer.
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w: see `%s --help`", err, cmd.CommandPath())
	})
	kubectl := genericclioptions.NewConfigFlags(true)
	kubectl.AddFlags(root.PersistentFlags())
	root.AddCommand(newWhyCommand(kubectl), newStatusCommand(kubectl), newHistoryCommand(kubectl), newAuditCommand(kubectl),
		newReportCommand(kubectl), newAddProbeCommand())
	root.AddCommand(newClearCommand(kubectl), newDrillCommand(kubectl), newReleaseCommand(kubectl), newGPUsCommand(kubectl))
	root.AddCommand(newVersionCommand(), newOptionsCommand())
	completeKubectlFlags(root, kubectl)
	shortenHelp(root)
	return root
}

// shortenHelp leaves kubectl's many flags to `options`, as kubectl itself does.
func shortenHelp(root *cobra.Command) {
	root.SetUsageTemplate(`Usage:
  {{if .Runnable}}{{.UseLine}}{{else}}{{.CommandPath}} COMMAND{{end}}
{{- if .HasExample}}

Examples:
{{.Example}}{{end}}
{{- if .HasAvailableSubCommands}}

Commands:{{range .Commands}}{{if .IsAvailableCommand}}
  {{rpad .Name .NamePadding}} {{.Short}}{{end}}{{end}}{{end}}

Flags:
{{.LocalNonPersistentFlags.FlagUsages}}
"{{.Root.CommandPath}} options" lists the flags shared with kubectl, such as -n and --context.
`)
}

func newOptionsCommand() *cobra.Command {
	return &cobra.Command{
		Use: "options", Short: "List the flags shared with kubectl", Args: cobra.NoArgs, ValidArgsFunction: cobra.NoFileCompletions,
		Run: func(cmd *cobra.Command, _ []string) { fmt.Fprint(cmd.OutOrStdout(), cmd.InheritedFlags().FlagUsages()) },
	}
}

func newVersionCommand() *cobra.Command {
	return &cobra.Command{
		Use: "version", Short: "Print the plugin's version", Args: cobra.NoArgs, ValidArgsFunction: cobra.NoFileCompletions,
		Run: func(cmd *cobra.Command, _ []string) {
			fmt.Fprintln(cmd.OutOrStdout(), "kubectl-gpuwitness", version.Version)
		},
	}
}
