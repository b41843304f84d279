package main

import (
	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"
)

func newHistoryCommand(*genericclioptions.ConfigFlags) *cobra.Command {
	return &cobra.Command{Use: "history"}
}
