package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gpuwitness/gpuwitness/agent"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/display"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

// A format is the value of --output: JSON, or the command's own layout for people.
type format struct {
	forPeople string
	isJSON    bool
}

func addOutputFlag(cmd *cobra.Command, forPeople string) *format {
	f := &format{forPeople: forPeople}
	cmd.Flags().VarP(f, "output", "o", forPeople+" or json")
	return f
}

func (f *format) Type() string { return "format" }

func (f *format) String() string {
	if f.isJSON {
		return "json"
	}
	return f.forPeople
}

func (f *format) Set(text string) error {
	f.isJSON = strings.EqualFold(text, "json")
	if !f.isJSON && !strings.EqualFold(text, f.forPeople) {
		return errors.New("use " + f.forPeople + " or json")
	}
	return nil
}

// addAgentFlag returns a function that connects to the agent which the flag names.
func addAgentFlag(cmd *cobra.Command) func() (*api.Client, error) {
	address := cmd.Flags().String("agent", "", "the agent's `URL` (default $GPUWITNESS_HOST, or this machine's)")
	return func() (*api.Client, error) {
		client, err := api.NewClient(cmp.Or(*address, os.Getenv("GPUWITNESS_HOST"), "127.0.0.1"))
		if err != nil {
			return nil, fmt.Errorf("--agent: %w", err)
		}
		return client, nil
	}
}

// addPolicyFlag returns a function that loads the policy which the flag names.
func addPolicyFlag(cmd *cobra.Command) func() (xid.Policy, error) {
	path := cmd.Flags().String("policy", "", "a policy `file` that overrides codes")
	return func() (xid.Policy, error) {
		if *path == "" {
			return xid.Policy{}, nil
		}
		return xid.LoadPolicy(*path)
	}
}

// oneArgument says what is missing, where cobra would only count.
func oneArgument(what string) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) != 1 {
			return fmt.Errorf("%s takes one argument, and got %d: give %s", cmd.Name(), len(args), what)
		}
		return nil
	}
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
