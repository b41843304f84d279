package main

import (
	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"
)

func newWhyCommand(*genericclioptions.ConfigFlags) *cobra.Command {
	return &cobra.Command{Use: "why"}
}
