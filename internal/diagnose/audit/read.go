package audit

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/saved"
)

// SaveCommand saves what Files needs.
const SaveCommand = "kubectl get nodes,namespaces,pods,daemonsets,pdb -A -o json"

// Files audits saved objects. The path "-" stands for stdin.
func Files(paths []string, stdin io.Reader, options Options) (*Report, error) {
	contents, err := saved.Read(paths, stdin)
	if err != nil {
		return nil, err
	}
	if len(contents.Nodes)+len(contents.Pods) == 0 {
		return nil, errors.New("the input has no nodes and no pods: save them with `" + SaveCommand + "`")
	}
	if !hasNamespace(&contents.Objects, options.Namespace) {
		return nil, fmt.Errorf("the input has nothing of namespace %q", options.Namespace)
	}
	options.Saved = true
	return Run(&contents.Objects, options), nil
}

// Cluster audits a live cluster.
func Cluster(ctx context.Context, client *cluster.Client, options Options) (*Report, error) {
	var objects cluster.Objects
	if err := client.Read(ctx, &objects, queries(options.Namespace)...); err != nil {
		return nil, err
	}
	if !hasNamespace(&objects, options.Namespace) && !objects.CouldNotRead(cluster.Namespaces) {
		return nil, fmt.Errorf("there is no namespace %q", options.Namespace)
	}
	report := Run(&objects, options)
	report.addClusterFlags(client)
	return report, nil
}

// queries lists what Run needs from a live cluster.
func queries(namespace string) []cluster.Query {
	namespaces := cluster.Namespaces
	if namespace != "" {
		namespaces = namespaces.Named(namespace)
	}
	return []cluster.Query{
		cluster.Nodes, namespaces,
		cluster.UnfinishedPods.In(namespace), cluster.DaemonSets.In(namespace), cluster.Budgets.In(namespace),
	}
}

// hasNamespace keeps a misspelt namespace, which has no findings, from passing.
func hasNamespace(objects *cluster.Objects, name string) bool {
	return name == "" ||
		slices.ContainsFunc(objects.Namespaces, func(n corev1.Namespace) bool { return n.Name == name }) ||
		slices.ContainsFunc(objects.Pods, func(p corev1.Pod) bool { return p.Namespace == name })
}
