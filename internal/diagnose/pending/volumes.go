package pending

import (
	"fmt"
	"regexp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	volumehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
)

// A boundVolume is a volume of the pod's that only some nodes can reach.
type boundVolume struct {
	claim string
	*corev1.PersistentVolume
}

// claimNames lists the PersistentVolumeClaims that the pod mounts.
func (a *analyzer) claimNames() []string {
	var names []string
	for _, volume := range a.pod.Spec.Volumes {
		if volume.PersistentVolumeClaim != nil {
			names = append(names, volume.PersistentVolumeClaim.ClaimName)
		} else if volume.Ephemeral != nil {
			names = append(names, a.pod.Name+"-"+volume.Name)
		}
	}
	return names
}

func (a *analyzer) volumeClaims() []*corev1.PersistentVolumeClaim {
	var claims []*corev1.PersistentVolumeClaim
	for _, name := range a.claimNames() {
		if claim := cluster.Find(a.objects.VolumeClaims, a.pod.Namespace, name); claim != nil {
			claims = append(claims, claim)
		}
	}
	return claims
}

func (a *analyzer) boundVolumes() []boundVolume {
	var volumes []boundVolume
	for _, claim := range a.volumeClaims() {
		if volume := cluster.Find(a.objects.Volumes, "", claim.Spec.VolumeName); volume != nil && volume.Spec.NodeAffinity != nil {
			volumes = append(volumes, boundVolume{claim.Name, volume})
		}
	}
	return volumes
}

func (a *analyzer) outOfReach(node *candidate) []boundVolume {
	return where(a.volumes, func(volume boundVolume) bool {
		return volumehelpers.CheckNodeAffinity(volume.PersistentVolume, node.Labels) != nil
	})
}

func (a *analyzer) checkVolumes(node *candidate) {
	if len(a.outOfReach(node)) > 0 {
		node.reject(volumeElsewhere, "")
	}
}

func (a *analyzer) explainVolumeElsewhere(g group) finding.Finding {
	volume := a.outOfReach(g.nodes[0])[0]
	found := scheduler(causeVolumeConflict, "The pod's volume claim %s can be used only on nodes with %s, which rules out %s.",
		volume.claim, describeTerms(labelRulesOf(volume.Spec.NodeAffinity.Required)), nodeNames(g.nodes))
	found.Evidence = facts("The claim %s is bound to the PersistentVolume %s.", volume.claim, volume.Name)
	found.Fix = []string{
		kubectl("describe", "pv", volume.Name),
		"# Add a node there that suits the pod, or copy the data to a new claim.",
		"# A StorageClass with volumeBindingMode: WaitForFirstConsumer makes new volumes where their pod can run.",
	}
	return found
}

var missingVolumeClaim = regexp.MustCompile(`persistentvolumeclaim "([^"]+)" not found`)

// explainVolumeClaims tells of a claim that holds the pod up on every node.
func (a *analyzer) explainVolumeClaims() []finding.Finding {
	match := missingVolumeClaim.FindStringSubmatch(a.attempt.text)
	if match != nil && cluster.Find(a.objects.VolumeClaims, a.pod.Namespace, match[1]) == nil {
		found := scheduler(causeVolumeUnbound, "The pod mounts the PersistentVolumeClaim %s, which does not exist in the namespace %s.",
			match[1], a.pod.Namespace)
		found.Fix = slices.Concat([]string{kubectl("get", "pvc", "-n", a.pod.Namespace)}, a.change("Create the claim, or correct its name"))
		return []finding.Finding{found}
	}
	for _, claim := range a.volumeClaims() {
		if trouble := a.claimTrouble(claim); trouble != "" {
			found := scheduler(causeVolumeUnbound, "The pod waits for its PersistentVolumeClaim %s, which %s.", claim.Name, trouble)
			if events := a.objects.EventsAbout("PersistentVolumeClaim", claim.Namespace, claim.Name, claim.UID); len(events) > 0 {
				found.Evidence = append(found.Evidence, eventEvidence(events[len(events)-1]))
			}
			found.Fix = []string{kubectl("describe", "pvc", "-n", claim.Namespace, claim.Name), kubectl("get", "storageclasses,pv")}
			return []finding.Finding{found}
		}
	}
	return nil
}

// claimTrouble is empty for a claim that is bound, or that only waits for its pod
// to get a node: that is an effect, and no cause.
func (a *analyzer) claimTrouble(claim *corev1.PersistentVolumeClaim) string {
	className := volumehelpers.GetPersistentVolumeClaimClass(claim)
	class := cluster.Find(a.objects.StorageClasses, "", className)
	waitsForPod := class != nil && ptr.Deref(class.VolumeBindingMode, "") == storagev1.VolumeBindingWaitForFirstConsumer
	switch node := claim.Annotations[volumehelpers.AnnSelectedNode]; {
	case claim.DeletionTimestamp != nil:
		return "is being deleted"
	case claim.Status.Phase == corev1.ClaimLost:
		return "has lost its volume " + claim.Spec.VolumeName
	case claim.Status.Phase == corev1.ClaimBound:
		return ""
	case node != "":
		return "is unbound: its volume has not been provisioned yet for the node " + node
	case claim.Spec.VolumeName != "":
		return "is unbound: it names the volume " + claim.Spec.VolumeName + ", and has not been given it"
	case className == "":
		return "is unbound: it has no StorageClass, and no PersistentVolume matches it"
	case waitsForPod || class == nil && !a.attempt.mentions(clauseVolume):
		return ""
	case class == nil && len(a.objects.StorageClasses) > 0:
		return fmt.Sprintf("is unbound: its StorageClass %s does not exist", className)
	}
	return fmt.Sprintf("is unbound: the StorageClass %s has not provided a volume", className)
}

var unboundWording = regexp.MustCompile(`(?i)unbound|to bind|binding volumes|persistentvolumeclaim "|non-existent|free storage`)

func (a *analyzer) explainVolumeClause(clause Clause) finding.Finding {
	found := scheduler(causeVolumeConflict, "The pod's volumes keep it off the nodes that could take it: %s.", clause.text)
	if unboundWording.MatchString(clause.text) {
		found = scheduler(causeVolumeUnbound, "A volume claim of the pod's is unbound: %s.", clause.text)
	}
	found.Fix = []string{
		kubectl(append([]string{"describe", "pvc", "-n", a.pod.Namespace}, a.claimNames()...)...), kubectl("get", "storageclasses,pv"),
	}
	return found
}
