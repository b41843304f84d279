package main

import (
	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"
)

func newStatusCommand(*genericclioptions.ConfigFlags) *cobra.Command {
	return &cobra.Command{Use: "status"}
}
