package main

import (
	"context"
	"io"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
)

// completerName is the program that kubectl runs for a plugin's completions.
const completerName = "kubectl_complete-gpuwitness"

// commandLine returns the arguments to act on. Under the completer's name, as by
// a symbolic link, they are words to complete.
func commandLine(args []string) []string {
	if strings.TrimSuffix(strings.ToLower(filepath.Base(args[0])), ".exe") == completerName {
		return append([]string{cobra.ShellCompRequestCmd}, args[1:]...)
	}
	return args[1:]
}

// completeFlag gives a flag, which must exist, its completion.
func completeFlag(cmd *cobra.Command, name string, complete cobra.CompletionFunc) {
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc(name, complete))
}

func oneOf(choices ...string) cobra.CompletionFunc {
	return cobra.FixedCompletions(choices, cobra.ShellCompDirectiveNoFileComp)
}

func completeKubectlFlags(root *cobra.Command, kubectl *genericclioptions.ConfigFlags) {
	completeFlag(root, "namespace", completeNames(kubectl, cluster.Namespaces))
	completeFlag(root, "context",
		completeFromKubeconfig(kubectl, func(c clientcmdapi.Config) map[string]*clientcmdapi.Context { return c.Contexts }))
	completeFlag(root, "cluster",
		completeFromKubeconfig(kubectl, func(c clientcmdapi.Config) map[string]*clientcmdapi.Cluster { return c.Clusters }))
	completeFlag(root, "user",
		completeFromKubeconfig(kubectl, func(c clientcmdapi.Config) map[string]*clientcmdapi.AuthInfo { return c.AuthInfos }))
}

func completeFromKubeconfig[Entry any](kubectl *genericclioptions.ConfigFlags, section func(clientcmdapi.Config) map[string]Entry) cobra.CompletionFunc {
	return func(_ *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
		config, _ := kubectl.ToRawKubeConfigLoader().RawConfig() // completion cannot show an error
		return offer(slices.Sorted(maps.Keys(section(config))), nil, typed)
	}
}

// completeNames completes the names of a kind's objects, in the namespace if it has any.
func completeNames(kubectl *genericclioptions.ConfigFlags, kind cluster.Query) cobra.CompletionFunc {
	return func(cmd *cobra.Command, given []string, typed string) ([]string, cobra.ShellCompDirective) {
		var names []string
		if client, err := cluster.Connect(kubectl, io.Discard); err == nil {
			names = namesOf(cmd.Context(), client, kind)
		}
		return offer(names, given, typed)
	}
}

// namesOf returns as many names as can be had soon, since completion can neither wait nor show an error.
func namesOf(ctx context.Context, client *cluster.Client, kind cluster.Query) []string {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	names, _ := client.Names(ctx, kind.In(client.Namespace))
	return names
}

func offer(names, given []string, typed string) ([]string, cobra.ShellCompDirective) {
	return slices.DeleteFunc(names, func(name string) bool {
		return !strings.HasPrefix(name, typed) || slices.Contains(given, name)
	}), cobra.ShellCompDirectiveNoFileComp
}
