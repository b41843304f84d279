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
	namespace := options.Namespace
	err := client.Read(ctx, &objects, cluster.Nodes, cluster.Namespaces.Named(namespace),
		cluster.UnfinishedPods.In(namespace), cluster.DaemonSets.In(namespace), cluster.Budgets.In(namespace))
	if err != nil {
		return nil, err
	}
	if !hasNamespace(&objects, options.Namespace) && !objects.CouldNotRead(cluster.Namespaces) {
		return nil, fmt.Errorf("there is no namespace %q", options.Namespace)
	}
	report := Run(&objects, options)
	for _, finding := range report.Findings {
		for i, subject := range finding.Subjects {
			finding.Subjects[i].Fix = client.WithClusterFlags(subject.Fix)
		}
	}
	return report, nil
}

// hasNamespace keeps a misspelt namespace, which has no findings, from passing.
func hasNamespace(objects *cluster.Objects, name string) bool {
	return name == "" ||
		slices.ContainsFunc(objects.Namespaces, func(n corev1.Namespace) bool { return n.Name == name }) ||
		slices.ContainsFunc(objects.Pods, func(p corev1.Pod) bool { return p.Namespace == name })
}
