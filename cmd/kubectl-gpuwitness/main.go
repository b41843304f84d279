// Command kubectl-gpuwitness says which layer broke a GPU pod, and what to do.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	_ "k8s.io/client-go/plugin/pkg/client/auth" // the logins that kubectl knows

	"github.com/gpuwitness/gpuwitness/internal/plain"
	"github.com/gpuwitness/gpuwitness/internal/version"
)

// An exitCode ends the program without another word: the output has said it all.
type exitCode int //nolint:errname // it is no failure of the program

func (c exitCode) Error() string { return fmt.Sprintf("exit code %d", int(c)) }

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := newRootCommand().ExecuteContext(ctx)
	stop()
	if code, ok := errors.AsType[exitCode](err); ok {
		os.Exit(int(code))
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "error:", plain.Line(strings.Join(strings.Fields(err.Error()), " ")))
		os.Exit(1)
	}
}

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "kubectl-gpuwitness",
		Short:         "Says which layer broke a GPU pod, and what to do",
		Annotations:   map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl gpuwitness"},
		Version:       version.Version,
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w: see `%s --help`", err, cmd.CommandPath())
	})
	kubectl := genericclioptions.NewConfigFlags(true)
	kubectl.AddFlags(root.PersistentFlags())
	root.AddCommand(newWhyCommand(kubectl), newStatusCommand(kubectl), newHistoryCommand(kubectl), newAuditCommand(kubectl), newAddProbeCommand())
	return root
}
