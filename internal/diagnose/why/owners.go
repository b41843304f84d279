package why

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func ownersIn(facts *Facts) map[Target]*metav1.ObjectMeta {
	owners := map[Target]*metav1.ObjectMeta{}
	add := func(kind string, meta *metav1.ObjectMeta) { owners[Target{kind, meta.Namespace, meta.Name}] = meta }
	for i := range facts.Others {
		add(facts.Others[i].Kind, &facts.Others[i].ObjectMeta)
	}
	for _, workload := range facts.Workloads() {
		add(workload.Kind, workload.ObjectMeta)
	}
	for i := range facts.Pods { // a LeaderWorkerSet's leader owns its workers, and so does Spark's driver
		add(kindPod, &facts.Pods[i].ObjectMeta)
	}
	return owners
}

// metaOf returns an owner's metadata, which is empty if the owner is not known.
func (az *analyzer) metaOf(owner Target) *metav1.ObjectMeta {
	return cmp.Or(az.owners[owner], &metav1.ObjectMeta{})
}

// parent returns an object's controller, or else its first owner, or nil.
func parent(meta *metav1.ObjectMeta) *metav1.OwnerReference {
	if controller := metav1.GetControllerOfNoCopy(meta); controller != nil || len(meta.OwnerReferences) == 0 {
		return controller
	}
	return &meta.OwnerReferences[0]
}

// ancestors returns an object's owners, the nearest first, as far as they are known.
func (az *analyzer) ancestors(meta *metav1.ObjectMeta) (chain []metav1.OwnerReference) {
	const longestChain = 8
	for namespace := meta.Namespace; meta != nil && len(chain) < longestChain; {
		owner := parent(meta)
		if owner == nil || owner.Kind == kindNode {
			break
		}
		chain, meta = append(chain, *owner), az.owners[Target{owner.Kind, namespace, owner.Name}]
	}
	return chain
}

// ownersOf adds the owners that a pod's labels tell of, where the objects between are not known.
func (az *analyzer) ownersOf(pod *corev1.Pod) []metav1.OwnerReference {
	chain := az.ancestors(&pod.ObjectMeta)
	if len(chain) != 1 {
		return chain
	}
	if name, ok := strings.CutSuffix(chain[0].Name, "-"+pod.Labels[appsv1.DefaultDeploymentUniqueLabelKey]); ok && chain[0].Kind == "ReplicaSet" {
		return append(chain, metav1.OwnerReference{Kind: "Deployment", Name: name})
	}
	if name := pod.Labels[labelJobSet]; name != "" && chain[0].Kind == "Job" {
		return append(chain, metav1.OwnerReference{Kind: "JobSet", Name: name})
	}
	return chain
}

// leadsTo reports whether a chain of owners has the workload, and not an earlier one of its name.
func (az *analyzer) leadsTo(chain []metav1.OwnerReference, workload Target) bool {
	uid := az.metaOf(workload).UID
	return slices.ContainsFunc(chain, func(owner metav1.OwnerReference) bool {
		isNamesake := uid != "" && owner.UID != "" && owner.UID != uid
		return owner.Kind == workload.Kind && owner.Name == workload.Name && !isNamesake
	})
}

// podsOf returns a workload's pods, by name.
func (az *analyzer) podsOf(workload Target) (pods []*corev1.Pod) {
	for _, pod := range az.pods {
		if pod.Namespace == workload.Namespace && az.leadsTo(az.ownersOf(pod), workload) {
			pods = append(pods, pod)
		}
	}
	slices.SortFunc(pods, byName)
	return pods
}

func byName(a, b *corev1.Pod) int { return strings.Compare(fullName(a), fullName(b)) }

// family returns a workload and all that it owns, but for pods.
func (az *analyzer) family(workload Target) []Target {
	family := []Target{workload}
	for member, meta := range az.owners {
		if member.Kind != kindPod && member.Namespace == workload.Namespace && az.leadsTo(az.ancestors(meta), workload) {
			family = append(family, member)
		}
	}
	for _, pod := range az.podsOf(workload) {
		if owner := parent(&pod.ObjectMeta); owner.Kind != kindPod {
			family = append(family, Target{owner.Kind, pod.Namespace, owner.Name})
		}
	}
	slices.SortFunc(family[1:], func(a, b Target) int { return strings.Compare(a.String(), b.String()) })
	return distinct(family)
}

// generated matches what controllers add to their own names to name a pod.
var generated = regexp.MustCompile(`(-\d+|-[bcdfghjklmnpqrstvwxz2456789]{5,10})+$`)

// workloadOf names the workload that a fault hit. Without a record of its owner,
// pods whose names differ only by a generated ending count as one.
func (az *analyzer) workloadOf(f *fault) string {
	who := f.who
	var chain []metav1.OwnerReference
	if pod := az.pods[Target{kindPod, who.Namespace, who.Pod}]; pod != nil {
		chain = az.ownersOf(pod)
	} else if kind, name, ok := strings.Cut(who.Owner, "/"); ok {
		chain = append([]metav1.OwnerReference{{Kind: kind, Name: name}}, az.ancestors(az.metaOf(Target{kind, who.Namespace, name}))...)
	}
	name := who.Pod
	if len(chain) > 0 {
		name = chain[len(chain)-1].Name
	}
	return who.Namespace + "/" + generated.ReplaceAllString(name, "")
}
