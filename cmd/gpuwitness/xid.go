package main

import (
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

func newXidCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "xid [CODE]",
		Short:   "Explain an Xid or SXid, or list them all",
		Example: "  gpuwitness xid 79\n  gpuwitness xid SXid20034\n  gpuwitness xid --policy policy.yaml 109",
	}
	output, loadPolicy := addOutputFlag(cmd, "text"), addPolicyFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		policy, err := loadPolicy()
		if err != nil {
			return err
		}
		if len(args) == 0 {
			return listCodes(cmd.OutOrStdout(), policy, output.isJSON)
		}
		signal, err := signalOf(strings.Join(args, " "))
		if err != nil {
			return err
		}
		if output.isJSON {
			return printJSON(cmd.OutOrStdout(), codeOf(signal, policy))
		}
		printCode(cmd.OutOrStdout(), signal, policy)
		return nil
	}
	return cmd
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

// signalOf takes a bare number of five digits for an SXid.
func signalOf(text string) (model.Signal, error) {
	const firstSXid = 10000
	text = strings.TrimRight(text, ",") // as copied from a line
	signal, ok := xid.ParseSignal(text, model.Xid)
	if !ok {
		return signal, fmt.Errorf("%q is not a code: give one such as 79 or SXid20034, or none for the list", text)
	}
	if signal.Code >= firstSXid {
		signal, _ = xid.ParseSignal(text, model.SXid)
	}
	return signal, nil
}

func codeOf(signal model.Signal, policy xid.Policy) api.Code {
	d := policy.Diagnose(model.Fault{Signal: signal}, "")
	code := api.Code{
		Kind: string(signal.Kind), Code: signal.Code,
		Known: xid.InCatalog(signal), Overridden: policy.Overrides(signal),
		Name: d.Name, Meaning: d.Meaning,
		Reach: d.Reach.String(), State: d.State.String(), Action: d.Action.String(), Advice: d.Action.Advice(),
		Notes: []string{},
	}
	if !code.Overridden {
		code.Notes = append(code.Notes, xid.Notes(signal)...)
	}
	return code
}

func printCode(out io.Writer, signal model.Signal, policy xid.Policy) {
	d, code := policy.Diagnose(model.Fault{Signal: signal}, ""), codeOf(signal, policy)
	printLine(out, d.Title())
	printField(out, "Meaning", code.Meaning)
	printField(out, "Who fails", xid.Whom(d.Reach))
	printField(out, "GPU state", code.State)
	printField(out, "To do", fmt.Sprintf("%s (%s)", code.Advice, code.Action))
	for _, note := range code.Notes {
		printField(out, "Note", note)
	}
	switch {
	case code.Overridden:
		printField(out, "Note", "The policy file sets this verdict, whatever the line says.")
	case !code.Known:
		printField(out, "Note", "It is not in the catalog. A policy file (--policy) can give it a name and an action.")
	}
}

func listCodes(out io.Writer, policy xid.Policy, asJSON bool) error {
	if asJSON {
		var list api.Codes
		for _, signal := range policy.Signals() {
			list.Codes = append(list.Codes, codeOf(signal, policy))
		}
		return printJSON(out, list)
	}
	t := newTable(out, "CODE", "NAME", "WHO FAILS", "GPU", "ACTION")
	for _, signal := range policy.Signals() {
		code := codeOf(signal, policy)
		if code.Overridden {
			code.Action += " (policy)"
		}
		t.row(signal.String(), code.Name, code.Reach, code.State, code.Action)
	}
	return t.Flush()
}
