package main

import "github.com/spf13/cobra"

func newAddProbeCommand() *cobra.Command {
	return &cobra.Command{Use: "add-probe"}
}
