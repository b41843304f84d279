package pending

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// An answer fits on a screen, however large the fleet.
const (
	fewNames = 3
	fewFacts = 5
)

func newFinding(layer model.Layer, cause, format string, args ...any) finding.Finding {
	return finding.Finding{Layer: layer, Cause: cause, Summary: fmt.Sprintf(format, args...)}
}

func scheduler(cause, format string, args ...any) finding.Finding {
	return newFinding(model.LayerScheduler, cause, format, args...)
}

// facts returns one piece of evidence, as a list to add to.
func facts(format string, args ...any) []finding.Evidence {
	return []finding.Evidence{{Text: fmt.Sprintf(format, args...)}}
}

func eventEvidence(event *corev1.Event) finding.Evidence {
	return finding.Evidence{Time: cluster.LastSeen(event), Text: event.Reason + ": " + quotation(event.Message)}
}

// quotation fits another program's text on one line of bounded length.
func quotation(text string) string {
	const longest = 1000
	return plain.Cut(strings.Join(strings.Fields(text), " "), longest)
}

// perNode gathers evidence from the first few nodes.
func perNode(nodes []*candidate, about func(*candidate) []finding.Evidence) []finding.Evidence {
	var evidence []finding.Evidence
	for _, node := range firstFew(nodes) {
		evidence = append(evidence, about(node)...)
	}
	if rest := len(nodes) - fewFacts; rest > 0 {
		evidence = append(evidence, facts("Likewise on %s.", show.Count(rest, "more node"))...)
	}
	return evidence
}

func firstFew[T any](all []T) []T { return all[:min(len(all), fewFacts)] }

// most returns the first of the items with the highest score. There must be one.
func most[T any](items []T, score func(T) int64) T {
	return slices.MaxFunc(items, func(a, b T) int { return cmp.Compare(score(a), score(b)) })
}

func list[T any](items []T, name func(T) string) string {
	names := show.Each(items, name)
	if last := len(names) - 1; last > 0 && last < fewNames {
		return strings.Join(names[:last], ", ") + " and " + names[last]
	}
	return show.Some(names, fewNames)
}

func nodeNames(nodes []*candidate) string {
	return list(nodes, func(node *candidate) string { return node.Name })
}

func podNames(pods []capacity.Pod) string {
	return list(pods, func(pod capacity.Pod) string { return pod.Namespace + "/" + pod.Name })
}

// holdings lists pods with what each holds: "ml/train (8), ml/old (1, terminating)".
func holdings(pods []capacity.Pod, name corev1.ResourceName) string {
	return list(pods, func(pod capacity.Pod) string {
		held := strings.TrimSuffix(capacity.Format(name, pod.Requests[name])+", "+idleness(pod), ", ")
		return fmt.Sprintf("%s/%s (%s)", pod.Namespace, pod.Name, held)
	})
}

func noun(name corev1.ResourceName) string {
	nouns := map[corev1.ResourceName]string{corev1.ResourceCPU: "CPU", corev1.ResourcePods: "room for pods"}
	return cmp.Or(nouns[name], string(name))
}

func amount(name corev1.ResourceName, count int64) string {
	switch name {
	case corev1.ResourcePods:
		return show.Count(count, "pod slot")
	case corev1.ResourceMemory, corev1.ResourceEphemeralStorage:
		return capacity.Format(name, count) + " of " + noun(name)
	}
	return capacity.Format(name, count) + " " + noun(name)
}

func isOrAre(count int64) string {
	if count == 1 {
		return "1 is"
	}
	return fmt.Sprintf("%d are", count)
}

func kubectl(args ...string) string {
	if at := slices.Index(args, "-n"); at >= 0 && at+1 < len(args) && args[at+1] == "" { // a manifest may name no namespace
		args = slices.Delete(args, at, at+2)
	}
	return show.Shell(append([]string{"kubectl"}, args...)...)
}

func podsOn(node *candidate) string {
	return kubectl("get", "pods", "-A", "--field-selector", "spec.nodeName="+node.Name)
}

func (a *analyzer) podEvents() string {
	return kubectl("events", "-n", a.pod.Namespace, "--for", "pod/"+a.pod.Name)
}

// owner returns where the pod's spec comes from, as kubectl names it, and whether
// a change to its template reaches the pod.
func (a *analyzer) owner() (name string, isEditable bool) {
	controller := metav1.GetControllerOf(a.pod)
	if controller == nil {
		return "pod/" + a.pod.Name, false
	}
	hash := a.pod.Labels[appsv1.DefaultDeploymentUniqueLabelKey]
	if deployment, isDeployed := strings.CutSuffix(controller.Name, "-"+hash); controller.Kind == "ReplicaSet" && hash != "" && isDeployed {
		return "deployment/" + deployment, true
	}
	isEditable = controller.APIVersion == "apps/v1" && (controller.Kind == "StatefulSet" || controller.Kind == "DaemonSet")
	return strings.ToLower(controller.Kind) + "/" + controller.Name, isEditable
}

// change gives advice about the pod's spec, and the way to follow it.
func (a *analyzer) change(format string, args ...any) []string {
	advice := "# " + plain.Line(fmt.Sprintf(format, args...))
	owner, isEditable := a.owner()
	if isEditable {
		return []string{advice + ":", kubectl("edit", "-n", a.pod.Namespace, owner)}
	}
	return []string{advice + ". A change to its spec means creating it again:", kubectl("get", "-n", a.pod.Namespace, owner, "-o", "yaml")}
}
