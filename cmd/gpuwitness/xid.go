package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gpuwitness/gpuwitness/internal/display"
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
			return display.Codes(cmd.OutOrStdout(), policy, output.isJSON())
		}
		signal, err := parseCode(strings.Join(args, " "))
		if err != nil {
			return err
		}
		return display.Code(cmd.OutOrStdout(), signal, policy, output.isJSON())
	}
	return cmd
}

// parseCode reads an Xid or SXid. A bare number of five digits is an SXid.
func parseCode(text string) (model.Signal, error) {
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
