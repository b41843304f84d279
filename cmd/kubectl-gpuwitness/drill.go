package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
)

func newDrillCommand(kubectl *genericclioptions.ConfigFlags) *cobra.Command {
	r := newRemote(kubectl, &cobra.Command{
		Use:   "drill (POD | NAMESPACE/POD[/CONTAINER] | node/NAME)",
		Short: "Raise a pretend fault, to prove the chain from agent to restart",
		Long: "A protected container is really restarted, once. Nothing else is touched: no other run, no\n" +
			"GPU's record, no condition and no remedy. On a node, the drill only writes an Event.",
		Example:           "  kubectl gpuwitness drill -n serving chat-0\n  kubectl gpuwitness drill node/gpu-17",
		ValidArgsFunction: completeNames(kubectl, cluster.UnfinishedPods),
	})
	container := r.cmd.Flags().StringP("container", "c", "", "The `container`, if several of the pod's hold a GPU")
	lasts := r.cmd.Flags().Duration("for", 5*time.Minute, "How long the run stays failed if nothing restarts it")
	r.cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) != 1 {
			return errors.New("give one pod, or node/NAME for a drill that restarts nothing")
		}
		flags, subject := withFlags("--for="+lasts.String()), strings.ToLower(strings.TrimSpace(args[0]))
		if strings.HasPrefix(subject, "node/") {
			return r.run(subject, flags)
		}
		client, err := r.connect()
		if err != nil {
			return err
		}
		target, err := drillTarget(client, subject, *container)
		if err != nil {
			return err
		}
		node, err := nodeOfPod(cmd.Context(), client, target.Namespace, target.Pod)
		if err != nil {
			return err
		}
		return r.run(node, flags, strings.TrimSuffix(target.Namespace+"/"+target.Pod+"/"+target.Container, "/"))
	}
	return r.cmd
}

// drillTarget refuses a name that the flags contradict, since a drill restarts a real workload.
func drillTarget(client *cluster.Client, subject, container string) (target api.Container, err error) {
	names := strings.Split(strings.TrimPrefix(subject, "pod/"), "/")
	if len(names) == 1 {
		names = []string{client.Namespace, names[0]}
	}
	if len(names) > 3 || slices.ContainsFunc(names, func(name string) bool { return len(validation.IsDNS1123Subdomain(name)) > 0 }) {
		return target, fmt.Errorf("%q is not POD, NAMESPACE/POD, NAMESPACE/POD/CONTAINER or node/NAME", subject)
	}
	target = api.Container{Namespace: names[0], Pod: names[1], Container: cmp.Or(strings.Join(names[2:], ""), container)}
	if client.NamespaceIsExplicit && target.Namespace != client.Namespace || container != "" && target.Container != container {
		return target, fmt.Errorf("%q names another namespace or container than -n or -c does: a drill takes a pod, and no workload", subject)
	}
	return target, nil
}

func nodeOfPod(ctx context.Context, client *cluster.Client, namespace, name string) (string, error) {
	var found cluster.Objects
	switch err := client.Read(ctx, &found, cluster.Pods.In(namespace).Named(name)); {
	case err != nil:
		return "", err
	case found.CouldNotRead(cluster.Pods):
		return "", fmt.Errorf("you may not get pods in namespace %s, which finding the pod's node needs", namespace)
	case len(found.Pods) == 0:
		return "", fmt.Errorf("namespace %s has no pod %q", namespace, name)
	case found.Pods[0].Spec.NodeName == "":
		return "", fmt.Errorf("pod %s is on no node yet: `kubectl gpuwitness why -n %s %[1]s` says why", name, namespace)
	default:
		return found.Pods[0].Spec.NodeName, nil
	}
}
