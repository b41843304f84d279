package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gpuwitness/gpuwitness/internal/xid"
)

// A format is the value of --output: JSON, or the command's own layout for people.
type format struct{ chosen, forPeople string }

func addOutputFlag(cmd *cobra.Command, forPeople string) *format {
	f := &format{chosen: forPeople, forPeople: forPeople}
	cmd.Flags().VarP(f, "output", "o", forPeople+" or json")
	return f
}

func (f *format) Type() string   { return "format" }
func (f *format) String() string { return f.chosen }
func (f *format) isJSON() bool   { return f.chosen == "json" }

func (f *format) Set(text string) error {
	f.chosen = strings.ToLower(text)
	if !f.isJSON() && f.chosen != f.forPeople {
		return errors.New("use " + f.forPeople + " or json")
	}
	return nil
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
