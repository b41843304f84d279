package main

import (
	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"
)

func newAuditCommand(*genericclioptions.ConfigFlags) *cobra.Command {
	return &cobra.Command{Use: "audit"}
}
